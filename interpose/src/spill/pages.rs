//! Host pages that stand in for a card's, and their move to the card.

use super::CacheKind;
use crate::abi::{AccessGrant, AllocationProperties, Handle, MemoryLocation, SUCCESS};
use crate::driver::call_driver;
use crate::layers::calls;
use std::ops::Range;

/// One piece of physical memory. Dropping it releases the handle, but unmaps nothing.
pub struct SpilledPages {
    pub device: u8,
    pub size: u64,
    /// The framework cache that asked for them.
    pub cache: Option<CacheKind>,
    memory: OwnedHandle,
    is_on_host: bool,
}

/// A handle that is ours to release.
pub struct OwnedHandle(pub Handle);

impl OwnedHandle {
    pub fn on_card(device: u8, size: u64) -> Option<Self> {
        calls::create_physical(
            size,
            &AllocationProperties::pinned(MemoryLocation::on_device(device)),
        )
        .map(Self)
    }
}

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        calls::release_physical(self.0);
    }
}

/// Where pages are mapped.
#[derive(Clone, Copy)]
pub struct PagePlacement {
    pub address: u64,
    pub size: u64,
    pub offset: u64,
}

impl PagePlacement {
    pub fn addresses(self) -> Range<u64> {
        self.address..self.address + self.size
    }

    fn access(self) -> Vec<(u8, u32)> {
        let all =
            (0..calls::device_count()).map(|device| (device, calls::access(self.address, device)));
        all.filter(|&(_, flags)| flags != 0).collect()
    }

    /// Puts `handle` in the place of whatever is mapped here.
    fn remap(self, handle: Handle, access: &[(u8, u32)]) -> bool {
        calls::unmap(self.address, self.size);
        calls::map(self.address, self.size, self.offset, handle) == SUCCESS
            && access.iter().all(|&(device, flags)| {
                calls::set_access(self.addresses(), device, flags) == SUCCESS
            })
    }
}

impl SpilledPages {
    /// On the NUMA node nearest the device. The host gets no access to them: with it, the driver
    /// would run their copies on the processor, and make each wait.
    pub fn new(device: u8, size: u64, cache: Option<CacheKind>) -> Result<Self, String> {
        const NEAREST_HOST_NODE: i32 = 134;
        let node = calls::device_attribute(NEAREST_HOST_NODE, device);
        let properties = node
            .map(|node| AllocationProperties::pinned(MemoryLocation::on_host_node(node.max(0))));
        let properties = properties
            .filter(calls::has_pages)
            .ok_or("that needs a driver for CUDA 12.2 or later")?;
        let host = calls::create_physical(size, &properties)
            .ok_or("the driver gives no more host memory")?;
        Ok(Self { device, size, cache, memory: OwnedHandle(host), is_on_host: true })
    }

    pub fn is_on_host(&self) -> bool {
        self.is_on_host
    }

    pub fn handle(&self) -> Handle {
        self.memory.0
    }

    /// The device's context must be current and idle, and no other thread may be making calls.
    /// Unless it returns true, all is as it was.
    pub fn move_to_card(&mut self, placements: &[PagePlacement]) -> bool {
        let host = self.handle();
        let Some(card) =
            OwnedHandle::on_card(self.device, self.size).filter(|card| self.copy_to(card))
        else {
            return false;
        };
        let access: Vec<_> = placements.iter().map(|placement| placement.access()).collect();
        let mut places = placements.iter().zip(&access);
        if !places.clone().all(|(placement, access)| placement.remap(card.0, access)) {
            places.by_ref().for_each(|(placement, access)| _ = placement.remap(host, access));
            return false;
        }
        (self.memory, self.is_on_host) = (card, false);
        true
    }

    /// Through addresses of its own, since the program's may be unmapped or read-only.
    fn copy_to(&self, card: &OwnedHandle) -> bool {
        let Some(window) = calls::reserve(2 * self.size) else { return false };
        let [from, to] = [0, self.size].map(|at| PagePlacement {
            address: window.start + at,
            size: self.size,
            offset: 0,
        });
        let open = |place: PagePlacement, handle| {
            calls::map(place.address, place.size, 0, handle) == SUCCESS
                && calls::set_access(place.addresses(), self.device, AccessGrant::READ_WRITE)
                    == SUCCESS
        };
        let copied = open(from, self.handle())
            && open(to, card.0)
            && call_driver!(c"cuMemcpyDtoD_v2"(to.address => u64, from.address => u64, self.size => u64))
                == Some(SUCCESS)
            && calls::synchronize() == SUCCESS;
        for place in [from, to] {
            calls::unmap(place.address, place.size);
        }
        calls::unreserve(window);
        copied
    }
}
