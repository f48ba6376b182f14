//! A buddy system over page numbers. A request keeps only the pages it needs: the rest of its block goes back.

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) struct BuddyAddresses {
    /// For each order, the first pages of its free blocks.
    free: Vec<BTreeSet<u64>>,
}

impl BuddyAddresses {
    pub fn new(pages: u64) -> Self {
        let mut buddy = Self { free: vec![BTreeSet::new(); pages.max(1).ilog2() as usize + 1] };
        buddy.give(0..pages);
        buddy
    }

    /// The first page of the lowest of the smallest free blocks that hold `pages`.
    pub fn find(&self, pages: u64) -> Option<u64> {
        let order = pages.next_power_of_two().ilog2() as usize;
        self.free.iter().skip(order).find_map(|blocks| blocks.first().copied())
    }

    /// The order and the first page of the free block that holds `page`.
    fn block_of(&self, page: u64) -> Option<(usize, u64)> {
        let mut candidates = (0..self.free.len()).map(|order| (order, page >> order << order));
        candidates.find(|(order, first)| self.free[*order].contains(first))
    }

    pub fn is_free(&self, mut pages: Range<u64>) -> bool {
        while !pages.is_empty() {
            let Some((order, first)) = self.block_of(pages.start) else { return false };
            pages.start = first + (1 << order);
        }
        true
    }

    /// Takes pages that are free, splitting the blocks at either end.
    pub fn take(&mut self, mut pages: Range<u64>) {
        while let Some((order, first)) = self.block_of(pages.start).filter(|_| !pages.is_empty()) {
            let end = first + (1 << order);
            self.free[order].remove(&first);
            self.give(first..pages.start);
            self.give(pages.end..end);
            pages.start = end;
        }
    }

    pub fn give(&mut self, mut pages: Range<u64>) {
        while !pages.is_empty() {
            let mut order =
                pages.start.trailing_zeros().min((pages.end - pages.start).ilog2()) as usize;
            let mut first = pages.start;
            pages.start += 1 << order;
            while self.free[order].remove(&(first ^ (1 << order))) {
                first &= !(1 << order);
                order += 1;
            }
            self.free[order].insert(first);
        }
    }
}
