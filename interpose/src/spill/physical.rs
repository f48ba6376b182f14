//! Spilling the physical memory that a program creates and maps itself.
//!
//! The driver's handle changes when the pages move to the card, so the program gets one of ours.

use super::Spilling;
use super::admission::SpillCandidate;
use super::book::{SpillBook, SpilledPhysical};
use super::pages::{PagePlacement, SpilledPages};
use crate::abi::{AllocationProperties, Handle, INVALID_VALUE, SUCCESS, Status};
use crate::arguments::Arg;
use crate::layers::{Caller, calls};
use crate::threads::lock;
use gpumemtrace_capture::{Op, Space};

/// No address has this top, and no counter of the driver's gets so far.
const FIRST_HANDLE: Handle = 0x5b11 << 48;

pub fn is_ours(handle: Handle) -> bool {
    handle >> 48 == FIRST_HANDLE >> 48
}

impl Spilling {
    pub(super) fn spill_physical(
        &self,
        wanted: SpillCandidate,
        mut properties: AllocationProperties,
        caller: &mut dyn Caller,
    ) -> Result<Handle, String> {
        let SpillCandidate { device, size, cache, .. } = wanted;
        self.check_peers(
            self.session.contexts.primary(device).map_or(0, |(handle, _)| handle),
            device,
        )?;
        (properties.handle_types, properties.rdma, properties.compression) = (0, 0, 0);
        let handle = self.update(|book| {
            self.allowance.claim(size)?;
            let pages = SpilledPages::new(device, size, cache)?;
            book.serials += 1;
            let handle = FIRST_HANDLE + book.serials;
            book.physicals.insert(
                handle,
                SpilledPhysical { pages, properties, references: 1, placements: Vec::new() },
            );
            Ok::<_, String>(handle)
        })?;
        caller.note_on(device, Op::Spill { space: Space::Handle, address: handle, bytes: size });
        Ok(handle)
    }

    pub(super) fn map(
        &self,
        address: u64,
        size: u64,
        offset: u64,
        handle: Handle,
    ) -> Option<Status> {
        let mut book = lock(&self.book);
        let physical = book.physicals.get_mut(&handle)?;
        let status = calls::map(address, size, offset, physical.pages.handle());
        if status != SUCCESS {
            return Some(status);
        }
        physical.placements.push(PagePlacement { address, size, offset });
        let (device, is_on_host) = (physical.pages.device, physical.pages.is_on_host());
        book.mappings.insert(address, (address + size, handle));
        // A cache makes all the pages of a request before it maps one, and none if it cannot have them all.
        let unmapped = book.physicals.values().filter(|physical| physical.placements.is_empty());
        let request = size + unmapped.map(|physical| physical.pages.size).sum::<u64>();
        drop(book);
        if is_on_host {
            self.announce_spill(device, request);
        }
        Some(SUCCESS)
    }

    pub(super) fn unmap(&self, address: u64, size: u64, pass: impl FnOnce() -> Status) -> Status {
        let handles: Vec<Handle> = lock(&self.book).handles_in(address, size).collect();
        let status = pass();
        if status == SUCCESS && !handles.is_empty() {
            let unmapped = address..address.saturating_add(size);
            self.update(|book| {
                book.mappings.retain(|start, (_, handle)| {
                    !unmapped.contains(start) || !handles.contains(handle)
                });
                for &handle in &handles {
                    change(book, handle, |physical| {
                        physical.placements.retain(|place| !unmapped.contains(&place.address))
                    });
                }
            });
        }
        status
    }

    pub(super) fn retain(&self, out: Arg<Handle>, address: u64) -> Option<Status> {
        let mut book = lock(&self.book);
        if book.segment_at(address).is_some() {
            return Some(INVALID_VALUE);
        }
        let handle = book.handles_in(address, 1).next().filter(|_| !out.is_null())?;
        change(&mut book, handle, |physical| physical.references += 1);
        out.set(handle);
        Some(SUCCESS)
    }

    pub(super) fn release(&self, handle: Handle) -> Option<Status> {
        if lock(&self.book).physicals.get(&handle)?.references == 0 {
            return Some(INVALID_VALUE);
        }
        self.update(|book| {
            change(book, handle, |physical| {
                physical.references = physical.references.saturating_sub(1)
            })
        });
        Some(SUCCESS)
    }

    pub(super) fn describe(
        &self,
        out: Arg<AllocationProperties>,
        handle: Handle,
    ) -> Option<Status> {
        let properties =
            lock(&self.book).physicals.get(&handle).filter(|_| !out.is_null())?.properties;
        out.set(properties);
        Some(SUCCESS)
    }
}

/// The memory lives while it has a reference or a mapping.
fn change(book: &mut SpillBook, handle: Handle, change: impl FnOnce(&mut SpilledPhysical)) {
    let Some(physical) = book.physicals.get_mut(&handle) else { return };
    change(physical);
    if physical.references == 0 && physical.placements.is_empty() {
        book.physicals.remove(&handle);
    }
}
