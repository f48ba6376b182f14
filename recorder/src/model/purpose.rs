//! What a tensor is for, judged by its stack.

use crate::symbols::{Frame, FrameKind, backward_operator};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Model,
    Optimizer,
    /// Activations and other results of a forward pass.
    Forward,
    /// Gradients and the backward pass's temporaries.
    Backward,
    Other,
}

const LOADERS: [&str; 10] = [
    "build_model",
    "load_state_dict",
    "_load_from_state_dict",
    "from_pretrained",
    "load_weights",
    "load_model",
    "load_checkpoint",
    "load_file",
    "reset_parameters",
    "_init_weights",
];

impl Purpose {
    pub fn label(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Optimizer => "optimizer",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Other => "other tensors",
        }
    }

    /// An optimizer can run the whole step as a closure, and a backward pass can repeat a forward
    /// one: hence the order.
    pub(super) fn of(frames: &[Frame]) -> Self {
        let any = |test: fn(&Frame) -> bool| frames.iter().any(test);
        let is_constructor = |it: &&Frame| function(it) == "__init__" && !is_in(it, "/torch/");
        let constructors = frames.iter().filter(is_constructor).count();
        if any(is_backward) || backward_operator(frames).is_some() {
            Self::Backward
        } else if any(is_forward) {
            Self::Forward
        } else if any(is_optimizer) {
            Self::Optimizer
        } else if any(builds_model) || constructors > 1 {
            Self::Model
        } else {
            Self::Other
        }
    }
}

fn function(frame: &Frame) -> &str {
    frame.function.as_deref().unwrap_or_default()
}

fn is_in(frame: &Frame, path: &str) -> bool {
    frame.file.as_deref().is_some_and(|file| file.contains(path))
}

fn is_backward(frame: &Frame) -> bool {
    frame.kind == FrameKind::Waiting
        || matches!(function(frame), "backward" | "_engine_run_backward")
        || function(frame).starts_with("torch::autograd::Engine::")
        || (function(frame) == "grad" && is_in(frame, "torch/autograd/"))
}

pub(crate) fn is_forward(frame: &Frame) -> bool {
    let name = function(frame);
    matches!(name, "forward" | "_call_impl") || name.ends_with("::forward")
}

fn is_optimizer(frame: &Frame) -> bool {
    is_in(frame, "torch/optim/")
        || function(frame).starts_with("torch::optim::")
        || (frame.kind == FrameKind::Native && function(frame).starts_with("optimizer"))
        || (function(frame) == "step" && is_in(frame, "optim"))
}

fn builds_model(frame: &Frame) -> bool {
    LOADERS.contains(&function(frame))
        || is_in(frame, "torch/serialization.py")
        || (is_in(frame, "torch/nn/")
            && matches!(function(frame), "__init__" | "_apply" | "__deepcopy__"))
}
