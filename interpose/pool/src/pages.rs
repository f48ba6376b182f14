//! Blocks that share a page: slabs up to 64 KiB, and runs of a page up to 1 MiB. A slab is itself a run.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::classes::{CLASSES, SmallBlock, SmallSizeClass};
use crate::runs::{FreeRuns, MAX_UNITS};
use crate::{MAX_SHARED, PAGE};

const MAX_SLAB_BLOCK: u64 = 64 << 10;
const SLAB_BYTES: u64 = 256 << 10;
const RUN_UNIT: u64 = MAX_SHARED / MAX_UNITS;

struct Slab {
    /// A bit for each free slot.
    free: u64,
    /// Its position among the open slabs of its class, while it has a free slot.
    position: usize,
}

pub(crate) struct SharedPages {
    starts: FxHashSet<u64>,
    runs: FreeRuns<RUN_UNIT>,
    slabs: FxHashMap<u64, Slab>,
    open_slabs: [Vec<u64>; CLASSES],
}

impl Default for SharedPages {
    fn default() -> Self {
        let open_slabs = [const { Vec::new() }; CLASSES];
        Self {
            starts: FxHashSet::default(),
            runs: FreeRuns::default(),
            slabs: FxHashMap::default(),
            open_slabs,
        }
    }
}

/// The length of a slab of this class, and the bits of all its slots.
fn slab_shape(class: SmallSizeClass) -> (u64, u64) {
    let slots = (SLAB_BYTES / class.size()).min(64);
    ((slots * class.size()).next_multiple_of(RUN_UNIT), u64::MAX >> (64 - slots))
}

impl SharedPages {
    pub fn add(&mut self, page: u64) {
        self.starts.insert(page);
        self.runs.insert(page..page + PAGE);
    }

    pub fn starts(&self) -> &FxHashSet<u64> {
        &self.starts
    }

    /// `None` if another page is needed.
    pub fn take(&mut self, class: SmallSizeClass) -> Option<SmallBlock> {
        if class.size() > MAX_SLAB_BLOCK {
            return Some(SmallBlock::new(self.runs.take(class.size())?, class, 0));
        }
        let open = &mut self.open_slabs[class.index()];
        if open.is_empty() {
            let (length, free) = slab_shape(class);
            let start = self.runs.take(length)?;
            self.slabs.insert(start, Slab { free, position: 0 });
            open.push(start);
        }
        let start = *open.last()?;
        let slab = self.slabs.get_mut(&start)?;
        let slot = slab.free.trailing_zeros();
        slab.free &= slab.free - 1;
        if slab.free == 0 {
            open.pop();
        }
        Some(SmallBlock::new(start + u64::from(slot) * class.size(), class, slot))
    }

    /// Takes a block back. If that empties its page, the page leaves and is returned.
    pub fn give(&mut self, chunk: SmallBlock) -> Option<u64> {
        let class = chunk.class();
        if class.size() > MAX_SLAB_BLOCK {
            return self.give_run(chunk.address(), class.size());
        }
        let start = chunk.address() - u64::from(chunk.slot()) * class.size();
        let open = &mut self.open_slabs[class.index()];
        let slab = self.slabs.get_mut(&start)?;
        if slab.free == 0 {
            slab.position = open.len();
            open.push(start);
        }
        slab.free |= 1 << chunk.slot();
        let (length, all_slots) = slab_shape(class);
        if slab.free != all_slots {
            return None;
        }
        let position = self.slabs.remove(&start)?.position;
        open.swap_remove(position);
        if let Some(moved) = open.get(position).and_then(|moved| self.slabs.get_mut(moved)) {
            moved.position = position;
        }
        self.give_run(start, length)
    }

    fn give_run(&mut self, start: u64, length: u64) -> Option<u64> {
        // Neighbouring pages are separate driver allocations, which no block may straddle.
        let run =
            self.runs.absorb_neighbours(start..start + length, |edge| self.starts.contains(&edge));
        if run.end - run.start == PAGE {
            return self.starts.take(&run.start);
        }
        self.runs.insert(run);
        None
    }
}
