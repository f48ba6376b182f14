//! Whole driver allocations, cached by size.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::classes::SmallSizeClass;
use crate::upstream::{MeteredUpstream, Upstream};
use crate::{MAX_SHARED, PAGE};

/// The cache may grow to this plus twice the most that was in use. Ever-changing sizes would fill the card otherwise.
const HEADROOM: u64 = 256 << 20;

/// The size to ask the driver for. Above 1 MiB the driver rounds likewise, so a reused block wastes nothing.
pub(crate) fn rounded(size: u64) -> Option<u64> {
    if size <= MAX_SHARED {
        Some(SmallSizeClass::of(size).size())
    } else {
        size.checked_next_multiple_of(PAGE)
    }
}

#[derive(Default)]
pub(crate) struct WholeAllocations {
    /// The size of every allocation, idle or not. It changes only beside a driver call.
    sizes: BTreeMap<u64, u64>,
    /// For each size, the time of the free and the address, oldest first.
    idle: FxHashMap<u64, VecDeque<(u64, u64)>>,
    pub idle_bytes: u64,
    pub used_bytes: u64,
    peak_used: u64,
}

impl WholeAllocations {
    pub fn reuse(&mut self, size: u64) -> Option<u64> {
        let (_, address) = self.idle.get_mut(&size)?.pop_back()?;
        self.idle_bytes -= size;
        self.count_use(size);
        Some(address)
    }

    pub fn grow(&mut self, size: u64, source: &mut MeteredUpstream<impl Upstream>) -> Option<u64> {
        let needed = self.used_bytes.checked_add(size)?;
        let allowed_idle =
            self.peak_used.max(needed).saturating_mul(2).saturating_add(HEADROOM) - needed;
        while self.idle_bytes > allowed_idle && self.release_oldest(u64::MAX, 0, source) {}
        let address = source.allocate(size)?;
        self.sizes.insert(address, size);
        self.count_use(size);
        Some(address)
    }

    fn count_use(&mut self, size: u64) {
        self.used_bytes += size;
        self.peak_used = self.peak_used.max(self.used_bytes);
    }

    pub fn give(&mut self, address: u64, size: u64, now: u64) {
        self.idle.entry(size).or_default().push_back((now, address));
        self.idle_bytes += size;
        self.used_bytes -= size;
    }

    /// Sends an allocation that is in use straight back to the driver.
    pub fn retire(&mut self, address: u64, size: u64, source: &mut MeteredUpstream<impl Upstream>) {
        self.used_bytes -= size;
        self.sizes.remove(&address);
        source.release(address, size);
    }

    /// Releases the longest idle allocation, if it was freed before `time` and `floor` bytes would stay held.
    pub fn release_oldest(
        &mut self,
        time: u64,
        floor: u64,
        source: &mut MeteredUpstream<impl Upstream>,
    ) -> bool {
        self.idle.retain(|_, queue| !queue.is_empty());
        let spare = self
            .idle
            .iter_mut()
            .filter(|(size, queue)| queue[0].0 < time && source.held - **size >= floor);
        let oldest = spare.min_by_key(|(_, queue)| queue[0]);
        let Some((size, (_, address))) =
            oldest.and_then(|(&size, queue)| Some((size, queue.pop_front()?)))
        else {
            return false;
        };
        self.idle_bytes -= size;
        self.sizes.remove(&address);
        source.release(address, size);
        true
    }

    /// The start of the allocation that holds `address`.
    pub fn containing(&self, address: u64) -> Option<u64> {
        let (&start, &size) = self.sizes.range(..=address).next_back()?;
        (address - start < size).then_some(start)
    }
}
