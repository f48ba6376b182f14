//! The parts of an anatomy in words.

use crate::model::looks::TensorFact;
use crate::model::{
    Failure, ForwardLine, Model, ModulePath, ModuleShare, Operator, Place, Purpose,
};
use crate::symbols::model_line;
use gpumemtrace_capture::StackId;
use std::fmt;

/// `model.layers.*.mlp (16 LlamaMLP)`, `lm_head (Linear)`.
impl fmt::Display for ModuleShare {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ModulePath { name, class } = &self.path;
        match (self.instances, name == class) {
            (1, true) => write!(formatter, "{name}"),
            (1, false) => write!(formatter, "{name} ({class})"),
            (count, true) => write!(formatter, "{name} ({count} of them)"),
            (count, false) => write!(formatter, "{name} ({count} x {class})"),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => Ok(()),
            Self::Module(share) => share.fmt(formatter),
            Self::Line(line, None) => line.fmt(formatter),
            Self::Line(line, Some(module)) => write!(formatter, "{line} in {}", module.name),
            Self::Node(node, None) => node.fmt(formatter),
            Self::Node(node, Some(ForwardLine { line, until })) => {
                write!(
                    formatter,
                    "{node}, the backward of {}",
                    line.location().unwrap_or_default()
                )?;
                until.map_or(Ok(()), |until| write!(formatter, "-{until}"))
            }
            Self::Library(name) => write!(formatter, "{name}'s own"),
            Self::Buffer(name) => name.fmt(formatter),
            Self::Unknown => "[no stack]".fmt(formatter),
        }
    }
}

/// `float32[24576, 152064]`.
impl fmt::Display for TensorFact<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{:?}", self.dtype, self.shape)
    }
}

/// What a request was for: `linear() in lm_head`, `MmBackward0`. `None` if that would only
/// repeat the user's line.
pub(super) fn activity(model: &Model, failure: &Failure) -> Option<String> {
    let stack = failure.event.stack;
    let Some(node) = model.operator(stack).filter(|it| it.is_autograd_node) else {
        return work_of(model, stack, false);
    };
    let line = model.categories_at(failure.position).forward_line(stack, failure.requested_bytes);
    Some(Place::Node(node.name.clone(), line).to_string())
}

/// A stack's operator, and its module or its line in a package.
pub(super) fn work_of(model: &Model, stack: StackId, folds_layers: bool) -> Option<String> {
    let operator = model.operator(stack).filter(|it| it.name != "empty");
    let is_function = |it: &Operator| !it.is_autograd_node && !it.name.contains(' ');
    let operator =
        operator.map(|it| format!("{}{}", it.name, if is_function(it) { "()" } else { "" }));
    let frames = model.symbols().own_stack(stack);
    let own_line = model.sites().origin(stack, true).line.clone();
    let line = model_line(&frames)
        .filter(|it| it.location() != own_line.as_ref().and_then(|it| it.location()));
    let line = line.filter(|_| model.sites().purpose(stack) != Purpose::Backward);
    let modules = model.modules_of(stack);
    let place = match (modules, line) {
        ([_, .., innermost], _) | ([innermost], None) => {
            Some(if folds_layers { &innermost.path.name } else { &innermost.own_name }.clone())
        }
        _ => line.map(ToString::to_string),
    };
    match (operator, place) {
        (Some(operator), Some(place)) => Some(format!("{operator} in {place}")),
        (operator, place) => operator.or(place),
    }
}
