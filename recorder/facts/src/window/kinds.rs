//! What a block is for. A look decides; else its stack and how long it lived.

use super::{TensorLife, Window, calls_model};
use crate::Work;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{AllocatorId, PassKind, StackId, StackMap};
use gpumemtrace_trace::frameworks::{self, BufferUse, cuda_libraries, torch};
use gpumemtrace_trace::total;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ops::Range;

/// A checkpoint has the weights, their average and the optimizer's two moments.
const CHECKPOINT_COPIES: u64 = 4;

/// The aliases are the roles in a look's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TensorKind {
    #[serde(alias = "parameter", alias = "buffer")]
    Weights,
    #[serde(alias = "gradient")]
    Gradients,
    #[serde(alias = "optimizer_state")]
    Optimizer,
    /// Results of a forward pass that outlast it, most of them for the backward pass.
    #[serde(alias = "saved_for_backward")]
    Activations,
    /// What one pass makes and frees, and libraries' workspaces.
    Temporaries,
    Inputs,
    AttentionCache,
    Communication,
    #[serde(other)]
    Other,
}

impl TensorKind {
    pub const ALL: [Self; 9] = [
        Self::Weights,
        Self::Gradients,
        Self::Optimizer,
        Self::Activations,
        Self::Temporaries,
        Self::Inputs,
        Self::AttentionCache,
        Self::Communication,
        Self::Other,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Inputs => "inputs",
            Self::AttentionCache => "attention cache",
            Self::Communication => "communication",
            Self::Other => "other memory",
        }
    }

    /// Whether it is part of the model's state, which no batch size changes.
    pub fn is_state(self) -> bool {
        matches!(self, Self::Weights | Self::Gradients | Self::Optimizer)
    }
}

/// What ended a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lifetime {
    /// The forward pass, backward pass or optimizer's step that made it.
    WithinPass,
    UntilBackward,
    /// It outlasted its pass, and no backward pass freed it.
    Longer,
}

/// How many tensors were made, and how many had each lifetime.
#[derive(Clone, Copy, Default)]
struct Endings(u32, [u32; 3]);

impl Endings {
    fn add(&mut self, lifetime: Option<Lifetime>) {
        self.0 += 1;
        lifetime.into_iter().for_each(|it| self.1[it as usize] += 1);
    }

    /// That of most of them, counting those that are still live.
    fn usual(self) -> Option<Lifetime> {
        let all = [Lifetime::WithinPass, Lifetime::UntilBackward, Lifetime::Longer];
        let usual = all.into_iter().max_by_key(|&it| self.1[it as usize]);
        usual.filter(|&it| self.1[it as usize] >= self.0.max(1).div_ceil(2))
    }
}

/// Those of one stack's tensors, whichever modules it ran in.
#[derive(Default)]
struct StackEndings {
    all: Endings,
    /// Most stacks have only one.
    first_size: u64,
    of_first_size: Endings,
}

/// What the window's passes and tensors show as a whole.
#[derive(Default)]
pub(super) struct Habits {
    /// Where any pass began or ended, in order.
    boundaries: Vec<u64>,
    backward: Vec<Range<u64>>,
    by_stack: StackMap<StackEndings>,
    by_other_size: FxHashMap<(StackId, u64), Endings>,
    /// The index of each stack's largest tensor.
    examples: StackMap<usize>,
    weight_sizes: BTreeSet<u64>,
    /// Those of their storages, where a look saw them.
    exact_weight_sizes: BTreeSet<u64>,
    /// Some weights did not come from a checkpoint, so one that is loaded is a copy.
    has_other_weights: bool,
}

impl Habits {
    fn new(window: Window) -> Self {
        let (facts, passes, mut habits) = (window.facts, window.passes(), Self::default());
        let ends = passes.iter().filter(|it| it.has_ended).map(|it| it.positions.end);
        habits.boundaries = passes.iter().map(|it| it.positions.start).chain(ends).collect();
        habits.boundaries.sort_unstable();
        let backward = passes.iter().filter(|it| it.kind == PassKind::Backward);
        habits.backward = backward.map(|it| it.positions.clone()).collect();
        let tensors = &window.seen.tensors;
        for (index, tensor @ TensorLife { block, freed }) in tensors.iter().enumerate() {
            let example = habits.examples.slot(block.stack).get_or_insert(index);
            *example = if block.size > tensors[*example].block.size { index } else { *example };
            let lifetime = habits.lifetime(tensor).filter(|_| *freed != u64::MAX);
            let plain = facts.dictionary().plain_stack(block.stack);
            let first = || StackEndings { first_size: block.size, ..StackEndings::default() };
            let endings = habits.by_stack.slot(plain).get_or_insert_with(first);
            endings.all.add(lifetime);
            match block.size == endings.first_size {
                true => endings.of_first_size.add(lifetime),
                false => habits.by_other_size.entry((plain, block.size)).or_default().add(lifetime),
            }
        }
        let is_weight = |it: &&Block| match facts.looks().role(it) {
            Some(role) => role == TensorKind::Weights,
            None => window.builds_model(it.stack),
        };
        let weights: Vec<&Block> = window.live().filter(is_weight).collect();
        let bytes = |is_loaded| {
            let some =
                weights.iter().filter(|it| facts.stack(it.stack).loads_checkpoint == is_loaded);
            total(some.map(|it| it.size))
        };
        // Without a look, a weight that the program put on the card itself shows only by lasting.
        let first_pass = passes.first().map_or(0, |it| it.positions.start);
        let lasting = window.live().filter(|it| {
            it.serial < first_pass
                && facts.work(it.stack) == Work::Other
                && facts.looks().tensor(it).is_none()
        });
        let exact = weights.iter().filter_map(|it| Some(facts.looks().tensor(it)?.bytes));
        Self {
            has_other_weights: bytes(false) >= bytes(true) / CHECKPOINT_COPIES,
            exact_weight_sizes: exact.collect(),
            weight_sizes: weights.iter().copied().chain(lasting).map(|it| it.size).collect(),
            ..habits
        }
    }

    /// That of the stack's tensors of this size, or if those are not several, of all.
    fn usual_lifetime(&self, plain: StackId, size: u64) -> Option<Lifetime> {
        let endings = self.by_stack.get(plain)?;
        let of_size = match size == endings.first_size {
            true => Some(&endings.of_first_size),
            false => self.by_other_size.get(&(plain, size)),
        };
        of_size.filter(|it| it.0 > 1).unwrap_or(&endings.all).usual()
    }

    /// `None` if it was live when the window ended, and no pass had begun or ended since it was made.
    fn lifetime(
        &self,
        &TensorLife { block: Block { serial, .. }, freed }: &TensorLife,
    ) -> Option<Lifetime> {
        let next = self.boundaries.get(self.boundaries.partition_point(|&it| it <= serial));
        let begun = self.backward.partition_point(|it| it.start <= freed);
        match (next.filter(|&&next| next <= freed), self.backward[..begun].last()) {
            (None, _) => (freed != u64::MAX).then_some(Lifetime::WithinPass),
            (_, Some(pass)) if pass.contains(&freed) => Some(Lifetime::UntilBackward),
            _ => Some(Lifetime::Longer),
        }
    }
}

impl<'a> Window<'a> {
    fn habits(self) -> &'a Habits {
        self.seen.habits.get_or_init(|| Habits::new(self))
    }

    fn builds_model(self, stack: StackId) -> bool {
        self.facts.work(stack) == Work::Model
            || self.facts.stack(stack).buffer == Some(BufferUse::Weights)
    }

    pub fn kind(self, block: &Block) -> TensorKind {
        if !block.is_tensor() {
            return self.kind_of_stack(block.stack, false);
        }
        let (looks, buffer) = (self.facts.looks(), self.facts.stack(block.stack).buffer);
        let tensor = self.tensor(block.serial);
        let lifetime = || tensor.and_then(|it| self.habits().lifetime(it));
        let by_behaviour = || self.by_behaviour(block.stack, block.size, block.serial, tensor);
        match looks.role(block) {
            // While FSDP has them gathered, they are the modules' parameters.
            _ if matches!(buffer, Some(BufferUse::Gathered(_))) => TensorKind::Temporaries,
            // Under accumulation, a later batch's gradients are added to the first and freed.
            Some(TensorKind::Gradients) if lifetime() == Some(Lifetime::WithinPass) => {
                TensorKind::Temporaries
            }
            // It was there before a snapshot's history began.
            None if block.stack == StackId::NONE && block.born == 0 => TensorKind::Other,
            role if self.facts.dictionary().is_before_recording(block.stack) => {
                role.unwrap_or(TensorKind::Other)
            }
            role @ (None | Some(TensorKind::Activations | TensorKind::Other)) => {
                match by_behaviour() {
                    // A look at PyTorch's tensors knows a weight for what it is.
                    TensorKind::Weights
                        if block.allocator() < AllocatorId::FIRST_DECLARED
                            && buffer.is_none()
                            && looks.tensor(block).is_some() =>
                    {
                        TensorKind::Other
                    }
                    kind @ (TensorKind::Other | TensorKind::Temporaries) => role.unwrap_or(kind),
                    kind => kind,
                }
            }
            Some(role) => role,
        }
    }

    /// Of the request for a tensor at a position, which may have been refused.
    pub fn kind_of_request(self, position: u64, stack: StackId, size: u64) -> TensorKind {
        let by_behaviour = || self.by_behaviour(stack, size, position, None);
        self.tensor(position).map_or_else(by_behaviour, |it| self.kind(&it.block))
    }

    /// That of the stack's largest block.
    pub fn kind_of_stack(self, stack: StackId, is_tensor: bool) -> TensorKind {
        if is_tensor {
            let example = self.habits().examples.get(stack).map(|&it| &self.seen.tensors[it].block);
            return example
                .map_or_else(|| self.by_behaviour(stack, 0, 0, None), |it| self.kind(it));
        }
        let library = || frameworks::of_library(&self.facts.symbols.calling_module(stack)?);
        *self.facts.stacks.direct_kinds.get(stack, || match library() {
            Some(library) if cuda_libraries::communicates(library) => TensorKind::Communication,
            Some(library) if library.pool.is_none() => TensorKind::Temporaries,
            _ => TensorKind::Other,
        })
    }

    /// The part of a block of the model's state that the allocator added to a large request.
    pub fn unsplit_bytes(self, block: &Block) -> u64 {
        let least =
            block.size.saturating_sub(torch::UNSPLIT_REMAINDER).max(torch::UNSPLIT_REMAINDER);
        let like_a_weight =
            || self.habits().exact_weight_sizes.range(..=block.size).next_back().copied();
        let exact = self.facts.looks().tensor(block).map(|it| it.bytes).or_else(like_a_weight);
        exact.filter(|it| (least..block.size).contains(it)).map_or(0, |bytes| block.size - bytes)
    }

    /// The sizes of the weights that would get a gradient, in the order in which they were made.
    /// Where that was not recorded: all, or none of a model with adapters.
    pub fn trained_weights(self) -> Vec<u64> {
        let frozen = self.facts.program().weights().filter(|it| !it.requires_grad);
        let frozen: FxHashSet<u64> = frozen.map(|it| it.address).collect();
        let has_adapters = self.facts.program().models.is_empty()
            && self.habits().by_stack.iter().any(|it| self.facts.stack(it.0).trains_adapters);
        let weights = self.live().filter(|it| !has_adapters && !frozen.contains(&it.address));
        weights.filter(|it| self.kind(it) == TensorKind::Weights).map(|it| it.size).collect()
    }

    /// A tensor whose lifetime is not known goes by the others of its stack.
    fn by_behaviour(
        self,
        stack: StackId,
        size: u64,
        born: u64,
        tensor: Option<&TensorLife>,
    ) -> TensorKind {
        use {Lifetime::*, TensorKind::*};
        let (facts, habits) = (self.facts.stack(stack), self.habits());
        // Outside a pass, that another has begun says nothing of what will end a tensor.
        let tensor = tensor.filter(|it| facts.work != Work::Other || it.freed != u64::MAX);
        let lifetime = tensor.and_then(|it| habits.lifetime(it));
        let lifetime = lifetime.or_else(|| habits.usual_lifetime(facts.plain, size));
        match (facts.buffer, facts.work, lifetime) {
            (Some(BufferUse::Weights), ..) => Weights,
            (Some(BufferUse::Communication(_)), ..) => Communication,
            (Some(_), ..) => Temporaries,
            _ if facts.keeps_cache => AttentionCache,
            (_, Work::Model, _) if facts.loads_checkpoint && habits.has_other_weights => Other,
            (_, Work::Model, _) => Weights,
            (_, Work::Forward, Some(WithinPass)) => Temporaries,
            (_, Work::Forward, _) => Activations,
            _ if facts.recomputes => Activations,
            (_, Work::Backward, Some(WithinPass)) => Temporaries,
            (_, Work::Backward, Some(_)) if habits.weight_sizes.is_empty() => Gradients,
            (_, Work::Backward, _) if torch::is_like_any(size, &habits.weight_sizes) => Gradients,
            (_, Work::Optimizer, Some(Longer)) => Optimizer,
            (_, Work::Optimizer, None)
                if facts.operators.last().is_none_or(|it| torch::makes_state(it)) =>
            {
                Optimizer
            }
            (_, Work::Backward | Work::Optimizer, _) => Temporaries,
            _ if facts.brings_data => Inputs,
            (.., Some(UntilBackward)) => Activations,
            (.., Some(WithinPass)) => Temporaries,
            (.., None) if !facts.operators.is_empty() && self.awaits_backward(born) => Activations,
            _ => Other,
        }
    }

    /// Whether a forward pass came just before a position, and no backward pass has ended since.
    fn awaits_backward(self, position: u64) -> bool {
        let ended = self.habits().backward.iter().map(|it| it.end);
        self.passes_until(position).last().is_some_and(calls_model)
            && !ended.into_iter().any(|end| (position..self.seen.moment).contains(&end))
    }
}
