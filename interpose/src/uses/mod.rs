//! `GPUMEMTRACE_USES`: which addresses the program's launches, fills and graphs point to.
//!
//! Every launch is looked at, so a block that is used rarely is never missed. What is sampled is
//! the time: an address is recorded once in each *period* of launches.

mod graphs;
mod kernels;
mod tables;

use crate::abi::{Handle, SUCCESS, Status};
use crate::arguments::KernelLaunch;
use crate::session::Session;
use crate::settings;
use crate::trace::LiveTrace;
use gpumemtrace_capture::{Definition, Op, Space, StackId};
use graphs::GraphUses;
use kernels::KernelTable;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

/// A period is this share of the launches so far, within the bounds below.
const PERIOD_DIVISOR: u64 = 16;
const SHORTEST_PERIOD: u64 = 4;
const LONGEST_PERIOD: u64 = 1 << 14;
/// A period with more new addresses than this is given up, so that the trace stays small.
const MOST_USES_IN_PERIOD: u64 = 1 << 17;
/// No allocator puts two blocks within this many bytes.
const GRAIN: u64 = 256;
const RECENT_BITS: u32 = 14;
/// Device memory is known in regions of 32 MiB, of which these many bits tell apart 2 TiB.
const REGION_SHIFT: u32 = 25;
const REGION_WORDS: usize = 1 << 10;

static WATCHER: AtomicPtr<UseWatcher> = AtomicPtr::new(null_mut());

#[derive(Clone, Copy, PartialEq)]
enum UseMode {
    Sampled,
    All,
    Off,
}

pub struct UseWatcher {
    session: &'static Session,
    trace: &'static LiveTrace,
    mode: UseMode,
    kernels: KernelTable,
    graphs: GraphUses,
    /// Together they rule out nearly every argument that is no device pointer.
    bounds: [AtomicU64; 2],
    regions: Box<[AtomicU64]>,
    /// Addresses that this period has recorded, each mixed with the period's number.
    recent: Box<[AtomicU64]>,
    period: AtomicU64,
    /// Those that pointed into device memory. Threads may lose a few of each other's.
    launches: AtomicU64,
    period_end: AtomicU64,
    uses_in_period: AtomicU64,
    is_blind: AtomicBool,
    said_driver_is_old: AtomicBool,
}

pub fn start(session: &'static Session) {
    let modes = [("sampled", UseMode::Sampled), ("all", UseMode::All), ("off", UseMode::Off)];
    let mode = settings::choice("GPUMEMTRACE_USES", &modes);
    let zeroes = |count| (0..count).map(|_| AtomicU64::new(0)).collect();
    let watcher = session.trace.map(|trace| UseWatcher {
        session,
        trace,
        mode,
        kernels: KernelTable::default(),
        graphs: GraphUses::default(),
        bounds: [u64::MAX.into(), 0.into()],
        regions: zeroes(REGION_WORDS),
        recent: zeroes(1 << RECENT_BITS),
        period: 1.into(),
        launches: 0.into(),
        period_end: 1.into(),
        uses_in_period: 0.into(),
        is_blind: false.into(),
        said_driver_is_old: false.into(),
    });
    WATCHER.store(watcher.map_or(null_mut(), |watcher| Box::into_raw(Box::new(watcher))), Release);
}

pub fn abandon_after_fork() {
    WATCHER.store(null_mut(), Relaxed);
}

/// `None` if nothing is recorded. Kernels are listed even with uses off.
#[inline]
pub fn watcher() -> Option<&'static UseWatcher> {
    // SAFETY: a stored value is never freed.
    unsafe { WATCHER.load(Acquire).as_ref() }
}

/// Runs `work` if uses are on and a call succeeded, and returns that call's status.
#[inline]
pub fn after(status: Status, work: impl FnOnce(&'static UseWatcher)) -> Status {
    if let Some(watcher) =
        watcher().filter(|watcher| status == SUCCESS && watcher.mode != UseMode::Off)
    {
        work(watcher);
    }
    status
}

impl UseWatcher {
    /// Notes addresses that the program has been given.
    pub fn add_memory(&self, address: u64, size: u64) {
        let end = address.saturating_add(size);
        if address < self.bounds[0].load(Relaxed) || end > self.bounds[1].load(Relaxed) {
            self.bounds[0].fetch_min(address, Relaxed);
            self.bounds[1].fetch_max(end, Relaxed);
        }
        for region in (address >> REGION_SHIFT..=end >> REGION_SHIFT).take(64 * REGION_WORDS) {
            let (word, bit) = self.region_bit(region);
            if word.load(Relaxed) & bit == 0 {
                word.fetch_or(bit, Relaxed);
            }
        }
    }

    #[inline]
    fn region_bit(&self, region: u64) -> (&AtomicU64, u64) {
        (&self.regions[(region / 64) as usize % REGION_WORDS], 1 << (region % 64))
    }

    /// A test for whether a word could point into device memory.
    #[inline]
    fn pointer_test(&self) -> impl Fn(u64) -> bool {
        let known = self.bounds[0].load(Relaxed)..self.bounds[1].load(Relaxed);
        move |word| {
            known.contains(&word) && {
                let (bits, bit) = self.region_bit(word >> REGION_SHIFT);
                bits.load(Relaxed) & bit != 0
            }
        }
    }

    /// Whether [`Self::launched`] would have nothing to ask about this kernel.
    #[inline]
    pub fn knows(&self, kernel: Handle) -> bool {
        self.kernels.cached(kernel).is_some()
    }

    /// A launch that succeeded. `stack` is asked for only if the kernel is new.
    #[inline]
    pub fn launched(
        &self,
        launch: KernelLaunch,
        is_captured: bool,
        stack: impl FnOnce() -> StackId,
    ) {
        let kernel = self.kernels.find(launch.kernel(), launch.shape, stack, self.trace);
        if let Some(kernel) = kernel.filter(|_| !is_captured) {
            kernel.count(1);
        }
        let (is_pointer, mut pointers) = (self.pointer_test(), 0);
        match kernel.and_then(|kernel| kernel.parameters()) {
            _ if self.mode == UseMode::Off => pointers = 1,
            Some(parameters) => {
                let mut captured = Vec::new();
                let visit = |word| match is_pointer(word) {
                    true if is_captured => captured.push(word),
                    true => {
                        pointers += 1;
                        self.note_use(word);
                    }
                    false => {}
                };
                // SAFETY: the table has them under this kernel's handle, and forgets it when it is unloaded.
                unsafe { launch.for_each_word(parameters, visit) };
                if is_captured {
                    self.graphs.capture(captured, kernel);
                }
            }
            None => {
                if kernel.is_some() && !self.said_driver_is_old.swap(true, Relaxed) {
                    let text = "which memory kernels use cannot be seen with a driver from before CUDA 12.4";
                    self.trace.define(&Definition::Notice(text.to_owned()));
                }
                if is_captured {
                    self.graphs.edit();
                }
                return self.launched_unseen();
            }
        }
        if pointers > 0 {
            self.advance(1);
        }
    }

    /// A launch whose arguments cannot be read.
    pub fn launched_unseen(&self) {
        self.is_blind.store(true, Relaxed);
        self.advance(1);
    }

    /// Work other than a launch points here. While a capture is open it may be going into a graph.
    pub fn touch(&self, address: u64) {
        if self.session.captures.any() {
            self.graphs.capture(vec![address], None);
        }
        self.note_use(address);
    }

    /// Other processes, devices or objects can reach this memory from now on.
    pub fn expose(&self, space: Space, address: u64, size: u64) {
        self.trace.note(0, Op::Reachable { space, address, size });
    }

    #[inline]
    fn note_use(&self, address: u64) {
        if self.mode == UseMode::All || (self.is_new(address / GRAIN) && self.has_budget()) {
            self.trace.note(0, Op::Use { address });
        }
    }

    /// Whether this period meets the key for the first time. A collision only repeats an event.
    #[inline]
    fn is_new(&self, key: u64) -> bool {
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (slot, tag) =
            (&self.recent[(hash >> (64 - RECENT_BITS)) as usize], hash ^ self.period.load(Relaxed));
        let is_new = slot.load(Relaxed) != tag;
        if is_new {
            slot.store(tag, Relaxed);
        }
        is_new
    }

    fn has_budget(&self) -> bool {
        let has_budget = self.uses_in_period.fetch_add(1, Relaxed) < MOST_USES_IN_PERIOD;
        if !has_budget {
            self.is_blind.store(true, Relaxed);
        }
        has_budget
    }

    #[inline]
    fn advance(&self, launches: u64) {
        let launches = self.launches.load(Relaxed) + launches;
        self.launches.store(launches, Relaxed);
        if launches >= self.period_end.load(Relaxed) {
            self.end_period();
        }
    }

    /// Also at a failure and at exit, so that the trace has the launches up to there. It takes no lock.
    #[cold]
    pub fn end_period(&self) {
        let launches = self.launches.load(Relaxed);
        let length = (launches / PERIOD_DIVISOR).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self.period_end.store(launches + length, Relaxed);
        self.kernels.record_counts(self.trace);
        if self.mode != UseMode::Off && launches > 0 {
            let (is_blind, has_every_use) =
                (self.is_blind.swap(false, Relaxed), self.mode == UseMode::All);
            self.trace.note(0, Op::Watched { is_blind, has_every_use, launches });
            self.uses_in_period.store(0, Relaxed);
            self.period.fetch_add(1, Relaxed);
        }
    }

    /// The driver gives an unloaded module's handles to the next.
    pub fn forget_kernel_handles(&self) {
        self.kernels.forget_handles();
    }
}
