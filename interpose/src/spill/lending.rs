//! What `--fix=stream_weights` asks for: how much does not fit, and host memory to keep it in.
//!
//! That memory is within the bound of spilling, and a device can use it like its own. It never moves.

use super::pages::{OwnedPages, piece_sizes};
use super::{Spilling, active};
use crate::abi::{AccessGrant, SUCCESS};
use crate::layers::calls;
use crate::threads::{Guard, lock};
use gpumemtrace_pool::PAGE;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

/// A block that the device may still be using after this long is never taken back.
const PATIENCE: Duration = Duration::from_secs(10);

/// By address.
#[derive(Default)]
pub struct LentBlocks(Mutex<BTreeMap<u64, Vec<OwnedPages>>>);

/// The most bytes that the device has lacked since the last call. -1 without spilling.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_take_shortfall(device: u8) -> i64 {
    let _guard = Guard::enter();
    active().map_or(-1, |spilling| spilling.take_shortfall(device))
}

/// 0 if there is none.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_borrow_host_block(device: u8, size: u64) -> u64 {
    let _guard = Guard::enter();
    active().and_then(|spilling| spilling.lend(device, size)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_return_host_block(address: u64) {
    let _guard = Guard::enter();
    if let Some(spilling) = active().filter(|it| it.devices_become_idle(PATIENCE)) {
        let pages = lock(&spilling.lent.0).remove(&address);
        pages.into_iter().for_each(|pages| spilling.take_back(address, pages));
    }
}

fn places(start: u64, pages: &[OwnedPages]) -> impl Iterator<Item = (Range<u64>, &OwnedPages)> {
    pages.iter().scan(start, |at, pages| {
        *at += pages.size;
        Some((*at - pages.size..*at, pages))
    })
}

impl Spilling {
    fn take_shortfall(&self, device: u8) -> i64 {
        let mut book = lock(&self.book);
        let (most, on_host) = (book.most_at_overflow.remove(&device), book.on_host_for(device));
        // A graph has the addresses that its tensors had.
        if (most, on_host) == (None, 0) || book.pieces.values().any(|piece| piece.is_in_graph) {
            return 0;
        }
        drop(book);
        let Some(spare) = self.spare_on_card(device, 1) else { return 0 };
        (on_host as i64 - spare.max(0)).max(most.unwrap_or(0) as i64)
    }

    fn lend(&self, device: u8, size: u64) -> Option<u64> {
        let size = size.checked_next_multiple_of(PAGE)?;
        let addresses = calls::reserve(size)?;
        let Ok(pages) = self.stock.take(device, piece_sizes(size), size) else {
            calls::unreserve(addresses);
            return None;
        };
        let start = addresses.start;
        if places(start, &pages).all(|(place, pages)| pages.map_at(place.start) == SUCCESS)
            && calls::set_access(addresses, device, AccessGrant::READ_WRITE) == SUCCESS
        {
            lock(&self.lent.0).insert(start, pages);
            return Some(start);
        }
        self.take_back(start, pages);
        None
    }

    fn take_back(&self, start: u64, pages: Vec<OwnedPages>) {
        places(start, &pages).for_each(|(place, pages)| _ = calls::unmap(place.start, pages.size));
        calls::unreserve(start..start + pages.iter().map(|it| it.size).sum::<u64>());
        self.stock.put_back(pages);
    }
}
