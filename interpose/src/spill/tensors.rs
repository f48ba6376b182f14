//! Where a cache's large blocks lie. It only guides the moves, so a block that we miss costs time and no more.

use crate::threads::lock;
use gpumemtrace_pool::MAX_SHARED;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

/// The trend of use goes by about this many blocks.
const TREND_BLOCKS: i64 = 32;

#[derive(Default)]
pub struct TensorWatch(Mutex<TensorExtents>);

#[derive(Default)]
pub struct TensorExtents {
    /// By address.
    ends: BTreeMap<u64, u64>,
    /// The bytes in use, less their recent average.
    growth: i64,
}

impl TensorWatch {
    /// `change` is negative for a free.
    #[inline]
    pub fn note(&self, address: u64, change: i64) {
        if change.unsigned_abs() > MAX_SHARED {
            self.extents().note(address, change);
        }
    }

    pub fn extents(&self) -> MutexGuard<'_, TensorExtents> {
        lock(&self.0)
    }
}

impl TensorExtents {
    fn note(&mut self, address: u64, change: i64) {
        self.growth = (self.growth - self.growth / TREND_BLOCKS).saturating_add(change);
        match u64::try_from(change) {
            Ok(size) => self.ends.insert(address, address.saturating_add(size)),
            Err(_) => self.ends.remove(&address),
        };
    }

    pub fn end_of(&self, address: u64) -> Option<u64> {
        let (_, &end) = self.ends.range(..=address).next_back()?;
        (address < end).then_some(end)
    }

    pub fn is_growing(&self) -> bool {
        self.growth > 0
    }

    /// While use grows, the cache is about to fill whatever it has.
    pub fn will_leave_vacant(&self, place: Range<u64>) -> bool {
        let last_end = || self.ends.range(..place.end).next_back().map_or(0, |(_, &end)| end);
        self.growth < 0 && last_end() <= place.start
    }
}
