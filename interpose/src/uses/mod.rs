//! `GPUMEMTRACE_USES`: which addresses the program's launches, fills and graphs point to.
//!
//! Every launch is looked at, so a block that is used rarely is never missed. What is sampled is
//! the time: an address is recorded once in each *period* of launches.

mod graphs;
mod kernels;
mod pointers;
mod repeats;
mod tables;

use crate::abi::{Handle, SUCCESS, Status};
use crate::arguments::{ArgList, KernelLaunch};
use crate::session::Session;
use crate::settings;
use crate::trace::LiveTrace;
use gpumemtrace_capture::{Definition, Op, Space, StackId};
use graphs::GraphUses;
use kernels::{KernelTable, KnownKernel};
use repeats::LaunchRepeats;
use std::fmt::Debug;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

/// A period is this share of the launches so far, within the bounds below.
const PERIOD_DIVISOR: u64 = 16;
const SHORTEST_PERIOD: u64 = 4;
const LONGEST_PERIOD: u64 = 1 << 14;
/// A period with more new addresses than this is given up, so that the trace stays small.
const MOST_USES_IN_PERIOD: u64 = 1 << 17;
/// No allocator puts two blocks within this many bytes.
const GRAIN: u64 = 256;
const RECENT_BITS: u32 = 14;
const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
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

/// What each launch reads comes first, in two lines of the cache.
#[repr(C, align(128))]
pub struct UseWatcher {
    mode: UseMode,
    /// With `regions`, they rule out nearly every argument that is no device pointer.
    bounds: [AtomicU64; 2],
    regions: Box<[AtomicU64; REGION_WORDS]>,
    /// Addresses that this period has recorded, each mixed with the period's number.
    recent: Box<[AtomicU32; 1 << RECENT_BITS]>,
    period: AtomicU64,
    /// Those that pointed into device memory. Threads may lose a few of each other's.
    launches: AtomicU64,
    period_end: AtomicU64,
    repeats: LaunchRepeats,
    kernels: KernelTable,
    graphs: GraphUses,
    session: &'static Session,
    trace: &'static LiveTrace,
    uses_in_period: AtomicU64,
    is_blind: AtomicBool,
    said_driver_is_old: AtomicBool,
}

/// Made on the heap, since the program's thread may have a small stack.
fn zeroes<T: Default + Debug, const COUNT: usize>() -> Box<[T; COUNT]> {
    let all = Vec::from_iter(std::iter::repeat_with(T::default).take(COUNT));
    all.try_into().expect("it has that length")
}

pub fn start(session: &'static Session) {
    let modes = [("sampled", UseMode::Sampled), ("all", UseMode::All), ("off", UseMode::Off)];
    let mode = settings::choice("GPUMEMTRACE_USES", &modes);
    let watcher = session.trace.map(|trace| UseWatcher {
        session,
        trace,
        mode,
        repeats: LaunchRepeats::default(),
        kernels: KernelTable::default(),
        graphs: GraphUses::default(),
        bounds: [u64::MAX.into(), 0.into()],
        regions: zeroes(),
        recent: zeroes(),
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

/// [`KernelLaunch::words`], without asking the driver again, which takes longer than a launch.
pub fn words_of(launch: KernelLaunch) -> Option<Vec<u64>> {
    // Without a session, nothing tells the table of unloads.
    let watcher = crate::session::current().and(watcher());
    let known = watcher.and_then(|watcher| watcher.kernels.cached(launch.kernel()));
    let Some(parameters) = known.and_then(KnownKernel::parameters) else { return launch.words() };
    // SAFETY: they are this kernel's, as the table forgets a handle when it is unloaded.
    Some(unsafe { launch.arguments(parameters) }.flat_map(ArgList::iter).collect())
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

    #[inline(always)]
    fn is_in_known_region(&self, word: u64) -> bool {
        let (bits, bit) = self.region_bit(word >> REGION_SHIFT);
        bits.load(Relaxed) & bit != 0
    }

    /// The lowest address that the program has been given, and how far the others reach from it.
    #[inline(always)]
    fn known_span(&self) -> (u64, u64) {
        let lowest = self.bounds[0].load(Relaxed);
        (lowest, self.bounds[1].load(Relaxed).saturating_sub(lowest))
    }

    /// A test for whether a word could point into device memory.
    #[inline(always)]
    fn pointer_test(&self) -> impl Fn(u64) -> bool {
        let (lowest, span) = self.known_span();
        move |word| word.wrapping_sub(lowest) < span && self.is_in_known_region(word)
    }

    /// Starts to fetch what [`Self::launched`] needs, which then arrives while the driver works.
    #[inline(always)]
    pub fn expect(&self, kernel: Handle) {
        self.repeats.prefetch();
        self.kernels.prefetch(kernel);
    }

    /// A launch that succeeded. `stack` is asked for only if the kernel is new.
    #[inline(always)]
    pub fn launched(
        &self,
        launch: KernelLaunch,
        is_captured: bool,
        stack: impl FnOnce() -> StackId,
    ) {
        match self.kernels.cached(launch.kernel()) {
            Some(kernel) if !is_captured && kernel.is_defined_for(launch.shape) => {
                self.ran(kernel, launch)
            }
            _ => self.launched_anew(launch, is_captured, stack),
        }
    }

    #[cold]
    fn launched_anew(
        &self,
        launch: KernelLaunch,
        is_captured: bool,
        stack: impl FnOnce() -> StackId,
    ) {
        match self.kernels.find(launch.kernel(), launch.shape, stack, self.trace) {
            Some(kernel) if !is_captured => self.ran(kernel, launch),
            _ if self.mode == UseMode::Off => self.advance(1),
            Some(kernel @ KnownKernel { parameters: Some(parameters), .. }) => {
                // SAFETY: the table has them under this kernel's handle, and forgets it when it is unloaded.
                let words = unsafe { launch.arguments(parameters) }.flat_map(ArgList::iter);
                let is_pointer = self.pointer_test();
                self.graphs.capture(words.filter(|&word| is_pointer(word)).collect(), Some(kernel));
            }
            _ => {
                if is_captured {
                    self.graphs.edit();
                }
                self.launched_unseen();
            }
        }
    }

    /// A launch outside any capture. `kernel` must be what the table has for it.
    #[inline(always)]
    fn ran(&self, kernel: &KnownKernel, launch: KernelLaunch) {
        kernel.count(1);
        let parameters = match kernel.parameters() {
            _ if self.mode == UseMode::Off => return self.advance(1),
            Some(parameters) => parameters,
            None => return self.ran_on_old_driver(),
        };
        // SAFETY: the table has them under this kernel's handle, and forgets it when it is unloaded.
        let arguments = || unsafe { launch.arguments(parameters) };
        let (is_pointer, mut fingerprint) = (self.pointer_test(), 0u64);
        for words in arguments() {
            for pointer in words.iter().filter(|&word| is_pointer(word)) {
                fingerprint = (fingerprint.rotate_left(29) ^ pointer).wrapping_mul(HASH_FACTOR);
            }
        }
        if fingerprint == 0 {
            return;
        }
        // Steps repeat, and asking about each pointer would wait for memory.
        let tag = ((fingerprint >> 32) ^ self.period.load(Relaxed)) as u32;
        if self.mode == UseMode::All || self.repeats.is_news(tag) {
            self.note_pointers(arguments());
        }
        self.advance(1);
    }

    #[cold]
    fn note_pointers(&self, arguments: impl Iterator<Item = ArgList<u64>>) {
        let is_pointer = self.pointer_test();
        let pointers = arguments.flat_map(ArgList::iter).filter(|&word| is_pointer(word));
        pointers.for_each(|address| self.note_use(address));
    }

    #[cold]
    fn ran_on_old_driver(&self) {
        if !self.said_driver_is_old.swap(true, Relaxed) {
            let text =
                "which memory kernels use cannot be seen with a driver from before CUDA 12.4";
            self.trace.define(&Definition::Notice(text.to_owned()));
        }
        self.launched_unseen();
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

    fn note_use(&self, address: u64) {
        if self.mode == UseMode::All || (self.is_new(address / GRAIN) && self.has_budget()) {
            self.trace.note(0, Op::Use { address });
        }
    }

    /// Whether this period meets the key for the first time. A collision only repeats an event.
    fn is_new(&self, key: u64) -> bool {
        let hash = key.wrapping_mul(HASH_FACTOR);
        let slot = &self.recent[(hash >> (64 - RECENT_BITS)) as usize];
        let tag = ((hash >> 16) ^ self.period.load(Relaxed)) as u32;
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
