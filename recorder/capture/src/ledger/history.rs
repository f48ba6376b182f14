//! What the ledger remembers of the past, in bounded space: the peak and a coarse timeline.

use super::Block;
use serde::{Deserialize, Serialize};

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
    died_since: Vec<Block>,
}

impl PeakTracker {
    pub fn rise(&mut self, block: &Block) {
        let bytes = self.current.bytes.saturating_add(block.size);
        self.current = Peak { bytes, time: block.born, position: block.serial.saturating_add(1) };
    }

    pub fn discount(&mut self, bytes: u64) {
        self.current.bytes = self.current.bytes.saturating_sub(bytes);
    }

    pub fn note_death(&mut self, block: &Block) {
        if self.current.bytes > self.settled.bytes {
            self.settled = self.current;
            self.died_since.clear();
        }
        if block.serial < self.settled.position {
            self.died_since.push(*block);
        }
        if block.is_in_use() {
            self.discount(block.size);
        }
    }

    /// The peak, and those of its blocks that are gone.
    pub fn peak(&self) -> (Peak, &[Block]) {
        if self.current.bytes > self.settled.bytes {
            (self.current, &[])
        } else {
            (self.settled, &self.died_since)
        }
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
