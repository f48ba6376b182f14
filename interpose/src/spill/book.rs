//! All the memory that has spilled and is not yet freed, whether or not it has moved to the card.

use super::pages::{OwnedHandle, PagePlacement, SpilledPages};
use crate::abi::{AllocationProperties, Handle};
use crate::layers::calls;
use crate::session::LiveContext;
use std::collections::BTreeMap;
use std::ops::Range;

/// Addresses of ours, with one large block in them or several small ones.
pub struct SpilledSegment {
    pub addresses: Range<u64>,
    /// What the card had room for. It comes first, and `pages` follow.
    pub on_card: Option<OwnedHandle>,
    pub pages: SpilledPages,
    pub context: LiveContext,
    pub context_handle: Handle,
    /// The stream-ordered pool that it stands in for. Such memory outlives its context.
    pub pool: Option<Handle>,
    /// By address.
    pub blocks: BTreeMap<u64, SpilledBlock>,
    /// Where the next small block would go. Their places are not used again.
    pub cursor: u64,
}

#[derive(Clone, Copy)]
pub struct SpilledBlock {
    pub address: u64,
    pub size: u64,
    pub serial: u64,
    /// It is freed, but the device may still be using it.
    pub is_freed: bool,
}

/// What stands in for the result of a program's `cuMemCreate`.
pub struct SpilledPhysical {
    pub pages: SpilledPages,
    pub properties: AllocationProperties,
    pub references: u32,
    pub placements: Vec<PagePlacement>,
}

/// A block that goes once the device is done with it.
pub struct DeferredFree {
    pub address: u64,
    /// `None` if it was freed during a capture, when none can be recorded.
    pub event: Option<Handle>,
}

#[derive(Default)]
pub struct SpillBook {
    /// By address.
    pub segments: BTreeMap<u64, SpilledSegment>,
    /// By the handle that the program has.
    pub physicals: BTreeMap<Handle, SpilledPhysical>,
    /// The end and the handle of each of their mappings, by its address.
    pub mappings: BTreeMap<u64, (u64, Handle)>,
    pub deferred: Vec<DeferredFree>,
    pub serials: u64,
}

impl SpilledSegment {
    /// Where `pages` are.
    pub fn placement(&self) -> PagePlacement {
        PagePlacement {
            address: self.addresses.end - self.pages.size,
            size: self.pages.size,
            offset: 0,
        }
    }

    pub fn live_block(&self, address: u64) -> Option<SpilledBlock> {
        let (_, &block) = self.blocks.range(..=address).next_back()?;
        (address - block.address < block.size && !block.is_freed).then_some(block)
    }
}

impl Drop for SpilledSegment {
    fn drop(&mut self) {
        let PagePlacement { address, size, .. } = self.placement();
        if self.on_card.is_some() {
            calls::unmap(self.addresses.start, address - self.addresses.start);
        }
        calls::unmap(address, size);
        calls::unreserve(self.addresses.clone());
    }
}

impl SpillBook {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.physicals.is_empty()
    }

    pub fn pages(&self) -> impl Iterator<Item = &SpilledPages> {
        let of_segments = self.segments.values().map(|segment| &segment.pages);
        of_segments.chain(self.physicals.values().map(|physical| &physical.pages))
    }

    pub fn segment_at(&self, address: u64) -> Option<&SpilledSegment> {
        let (_, segment) = self.segments.range(..=address).next_back()?;
        Some(segment).filter(|segment| segment.addresses.contains(&address))
    }

    pub fn segment_at_mut(&mut self, address: u64) -> Option<&mut SpilledSegment> {
        let (_, segment) = self.segments.range_mut(..=address).next_back()?;
        Some(segment).filter(|segment| segment.addresses.contains(&address))
    }

    /// The program's handles that are mapped anywhere in these bytes.
    pub fn handles_in(&self, address: u64, size: u64) -> impl Iterator<Item = Handle> {
        let before_end = self.mappings.range(..address.saturating_add(size)).rev();
        before_end.take_while(move |(_, (end, _))| *end > address).map(|(_, &(_, handle))| handle)
    }

    pub fn overlaps(&self, address: u64, size: u64) -> bool {
        self.segment_at(address).is_some() || self.handles_in(address, size).next().is_some()
    }

    pub fn device_of(&self, address: u64) -> Option<u8> {
        let mapped = || Some(&self.physicals.get(&self.handles_in(address, 1).next()?)?.pages);
        self.segment_at(address)
            .map(|segment| &segment.pages)
            .or_else(mapped)
            .map(|pages| pages.device)
    }

    /// Whether these bytes start in one of our segments, and are not all within a live block.
    pub fn overruns(&self, address: u64, length: u64) -> bool {
        self.segment_at(address).is_some_and(|segment| {
            segment
                .live_block(address)
                .is_none_or(|block| length > block.address + block.size - address)
        })
    }

    /// Forgets a block that the device is done with.
    pub fn remove_block(&mut self, address: u64) {
        let Some(segment) = self.segment_at_mut(address) else { return };
        segment.blocks.remove(&address);
        if let Some(start) = segment.blocks.is_empty().then_some(segment.addresses.start) {
            self.segments.remove(&start);
        }
    }
}
