//! The part of a training step that a stack ran in.

use crate::Facts;
use gpumemtrace_capture::index::holdings::StackHolding;
use gpumemtrace_capture::{AllocatorId, FrameId, StackId};
use gpumemtrace_trace::frameworks::{Work, jax, lies_in, torch, transformers};
use gpumemtrace_trace::symbols::{Frame, FrameKind, backward_operator};

/// An optimizer can run the whole step as a closure, and a backward pass can repeat a forward one:
/// hence the order.
const PRECEDENCE: [Work; 4] = [Work::Backward, Work::Forward, Work::Optimizer, Work::Model];

/// What some frames show.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkSigns {
    /// A bit for each of [`PRECEDENCE`].
    works: u8,
    constructors: u8,
}

impl Facts {
    pub fn work(&self, stack: StackId) -> Work {
        let stack = self.dictionary().plain_stack(stack);
        *self.stacks.work.get(stack, || {
            if stack == StackId::NONE && self.dictionary().is_snapshot_with_stacks() {
                return Work::Backward;
            }
            let has_python = self.symbols.python_frames(stack).next().is_some();
            let frames = self.symbols.frame_ids(stack);
            let frames = frames.filter(|&id| !has_python || self.symbols.is_python(id));
            let signs = frames.filter_map(|id| self.stacks.signs.get(id, || self.signs(id)));
            signs.copied().fold(WorkSigns::default(), WorkSigns::and).work()
        })
    }

    fn signs(&self, frame: FrameId) -> WorkSigns {
        // Only PyTorch keeps its worker threads for the backward pass.
        let waits_for_backward = self.dictionary().allocator(AllocatorId::FIRST_DECLARED).is_none();
        let signs = self.symbols.frame(frame).iter().map(|frame| match frame.kind {
            FrameKind::Waiting if !waits_for_backward => {
                WorkSigns::of(&Frame { kind: FrameKind::Python, ..frame.clone() })
            }
            _ => WorkSigns::of(frame),
        });
        signs.fold(WorkSigns::default(), WorkSigns::and)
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

impl WorkSigns {
    fn of(frame: &Frame) -> Self {
        let is_node = backward_operator(std::slice::from_ref(frame)).is_some();
        let work = if is_node { Some(Work::Backward) } else { of_frame(frame) };
        let rank = PRECEDENCE.iter().position(|&it| Some(it) == work);
        let is_constructor = frame.function.as_deref() == Some("__init__")
            && !frame.file.as_deref().is_some_and(|file| lies_in(file, "/torch/"));
        Self { works: rank.map_or(0, |rank| 1 << rank), constructors: is_constructor.into() }
    }

    fn and(self, other: Self) -> Self {
        let constructors = self.constructors.saturating_add(other.constructors);
        Self { works: self.works | other.works, constructors }
    }

    fn work(self) -> Work {
        match PRECEDENCE.get(self.works.trailing_zeros() as usize) {
            None if self.constructors > 1 => Work::Model,
            work => work.copied().unwrap_or_default(),
        }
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
