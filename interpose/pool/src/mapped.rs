//! Large blocks in virtual memory. A buddy system holds the unmapped addresses, and free lists the idle mapped ones.
//!
//! A request that an idle run can hold makes no driver call. Otherwise pages are mapped for it: new ones while the
//! pool is close to its peak use, and idle ones moved from elsewhere (compaction) beyond that. Live pages never move.

use std::ops::Range;

use crate::PAGE;
use crate::buddy::BuddyAddresses;
use crate::runs::{FreeRuns, MAX_UNITS};
use crate::upstream::{MeteredUpstream, Upstream};

/// Mapping costs the same for each page, so above this one whole allocation is far quicker.
pub(crate) const MAX_MAPPED: u64 = MAX_UNITS * PAGE;
/// Idle pages are moved, rather than new ones made, once the pool holds a tenth more than its peak use.
const SLACK_DIVISOR: u64 = 10;
/// The slack of a small pool, in pages.
const MIN_SLACK: u64 = 32;
/// How many idle runs are tried as the beginning of a new block.
const EXTENSION_TRIES: usize = 64;

#[derive(Clone, Copy, Default)]
struct MappedPage {
    handle: Option<u64>,
    freed_at: u64,
}

/// Everything inside is counted in pages from the start of the reservation.
pub(crate) struct MappedRuns {
    pub addresses: Range<u64>,
    unmapped: BuddyAddresses,
    idle: FreeRuns<1>,
    pages: Vec<MappedPage>,
    /// Where the last growth ended. Growing on from there keeps blocks adjacent, so that they merge when freed.
    frontier: u64,
    held: u64,
    used: u64,
    peak_used: u64,
}

impl MappedRuns {
    pub fn new(addresses: Range<u64>) -> Self {
        let unmapped = BuddyAddresses::new((addresses.end - addresses.start) / PAGE);
        let (idle, pages) = Default::default();
        Self { addresses, unmapped, idle, pages, frontier: 0, held: 0, used: 0, peak_used: 0 }
    }

    pub fn idle_bytes(&self) -> u64 {
        (self.held - self.used) * PAGE
    }

    pub fn used_bytes(&self) -> u64 {
        self.used * PAGE
    }

    fn address(&self, page: u64) -> u64 {
        self.addresses.start + page * PAGE
    }

    pub fn reuse(&mut self, size: u64) -> Option<u64> {
        let first = self.idle.take(size / PAGE)?;
        Some(self.hand_out(first, size / PAGE))
    }

    fn hand_out(&mut self, first: u64, count: u64) -> u64 {
        self.used += count;
        self.peak_used = self.peak_used.max(self.used);
        self.address(first)
    }

    pub fn give(&mut self, address: u64, size: u64, now: u64) {
        let (first, count) = ((address - self.addresses.start) / PAGE, size / PAGE);
        self.pages[first as usize..][..count as usize]
            .iter_mut()
            .for_each(|page| page.freed_at = now);
        self.used -= count;
        self.make_idle(first..first + count);
    }

    fn make_idle(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            let run = self.idle.absorb_neighbours(run, |_| false);
            self.idle.insert(run);
        }
    }

    /// Maps a block that no idle run can hold.
    pub fn grow(&mut self, size: u64, source: &mut MeteredUpstream<impl Upstream>) -> Option<u64> {
        let count = size / PAGE;
        let kept = self.place(count)?;
        let fresh = kept.end..kept.start + count;
        if !kept.is_empty() {
            self.idle.remove(kept.start);
        }
        self.unmapped.take(fresh.clone());
        self.pages.resize(self.pages.len().max(fresh.end as usize), MappedPage::default());
        if self.fill(fresh.clone(), count, source).is_none() {
            self.discard(fresh, source);
            self.make_idle(kept);
            return None;
        }
        self.frontier = fresh.end;
        Some(self.hand_out(kept.start, count))
    }

    /// Where a block goes: an idle run, perhaps empty, with enough unmapped addresses after it.
    fn place(&self, count: u64) -> Option<Range<u64>> {
        let longest = self.idle.iter().rev().take(EXTENSION_TRIES);
        let mut candidates = longest.chain(std::iter::once(self.frontier..self.frontier));
        let extended = candidates.find(|run| self.unmapped.is_free(run.end..run.start + count));
        extended.or_else(|| self.unmapped.find(count).map(|first| first..first))
    }

    /// Puts a physical page behind each of `fresh`, for a block of `count` pages.
    fn fill(
        &mut self,
        fresh: Range<u64>,
        count: u64,
        source: &mut MeteredUpstream<impl Upstream>,
    ) -> Option<()> {
        let peak = self.peak_used.max(self.used + count);
        let budget = peak + (peak / SLACK_DIVISOR).max(MIN_SLACK);
        for page in fresh.clone() {
            let moved = if self.held >= budget { self.unmap_idle_page(source) } else { None };
            let handle = moved
                .or_else(|| self.create_page(source))
                .or_else(|| self.unmap_idle_page(source))?;
            if source.call().map(self.address(page), handle).is_none() {
                self.destroy_page(handle, source);
                return None;
            }
            self.pages[page as usize].handle = Some(handle);
        }
        source.call().grant(self.address(fresh.start)..self.address(fresh.end))
    }

    fn create_page(&mut self, source: &mut MeteredUpstream<impl Upstream>) -> Option<u64> {
        source.create_page().inspect(|_| self.held += 1)
    }

    fn destroy_page(&mut self, handle: u64, source: &mut MeteredUpstream<impl Upstream>) {
        source.destroy_page(handle);
        self.held -= 1;
    }

    /// Takes a page from the shortest idle run, the one least likely to serve a request.
    fn unmap_idle_page(&mut self, source: &mut MeteredUpstream<impl Upstream>) -> Option<u64> {
        let page = self.idle.take(1)?;
        self.unmapped.give(page..page + 1);
        self.unmap(page, source)
    }

    fn unmap(&mut self, page: u64, source: &mut MeteredUpstream<impl Upstream>) -> Option<u64> {
        let handle = self.pages[page as usize].handle.take()?;
        source.call().unmap(self.address(page));
        Some(handle)
    }

    /// Returns the memory behind `pages` to the driver, and their addresses to the buddy system.
    fn discard(&mut self, pages: Range<u64>, source: &mut MeteredUpstream<impl Upstream>) {
        for page in pages.clone() {
            if let Some(handle) = self.unmap(page, source) {
                self.destroy_page(handle, source);
            }
        }
        self.unmapped.give(pages);
    }

    /// Releases the pages that were freed before `time`, while the pool holds more than `floor` bytes.
    pub fn release_idle(
        &mut self,
        time: u64,
        floor: u64,
        source: &mut MeteredUpstream<impl Upstream>,
    ) {
        for run in self.idle.iter().collect::<Vec<_>>() {
            self.idle.remove(run.start);
            let mut kept_end = run.end;
            for page in run.clone().rev() {
                if self.pages[page as usize].freed_at < time && source.held > floor {
                    self.discard(page..page + 1, source);
                    self.idle.insert(page + 1..kept_end);
                    kept_end = page;
                }
            }
            self.idle.insert(run.start..kept_end);
        }
    }

    /// The addresses of all mapped pages.
    pub fn mappings(&self) -> impl Iterator<Item = u64> {
        (0..)
            .zip(&self.pages)
            .filter(|(_, page)| page.handle.is_some())
            .map(|(page, _)| self.address(page))
    }

    /// Gives everything back, live blocks too: mappings outlive their context unless they are released.
    pub fn close(mut self, source: &mut MeteredUpstream<impl Upstream>) {
        for page in 0..self.pages.len() as u64 {
            if let Some(handle) = self.unmap(page, source) {
                self.destroy_page(handle, source);
            }
        }
        source.call().unreserve(self.addresses);
    }
}
