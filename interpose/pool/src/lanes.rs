//! The fast path: each thread's freed blocks, in atomic slots that any thread may empty.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::classes::{CLASSES, Chunk, Class};

/// Threads beyond this many share lanes, which is slower but as correct.
const LANES: usize = 32;
const READY_SLOTS: usize = 8;
const DEFERRED_SLOTS: usize = 32;
/// A class keeps at most this much in a lane, so that few pages are pinned by it.
const READY_BYTES: u64 = 1 << 20;

/// Each slot is empty (zero) or owns one chunk. A swap moves the ownership, so there is no ABA problem.
#[repr(align(64))]
struct Slots<const N: usize>([AtomicU64; N]);

impl<const N: usize> Slots<N> {
    fn new() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }

    /// Fills the first empty one of `slots`, and says which that was.
    fn put(&self, chunk: Chunk, mut slots: Range<usize>) -> Option<usize> {
        let fill = |slot: &AtomicU64| {
            slot.load(Relaxed) == 0 && slot.compare_exchange(0, chunk.0, Release, Relaxed).is_ok()
        };
        slots.find(|&index| fill(&self.0[index]))
    }

    fn drain(&self) -> impl Iterator<Item = Chunk> {
        let full = self.0.iter().filter(|slot| slot.load(Relaxed) != 0);
        full.map(|slot| slot.swap(0, Acquire)).filter(|&word| word != 0).map(Chunk)
    }
}

pub(crate) struct Lane {
    ready: [Slots<READY_SLOTS>; CLASSES],
    deferred: Slots<DEFERRED_SLOTS>,
    /// Where to look for an empty deferred slot. Only a hint.
    next_deferred: AtomicUsize,
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
}

impl Lane {
    fn new() -> Box<Self> {
        let ready = std::array::from_fn(|_| Slots::new());
        let (next_deferred, allocations, frees) = Default::default();
        Box::new(Self { ready, deferred: Slots::new(), next_deferred, allocations, frees })
    }

    pub fn take(&self, class: Class) -> Option<Chunk> {
        self.ready[class.index()].drain().next()
    }

    /// False if there is no room.
    pub fn keep(&self, chunk: Chunk) -> bool {
        let class = chunk.class();
        let depth = READY_SLOTS.min((READY_BYTES >> class.size().ilog2()) as usize);
        self.ready[class.index()].put(chunk, 0..depth).is_some()
    }

    /// False if there is no room.
    pub fn defer(&self, chunk: Chunk) -> bool {
        let slot = self.deferred.put(chunk, self.next_deferred.load(Relaxed)..DEFERRED_SLOTS);
        slot.inspect(|slot| self.next_deferred.store(slot + 1, Relaxed)).is_some()
    }

    pub fn drain_ready(&self) -> impl Iterator<Item = Chunk> {
        self.ready.iter().flat_map(Slots::drain)
    }

    pub fn drain_deferred(&self) -> impl Iterator<Item = Chunk> {
        self.next_deferred.store(0, Relaxed);
        self.deferred.drain()
    }
}

pub(crate) struct Lanes([OnceLock<Box<Lane>>; LANES]);

impl Lanes {
    pub fn new() -> Self {
        Self([const { OnceLock::new() }; LANES])
    }

    pub fn mine(&self) -> &Lane {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static LANE: Cell<usize> = const { Cell::new(LANES) });
        let index = LANE.with(|lane| {
            if lane.get() == LANES {
                lane.set(THREADS.fetch_add(1, Relaxed) % LANES);
            }
            lane.get()
        });
        self.0[index].get_or_init(Lane::new)
    }

    pub fn all(&self) -> impl Iterator<Item = &Lane> {
        self.0.iter().filter_map(|lane| Some(&**lane.get()?))
    }
}
