//! A trace's definitions, indexed by their numbers.

use crate::ModuleCall;
use crate::definition::*;
use crate::fixes::{FixForecast, FixOutcome};
use crate::{Allocator, AllocatorId, StackMap};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// The most frames that a stack has. Deeper stacks keep their innermost frames.
pub const MAX_STACK_DEPTH: usize = 1024;
const USUAL_STACK_DEPTH: usize = 64;

/// Look-ups of what a damaged trace has lost give `None` or nothing, never a panic.
#[derive(Clone, Debug, Default)]
pub struct Dictionary {
    pub process: Process,
    pub devices: BTreeMap<u8, Device>,
    pub threads: BTreeMap<ThreadId, Thread>,
    pub modules: BTreeMap<ModuleId, Module>,
    pub coverage_gaps: Vec<String>,
    pub notices: Vec<String>,
    pub fixes: Vec<FixOutcome>,
    pub fix_forecast: Option<FixForecast>,
    pub late_start: Option<LateStart>,
    pub gpu: crate::gpu::GpuNotes,
    apis: Vec<String>,
    allocators: BTreeMap<AllocatorId, Allocator>,
    names: FxHashMap<NameId, String>,
    frames: FxHashMap<FrameId, RecordedFrame>,
    stacks: StackMap<Stack>,
    stack_count: usize,
    module_calls: FxHashMap<ModuleCallId, ModuleCall>,
    in_modules: FxHashMap<StackId, ModuleCallId>,
    kernels: BTreeMap<u32, crate::KernelDefinition>,
    look_parts: BTreeMap<(u32, u32), crate::LookPart>,
    file_aliases: FxHashMap<String, String>,
}

impl Dictionary {
    /// Adds a definition. A repeated one replaces the first.
    pub fn insert(&mut self, definition: Definition) {
        fn push_once(list: &mut Vec<String>, text: String) {
            if !list.contains(&text) {
                list.push(text);
            }
        }
        match definition {
            Definition::Process(process) => {
                // The first releases stored every argument.
                let arguments = crate::harmless_arguments(&process.program, &process.arguments);
                self.process = Process { arguments, ..*process };
            }
            Definition::Apis(apis) => self.apis = apis,
            Definition::Device(device) => _ = self.devices.insert(device.ordinal, device),
            Definition::Thread(thread) => _ = self.threads.insert(thread.id, thread),
            Definition::Module(module) => _ = self.modules.insert(module.id, module),
            Definition::Name(id, name) => _ = self.names.insert(id, name),
            Definition::Frame(id, frame) => _ = self.frames.insert(id, frame),
            Definition::Stack(stack) => {
                self.stack_count +=
                    usize::from(self.stacks.slot(stack.id).replace(stack).is_none());
            }
            Definition::Allocator(allocator) => _ = self.allocators.insert(allocator.id, allocator),
            Definition::CoverageGap(name) => push_once(&mut self.coverage_gaps, name),
            Definition::Notice(text) => push_once(&mut self.notices, text),
            Definition::ModuleCall(call) => _ = self.module_calls.insert(call.id, call),
            Definition::InModule(stack, call) => _ = self.in_modules.insert(stack, call),
            Definition::Kernel(kernel) => _ = self.kernels.insert(kernel.id, kernel),
            Definition::FileAlias(file, alias) => _ = self.file_aliases.insert(file, alias),
            Definition::Fix(outcome) => {
                match self.fixes.iter_mut().find(|it| it.fix == outcome.fix) {
                    Some(known) => *known = outcome,
                    None => self.fixes.push(outcome),
                }
            }
            Definition::FixForecast(forecast) => self.fix_forecast = Some(forecast),
            Definition::LateStart(start) => self.late_start = Some(start),
            Definition::Gpu(note) => self.gpu.insert(note),
            Definition::Look(it) => _ = self.look_parts.insert((it.look, it.part), it),
        }
    }

    /// The name of an entry point, such as `cuMemAlloc_v2`.
    pub fn api(&self, api: u16) -> Option<&str> {
        self.apis.get(usize::from(api)).map(String::as_str).filter(|name| !name.is_empty())
    }

    /// `None` for the driver itself.
    pub fn allocator(&self, id: AllocatorId) -> Option<&Allocator> {
        static PREDEFINED: LazyLock<Vec<Allocator>> =
            LazyLock::new(|| Allocator::predefined().collect());
        self.allocators.get(&id).or_else(|| PREDEFINED.iter().find(|it| it.id == id))
    }

    pub fn name(&self, id: NameId) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }

    pub fn frame(&self, id: FrameId) -> Option<RecordedFrame> {
        self.frames.get(&id).copied()
    }

    pub fn frame_ids(&self) -> impl Iterator<Item = FrameId> + '_ {
        self.frames.keys().copied()
    }

    pub fn file_alias(&self, file: &str) -> Option<&str> {
        self.file_aliases.get(file).map(String::as_str)
    }

    /// Such a snapshot has no stacks for the autograd threads.
    pub fn is_snapshot_with_stacks(&self) -> bool {
        self.process.imported_from.is_some() && self.stack_ids().next().is_some()
    }

    /// Whether the process had used the card before the recording began.
    pub fn misses_start(&self) -> bool {
        self.late_start.is_some_and(|start| start != LateStart::BeforeCuda)
    }

    /// Whether a block with this stack was made before the recording began. That cannot be told
    /// where the user chose which stacks to record.
    pub fn is_before_recording(&self, stack: StackId) -> bool {
        let limits_stacks = |(name, value): &(String, String)| {
            name == "GPUMEMTRACE_STACKS" && !matches!(value.as_str(), "" | "all")
        };
        stack == StackId::NONE
            && self.misses_start()
            && !self.process.environment.iter().any(limits_stacks)
    }

    pub fn kernels(&self) -> impl Iterator<Item = &crate::KernelDefinition> {
        self.kernels.values()
    }

    /// The pieces of the agent's records, in order.
    pub fn look_parts(&self) -> impl Iterator<Item = &crate::LookPart> {
        self.look_parts.values()
    }

    /// Every stack that is defined, in no particular order.
    pub fn stack_ids(&self) -> impl Iterator<Item = StackId> + '_ {
        self.stacks.iter().map(|(id, _)| id)
    }

    pub fn stack_count(&self) -> usize {
        self.stack_count
    }

    /// The calls of PyTorch's modules that a stack lies within, innermost first.
    pub fn module_calls(&self, id: StackId) -> impl Iterator<Item = ModuleCall> + '_ {
        let call = |id: &ModuleCallId| self.module_calls.get(id).copied();
        std::iter::successors(self.in_modules.get(&id).and_then(call), move |inner| {
            call(&inner.outer).filter(|outer| outer.id < inner.id)
        })
    }

    /// The one number of all the stacks that have these frames, whichever modules they lie within.
    pub fn plain_stack(&self, id: StackId) -> StackId {
        let stack = self.in_modules.get(&id).and_then(|_| self.stacks.get(id));
        stack.map_or(id, |stack| stack.base)
    }

    /// The frames of a stack, innermost first. Frames shared with a lost stack are left out.
    pub fn stack(&self, id: StackId) -> Vec<FrameId> {
        let mut frames = Vec::with_capacity(USUAL_STACK_DEPTH);
        let mut wanted = usize::MAX;
        let mut next = self.stacks.get(id);
        while let Some(stack) = next.filter(|_| wanted > 0 && frames.len() < MAX_STACK_DEPTH) {
            let shared = stack.shared as usize;
            let own = wanted.saturating_sub(shared).min(stack.frames.len());
            frames.extend_from_slice(&stack.frames[stack.frames.len() - own..]);
            wanted = wanted.min(shared);
            next = self.stacks.get(stack.base).filter(|base| base.id < stack.id);
        }
        frames.truncate(MAX_STACK_DEPTH);
        frames
    }
}

/// What the names of a numbered phase have in common: `step #` for `step 17`.
pub fn without_numbers(name: &str) -> String {
    let mut plain = String::with_capacity(name.len());
    for character in name.chars() {
        match character {
            '0'..='9' if plain.ends_with('#') => {}
            '0'..='9' => plain.push('#'),
            _ => plain.push(character),
        }
    }
    plain
}
