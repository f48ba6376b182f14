//! Where the pool's memory comes from, and the meter on it.

use std::ops::Range;

use crate::PAGE;

/// The driver, or a model of it. A refusal needs no reason: the caller asks the driver itself next.
pub trait Upstream {
    /// One whole allocation. One of a page or more is aligned to at least [`crate::ALIGNMENT`].
    fn allocate(&mut self, size: u64) -> Option<u64>;
    fn release(&mut self, address: u64, size: u64);

    /// MappedPage-aligned addresses to map pages into, or `None` where there is no virtual memory.
    fn reserve(&mut self) -> Option<Range<u64>>;
    fn unreserve(&mut self, addresses: Range<u64>);
    /// A handle to one page of physical memory.
    fn create_page(&mut self) -> Option<u64>;
    fn destroy_page(&mut self, page: u64);
    fn map(&mut self, address: u64, page: u64) -> Option<()>;
    fn unmap(&mut self, address: u64);
    /// Opens newly mapped pages to the device and its peers.
    fn grant(&mut self, addresses: Range<u64>) -> Option<()>;

    /// Marks all work queued so far, or gives `None` if that cannot be done now.
    fn fence(&mut self) -> Option<u64>;
    /// Whether the work before `fence` is done, after waiting for it if `wait`. True spends the fence.
    fn passed(&mut self, fence: u64, wait: bool) -> bool;
}

/// An upstream with the count of what was taken from it, and a cap on that.
pub(crate) struct MeteredUpstream<U> {
    pub upstream: U,
    pub held: u64,
    pub peak_held: u64,
    /// Calls that took, moved or returned memory.
    pub calls: u64,
    maximum: u64,
}

impl<U: Upstream> MeteredUpstream<U> {
    pub fn new(upstream: U, maximum: u64) -> Self {
        Self { upstream, held: 0, peak_held: 0, calls: 0, maximum }
    }

    pub fn call(&mut self) -> &mut U {
        self.calls += 1;
        &mut self.upstream
    }

    pub fn allocate(&mut self, size: u64) -> Option<u64> {
        self.take(size, |upstream| upstream.allocate(size))
    }

    pub fn release(&mut self, address: u64, size: u64) {
        self.call().release(address, size);
        self.held -= size;
    }

    pub fn create_page(&mut self) -> Option<u64> {
        self.take(PAGE, U::create_page)
    }

    pub fn destroy_page(&mut self, page: u64) {
        self.call().destroy_page(page);
        self.held -= PAGE;
    }

    fn take(&mut self, size: u64, ask: impl FnOnce(&mut U) -> Option<u64>) -> Option<u64> {
        let held = self.held.checked_add(size).filter(|&held| held <= self.maximum)?;
        let taken = ask(self.call())?;
        self.held = held;
        self.peak_held = self.peak_held.max(held);
        Some(taken)
    }
}
