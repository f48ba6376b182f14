//! The pool as its users see it: a lock-free front for small blocks, over the locked heap.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::MAX_SHARED;
use crate::classes::SmallSizeClass;
use crate::deferred::FreedBlock;
use crate::directory::LiveDirectory;
use crate::heap::Heap;
use crate::thread_caches::ThreadCaches;
use crate::upstream::Upstream;

/// What stands behind the blocks above 1 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Whole driver allocations.
    Whole,
    /// Pages mapped into reserved addresses.
    Virtual,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSettings {
    pub backing: Backing,
    /// Bytes taken at the first request, and kept however long they are idle.
    pub initial: u64,
    /// The pool refuses a request rather than hold more bytes than this.
    pub maximum: u64,
    /// Whether to count allocations and frees, at the cost of an atomic operation on each.
    pub counts_requests: bool,
}

impl PoolSettings {
    /// Starts empty, and has no cap.
    pub fn new(backing: Backing) -> Self {
        Self { backing, initial: 0, maximum: u64::MAX, counts_requests: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PooledBlock {
    pub address: u64,
    /// As requested.
    pub size: u64,
    /// Whether it is a driver allocation of its own.
    pub whole: bool,
}

impl PooledBlock {
    pub fn end(&self) -> u64 {
        self.address + self.size
    }
}

/// What an address is to the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// It lies in this block.
    Live(PooledBlock),
    /// The pool's memory, but in no live block.
    Vacant,
    Foreign,
}

/// What becomes of a block that is being freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    /// The device is done with it.
    Reuse,
    /// The device may still be using it.
    Defer,
    /// The device is done with it, and if it is a whole allocation it goes back to the driver.
    Retire,
    /// The free failed, and the block stays live.
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolCounters {
    pub allocations: u64,
    pub frees: u64,
    /// Allocations that needed the driver.
    pub misses: u64,
    /// Calls that took, moved or returned memory.
    pub driver_calls: u64,
    pub held_bytes: u64,
    pub peak_held_bytes: u64,
}

pub struct Pool<U> {
    settings: PoolSettings,
    directory: LiveDirectory,
    caches: ThreadCaches,
    heap: Mutex<Heap<U>>,
}

impl<U: Upstream> Pool<U> {
    pub fn new(upstream: U, settings: PoolSettings) -> Self {
        let heap = Mutex::new(Heap::new(upstream, settings));
        Self { settings, directory: LiveDirectory::new(), caches: ThreadCaches::new(), heap }
    }

    fn heap(&self) -> MutexGuard<'_, Heap<U>> {
        self.heap.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The heap, with what the threads were keeping put back into it.
    fn gathered_heap(&self) -> MutexGuard<'_, Heap<U>> {
        let mut heap = self.heap();
        for cache in self.caches.all() {
            cache.drain_ready().for_each(|chunk| heap.recycle(FreedBlock::Shared(chunk)));
            heap.take_deferred(cache);
        }
        heap
    }

    /// `None` for size 0, and when the upstream or the maximum refuses even after all idle memory has gone back.
    pub fn allocate(&self, size: u64) -> Option<u64> {
        if size > MAX_SHARED {
            return self.serve(size, |heap| heap.take_own(size, true));
        }
        let class = (size > 0).then(|| SmallSizeClass::of(size))?;
        let cache = self.caches.mine();
        let kept = cache.take(class).inspect(|_| self.count(&cache.allocations));
        let chunk = kept.or_else(|| self.serve(size, |heap| heap.take_chunk(class)))?;
        self.directory.insert(chunk, size);
        Some(chunk.address())
    }

    /// As [`Self::allocate`], but the block is a driver allocation of its own, however small.
    pub fn allocate_whole(&self, size: u64) -> Option<u64> {
        self.serve(size, |heap| heap.take_own(size, false))
    }

    fn serve<T>(&self, size: u64, take: impl Fn(&mut Heap<U>) -> Option<T>) -> Option<T> {
        if size == 0 {
            return None;
        }
        let first_try = take(&mut self.heap());
        let taken = first_try.or_else(|| take(&mut self.gathered_heap()))?;
        self.count(&self.caches.mine().allocations);
        Some(taken)
    }

    /// Frees the block that starts at `address`; false if there is none.
    ///
    /// `settle` runs with no lock held, when the block is no longer live and not yet reusable: the place to wait for
    /// the device.
    pub fn free(&self, address: u64, settle: impl FnOnce(PooledBlock) -> Disposal) -> bool {
        let shared = self.directory.remove(address);
        let shared = shared.map(|(chunk, size)| {
            (FreedBlock::Shared(chunk), PooledBlock { address, size, whole: false })
        });
        let Some((freed, block)) = shared.or_else(|| self.heap().claim(address)) else {
            return false;
        };
        let cache = self.caches.mine();
        let disposal = settle(block);
        match (disposal, freed) {
            (Disposal::Keep, FreedBlock::Shared(chunk)) => self.directory.insert(chunk, block.size),
            (Disposal::Keep, FreedBlock::Own { .. }) => self.heap().revive(block),
            (Disposal::Reuse, FreedBlock::Shared(chunk)) if cache.keep(chunk) => {}
            (Disposal::Reuse, _) => self.heap().recycle(freed),
            (Disposal::Retire, _) => self.heap().retire(freed),
            (Disposal::Defer, FreedBlock::Shared(chunk)) if cache.defer(chunk) => {}
            (Disposal::Defer, _) => self.heap().defer(freed, cache),
        }
        if disposal != Disposal::Keep {
            self.count(&cache.frees);
        }
        true
    }

    fn count(&self, counter: &AtomicU64) {
        if self.settings.counts_requests {
            counter.fetch_add(1, Relaxed);
        }
    }

    pub fn lookup(&self, address: u64) -> Lookup {
        self.heap().lookup(address, &self.directory)
    }

    /// The bytes that [`Self::release_all`] would give back.
    pub fn releasable(&self) -> u64 {
        self.gathered_heap().releasable()
    }

    /// Gives back all idle memory, after waiting for deferred frees. True if anything went.
    pub fn release_all(&self) -> bool {
        let mut heap = self.gathered_heap();
        heap.reclaim(true);
        heap.release_idle(u64::MAX, 0)
    }

    /// Sets the pool's clock to `now`, and gives back what has been idle for longer than `idle` by that clock.
    pub fn release_aged(&self, now: u64, idle: u64) {
        let mut heap = self.gathered_heap();
        heap.reclaim(false);
        heap.now = now;
        heap.release_idle(now.saturating_sub(idle), self.settings.initial);
    }

    /// Drops everything after the context has been destroyed. The pool can then serve another one.
    pub fn forget(&self) {
        self.gathered_heap().forget(&self.directory);
    }

    /// Runs `action` on the upstream, and on the addresses of the mapped pages, while neither can change.
    pub fn with_upstream<T>(
        &self,
        action: impl FnOnce(&mut U, &mut dyn Iterator<Item = u64>) -> T,
    ) -> T {
        let mut heap = self.heap();
        let (upstream, mut mappings) = heap.upstream_and_mappings();
        action(upstream, &mut mappings)
    }

    pub fn counters(&self) -> PoolCounters {
        let heap = self.heap();
        PoolCounters {
            allocations: self.caches.all().map(|cache| cache.allocations.load(Relaxed)).sum(),
            frees: self.caches.all().map(|cache| cache.frees.load(Relaxed)).sum(),
            misses: heap.misses,
            driver_calls: heap.source.calls,
            held_bytes: heap.source.held,
            peak_held_bytes: heap.source.peak_held,
        }
    }
}
