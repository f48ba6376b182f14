//! The operator that made a tensor, and for an autograd node the forward line that it is for.

use super::Categories;
use crate::frameworks::torch;
use crate::model::{Model, Purpose};
use crate::symbols::{Frame, FrameKind, backward_operator, model_line};
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::Block;

#[derive(Clone, Debug)]
pub struct Operator {
    /// As the program called it, such as `linear`; or the autograd node, such as `MmBackward0`.
    pub name: String,
    pub is_autograd_node: bool,
    /// Every operator on the way to the allocation, such as `mm`, `matmul` and `linear`.
    steps: Vec<String>,
}

impl Model {
    /// `None` if the stack shows none, as without native frames.
    pub fn operator(&self, stack: StackId) -> Option<&Operator> {
        let stack = self.trace().dictionary().plain_stack(stack);
        let find = || {
            let symbols = self.symbols();
            let names: Vec<_> = symbols.innermost_native_names(stack).collect();
            let steps: Vec<String> = names.iter().filter_map(|it| torch::operator(it)).collect();
            let is_backward = self.sites.purpose(stack) == Purpose::Backward;
            let frames =
                if is_backward { symbols.stack(stack) } else { symbols.python_stack(stack).into() };
            let node = backward_operator(&frames)
                .filter(|_| is_backward && !self.stack_facts(stack).recomputes);
            let python = frames.iter().find(|it| it.kind == FrameKind::Python);
            let in_python =
                || torch::python_operator(python?.function.as_deref()?, python?.file.as_deref()?);
            let name = node.or(steps.last().map(String::as_str)).or_else(in_python)?.to_owned();
            Some(Operator { name, is_autograd_node: node.is_some(), steps })
        };
        self.derived(stack.0 as usize, find).as_ref()
    }
}

impl Categories<'_> {
    /// The line of the step's forward pass that an autograd node's tensor is for, if only one line
    /// ran that operator, or only one did on a tensor of this size.
    pub(super) fn forward_line(&self, model: &Model, block: &Block) -> Option<Frame> {
        let node = model.operator(block.stack).filter(|it| it.is_autograd_node)?;
        let ran_it = |(stack, _): &&(StackId, u64)| {
            let mut steps = model.operator(*stack).into_iter().flat_map(|it| &it.steps);
            steps.any(|operator| torch::is_node_of(&node.name, operator))
        };
        let candidates: Vec<_> = self.lifetimes.forward.iter().filter(ran_it).collect();
        let only_line = |is_wanted: &dyn Fn(u64) -> bool| {
            let stacks = candidates.iter().filter(|it| is_wanted(it.1)).map(|it| it.0);
            let mut lines = stacks.map(|it| model_line(&model.symbols().python_stack(it)).cloned());
            let first = lines.next()??;
            lines.all(|line| line.as_ref() == Some(&first)).then_some(first)
        };
        only_line(&|_| true).or_else(|| only_line(&|size| size == block.size))
    }
}
