//! What a stack says of the tensors that it makes.

mod modules;
mod operator;
mod work;

pub use modules::{CalledModule, ModulePath};
pub use operator::Operator;
pub use work::is_forward;

use crate::{Facts, TensorKind, Work};
use gpumemtrace_capture::{Dictionary, StackId};
use gpumemtrace_trace::frameworks::torch_training::{self, OperatorKind};
use gpumemtrace_trace::frameworks::{BufferUse, cuda_libraries, torch, transformers};
use gpumemtrace_trace::symbols::{Frame, FrameKind, Role};
use gpumemtrace_trace::{PerFrame, PerStack};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};

pub(crate) struct KnownStacks {
    work: PerStack<Work>,
    signs: PerFrame<work::WorkSigns>,
    facts: PerStack<StackFacts>,
    operators: PerStack<Option<Operator>>,
    modules: PerStack<Vec<CalledModule>>,
    /// Of what is no tensor.
    pub direct_kinds: PerStack<TensorKind>,
    has_several_models: OnceLock<bool>,
}

impl KnownStacks {
    pub fn new(dictionary: &Dictionary) -> Self {
        Self {
            work: PerStack::new(dictionary),
            signs: PerFrame::new(dictionary),
            facts: PerStack::new(dictionary),
            operators: PerStack::new(dictionary),
            modules: PerStack::new(dictionary),
            direct_kinds: PerStack::new(dictionary),
            has_several_models: OnceLock::new(),
        }
    }
}

/// One of the modules that a stack lies within.
#[derive(Clone, Copy, Debug)]
pub struct ModuleLevel {
    /// The same for modules of one class.
    pub class: u64,
    /// The module object, or 0 if the trace does not tell them apart.
    pub object: u64,
    /// The line of its `forward` that was running, where the object is not known.
    pub line: u32,
}

#[derive(Clone, Debug, Default)]
pub struct StackFacts {
    pub stack: StackId,
    /// The same for all stacks with these frames, whichever modules they lie within.
    pub plain: StackId,
    pub work: Work,
    /// Every operator on the way to the allocation, such as `mm`, `matmul` and `linear`.
    pub operators: Arc<[String]>,
    pub operator: OperatorKind,
    pub buffer: Option<BufferUse>,
    pub is_under_autocast: bool,
    /// It repeats a forward pass during the backward pass.
    pub recomputes: bool,
    /// The program does without it where there is no room.
    pub is_dispensable: bool,
    pub keeps_cache: bool,
    pub brings_data: bool,
    pub has_lean_state: bool,
    pub shards_state: bool,
    pub(crate) loads_checkpoint: bool,
    pub(crate) generates: bool,
    pub(crate) trains_adapters: bool,
    pub(crate) trains_on_pairs: bool,
    pub(crate) is_in_trainer: bool,
    /// Its functions from the model inwards, and its operators. It has no line numbers, so that it
    /// lasts from one trace to the next.
    pub key: u64,
    /// Its Python lines, which the tensors of one call of an operator share.
    pub lines: u64,
    /// The function and the line of each Python frame outside the model, innermost first.
    pub(crate) callers: Arc<[(u64, u32)]>,
    /// The innermost function of the user's.
    pub(crate) users_function: Option<u64>,
    /// Outermost first.
    pub levels: Vec<ModuleLevel>,
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

fn function_of(frame: &Frame) -> u64 {
    hash((&frame.function, frame.file_name()))
}

/// The frames of the modules' `forward` methods, outermost first.
pub fn forward_frames(frames: &[Frame]) -> impl Iterator<Item = &Frame> {
    let is_method = |it: &&Frame| it.function.as_deref() == Some(torch::FORWARD);
    frames.iter().rev().filter(|it| it.kind == FrameKind::Python).filter(is_method)
}

impl StackFacts {
    /// Those of a tensor that was not recorded, but is expected.
    pub fn unseen(work: Work, operator: OperatorKind) -> Self {
        Self { work, operator, ..Self::default() }
    }

    pub fn was_seen(&self) -> bool {
        self.key != 0
    }

    /// The innermost module object, or 0 if the trace does not tell them apart.
    pub fn module(&self) -> u64 {
        self.levels.last().map_or(0, |level| level.object)
    }

    /// Whether its operator saves its result for the backward pass, and not its argument.
    pub fn saves_result(&self) -> bool {
        self.operators.last().is_some_and(|it| torch_training::saves_result(it))
    }

    /// The same for the stacks that one line of the program leads into a model.
    pub(crate) fn caller(&self) -> u64 {
        hash(&self.callers)
    }
}

impl Facts {
    /// This opens no binary.
    pub fn stack(&self, stack: StackId) -> &StackFacts {
        self.stacks.facts.get(stack, || {
            let plain = self.dictionary().plain_stack(stack);
            if plain == stack {
                return self.read_frames(stack);
            }
            let modules = self.modules_of(stack);
            let level = |(depth, module): (usize, &CalledModule)| {
                let class = &module.path.class;
                let around = modules[..depth].iter().filter(|it| it.path.class == *class).count();
                ModuleLevel { class: hash((class, around)), object: module.address, line: 0 }
            };
            let levels = modules.iter().enumerate().map(level).collect();
            StackFacts { stack, levels, ..self.stack(plain).clone() }
        })
    }

    fn read_frames(&self, stack: StackId) -> StackFacts {
        let frames = self.symbols.python_stack(stack);
        let natives: Vec<_> = self.symbols.innermost_native_names(stack).collect();
        let calls =
            || frames.iter().filter_map(|it| it.function.as_deref().zip(it.file.as_deref()));
        let any_file = |test: fn(&str) -> bool| calls().any(|(_, file)| test(file));
        let mut operators: Vec<_> = natives.iter().filter_map(|it| torch::operator(it)).collect();
        if operators.is_empty() && frames.first().is_some_and(|it| it.kind == FrameKind::Python) {
            let named = calls().next().and_then(|(name, file)| torch::python_operator(name, file));
            operators.extend(named.map(str::to_owned));
        }
        let makes_tensor = natives.iter().any(|it| torch_training::makes_tensor(it));
        let workspace = natives.iter().find_map(|it| cuda_libraries::of_workspace(it));
        let buffer = workspace.map(|library| BufferUse::Workspace(library.name));
        let work = self.work(stack);
        let in_model = frames.iter().rposition(is_forward).filter(|_| work == Work::Forward);
        let (inner, outer) = frames.split_at(in_model.map_or(0, |at| at + 1));
        let line = |frame: &Frame| frame.line.unwrap_or(0);
        // Without module objects, a class is known by its file and by the line that calls it.
        let levels = forward_frames(inner).scan(None, |caller: &mut Option<&Frame>, frame| {
            let caller = caller.replace(frame).map(|it| (&it.file, it.line));
            Some(ModuleLevel { class: hash((&frame.file, caller)), object: 0, line: line(frame) })
        });
        let functions = if inner.is_empty() { outer } else { inner }.iter().map(function_of);
        StackFacts {
            stack,
            plain: stack,
            work,
            operator: torch_training::operator_kind(&operators),
            buffer: buffer.or_else(|| calls().find_map(|it| torch::buffer_use(it.0, it.1))),
            is_under_autocast: natives.iter().any(|it| torch_training::is_autocast(it))
                || any_file(torch_training::enters_autocast),
            recomputes: work == Work::Backward
                && frames.iter().any(|it| it.kind == FrameKind::Python && is_forward(it)),
            is_dispensable: operators
                .first()
                .is_some_and(|it| torch_training::is_dispensable(it, makes_tensor)),
            keeps_cache: any_file(transformers::keeps_attention_cache),
            brings_data: any_file(torch::loads_data)
                || operators.last().is_some_and(|it| torch::brings_data(it)),
            has_lean_state: any_file(torch_training::has_lean_state),
            shards_state: any_file(torch_training::shards_state),
            loads_checkpoint: any_file(torch::loads_checkpoint),
            generates: any_file(transformers::generates),
            trains_adapters: any_file(torch_training::trains_adapters),
            trains_on_pairs: any_file(transformers::trains_on_pairs),
            is_in_trainer: calls().any(|it| torch_training::is_training_step(it.0)),
            key: hash((Vec::from_iter(functions), &operators, makes_tensor)),
            lines: hash(&frames),
            callers: outer.iter().map(|it| (function_of(it), line(it))).collect(),
            users_function: frames.iter().find(|it| it.role == Role::User).map(function_of),
            levels: levels.collect(),
            operators: operators.into(),
        }
    }
}
