//! Chains of kernels that pass their intermediates through memory.
//!
//! Such kernels are bound by memory, so fused they take the share of their time that is left of their bytes.
//! PyTorch's are slow where they broadcast or cast, so compiled they take no more than those bytes need.

use super::sample::{GpuSample, is_kernel};
use super::{FusionScope, GpuSign, SHORTEST_KERNEL, WorkTally};
use gpumemtrace_capture::StackId;
use gpumemtrace_model::{GpuActivity, Work};
use gpumemtrace_trace::frameworks::kernel_names::{KernelClass, is_slow_channels_first};
use gpumemtrace_trace::frameworks::{self, torch};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A kernel of the program's own that uses this share of the bandwidth only streams through its blocks.
const STREAMING_SHARE: f64 = 0.3;
const LONGEST_OWN_CHAIN: usize = 64;
/// A model makes about this many launches for each one in its chains.
const LAUNCHES_PER_LINK: f64 = 1.5;

/// What one change would fuse.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum FusionUnit {
    /// By the outermost module.
    Model(u64),
    /// By its file and name.
    Function(Option<Arc<str>>, Option<Arc<str>>),
    Optimizer,
    /// It is compiled with its forward pass.
    Backward,
    /// By the first launch of a chain.
    Own(StackId),
}

struct ChainLink<'a> {
    kernel: &'a GpuActivity,
    call: usize,
    stack: StackId,
}

#[derive(Default)]
struct FusionTally {
    work: WorkTally,
    fused_bytes: u64,
}

/// `gaps` is the idle time between launches that came too slowly.
pub(super) fn find(sample: &GpuSample, gaps: u64) -> Vec<(GpuSign, WorkTally)> {
    let mut tallies = BTreeMap::<FusionUnit, FusionTally>::new();
    let mut known = FxHashMap::default();
    for (unit, chain) in chains(sample) {
        tallies.entry(unit.clone()).or_default().add(sample, &chain, &unit, &mut known);
    }
    let backward = tallies.remove(&FusionUnit::Backward).unwrap_or_default();
    let is_forward =
        |unit: &FusionUnit| matches!(unit, FusionUnit::Model(_) | FusionUnit::Function(..));
    let forward: u64 = tallies.iter().filter(|it| is_forward(it.0)).map(|it| it.1.work.saved).sum();
    let launches = sample.kernels().count().max(1) as f64;
    let finding = |(unit, mut tally): (FusionUnit, FusionTally)| {
        if is_forward(&unit) {
            tally.take_share(&backward, tally.work.saved as f64 / forward.max(1) as f64);
        }
        // A compiled model also makes the launches between its chains sooner.
        if let FusionUnit::Model(_) = unit {
            let share = (LAUNCHES_PER_LINK * tally.work.count as f64 / launches).min(1.0);
            tally.work.saved = tally.work.saved.saturating_add((gaps as f64 * share) as u64);
        }
        let scope = match unit {
            FusionUnit::Model(_) => FusionScope::Model,
            FusionUnit::Optimizer => FusionScope::Optimizer,
            FusionUnit::Own(_) => FusionScope::OwnKernels,
            _ => FusionScope::Function,
        };
        (GpuSign::Unfused { fused_bytes: tally.fused_bytes, scope }, tally.work)
    };
    tallies.into_iter().map(finding).collect()
}

/// Runs of kernels that could be fused, with nothing between them.
fn chains<'a>(sample: &GpuSample<'a>) -> Vec<(FusionUnit, Vec<ChainLink<'a>>)> {
    let mut activities = sample.activities.clone();
    activities.sort_by_key(|it| it.call);
    let mut chains: Vec<(FusionUnit, Vec<ChainLink>)> = Vec::new();
    let (mut units, mut is_open) = (FxHashMap::default(), false);
    for kernel in activities {
        let stack = sample.stretch.stack_of(kernel);
        let is_torch = kernel.name.class == KernelClass::Streaming;
        let unit =
            units.entry((stack, is_torch)).or_insert_with(|| unit_of(sample, stack, is_torch));
        let unit = unit.as_ref().filter(|_| can_fuse(sample, kernel));
        let Some((unit, call)) = unit.zip(kernel.call) else {
            is_open = false;
            continue;
        };
        let link = ChainLink { kernel, call, stack };
        let goes_on = |(open, chain): &&mut (FusionUnit, Vec<ChainLink>)| match (open, unit) {
            _ if chain[0].kernel.stream != kernel.stream => false,
            _ if sample.step_of(chain[0].call) != sample.step_of(call) => false,
            (FusionUnit::Own(_), FusionUnit::Own(_)) => continues_own(sample, chain, &link),
            (open, unit) => open == unit,
        };
        match chains.last_mut().filter(|_| is_open).filter(goes_on) {
            Some((_, chain)) => chain.push(link),
            None => chains.push((unit.clone(), vec![link])),
        }
        is_open = true;
    }
    chains.retain(|(_, chain)| chain.len() > 1);
    chains
}

fn can_fuse(sample: &GpuSample, kernel: &GpuActivity) -> bool {
    let streams = || {
        let bytes = sample.estimated_bytes(kernel);
        bytes.and_then(|it| sample.bandwidth_share(it, kernel.duration)) >= Some(STREAMING_SHARE)
    };
    match kernel.name.class {
        _ if !is_kernel(kernel) || kernel.is_in_graph => false,
        KernelClass::Streaming => true,
        KernelClass::Own => !kernel.uses_shared_memory && streams(),
        _ => false,
    }
}

fn unit_of(sample: &GpuSample, stack: StackId, is_torch: bool) -> Option<FusionUnit> {
    let (model, facts) = (sample.model, sample.model.facts());
    if !is_torch {
        let library = model.sites().library(stack);
        let library = library.as_deref().and_then(frameworks::named).map(|it| it.name);
        let is_open = library.is_none_or(|it| ["CuPy", "Numba"].contains(&it));
        let is_python = library == Some(torch::NAME) || model.uses_pytorch();
        return (is_open && !is_python).then_some(FusionUnit::Own(stack));
    }
    Some(match (facts.work(stack), facts.modules_of(stack).first()) {
        (Work::Optimizer, _) => FusionUnit::Optimizer,
        (Work::Backward, _) => FusionUnit::Backward,
        (Work::Model, _) => return None,
        (_, Some(module)) => FusionUnit::Model(module.address),
        (_, None) => {
            let line = model.sites().origin(stack, true).line.clone()?;
            FusionUnit::Function(line.file, line.function)
        }
    })
}

/// It takes a block from the kernel before. Two kernels with the same blocks take turns to update
/// them, as a solver's do, and a kernel that comes again begins the next turn of a loop.
fn continues_own(sample: &GpuSample, chain: &[ChainLink], next: &ChainLink) -> bool {
    let blocks =
        |link: &ChainLink| FxHashSet::from_iter(sample.passes(link.kernel).map(|it| it.0.serial));
    let (before, after) = (blocks(&chain[chain.len() - 1]), blocks(next));
    chain.len() < LONGEST_OWN_CHAIN
        && chain
            .iter()
            .all(|it| it.stack != next.stack || it.kernel.name.symbol != next.kernel.name.symbol)
        && !before.is_disjoint(&after)
        && before != after
}

/// A block as one chain uses it.
#[derive(Default)]
struct ChainBlock {
    bytes: u64,
    passes: u64,
    users: usize,
    first_user: StackId,
}

impl FusionTally {
    /// `known` has, for the first stack of a chain and a block, whether only such chains use it.
    fn add(
        &mut self,
        sample: &GpuSample,
        chain: &[ChainLink],
        unit: &FusionUnit,
        known: &mut FxHashMap<(StackId, u64), bool>,
    ) {
        let (stretch, first) = (sample.stretch, chain[0].call);
        let is_own = matches!(unit, FusionUnit::Own(_));
        let mut blocks = BTreeMap::<u64, ChainBlock>::new();
        for link in chain {
            for (used, passes) in sample.passes(link.kernel) {
                let new = ChainBlock { first_user: link.stack, ..ChainBlock::default() };
                let block = blocks.entry(used.serial).or_insert(new);
                (block.bytes, block.passes) =
                    (block.bytes.max(used.bytes), block.passes.max(passes));
                block.users += 1;
            }
        }
        // A block's serial is the position of its allocation.
        let began = first.checked_sub(1).map_or(0, |before| stretch.calls[before].position);
        let (mut fused_bytes, mut earliest) = (0u64, None);
        for (&serial, block) in &blocks {
            let (life, is_new) = (&stretch.blocks[&serial], serial >= began);
            let is_in_chain =
                |&user: &usize| chain.iter().any(|it| it.stack == stretch.calls[user].stack);
            let is_intermediate = match is_own {
                _ if block.users < 2 => false,
                true => *known
                    .entry((chain[0].stack, serial))
                    .or_insert_with(|| life.users.iter().all(is_in_chain)),
                false => is_new && life.is_freed && life.users.len() == block.users,
            };
            if is_intermediate {
                let found = (life.users[0], block.first_user);
                earliest = Some(earliest.map_or(found, |it: (usize, StackId)| it.min(found)));
            } else {
                fused_bytes =
                    fused_bytes.saturating_add(block.bytes * if is_new { 1 } else { block.passes });
            }
        }
        // The compiler replaces such a norm, even if all that its chain writes is kept.
        let norm = chain.iter().find(|it| is_slow_channels_first(&it.kernel.name.symbol));
        let Some(stack) = earliest.map(|it| it.1).or(norm.map(|it| it.stack)) else { return };
        let bytes =
            chain.iter().map(|it| sample.argument_bytes(it.kernel)).fold(0, u64::saturating_add);
        let time: u64 = chain.iter().map(|it| it.kernel.duration).sum();
        let mut left = (fused_bytes as f64 / bytes as f64).max(1.0 / chain.len() as f64);
        // An optimizer's arguments do not show which of its blocks are both read and written.
        if !is_own && *unit != FusionUnit::Optimizer && sample.chip.bytes_per_second > 0 {
            let compiled = sample.time_to_move(fused_bytes as f64).max(SHORTEST_KERNEL as f64);
            left = left.min(compiled / time as f64);
        }
        let saved = (time as f64 * (1.0 - left)) as u64;
        chain.iter().for_each(|it| self.work.add(it.kernel, sample.argument_bytes(it.kernel)));
        self.work.blame(stack, saved);
        self.work.saved += saved;
        self.fused_bytes = self.fused_bytes.saturating_add(fused_bytes);
    }

    fn take_share(&mut self, other: &Self, share: f64) {
        let add =
            |sum: &mut u64, more: u64| *sum = sum.saturating_add((more as f64 * share) as u64);
        add(&mut self.work.count, other.work.count);
        add(&mut self.work.bytes, other.work.bytes);
        add(&mut self.work.time, other.work.time);
        add(&mut self.work.saved, other.work.saved);
        add(&mut self.fused_bytes, other.fused_bytes);
    }
}
