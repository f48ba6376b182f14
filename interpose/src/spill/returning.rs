//! Moving spilled pages to the card, once it has room.

use super::Spilling;
use super::book::SpillBook;
use super::pages::SpilledPages;
use crate::abi::{Handle, NOT_READY, SUCCESS};
use crate::layers::{self, calls, coarse_clock};
use crate::threads::{Guard, lock};
use crate::{driver, session};
use gpumemtrace_capture::{Op, Space};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// In nanoseconds: the least time between two looks for room, and after a device was found busy.
const BETWEEN_LOOKS: i64 = 2_000_000;
const AFTER_GIVING_UP: i64 = 10_000_000_000;
const LONGEST_WAIT_FOR_CALLS: Duration = Duration::from_millis(20);
/// A kernel may be waiting for a call that we hold back, so the wait for the devices must end.
const LONGEST_WAIT_FOR_DEVICES: Duration = Duration::from_secs(1);

fn wait_until<T>(longest: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    loop {
        match attempt() {
            None if since.elapsed() < longest => sleep(Duration::from_micros(50)),
            result => return result,
        }
    }
}

impl Spilling {
    /// A cache's pages may hold nothing, so they wait until it has been emptied.
    pub(super) fn return_if_due(&self) {
        let now = coarse_clock();
        if self.is_on_host.load(Acquire) && now >= self.next_return.load(Relaxed) {
            self.next_return.store(now + BETWEEN_LOOKS, Relaxed);
            self.remind();
            self.return_pages(|pages| pages.cache.is_none() || !self.caches.can_be_emptied());
        }
    }

    /// Moves those of the `wanted` pages that there is room for.
    pub(super) fn return_pages(&self, wanted: impl Fn(&SpilledPages) -> bool) {
        let _guard = Guard::enter();
        let is_movable = |pages: &SpilledPages| pages.is_on_host() && wanted(pages);
        let sizes: BTreeSet<_> = lock(&self.book)
            .pages()
            .filter(|pages| is_movable(pages))
            .map(|pages| (pages.device, pages.size))
            .collect();
        let mut smallest = Vec::from_iter(sizes);
        smallest.dedup_by_key(|(device, _)| *device);
        // Without a session, nothing tells us of captures and contexts.
        if session::current().is_none()
            || !smallest.into_iter().any(|(device, size)| self.make_room(device, size))
        {
            return;
        }
        let gate = wait_until(LONGEST_WAIT_FOR_CALLS, || self.gate.try_write().ok());
        // A capture that is about to begin waits at the gate.
        if gate.is_none() || self.session.captures.any() || !self.devices_become_idle() {
            return self.next_return.store(coarse_clock() + AFTER_GIVING_UP, Relaxed);
        }
        self.session.sampler.note_memory_change();
        self.update(|book| self.move_all(book, &is_movable));
        self.session.sampler.sample_soon();
    }

    /// Has the pool give back its idle memory, if that would make the room.
    fn make_room(&self, device: u8, size: u64) -> bool {
        let idle: u64 = layers::installed().iter().map(|layer| layer.idle_bytes(device)).sum();
        if idle > 0 && self.has_room(device, size.saturating_sub(idle)) {
            layers::installed().iter().for_each(|layer| layer.release_idle());
        }
        self.has_room(device, size)
    }

    fn has_room(&self, device: u8, size: u64) -> bool {
        self.spare_on_card(device, 1).is_some_and(|spare| spare >= size as i64)
    }

    fn devices_become_idle(&self) -> bool {
        let mut contexts = self.session.contexts.handles_besides(0);
        contexts.extend(driver::current_context().filter(|&current| current != 0));
        contexts.into_iter().all(|context| {
            let Some(event) = calls::mark_context(context) else { return false };
            let passed =
                || Some(calls::event_status(event, false)).filter(|&status| status != NOT_READY);
            let status = wait_until(LONGEST_WAIT_FOR_DEVICES, passed);
            calls::destroy_event(event);
            status == Some(SUCCESS)
        })
    }

    fn move_all(&self, book: &mut SpillBook, is_movable: &dyn Fn(&SpilledPages) -> bool) {
        let try_move = |pages: &mut SpilledPages, placements: &[_]| {
            let context = self
                .context_on(pages.device)
                .filter(|_| is_movable(pages) && self.has_room(pages.device, pages.size));
            context
                .and_then(|context| calls::in_context(context, || pages.move_to_card(placements)))
                == Some(true)
        };
        let note = |device, space, address| {
            self.session
                .trace
                .inspect(|trace| trace.note(device, Op::SpillReturn { space, address }));
        };
        for segment in book.segments.values_mut() {
            let placement = segment.placement();
            if segment.blocks.values().any(|block| !block.is_freed)
                && try_move(&mut segment.pages, &[placement])
            {
                segment
                    .blocks
                    .keys()
                    .for_each(|&address| note(segment.pages.device, Space::Linear, address));
            }
        }
        for (&handle, physical) in &mut book.physicals {
            if try_move(&mut physical.pages, &physical.placements) {
                note(physical.pages.device, Space::Handle, handle);
            }
        }
    }

    /// A context on `device` that exists already.
    pub(super) fn context_on(&self, device: u8) -> Option<Handle> {
        if driver::current_device() == Some(device) {
            return driver::current_context();
        }
        self.session.contexts.primary(device).map(|(handle, _)| handle)
    }
}
