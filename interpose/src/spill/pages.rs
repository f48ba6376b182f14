//! Physical memory of ours, on the card or on the host.

use crate::abi::{AccessGrant, AllocationProperties, Handle, MemoryLocation, SUCCESS, Status};
use crate::layers::calls;
use gpumemtrace_pool::PAGE;

/// The driver maps this much of the card in the time that it takes for one page, and a copy of it lasts
/// ten times as long. Mapping host pages takes about as long as copying them, whatever their size.
pub const LARGEST_PIECE: u64 = 32 << 20;

/// The pieces that whole pages are cut into. The driver maps no part of a handle, so having few sizes
/// lets one piece take over the pages of another.
pub fn piece_sizes(mut bytes: u64) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let size = (bytes >= PAGE).then(|| LARGEST_PIECE.min(1 << bytes.ilog2()))?;
        bytes -= size;
        Some(size)
    })
}

/// One handle of the driver's. Dropping it unmaps its window, but none of the program's addresses.
pub struct OwnedPages {
    /// The device that uses them.
    pub device: u8,
    pub size: u64,
    pub is_on_host: bool,
    handle: Handle,
    window: Option<u64>,
}

impl OwnedPages {
    fn new(device: u8, size: u64, location: MemoryLocation) -> Option<Self> {
        let handle = calls::create_physical(size, &AllocationProperties::pinned(location))?;
        Some(Self { device, size, is_on_host: location.device().is_none(), handle, window: None })
    }

    pub fn on_card(device: u8, size: u64) -> Option<Self> {
        Self::new(device, size, MemoryLocation::on_device(device))
    }

    /// On the NUMA node nearest the device, or else on any: a container may forbid choosing one, and
    /// CUDA 13 can do without. The host gets no access to them: with it, the driver would run their
    /// copies on the processor, and make each wait.
    pub fn on_host(device: u8, size: u64) -> Result<Self, &'static str> {
        const NEAREST_HOST_NODE: i32 = 134;
        let node = calls::device_attribute(NEAREST_HOST_NODE, device);
        let near = node.map(|node| MemoryLocation::on_host_node(node.max(0)));
        let mut places = (near.into_iter().chain([MemoryLocation::on_host()]))
            .filter(|&place| calls::has_pages(&AllocationProperties::pinned(place)))
            .peekable();
        places.peek().ok_or("that needs a driver for CUDA 12.2 or later")?;
        let mut pages = places.find_map(|place| Self::new(device, size, place)).ok_or(
            "the driver gives no more host memory (in Docker it may need --cap-add SYS_NICE)",
        )?;
        // This takes as long as a copy, so it is done once, and if possible ahead.
        pages.window();
        Ok(pages)
    }

    pub fn map_at(&self, address: u64) -> Status {
        calls::map(address, self.size, 0, self.handle)
    }

    /// Puts them in the place of whatever is mapped at `address`. In between, nothing is.
    pub fn replace_at(&self, address: u64, access: &[(u8, u32)]) -> bool {
        calls::unmap(address, self.size);
        self.map_at(address) == SUCCESS
            && access.iter().all(|&(device, flags)| {
                calls::set_access(address..address + self.size, device, flags) == SUCCESS
            })
    }

    /// An address of their own to copy through, since the program's may be unmapped or read-only.
    pub fn window(&mut self) -> Option<u64> {
        if self.window.is_none() {
            let addresses = calls::reserve(self.size)?;
            self.window = Some(addresses.start);
            if self.map_at(addresses.start) != SUCCESS
                || calls::set_access(addresses, self.device, AccessGrant::READ_WRITE) != SUCCESS
            {
                self.close_window();
            }
        }
        self.window
    }

    fn close_window(&mut self) {
        if let Some(start) = self.window.take() {
            calls::unmap(start, self.size);
            calls::unreserve(start..start + self.size);
        }
    }
}

impl Drop for OwnedPages {
    fn drop(&mut self) {
        self.close_window();
        calls::release_physical(self.handle);
    }
}
