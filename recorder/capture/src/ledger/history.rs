//! What the ledger remembers of the past, in bounded space: the peak and a coarse timeline.

use super::Block;
use crate::AllocatorId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A level of device memory in use, and when it was reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peak {
    pub bytes: u64,
    pub time: u64,
    /// How many events had happened.
    pub position: u64,
}

/// A new peak counts only once something is freed. Until then its last block may still turn out
/// to be a segment, which is not memory in use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PeakTracker {
    /// The bytes in use now, and when they last rose.
    pub current: Peak,
    settled: Peak,
    /// With the live blocks from before it, these make up the settled peak.
    pub(super) died_since: Vec<Block>,
    /// The serials of live tensors that have slept since.
    woken_since: BTreeSet<u64>,
}

impl PeakTracker {
    pub fn rise(&mut self, block: &Block) {
        let bytes = self.current.bytes.saturating_add(block.size);
        self.current = Peak { bytes, time: block.born, position: block.serial.saturating_add(1) };
    }

    /// For a tensor that wakes at `position`.
    pub fn rise_again(&mut self, block: &Block, position: u64) {
        self.rise(&Block { serial: position, ..*block });
        self.woken_since.insert(block.serial);
    }

    /// `block` turned out to be a segment of `allocator`.
    pub fn discount_segment(&mut self, block: &Block, allocator: AllocatorId) {
        if !block.is_in_use() {
            return;
        }
        self.current.bytes = self.current.bytes.saturating_sub(block.size);
        // PyTorch takes a segment for a tensor. Other pools take theirs long before.
        if allocator != AllocatorId::PYTORCH && block.serial < self.settled.position {
            self.settled.bytes = self.settled.bytes.saturating_sub(block.size);
        }
    }

    pub fn note_death(&mut self, block: &Block) {
        if !self.is_settled() {
            self.settled = self.current;
            self.died_since.clear();
            self.woken_since.clear();
        }
        if !self.woken_since.remove(&block.serial) && block.serial < self.settled.position {
            self.died_since.push(*block);
        }
        if block.is_in_use() {
            self.current.bytes = self.current.bytes.saturating_sub(block.size);
        }
    }

    fn is_settled(&self) -> bool {
        self.current.bytes <= self.settled.bytes
    }

    pub fn peak(&self) -> Peak {
        if self.is_settled() { self.settled } else { self.current }
    }

    pub fn blocks_at_peak<'a>(
        &'a self,
        live: impl Iterator<Item = &'a Block>,
    ) -> impl Iterator<Item = &'a Block> {
        let (position, is_settled) = (self.peak().position, self.is_settled());
        let was_live = move |block: &&Block| {
            block.serial < position && !(is_settled && self.woken_since.contains(&block.serial))
        };
        live.filter(was_live).chain(if is_settled { &self.died_since[..] } else { &[] })
    }
}

const MAX_BUCKETS: u64 = 1024;
/// Buckets start about a millisecond wide.
const FINEST_SHIFT: u32 = 20;

/// The highest levels in each of up to 1,024 equal stretches of the whole run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CoarseTimeline {
    doublings: u8,
    buckets: Vec<(u64, u64)>,
    last: (u64, u64),
}

impl CoarseTimeline {
    /// The width of a bucket in nanoseconds. The first starts at time 0.
    pub fn bucket_width(&self) -> u64 {
        1 << self.shift()
    }

    /// For each bucket, the most bytes in use and the most device bytes held.
    pub fn buckets(&self) -> &[(u64, u64)] {
        &self.buckets
    }

    fn shift(&self) -> u32 {
        (FINEST_SHIFT + u32::from(self.doublings)).min(63)
    }

    #[inline]
    pub(super) fn note(&mut self, time: u64, level: (u64, u64)) {
        if time >> self.shift() >= self.buckets.len() as u64 {
            self.extend_to(time);
        }
        if let Some(bucket) = self.buckets.last_mut() {
            *bucket = highest(*bucket, level);
        }
        self.last = level;
    }

    #[cold]
    fn extend_to(&mut self, time: u64) {
        while time >> self.shift() >= MAX_BUCKETS {
            let merged = self.buckets.chunks(2).map(|pair| highest(pair[0], pair[pair.len() - 1]));
            self.buckets = merged.collect();
            self.doublings += 1;
        }
        self.buckets.resize((time >> self.shift()) as usize + 1, self.last);
    }
}

fn highest(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    (a.0.max(b.0), a.1.max(b.1))
}
