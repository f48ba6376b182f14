//! Where the GPU's time and bandwidth go, from what `--kernels` timed. docs/gpu-time.md has the rules.

mod access;
mod fusion;
mod idle;
mod libraries;
mod sample;
pub(crate) mod sign;
mod sites;

pub use idle::IdleTime;
pub use sign::{FusionScope, GpuSign, IdleCause, SampledSaving};
pub use sites::{Bound, ByteSource, TimeSite};

use crate::transfers::{Finding, FindingKind, Saving, SavingBasis, WasteSign};
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::gpu::ChipSpeeds;
use gpumemtrace_model::{GpuActivity, Model, Work};
use sample::GpuSample;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A finding must save this share of the sample's time.
const LEAST_SAVING: f64 = 0.03;
/// The share of the card's bandwidth that a good kernel reaches.
const REACHABLE: f64 = 0.85;
/// A shorter kernel spends most of its nanoseconds in starting and ending.
const SHORTEST_KERNEL: u64 = 8_000;
const MOST_KERNELS_NAMED: usize = 8;

/// Of the sample, on the GPU that worked most. Times are in nanoseconds.
#[derive(Clone)]
pub struct GpuTime {
    pub chip: ChipSpeeds,
    /// The whole steps that the sample has, if the program has steps.
    pub steps: Option<u64>,
    pub launches: u64,
    pub busy: u64,
    pub idle: u64,
    /// The time of copies over a link, and the part of it in which a kernel ran too.
    pub copying: u64,
    pub overlapped: u64,
    /// The longest first, as are the rest.
    pub sites: Vec<TimeSite>,
    /// The sum of each line's sites.
    pub lines: Vec<TimeSite>,
    pub waits: Vec<IdleTime>,
    pub findings: Vec<Finding>,
}

/// Some of the sample's work, and what a change would save of it.
#[derive(Default)]
struct WorkTally {
    count: u64,
    bytes: u64,
    time: u64,
    saved: u64,
    /// How much to blame each.
    stacks: BTreeMap<StackId, u64>,
    kernels: BTreeMap<String, u64>,
}

impl WorkTally {
    fn add(&mut self, activity: &GpuActivity, bytes: u64) {
        self.count += 1;
        self.time += activity.duration;
        self.bytes = self.bytes.saturating_add(bytes);
        match self.kernels.get_mut(&activity.name.short) {
            Some(time) => *time += activity.duration,
            None => _ = self.kernels.insert(activity.name.short.clone(), activity.duration),
        }
    }

    fn blame(&mut self, stack: StackId, weight: u64) {
        *self.stacks.entry(stack).or_default() += weight;
    }

    /// The heaviest stack of the heaviest line. A forward pass says more than its backward pass.
    fn stack(&self, model: &Model) -> StackId {
        let mut lines = BTreeMap::new();
        for (&stack, &weight) in &self.stacks {
            let (sum, heaviest) =
                lines.entry(model.sites().origin(stack, true)).or_insert((0, (weight, stack)));
            (*sum, *heaviest) = (*sum + weight, (weight, stack).max(*heaviest));
        }
        let is_forward = |stack| model.facts().work(stack) != Work::Backward;
        let heaviest =
            lines.into_values().max_by_key(|&(sum, (_, stack))| (is_forward(stack), sum));
        heaviest.map_or(StackId::NONE, |(_, (_, stack))| stack)
    }

    /// The longest first.
    fn kernels(&self) -> Vec<String> {
        let mut kernels = Vec::from_iter(&self.kernels);
        kernels.sort_by_key(|it| Reverse(it.1));
        kernels.into_iter().take(MOST_KERNELS_NAMED).map(|it| it.0.clone()).collect()
    }
}

impl GpuSign {
    fn kind(self) -> FindingKind {
        match self {
            Self::Unfused { .. } => FindingKind::Unfused,
            Self::Float32 { .. } | Self::Unaligned { .. } => FindingKind::NoTensorCores,
            Self::Layout => FindingKind::Layout,
            Self::Idle(_) => FindingKind::GpuIdle,
            Self::Uncoalesced { .. } => FindingKind::Uncoalesced,
            Self::BankConflicts { .. } => FindingKind::BankConflicts,
            Self::Untiled { .. } => FindingKind::Untiled,
        }
    }
}

impl GpuTime {
    /// `None` if nothing was timed.
    pub fn new(model: &Model) -> Option<Self> {
        let worked = |activities: &[GpuActivity]| {
            activities.iter().filter(|it| sample::is_kernel(it)).map(|it| it.duration).sum::<u64>()
        };
        let stretch = model.gpu_stretches().max_by_key(|it| worked(&it.activities))?;
        let sample = GpuSample::new(model, &stretch)?;
        let (busy, waits) = idle::find(&sample);
        let (copying, overlapped) = idle::overlap(&sample);
        let (sites, lines) = sites::find(&sample);
        let mut time = Self {
            chip: sample.chip,
            steps: Some(sample.steps.len() as u64).filter(|&it| it > 0),
            launches: sample.kernels().count() as u64,
            busy,
            idle: waits.iter().map(|it| it.time).fold(0, u64::saturating_add),
            copying,
            overlapped,
            sites,
            lines,
            waits,
            findings: Vec::new(),
        };
        let whole = time.whole() as f64;
        let gaps = time.waits.iter().find(|it| it.cause == IdleCause::Launches);
        let mut found = fusion::find(&sample, gaps.map_or(0, |it| it.time));
        found.extend(libraries::find(&sample));
        found.retain(|(_, it)| it.saved as f64 >= LEAST_SAVING * whole);
        found.extend(idle::findings(&time.waits, whole));
        // The counters show a fault even where mending it would gain little.
        let counted = access::find(&sample).into_iter();
        found.extend(counted.filter(|(_, it)| it.time as f64 >= LEAST_SAVING * busy as f64));
        let launches = model.kernels().iter().map(|it| it.launches).fold(0, u64::saturating_add);
        time.findings = found.iter().map(|it| time.finding(model, launches, it)).collect();
        time.findings.sort_by_key(Finding::rank);
        Some(time)
    }

    /// The sample's time, without its warm-up.
    pub fn whole(&self) -> u64 {
        self.busy.saturating_add(self.idle).max(1)
    }

    /// The sample stands for as much of the run as has the same mix of `launches`.
    fn finding(&self, model: &Model, launches: u64, found: &(GpuSign, WorkTally)) -> Finding {
        let (sign, tally @ WorkTally { count, bytes, time, saved, .. }) = found;
        let samples = launches as f64 / self.launches.max(1) as f64;
        let samples = samples.min(model.trace().end_time() as f64 / self.whole() as f64).max(1.0);
        let sampled =
            SampledSaving { time: *time, saved: *saved, whole: self.whole(), steps: self.steps };
        let stack = tally.stack(model);
        Finding {
            kind: sign.kind(),
            origin: model.sites().origin(stack, true),
            stack,
            count: *count,
            bytes: *bytes,
            route: None,
            kernels: tally.kernels(),
            sign: WasteSign::Gpu(*sign, sampled),
            saving: Some(Saving {
                nanoseconds: (*saved as f64 * samples) as u64,
                basis: SavingBasis::Gpu(*sign),
            }),
        }
    }
}
