//! The fast path: each thread's freed blocks, in atomic slots that any thread may empty.

use std::cell::Cell;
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

    fn put(&self, chunk: Chunk, depth: usize) -> bool {
        let mut slots = self.0.iter().take(depth);
        slots.any(|slot| {
            slot.load(Relaxed) == 0 && slot.compare_exchange(0, chunk.0, Release, Relaxed).is_ok()
        })
    }

    fn drain(&self) -> impl Iterator<Item = Chunk> {
        let full = self.0.iter().filter(|slot| slot.load(Relaxed) != 0);
        full.map(|slot| slot.swap(0, Acquire)).filter(|&word| word != 0).map(Chunk)
    }
}

pub(crate) struct Lane {
    ready: [Slots<READY_SLOTS>; CLASSES],
    deferred: Slots<DEFERRED_SLOTS>,
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
}

impl Lane {
    fn new() -> Box<Self> {
        let ready = std::array::from_fn(|_| Slots::new());
        Box::new(Self { ready, deferred: Slots::new(), allocations: 0.into(), frees: 0.into() })
    }

    pub fn take(&self, class: Class) -> Option<Chunk> {
        self.ready[class.index()].drain().next()
    }

    /// False if there is no room.
    pub fn keep(&self, chunk: Chunk) -> bool {
        let class = chunk.class();
        self.ready[class.index()].put(chunk, (READY_BYTES >> class.size().ilog2()) as usize)
    }

    /// False if there is no room.
    pub fn defer(&self, chunk: Chunk) -> bool {
        self.deferred.put(chunk, DEFERRED_SLOTS)
    }

    pub fn drain_ready(&self) -> impl Iterator<Item = Chunk> {
        self.ready.iter().flat_map(Slots::drain)
    }

    pub fn drain_deferred(&self) -> impl Iterator<Item = Chunk> {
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
        if LANE.get() == LANES {
            LANE.set(THREADS.fetch_add(1, Relaxed) % LANES);
        }
        self.0[LANE.get()].get_or_init(Lane::new)
    }

    pub fn all(&self) -> impl Iterator<Item = &Lane> {
        self.0.iter().filter_map(|lane| Some(&**lane.get()?))
    }
}
