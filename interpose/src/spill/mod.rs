//! `GPUMEMTRACE_SPILL`: lets a program have more memory than the card has.
//!
//! Large blocks, and any that the card has no room for, are virtual memory of ours. Each piece of one
//! has the card's pages or the host's behind it, and the device can use it either way. Pieces change
//! places behind the same addresses: before a launch that needs them, and once the card has room.
//! `gate` says why that is safe.

mod admission;
mod allowance;
mod announcing;
mod blocks;
mod book;
mod caches;
mod exchange;
mod gate;
mod launches;
mod lending;
mod pages;
mod physical;
mod queries;
mod returning;
mod sharing;
mod stock;
mod tensors;
mod timing;

pub use caches::{CacheKind, CacheLevels, cache_changed, cache_is_growing, cache_refused};
pub use launches::launch_unwatched;

use crate::abi::{INVALID_VALUE, PlainMemory, SUCCESS, Status};
use crate::arguments::AttributeOut;
use crate::layers::{Beneath, DriverRequest, Peers, ReroutingLayer};
use crate::session::Session;
use crate::threads::lock;
use crate::{driver, settings, trace};
use admission::CardRoom;
use announcing::Announcer;
use book::SpillBook;
use caches::CacheWatch;
use gate::CallGate;
use launches::MoveBackoff;
use lending::LentBlocks;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr};
use stock::HostStock;
use tensors::TensorWatch;
use timing::ReadTrials;

static SPILLING: AtomicPtr<Spilling> = AtomicPtr::new(null_mut());

/// What every launch reads comes first.
#[repr(C, align(64))]
struct Spilling {
    gate: CallGate,
    /// Whether pieces move for the launches that need them.
    moves_ahead: bool,
    /// Whether the book has anything, and anything on the host. Until then calls take no lock.
    has_pieces: AtomicBool,
    is_on_host: AtomicBool,
    /// Whether large blocks that fit become ours.
    adopts: AtomicBool,
    session: &'static Session,
    stock: HostStock,
    lent: LentBlocks,
    room: CardRoom,
    peers: Peers,
    book: Mutex<SpillBook>,
    tensors: TensorWatch,
    backoff: MoveBackoff,
    trials: Mutex<ReadTrials>,
    /// By the coarse clock.
    next_return: AtomicI64,
    caches: CacheWatch,
    announcer: Announcer,
}

/// The layer, if it is switched on.
pub fn start(session: &'static Session) -> Option<&'static dyn ReroutingLayer> {
    let stock = HostStock::new(settings::size_or_off("GPUMEMTRACE_SPILL")?);
    driver::look_up_every_call();
    // Ranks hand their blocks to each other. Between GPUs that are no peers, a plain copy takes only
    // the driver's own blocks.
    let is_alone = !trace::is_one_of_several_ranks() && driver::device_count() == 1;
    let choices = [("auto", is_alone), ("on", true), ("off", false)];
    let moves_ahead = settings::choice("GPUMEMTRACE_SPILL_MOVES", &choices)
        && driver::version().is_some_and(|version| version >= 12050);
    let spilling: &'static Spilling = Box::leak(Box::new(Spilling {
        gate: CallGate::default(),
        moves_ahead,
        has_pieces: false.into(),
        is_on_host: false.into(),
        adopts: moves_ahead.into(),
        session,
        stock,
        lent: LentBlocks::default(),
        room: CardRoom::default(),
        peers: Peers::default(),
        book: Mutex::default(),
        tensors: TensorWatch::default(),
        backoff: MoveBackoff::default(),
        trials: Mutex::default(),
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
        match *request {
            Launch { launch, stream } => {
                return self.launch(launch, stream, || beneath.pass(request));
            }
            Replay { graph } => self.before_replay(graph),
            // It may be the call that begins the capture.
            Other if self.session.captures.any() => self.gate.let_marks_finish(),
            _ => {}
        }
        // A wait queues no work, and may last.
        let pass = (!matches!(request, Wait)).then(|| self.gate.enter());
        let has_pieces = self.has_pieces.load(Acquire);
        let status = (has_pieces.then(|| self.serve_spilled(request, beneath)).flatten())
            .unwrap_or_else(|| self.serve_new(request, beneath));
        drop(pass);
        match request {
            Free { .. } | FreeInStream { .. } | ReleasePhysical { .. } | Unmap { .. } | Wait
                if has_pieces =>
            {
                self.release_deferred(false);
                self.return_if_due();
            }
            _ => {}
        }
        if let Allocate { .. } | CreatePhysical { .. } | Wait = request {
            self.stock_up_if_due();
        }
        status
    }

    fn device_of(&self, address: u64) -> Option<u8> {
        self.has_pieces.load(Acquire).then(|| lock(&self.book).device_of(address))?
    }

    fn before_exit(&self) {
        self.stock.close();
    }
}

impl Spilling {
    /// The calls that matter before anything has spilled.
    #[inline]
    fn serve_new(&'static self, request: &DriverRequest, beneath: &mut Beneath) -> Status {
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
                let _unwatched = self.gate.context_ends.write();
                lock(&self.trials).forget_launches();
                let status = beneath.pass(request);
                if let Some(context) = (status == SUCCESS).then(ended).flatten() {
                    self.context_ended(context);
                    // The handler would do so too late: by then a mover could have used the handle.
                    self.session.contexts.end(context);
                }
                status
            }
            _ => beneath.pass(request),
        }
    }

    /// `None` unless the call is about memory of ours.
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
            // A network or storage library asks for this before it hands a block to a device.
            SetAttribute { attribute: AttributeOut::SYNC_MEMOPS, address, .. } => {
                self.refuse_export(|book| book.segment_at(address).is_some())
            }
            ExportRange { address, size } => {
                self.refuse_export(|book| book.pieces_in(address, size).next().is_some())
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
        let before = book.bytes;
        let result = change(&mut book);
        self.stock.put_back(book.vacated.drain(..));
        self.is_on_host.store(book.has_any_on_host(), Release);
        self.has_pieces.store(book.bytes > 0, Release);
        self.caches.note_freed(before.saturating_sub(book.bytes));
        self.caches.settle(&book);
        result
    }
}
