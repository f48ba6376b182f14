//! The fast path: each thread's freed blocks, in atomic slots that any thread may empty.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::classes::{CLASSES, SmallBlock, SmallSizeClass};

/// Threads beyond this many share caches, which is slower but as correct.
const CACHES: usize = 32;
const READY_SLOTS: usize = 8;
const DEFERRED_SLOTS: usize = 32;
/// A class keeps at most this much in a cache, so that few pages are pinned by it.
const READY_BYTES: u64 = 1 << 20;

/// Each slot is empty (zero) or owns one chunk. A swap moves the ownership, so there is no ABA problem.
#[repr(align(64))]
struct SmallBlockSlots<const N: usize>([AtomicU64; N]);

impl<const N: usize> SmallBlockSlots<N> {
    fn new() -> Self {
        Self([const { AtomicU64::new(0) }; N])
    }

    /// Fills the first empty one of `slots`, and says which that was.
    fn put(&self, chunk: SmallBlock, mut slots: Range<usize>) -> Option<usize> {
        let fill = |slot: &AtomicU64| {
            slot.load(Relaxed) == 0 && slot.compare_exchange(0, chunk.0, Release, Relaxed).is_ok()
        };
        slots.find(|&index| fill(&self.0[index]))
    }

    fn drain(&self) -> impl Iterator<Item = SmallBlock> {
        let full = self.0.iter().filter(|slot| slot.load(Relaxed) != 0);
        full.map(|slot| slot.swap(0, Acquire)).filter(|&word| word != 0).map(SmallBlock)
    }
}

pub(crate) struct ThreadCache {
    ready: [SmallBlockSlots<READY_SLOTS>; CLASSES],
    deferred: SmallBlockSlots<DEFERRED_SLOTS>,
    /// Where to look for an empty deferred slot. Only a hint.
    next_deferred: AtomicUsize,
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
}

impl ThreadCache {
    fn new() -> Box<Self> {
        let ready = std::array::from_fn(|_| SmallBlockSlots::new());
        let (next_deferred, allocations, frees) = Default::default();
        Box::new(Self {
            ready,
            deferred: SmallBlockSlots::new(),
            next_deferred,
            allocations,
            frees,
        })
    }

    pub fn take(&self, class: SmallSizeClass) -> Option<SmallBlock> {
        self.ready[class.index()].drain().next()
    }

    /// False if there is no room.
    pub fn keep(&self, chunk: SmallBlock) -> bool {
        let class = chunk.class();
        let depth = READY_SLOTS.min((READY_BYTES >> class.size().ilog2()) as usize);
        self.ready[class.index()].put(chunk, 0..depth).is_some()
    }

    /// False if there is no room.
    pub fn defer(&self, chunk: SmallBlock) -> bool {
        let slot = self.deferred.put(chunk, self.next_deferred.load(Relaxed)..DEFERRED_SLOTS);
        slot.inspect(|slot| self.next_deferred.store(slot + 1, Relaxed)).is_some()
    }

    pub fn drain_ready(&self) -> impl Iterator<Item = SmallBlock> {
        self.ready.iter().flat_map(SmallBlockSlots::drain)
    }

    pub fn drain_deferred(&self) -> impl Iterator<Item = SmallBlock> {
        self.next_deferred.store(0, Relaxed);
        self.deferred.drain()
    }
}

pub(crate) struct ThreadCaches([OnceLock<Box<ThreadCache>>; CACHES]);

impl ThreadCaches {
    pub fn new() -> Self {
        Self([const { OnceLock::new() }; CACHES])
    }

    pub fn mine(&self) -> &ThreadCache {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static CACHE: Cell<usize> = const { Cell::new(CACHES) });
        let index = CACHE.with(|cache| {
            if cache.get() == CACHES {
                cache.set(THREADS.fetch_add(1, Relaxed) % CACHES);
            }
            cache.get()
        });
        self.0[index].get_or_init(ThreadCache::new)
    }

    pub fn all(&self) -> impl Iterator<Item = &ThreadCache> {
        self.0.iter().filter_map(|cache| Some(&**cache.get()?))
    }
}
