//! The memory model, which reports, exports and the viewer share.
//!
//! [`Job::open`] reads each trace once, in parallel, into a [`Model`]. That keeps a bounded
//! timeline, checkpoints and what the analyses found; the rest it finds by replay from a
//! checkpoint. A *position* is a number of events; a time is in nanoseconds since the trace began.
//!
//! | for | see |
//! |---|---|
//! | memory over time | [`Model::timeline`], [`Model::timeline_of`], [`Model::layers`] |
//! | one moment | [`Model::snapshot`], with its [`Card`] and [`DeviceMemory::fragmentation`] |
//! | what the memory is | [`Model::anatomy`] |
//! | events, and playing on | [`Model::cursor`] |
//! | blocks by line or call path | [`Sites::group`], [`Sites::call_tree`], [`difference`] |
//! | failures | [`Model::failures`] |
//! | steps, passes and kinds of tensor | [`Model::facts`] |
//! | named phases and marks | [`Model::phases`] |
//! | physical GPUs | [`Job::gpus`] |

#![forbid(unsafe_code)]

mod allocators;
mod anatomy;
mod call_tree;
mod calls;
mod card;
mod difference;
mod fragmentation;
mod gpu_stretch;
mod inventory;
mod job;
mod kernels;
mod layers;
mod loans;
mod neighbours;
mod phase_usage;
mod record;
pub mod site;
mod site_keepers;
mod slack;
mod snapshot;
mod spills;
mod step_size;

pub use anatomy::{Anatomy, ModuleShare, Place, Portion};
pub use call_tree::{CallNode, CallTree, TreeShape};
pub use card::{Card, IdleCache, Share};
pub use difference::{Change, Comparison, PartChange, difference};
pub use fragmentation::{Fragmentation, Pin};
pub use gpu_stretch::{BlockUse, GpuActivity, GpuStretch};
pub use gpumemtrace_facts::{
    self as facts, ForwardLine, ModulePath, Operator, TensorKind, Window, Work, looks,
};
pub use gpumemtrace_index::calls::{ContextRecord, Tallied, Tally};
pub use gpumemtrace_index::cursor::{Cursor, Moment, State};
pub use gpumemtrace_index::failures::{Failure, FailureOutcome};
pub use gpumemtrace_index::gauges::HostSample;
pub use gpumemtrace_index::pool_use::PoolUse;
pub use gpumemtrace_index::progress::Progress;
pub use gpumemtrace_index::timeline::{Column, Span, Timeline};
pub use inventory::Inventory;
pub use job::{Gpu, Job, Tenant, in_parallel};
pub use kernels::{Kernel, OccupancyLimit};
pub use layers::{Grouping, Layer};
pub use neighbours::Neighbour;
pub use phase_usage::PhaseUsage;
pub use record::Record;
pub use site::{Origin, Site, Sites, frame_name};
pub use site_keepers::SiteKeepers;
pub use slack::PeakSlack;
pub use snapshot::{DeviceMemory, Hole, Owner, Segment, Snapshot};
pub use spills::SpillCost;
pub use step_size::{SizeChange, StepSize};

use gpumemtrace_capture::definition::Process;
use gpumemtrace_capture::index::phases::Phases;
use gpumemtrace_capture::ledger::Ledger;
use gpumemtrace_capture::{AllocatorId, Dictionary, StackId, ThreadId};
use gpumemtrace_facts::Facts;
use gpumemtrace_index::Index;
use gpumemtrace_trace::symbols::Symbols;
use gpumemtrace_trace::{Ended, LazyMap, Trace, total};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

/// What all the models of a job may keep for seeking.
const BUDGET_BYTES: usize = 256 << 20;

/// One process, read to its end.
pub struct Model {
    trace: Arc<Trace>,
    facts: Arc<Facts>,
    sites: Sites,
    pub index: Arc<Index>,
    /// The process went on as another program, in another trace.
    was_replaced: bool,
    parent_went_on: bool,
    /// By the index of a failure.
    neighbours: BTreeMap<usize, Vec<Neighbour>>,
    anatomy_at_peak: OnceLock<Anatomy>,
    step_sizes: LazyMap<u64, Option<StepSize>>,
    timeline: OnceLock<Timeline>,
    main_allocator: OnceLock<AllocatorId>,
    peak_slack: OnceLock<PeakSlack>,
    keepers_of_stacks: OnceLock<FxHashMap<StackId, String>>,
}

impl Model {
    /// Reads the trace once. `None` if that was cancelled.
    pub fn build(trace: Trace, progress: &Progress) -> Option<Self> {
        Self::build_within(trace, None, BUDGET_BYTES, progress)
    }

    fn build_within(
        trace: Trace,
        earlier: Option<&Self>,
        budget: usize,
        progress: &Progress,
    ) -> Option<Self> {
        let earlier = earlier.filter(|it| trace.continues(&it.trace)).map(|it| &*it.index);
        let symbols = Arc::new(Symbols::new(trace.dictionary().clone()));
        let index = Arc::new(Index::build(&trace, &symbols, earlier, budget, progress)?);
        let trace = Arc::new(trace);
        let facts = Arc::new(Facts::new(trace.clone(), index.clone(), symbols.clone()));
        Some(Self {
            sites: Sites::new(symbols, facts.clone()),
            facts,
            trace,
            index,
            was_replaced: false,
            parent_went_on: false,
            neighbours: BTreeMap::new(),
            anatomy_at_peak: OnceLock::new(),
            step_sizes: LazyMap::default(),
            timeline: OnceLock::new(),
            main_allocator: OnceLock::new(),
            peak_slack: OnceLock::new(),
            keepers_of_stacks: OnceLock::new(),
        })
    }

    /// Works out on all cores what is asked of every stack that holds memory.
    pub fn study_stacks(&self) {
        const STACKS_FOR_A_THREAD: usize = 2048;
        let parts = Vec::from_iter(self.index.holdings.holders().chunks(STACKS_FOR_A_THREAD));
        in_parallel(&parts, |holders| {
            for holder in *holders {
                self.facts.work_of_holding(holder);
                self.sites.origin(holder.key.stack, holder.is_tensor());
                if holder.is_tensor() {
                    self.facts.stack(holder.key.stack);
                    self.symbols().place(holder.key.stack);
                }
            }
        });
    }

    /// Whether advice may name options of `run`. Whoever starts late, as in a hosted notebook, has none.
    pub fn can_use_run(&self) -> bool {
        self.trace.dictionary().late_start.is_none()
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub fn dictionary(&self) -> &Dictionary {
        self.trace.dictionary()
    }

    pub fn process(&self) -> &Process {
        &self.trace.dictionary().process
    }

    /// `train.py (rank 3, pid 4711)`, or a snapshot's file name.
    pub fn name(&self) -> String {
        let process = self.process();
        let script = process.arguments.iter().find(|word| word.ends_with(".py"));
        let script = script.filter(|_| process.program.starts_with("python"));
        let name = script.and_then(|path| path.rsplit('/').next()).unwrap_or(&process.program);
        match (&process.imported_from, process.rank) {
            (Some(_), _) => name.to_owned(),
            (None, Some(rank)) => format!("{name} (rank {rank}, pid {})", process.pid),
            (None, None) => format!("{name} (pid {})", process.pid),
        }
    }

    /// As [`Trace::ended`], except that an `exec` is no abrupt end.
    pub fn ended(&self) -> Ended {
        if self.was_replaced { Ended::Exit } else { self.trace.ended() }
    }

    /// Whether its parent's trace is in the job, and shows that one exiting with 0 after it.
    pub fn parent_went_on(&self) -> bool {
        self.parent_went_on
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn sites(&self) -> &Sites {
        &self.sites
    }

    pub fn symbols(&self) -> &Symbols {
        self.sites.symbols()
    }

    /// The ledger after the last event, with the run's totals and its peak.
    pub fn ledger(&self) -> &Ledger {
        &self.index.end.ledger
    }

    /// The ordinals of the devices that the process used.
    pub fn devices(&self) -> &[u8] {
        &self.index.devices
    }

    /// The size of one device, or of all that the process used, if it is known.
    pub fn capacity(&self, device: Option<u8>) -> Option<u64> {
        let size = |device: &u8| {
            let sampled = self.index.end.gauges.device(*device).and_then(|gauge| gauge.sample);
            let named = self.trace.dictionary().devices.get(device).map(|it| it.total_bytes);
            sampled.map(|sample| sample.total).into_iter().chain(named).find(|&total| total > 0)
        };
        let chosen =
            self.index.devices.iter().filter(|it| device.is_none_or(|device| device == **it));
        Some(total(chosen.map(size).collect::<Option<Vec<u64>>>()?)).filter(|&bytes| bytes > 0)
    }

    /// A cursor at `moment`, or at the nearest one that the trace has.
    pub fn cursor(&self, moment: Moment) -> Cursor<'_> {
        self.facts.cursor(moment)
    }

    /// The whole run, or what the size cap has left of it: before that there is only
    /// [`Ledger::coarse_timeline`]. Its span is in events if the trace has no times.
    pub fn timeline(&self) -> &Timeline {
        self.timeline.get_or_init(|| self.whole_timeline())
    }

    pub fn phases(&self) -> &Phases {
        &self.index.phases
    }

    /// The phases that were open after `position` events, as in `epoch 3 > eval`.
    pub fn phase_at(&self, position: u64) -> Option<String> {
        self.index.phases.path_at(position, self.trace.dictionary())
    }

    /// When the most device memory was in use. For a program with none, the most managed memory.
    pub fn peak(&self) -> Moment {
        match self.ledger().peak() {
            peak if peak.bytes > 0 => Moment::Position(peak.position),
            _ => Moment::Position(self.index.calls.managed_peak),
        }
    }

    /// The moment at which to account for the cards, and what to call it: the peak, or else the
    /// moment at which the driver had taken the most for itself, if that is more.
    pub fn fullest_moment(&self) -> (Moment, &'static str) {
        let (position, own) = self.index.calls.overhead_peak;
        let at_peak = || self.cursor(self.peak()).gauges().own();
        if self.peak_was_dropped() {
            (Moment::Position(u64::MAX), "the end")
        } else if own > 0 && own - own / 8 > at_peak() {
            (Moment::Position(position), "its fullest")
        } else {
            (self.peak(), "the peak")
        }
    }

    pub fn thread_name(&self, thread: ThreadId) -> Option<&str> {
        let named = self.trace.dictionary().threads.get(&thread);
        named.map(|thread| thread.name.as_str()).filter(|name| !name.is_empty())
    }

    /// Whether the peak lies among the events that the size cap dropped.
    pub fn peak_was_dropped(&self) -> bool {
        self.ledger().peak().position < self.trace.positions().start
    }

    /// The most in use in each of up to `parts` equal stretches of the whole run, with what the
    /// size cap dropped.
    pub fn outline(&self, parts: usize) -> Vec<u64> {
        let buckets = self.ledger().coarse_timeline().buckets();
        let parts = parts.min(buckets.len());
        let edge = |part: usize| part * buckets.len() / parts;
        let highest = |part| buckets[edge(part)..edge(part + 1)].iter().map(|it| it.0).max();
        (0..parts).filter_map(highest).collect()
    }

    /// Who held the memory in use at the [peak](Self::peak), largest first.
    pub fn top_sites(&self) -> Vec<Site> {
        match self.ledger().peak().bytes {
            0 => self.managed_sites(),
            _ => self.sites.group(self.ledger().blocks_at_peak().filter(|it| it.is_in_use())),
        }
    }

    /// Who held managed memory when there was the most of it.
    pub fn managed_sites(&self) -> Vec<Site> {
        let cursor = self.cursor(Moment::Position(self.index.calls.managed_peak));
        self.sites.group(cursor.ledger().blocks().filter(|it| it.is_managed_in_use()))
    }

    /// The out-of-memory failures, in order. Of very many, the first and the latest.
    pub fn failures(&self) -> &[Failure] {
        &self.index.failures.failures
    }

    /// How many failures [`failures`](Self::failures) leaves out.
    pub fn omitted_failures(&self) -> u64 {
        self.index.failures.omitted
    }

    /// The index of the last failure that was not retried with success. A late episode of spilling
    /// gives way to an earlier one that was over twice as large.
    pub fn fatal_failure(&self) -> Option<usize> {
        let failed = self.failures().iter().enumerate().rev().filter(|(_, it)| !it.recovered);
        let episodes = failed.clone().map_while(|(at, it)| Some((at, it.spill()?.most_bytes)));
        let most = episodes.clone().map(|(_, bytes)| bytes).max().unwrap_or(0);
        let large = episodes.filter(|&(_, bytes)| bytes >= most / 2).map(|(at, _)| at);
        large.chain(failed.map(|(at, _)| at)).next()
    }

    /// That failure.
    pub fn fatal(&self) -> Option<&Failure> {
        self.fatal_failure().map(|index| &self.failures()[index])
    }

    /// The device to look at first: the one that ran out, or else the one that held the most.
    pub fn main_device(&self) -> u8 {
        let failed = self.fatal().map(|failure| failure.event.device);
        let devices = self.devices().iter().copied().rev();
        failed.or_else(|| devices.max_by_key(|&device| self.most_held(device))).unwrap_or(0)
    }

    /// The last measurement of the host's memory.
    pub fn host_memory(&self) -> Option<HostSample> {
        self.index.end.gauges.host
    }

    /// As of the pool's last sample. Empty if the pool was off, or served nothing.
    pub fn pool_use(&self) -> Vec<PoolUse> {
        self.index.end.gauges.pools.latest().filter(|it| it.allocations > 0).collect()
    }

    pub fn most_held(&self, device: u8) -> u64 {
        self.index.end.gauges.device(device).map_or(0, |gauge| gauge.most_held)
    }
}

impl AsRef<Dictionary> for Model {
    fn as_ref(&self) -> &Dictionary {
        self.trace().dictionary()
    }
}
