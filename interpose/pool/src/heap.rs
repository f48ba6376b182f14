//! What lies behind the pool's lock: the pages, the large blocks and the deferred frees, and the policy between them.

use rustc_hash::FxHashMap;

use crate::classes::{SmallBlock, SmallSizeClass};
use crate::deferred::{DeferredFrees, FreedBlock};
use crate::directory::LiveDirectory;
use crate::mapped::{MAX_MAPPED, MappedRuns};
use crate::pages::SharedPages;
use crate::thread_caches::ThreadCache;
use crate::upstream::{MeteredUpstream, Upstream};
use crate::whole::{self, WholeAllocations};
use crate::{Backing, Lookup, MAX_SHARED, PAGE, PoolSettings, PooledBlock};

/// Deferred frees share a fence until they fill a cache, or are this share of the memory in use.
const BATCH_DIVISOR: u64 = 48;
const MIN_BATCH_BYTES: u64 = 16 << 20;
/// With this many batches in flight, an allocation waits for the oldest rather than grow the pool.
const MAX_BATCHES: usize = 2;

pub(crate) struct Heap<U> {
    pub source: MeteredUpstream<U>,
    settings: PoolSettings,
    started: bool,
    pages: SharedPages,
    whole: WholeAllocations,
    mapped: Option<MappedRuns>,
    deferred: DeferredFrees,
    /// The requested size of each live block that has memory of its own.
    live: FxHashMap<u64, u64>,
    /// The caller's clock, as of its last look for idle memory.
    pub now: u64,
    pub misses: u64,
}

impl<U: Upstream> Heap<U> {
    pub fn new(upstream: U, settings: PoolSettings) -> Self {
        let source = MeteredUpstream::new(upstream, settings.maximum);
        let (pages, whole, deferred, live) = Default::default();
        Self {
            source,
            settings,
            started: false,
            pages,
            whole,
            mapped: None,
            deferred,
            live,
            now: 0,
            misses: 0,
        }
    }

    /// Reserves addresses and takes the initial size, on the first request.
    fn start(&mut self) {
        if std::mem::replace(&mut self.started, true) {
            return;
        }
        if self.settings.backing == Backing::Virtual {
            self.mapped = self.source.call().reserve().map(MappedRuns::new);
        }
        let mut taken = Vec::new();
        while self.source.held < self.settings.initial {
            let address = match &mut self.mapped {
                Some(mapped) => mapped.grow(PAGE, &mut self.source),
                None => self.whole.grow(PAGE, &mut self.source),
            };
            let Some(address) = address else { break };
            taken.push(address);
        }
        taken.into_iter().for_each(|address| self.recycle(FreedBlock::Own { address, size: PAGE }));
    }

    /// Tries idle memory, then deferred frees that have come due, then the driver.
    fn obtain<T>(
        &mut self,
        reuse: impl Fn(&mut Self) -> Option<T>,
        grow: impl Fn(&mut Self) -> Option<T>,
    ) -> Option<T> {
        loop {
            if let Some(found) = reuse(self) {
                return Some(found);
            }
            if !self.reclaim_batch(self.deferred.batches() >= MAX_BATCHES, None) {
                break;
            }
        }
        let grown = grow(self).or_else(|| {
            self.reclaim(true);
            reuse(self).or_else(|| self.release_idle(u64::MAX, 0).then(|| grow(self)).flatten())
        });
        grown.inspect(|_| self.misses += 1)
    }

    pub fn take_chunk(&mut self, class: SmallSizeClass) -> Option<SmallBlock> {
        self.start();
        let cut = |heap: &mut Self, page| {
            if !LiveDirectory::can_hold(page) {
                heap.whole.retire(page, PAGE, &mut heap.source);
                return None;
            }
            heap.pages.add(page);
            heap.pages.take(class)
        };
        self.obtain(
            |heap| {
                heap.pages
                    .take(class)
                    .or_else(|| heap.whole.reuse(PAGE).and_then(|page| cut(heap, page)))
            },
            |heap| heap.whole.grow(PAGE, &mut heap.source).and_then(|page| cut(heap, page)),
        )
    }

    /// A block with memory of its own: mapped pages where that is possible and allowed, else a whole allocation.
    pub fn take_own(&mut self, requested: u64, may_map: bool) -> Option<u64> {
        self.start();
        let size = whole::rounded(requested)?;
        let address =
            if may_map && self.mapped.is_some() && (MAX_SHARED + 1..=MAX_MAPPED).contains(&size) {
                self.obtain(
                    |heap| heap.mapped.as_mut()?.reuse(size),
                    |heap| heap.mapped.as_mut()?.grow(size, &mut heap.source),
                )
            } else {
                self.obtain(
                    |heap| heap.whole.reuse(size),
                    |heap| heap.whole.grow(size, &mut heap.source),
                )
            }?;
        self.live.insert(address, requested);
        Some(address)
    }

    fn is_mapped(&self, address: u64) -> bool {
        self.mapped.as_ref().is_some_and(|mapped| mapped.addresses.contains(&address))
    }

    /// Ends the life of the block with memory of its own that starts at `address`.
    pub fn claim(&mut self, address: u64) -> Option<(FreedBlock, PooledBlock)> {
        let requested = self.live.remove(&address)?;
        let block = PooledBlock { address, size: requested, whole: !self.is_mapped(address) };
        Some((FreedBlock::Own { address, size: whole::rounded(requested)? }, block))
    }

    pub fn revive(&mut self, block: PooledBlock) {
        self.live.insert(block.address, block.size);
    }

    pub fn recycle(&mut self, freed: FreedBlock) {
        match (freed, &mut self.mapped) {
            (FreedBlock::Shared(chunk), _) => {
                if let Some(page) = self.pages.give(chunk) {
                    self.whole.give(page, PAGE, self.now);
                }
            }
            (FreedBlock::Own { address, size }, Some(mapped))
                if mapped.addresses.contains(&address) =>
            {
                mapped.give(address, size, self.now);
            }
            (FreedBlock::Own { address, size }, _) => self.whole.give(address, size, self.now),
        }
    }

    pub fn retire(&mut self, freed: FreedBlock) {
        match freed {
            FreedBlock::Own { address, size } if !self.is_mapped(address) => {
                self.whole.retire(address, size, &mut self.source)
            }
            _ => self.recycle(freed),
        }
    }

    /// Adds a block to the open batch, and fences that if it is full. A small block comes only when its cache is.
    pub fn defer(&mut self, freed: FreedBlock, cache: &ThreadCache) {
        self.deferred.push(freed);
        let used = self.whole.used_bytes + self.mapped.as_ref().map_or(0, MappedRuns::used_bytes);
        let batch_bytes = (used / BATCH_DIVISOR).max(MIN_BATCH_BYTES);
        if matches!(freed, FreedBlock::Shared(_)) || self.deferred.unfenced_bytes >= batch_bytes {
            self.take_deferred(cache);
            while self.reclaim_batch(false, Some(cache)) {}
            self.deferred.seal(&mut self.source.upstream);
        }
    }

    pub fn take_deferred(&mut self, cache: &ThreadCache) {
        cache.drain_deferred().for_each(|chunk| self.deferred.push(FreedBlock::Shared(chunk)));
    }

    /// Takes back the oldest batch if it is done. Its small blocks go to `cache` while that has room.
    fn reclaim_batch(&mut self, wait: bool, cache: Option<&ThreadCache>) -> bool {
        let passed = self.deferred.advance(wait, &mut self.source.upstream);
        while let Some(freed) = self.deferred.pop() {
            match (freed, cache) {
                (FreedBlock::Shared(chunk), Some(cache)) if cache.keep(chunk) => {}
                _ => self.recycle(freed),
            }
        }
        passed
    }

    /// Fences every deferred free, and takes back those that are done.
    pub fn reclaim(&mut self, wait: bool) {
        self.deferred.seal(&mut self.source.upstream);
        while self.reclaim_batch(wait, None) {}
    }

    /// Releases what was freed before `time`, down to `floor` bytes held. True if anything went.
    pub fn release_idle(&mut self, time: u64, floor: u64) -> bool {
        let held = self.source.held;
        while self.whole.release_oldest(time, floor, &mut self.source) {}
        if let Some(mapped) = &mut self.mapped {
            mapped.release_idle(time, floor, &mut self.source);
        }
        self.source.held < held
    }

    pub fn releasable(&self) -> u64 {
        self.whole.idle_bytes
            + self.mapped.as_ref().map_or(0, MappedRuns::idle_bytes)
            + self.deferred.bytes
    }

    pub fn lookup(&self, address: u64, directory: &LiveDirectory) -> Lookup {
        let own = |start: u64, whole| {
            Some(PooledBlock { address: start, size: *self.live.get(&start)?, whole })
        };
        let block = if self.is_mapped(address) {
            let starts =
                (0..MAX_MAPPED / PAGE).map_while(|back| (address / PAGE).checked_sub(back));
            starts.filter_map(|page| own(page * PAGE, false)).next()
        } else {
            match self.whole.containing(address) {
                None => return Lookup::Foreign,
                Some(page) if self.pages.starts().contains(&page) => {
                    directory.containing(address, page)
                }
                Some(start) => own(start, true),
            }
        };
        block.filter(|block| address < block.end()).map_or(Lookup::Vacant, Lookup::Live)
    }

    pub fn upstream_and_mappings(&mut self) -> (&mut U, impl Iterator<Item = u64>) {
        (&mut self.source.upstream, self.mapped.iter().flat_map(MappedRuns::mappings))
    }

    /// Starts afresh after the context has gone, and its whole allocations and fences with it.
    pub fn forget(&mut self, directory: &LiveDirectory) {
        self.pages.starts().iter().for_each(|&page| directory.clear(page));
        if let Some(mapped) = self.mapped.take() {
            mapped.close(&mut self.source);
        }
        (self.pages, self.whole, self.deferred, self.live) = Default::default();
        (self.source.held, self.started) = (0, false);
    }
}
