//! The part of a training step that a stack ran in.

use crate::Facts;
use gpumemtrace_capture::index::holdings::StackHolding;
use gpumemtrace_capture::{AllocatorId, StackId};
use gpumemtrace_trace::frameworks::{Work, jax, lies_in, torch, transformers};
use gpumemtrace_trace::symbols::{Frame, FrameKind, backward_operator};
use std::borrow::Cow;

impl Facts {
    pub fn work(&self, stack: StackId) -> Work {
        let stack = self.dictionary().plain_stack(stack);
        *self.stacks.work.get(stack, || {
            let mut python = Vec::from_iter(self.symbols.python_frames(stack).map(Cow::Borrowed));
            // Only PyTorch keeps its worker threads for the backward pass.
            if self.dictionary().allocator(AllocatorId::FIRST_DECLARED).is_some() {
                python.iter_mut().for_each(|frame| frame.to_mut().kind = FrameKind::Python);
            }
            match stack {
                StackId::NONE if self.dictionary().is_snapshot_with_stacks() => Work::Backward,
                _ if python.is_empty() => of_frames(&self.symbols.stack_once(stack)),
                _ => of_frames(&python),
            }
        })
    }

    /// Native code that calls CUDA itself does no work that we know, so its binary stays unread.
    pub fn work_of_holding(&self, holding: &StackHolding) -> Work {
        if holding.is_tensor() || self.symbols.python_frames(holding.key.stack).next().is_some() {
            self.work(holding.key.stack)
        } else {
            Work::Other
        }
    }
}

/// An optimizer can run the whole step as a closure, and a backward pass can repeat a forward one:
/// hence the order.
fn of_frames(frames: &[Cow<Frame>]) -> Work {
    let shown: Vec<Work> = frames.iter().filter_map(|frame| of_frame(frame)).collect();
    let does = |wanted: &Work| shown.contains(wanted);
    let is_constructor = |frame: &&Cow<Frame>| {
        frame.function.as_deref() == Some("__init__")
            && !frame.file.as_deref().is_some_and(|file| lies_in(file, "/torch/"))
    };
    match [Work::Backward, Work::Forward, Work::Optimizer, Work::Model].into_iter().find(does) {
        _ if backward_operator(frames).is_some() => Work::Backward,
        None if frames.iter().filter(is_constructor).count() > 1 => Work::Model,
        work => work.unwrap_or_default(),
    }
}

fn of_frame(frame: &Frame) -> Option<Work> {
    let function = frame.function.as_deref().unwrap_or_default();
    let file = frame.file.as_deref().unwrap_or_default();
    match frame.kind {
        FrameKind::Waiting => Some(Work::Backward),
        _ => torch::work(function, file)
            .or_else(|| transformers::work(function, file))
            .or_else(|| jax::work(function, file)),
    }
}

pub fn is_forward(frame: &Frame) -> bool {
    of_frame(frame) == Some(Work::Forward)
}
