//! `GPUMEMTRACE_SPILL`: serves an allocation that the card has no room for from host memory.
//!
//! What spills is virtual memory, with host pages mapped for the device. Once the card has room,
//! its own pages take their place behind the same addresses.

mod admission;
mod allowance;
mod announcing;
mod blocks;
mod book;
mod caches;
mod pages;
mod physical;
mod queries;
mod returning;
mod sharing;

pub use caches::{CacheKind, CacheLevels, cache_changed, cache_is_growing, cache_refused};

use crate::abi::{INVALID_VALUE, PlainMemory, SUCCESS, Status};
use crate::layers::{Beneath, DriverRequest, Peers, ReroutingLayer};
use crate::session::Session;
use crate::settings;
use crate::threads::lock;
use admission::CardRoom;
use allowance::HostAllowance;
use announcing::Announcer;
use book::SpillBook;
use caches::CacheWatch;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};
use std::sync::{Mutex, PoisonError, RwLock};

static SPILLING: AtomicPtr<Spilling> = AtomicPtr::new(null_mut());

struct Spilling {
    session: &'static Session,
    allowance: HostAllowance,
    room: CardRoom,
    peers: Peers,
    book: Mutex<SpillBook>,
    /// Whether the book has anything, and anything on the host. Until then calls take no lock.
    has_spilled: AtomicBool,
    is_on_host: AtomicBool,
    /// Calls share it while anything is on the host, and pages move only while no call has it.
    gate: RwLock<()>,
    /// By the coarse clock.
    next_return: AtomicI64,
    caches: CacheWatch,
    announcer: Announcer,
}

/// The layer, if it is switched on.
pub fn start(session: &'static Session) -> Option<&'static dyn ReroutingLayer> {
    let allowance = HostAllowance::new(settings::size_or_off("GPUMEMTRACE_SPILL")?);
    let spilling: &'static Spilling = Box::leak(Box::new(Spilling {
        session,
        allowance,
        room: CardRoom::default(),
        peers: Peers::default(),
        book: Mutex::default(),
        has_spilled: false.into(),
        is_on_host: false.into(),
        gate: RwLock::default(),
        next_return: 0.into(),
        caches: CacheWatch::default(),
        announcer: Announcer::default(),
    }));
    SPILLING.store(std::ptr::from_ref(spilling).cast_mut(), Release);
    Some(spilling)
}

#[inline]
fn active() -> Option<&'static Spilling> {
    // SAFETY: a stored value is never freed.
    unsafe { SPILLING.load(Acquire).as_ref() }
}

pub fn abandon_after_fork() {
    SPILLING.store(null_mut(), Relaxed);
}

impl ReroutingLayer for Spilling {
    fn serve(&'static self, request: &DriverRequest, beneath: &mut Beneath) -> Status {
        use DriverRequest::*;
        if !self.has_spilled.load(Acquire) {
            return self.serve_new(request, beneath);
        }
        // A wait queues no work, and may last.
        let is_gated = self.is_on_host.load(Acquire) && !matches!(request, Wait);
        let gate = is_gated.then(|| self.gate.read().unwrap_or_else(PoisonError::into_inner));
        let status = self
            .serve_spilled(request, beneath)
            .unwrap_or_else(|| self.serve_new(request, beneath));
        drop(gate);
        if let Free { .. } | FreeInStream { .. } | ReleasePhysical { .. } | Unmap { .. } | Wait =
            request
        {
            self.release_deferred(false);
            self.return_if_due();
        }
        status
    }

    fn device_of(&self, address: u64) -> Option<u8> {
        self.has_spilled.load(Acquire).then(|| lock(&self.book).device_of(address))?
    }
}

impl Spilling {
    /// The calls that matter before anything has spilled.
    #[inline]
    fn serve_new(&self, request: &DriverRequest, beneath: &mut Beneath) -> Status {
        use DriverRequest::*;
        match *request {
            Allocate { memory: PlainMemory::Device, .. }
            | AllocatePitched { .. }
            | AllocateInStream { .. }
            | CreatePhysical { .. } => self.admit(request, beneath),
            CreatePool { out, properties } => {
                let status = beneath.pass(request);
                if status == SUCCESS {
                    self.room.add_pool(out.get(), properties.get());
                }
                status
            }
            // One that is still in the book has been served.
            ReleasePhysical { handle }
            | Map { handle, .. }
            | ExportPhysical { handle }
            | DescribePhysical { handle, .. }
                if physical::is_ours(handle) =>
            {
                INVALID_VALUE
            }
            DestroyPool { pool } => {
                self.room.remove_pool(pool);
                beneath.pass(request)
            }
            PeerAccess { owner, allowed } => {
                self.change_peer_access(request, beneath, owner, allowed)
            }
            EndContext { ended } => {
                let status = beneath.pass(request);
                if let Some(context) = (status == SUCCESS).then(ended).flatten() {
                    self.context_ended(context);
                }
                status
            }
            _ => beneath.pass(request),
        }
    }

    /// `None` unless the call is about memory that has spilled.
    fn serve_spilled(&self, request: &DriverRequest, beneath: &mut Beneath) -> Option<Status> {
        use DriverRequest::*;
        match *request {
            Free { address } => self.free(address, None),
            FreeInStream { address, stream } => self.free(address, Some(stream)),
            Access(ranges) => {
                let book = lock(&self.book);
                ranges
                    .any(|address, length| book.overruns(address, length))
                    .then_some(INVALID_VALUE)
            }
            RangeQuery { start, size, address } => self.address_range(start, size, address),
            AttributeQuery { query, address, single } => {
                self.attributes(query, address, single, || beneath.pass(request))
            }
            Map { address, size, offset, handle } => self.map(address, size, offset, handle),
            Unmap { address, size } => Some(self.unmap(address, size, || beneath.pass(request))),
            RetainPhysical { out, address } => self.retain(out, address),
            ReleasePhysical { handle } => self.release(handle),
            DescribePhysical { out, handle } => self.describe(out, handle),
            SetAccess { address, size, grants } => self.refuse_atomic_peers(address, size, grants),
            Export { address, .. } => self.refuse_export(|book| book.device_of(address).is_some()),
            ExportRange { address, size } => {
                self.refuse_export(|book| book.overlaps(address, size))
            }
            ExportPhysical { handle } => {
                self.refuse_export(|book| book.physicals.contains_key(&handle))
            }
            _ => None,
        }
    }

    /// Changes the book, and then brings all that follows from it up to date.
    fn update<T>(&self, change: impl FnOnce(&mut SpillBook) -> T) -> T {
        let mut book = lock(&self.book);
        let result = change(&mut book);
        let on_host = book.pages().filter(|pages| pages.is_on_host()).map(|pages| pages.size).sum();
        self.is_on_host.store(on_host > 0, Release);
        self.has_spilled.store(!book.is_empty(), Release);
        self.allowance.settle(on_host);
        self.caches.settle(&book);
        result
    }
}
