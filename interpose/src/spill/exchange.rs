//! Moving pieces between the card and the host.
//!
//! The link carries both directions at once, and a piece is mapped anew while the next ones are being
//! copied. Until its copy has ended a piece keeps its old pages, so any step may fail.

use super::Spilling;
use super::book::SpillBook;
use super::gate::{ClosedGate, wait_until};
use super::pages::{LARGEST_PIECE, OwnedPages};
use super::sharing::would_lose_atomics;
use super::timing::TimedWork;
use crate::abi::{Handle, NOT_READY, SUCCESS};
use crate::driver::{self, call_driver, if_ok};
use crate::layers::calls;
use crate::threads::lock;
use gpumemtrace_capture::{Op, Space};
use gpumemtrace_planner::{PieceId, PlannedMoves};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// In each direction, so that the link never waits for us.
const COPIES_UNDER_WAY: usize = 2;
/// How long we try to put a piece's old pages back, after the driver would not map its new ones.
const LONGEST_UNDOING: Duration = Duration::from_secs(1);

/// Each address at which the program has a piece, with the devices that can use it there, and how.
type PiecePlaces = Vec<(u64, Vec<(u8, u32)>)>;

struct PieceCopy {
    id: PieceId,
    places: PiecePlaces,
    target: OwnedPages,
    work: TimedWork,
}

/// The copies in one direction.
struct CopyLane {
    stream: Handle,
    to_host: bool,
    /// By size, each with its place in the plan. No list is empty.
    waiting: BTreeMap<u64, VecDeque<(usize, PieceId)>>,
    under_way: VecDeque<PieceCopy>,
    moved: Vec<PieceId>,
}

impl CopyLane {
    fn new(to_host: bool, pieces: &[PieceId], book: &SpillBook) -> Option<Self> {
        const NON_BLOCKING: u32 = 1;
        let mut stream = 0;
        let status =
            call_driver!(c"cuStreamCreate"(&mut stream => *mut Handle, NON_BLOCKING => u32));
        let (stream, (under_way, moved)) = (if_ok(status, stream)?, Default::default());
        let mut waiting = BTreeMap::<_, VecDeque<_>>::new();
        for (place, &id) in pieces.iter().enumerate() {
            waiting.entry(book.pieces[&id].pages.size).or_default().push_back((place, id));
        }
        Some(Self { stream, to_host, waiting, under_way, moved })
    }

    /// That of the first waiting piece which passes the test. It is given a size, and how many wait with it.
    fn first_size(&self, test: impl Fn(u64, usize) -> bool) -> Option<u64> {
        let passing = self.waiting.iter().filter(|&(&size, all)| test(size, all.len()));
        passing.min_by_key(|(_, all)| all.front()).map(|(&size, _)| size)
    }

    fn take_waiting(&mut self, size: u64) -> Option<PieceId> {
        let (_, id) = self.waiting.get_mut(&size)?.pop_front()?;
        self.waiting.retain(|_, all| !all.is_empty());
        Some(id)
    }

    /// How many pages of this size it is going to vacate.
    fn leaving(&self, size: u64) -> usize {
        // With none under way, those that wait may never get their pages.
        let waiting = self.waiting.get(&size).filter(|_| !self.under_way.is_empty());
        let under_way = self.under_way.iter().filter(|it| it.target.size == size);
        under_way.count() + waiting.map_or(0, VecDeque::len)
    }

    fn has_finished_one(&self) -> bool {
        self.under_way.front().is_some_and(|copy| copy.work.status() != NOT_READY)
    }
}

impl Drop for CopyLane {
    fn drop(&mut self) {
        call_driver!(c"cuStreamDestroy_v2"(self.stream => Handle));
    }
}

struct PieceExchange<'a> {
    spilling: &'a Spilling,
    still: &'a ClosedGate<'a>,
    book: &'a mut SpillBook,
    device: u8,
    /// What may still go to the card, counting the pieces that have begun to leave it as gone.
    room: i64,
}

impl PieceExchange<'_> {
    /// Takes a waiting piece, with the pages for it. Those that another has just left are the cheapest, so
    /// a piece waits for any of its size that are `leaving`.
    fn next_move(
        &mut self,
        lane: &mut CopyLane,
        leaving: &dyn Fn(u64) -> usize,
    ) -> Option<(PieceId, OwnedPages)> {
        let (to_host, room) = (lane.to_host, self.room);
        let (vacated, stock) = (&mut self.book.vacated, &self.spilling.stock);
        let fits = |size| to_host || size as i64 <= room;
        let left = |size| vacated.iter().position(|it| (it.is_on_host, it.size) == (to_host, size));
        if let Some(size) = lane.first_size(|size, _| fits(size) && left(size).is_some()) {
            let at = left(size)?;
            return lane.take_waiting(size).zip(Some(vacated.swap_remove(at)));
        }
        let size = lane.first_size(|size, count| fits(size) && count > leaving(size))?;
        stock.put_back(vacated.extract_if(.., |it| it.is_on_host == to_host));
        let pages = match to_host {
            true => stock.take(self.device, [size].into_iter(), size).ok()?.pop(),
            false => OwnedPages::on_card(self.device, size),
        }?;
        lane.take_waiting(size).zip(Some(pages))
    }

    /// Begins as many copies as there are pages for.
    fn fill(&mut self, lane: &mut CopyLane, leaving: &dyn Fn(u64) -> usize) {
        while lane.under_way.len() < COPIES_UNDER_WAY
            && let Some((id, mut target)) = self.next_move(lane, leaving)
        {
            let size = target.size;
            match self.begin_copy(id, &mut target, lane.stream) {
                Some((places, work)) => {
                    self.room += if lane.to_host { size as i64 } else { -(size as i64) };
                    lane.under_way.push_back(PieceCopy { id, places, target, work });
                }
                None => self.book.vacated.push(target),
            }
        }
    }

    /// `None` if the driver will not say, since the piece would come back with too little access.
    fn access_at(&self, address: u64) -> Option<Vec<(u8, u32)>> {
        let mut users = Vec::new();
        for device in 0..driver::device_count() {
            let is_in_use = || device == self.device || self.spilling.context_on(device).is_some();
            let flags = calls::access(address, device).or_else(|| (!is_in_use()).then_some(0))?;
            users.extend((flags != 0).then_some((device, flags)));
        }
        Some(users)
    }

    fn begin_copy(
        &mut self,
        id: PieceId,
        to: &mut OwnedPages,
        stream: Handle,
    ) -> Option<(PiecePlaces, TimedWork)> {
        let addresses = self.book.pieces[&id].places.iter();
        let places: PiecePlaces =
            addresses.map(|&at| Some((at, self.access_at(at)?))).collect::<Option<_>>()?;
        let mut users = places.iter().flat_map(|(_, users)| users);
        if to.is_on_host && users.any(|&(user, _)| would_lose_atomics(user, self.device)) {
            return None;
        }
        let piece = self.book.pieces.get_mut(&id)?;
        let (size, from, to) = (to.size, piece.pages.window()?, to.window()?);
        let copy = TimedWork::begin(stream)?;
        let status = call_driver!(c"cuMemcpyDtoDAsync_v2"(to => u64, from => u64, size => u64, stream => Handle));
        if status == Some(SUCCESS) && copy.end(stream) {
            return Some((places, copy));
        }
        // It may be under way even so.
        call_driver!(c"cuStreamSynchronize"(stream => Handle));
        None
    }

    /// Gives the program's addresses to the oldest copy, which has ended.
    fn finish_one(&mut self, lane: &mut CopyLane) {
        let Some(PieceCopy { id, places, target, work }) = lane.under_way.pop_front() else {
            return;
        };
        let place = |pages: &OwnedPages| {
            places.iter().filter(|(place, access)| !pages.replace_at(*place, access)).count() == 0
        };
        let is_copied = work.status() == SUCCESS;
        if is_copied && place(&target) {
            lock(&self.spilling.trials).note_copy(target.size, &work);
            lane.moved.push(id);
            let vacated = self.book.replace_pages(id, target);
            return self.book.vacated.push(vacated);
        }
        self.room += if lane.to_host { -(target.size as i64) } else { target.size as i64 };
        if !is_copied {
            // It may be under way even so.
            call_driver!(c"cuStreamSynchronize"(lane.stream => Handle));
            return self.book.vacated.push(target);
        }
        // The driver may lack room for its page tables.
        self.book.vacated.retain(|pages| pages.is_on_host);
        let old = &self.book.pieces[&id].pages;
        if wait_until(LONGEST_UNDOING, || place(old).then_some(())).is_some() {
            return self.book.vacated.push(target);
        }
        // Either pages may be mapped now, or none. So these must never serve another piece.
        std::mem::forget(target);
        self.still.jam();
        self.spilling.announce_once("the driver would not map a block again after a move, so its next use may fail; no more will move");
    }

    fn run(&mut self, lanes: &mut [CopyLane; 2]) {
        loop {
            let [out, back] = lanes;
            self.fill(out, &|_| 0);
            self.fill(back, &|size| out.leaving(size));
            if lanes.iter().all(|lane| lane.under_way.is_empty()) {
                return;
            }
            wait_until(Duration::MAX, || {
                lanes.iter().any(CopyLane::has_finished_one).then_some(())
            });
            for lane in lanes.iter_mut().filter(|lane| lane.has_finished_one()) {
                self.finish_one(lane);
            }
        }
    }
}

impl Spilling {
    /// Makes the moves that `plan` gives for the book and the card's room as they are now. False if
    /// it wanted some, and none could be made.
    pub(super) fn exchange(
        &self,
        still: &ClosedGate,
        device: u8,
        plan: impl FnOnce(&SpillBook, i64) -> PlannedMoves,
    ) -> bool {
        let exchange = |book: &mut SpillBook| {
            let (since, spare) = (Instant::now(), self.spare_on_card(device, 1)?);
            let PlannedMoves { to_card, to_host } = plan(book, spare);
            if to_card.is_empty() {
                return Some(());
            }
            let mut lanes =
                [CopyLane::new(true, &to_host, book)?, CopyLane::new(false, &to_card, book)?];
            // With the host at its bound, the reserve lends the room for a first piece to leave it.
            let room = spare + LARGEST_PIECE as i64;
            PieceExchange { spilling: self, still, book, device, room }.run(&mut lanes);
            self.record_moves(book, device, &lanes, since.elapsed());
            lanes.iter().any(|lane| !lane.moved.is_empty()).then_some(())
        };
        self.session.sampler.note_memory_change();
        let in_context = |context| calls::in_context(context, || self.update(exchange))?;
        let has_moved = self.context_on(device).and_then(in_context).is_some();
        self.session.sampler.note_memory_change();
        has_moved
    }

    fn record_moves(&self, book: &SpillBook, device: u8, lanes: &[CopyLane; 2], took: Duration) {
        let Some(trace) = self.session.trace else { return };
        let [to_host, to_card] = lanes
            .each_ref()
            .map(|lane| lane.moved.iter().map(|id| book.pieces[id].pages.size).sum());
        trace.note(
            device,
            Op::SpillTraffic { to_card, to_host, nanoseconds: took.as_nanos() as u64 },
        );
        let mut noted = BTreeSet::new();
        // Those that left come first, so that an episode does not seem to end in between.
        let owners = lanes.iter().flat_map(|lane| &lane.moved).map(|id| book.pieces[id].owner);
        for (space, key) in owners.filter(|&owner| noted.insert(owner)) {
            let note = |address, bytes| match bytes {
                0 => trace.note(device, Op::SpillReturn { space, address }),
                _ => trace.note(device, Op::SpillMove { space, address, bytes }),
            };
            if space == Space::Handle {
                note(key, book.bytes_on_host(book.physicals[&key].pieces.clone()));
            } else {
                let blocks = book.segments[&key].blocks.values().filter(|block| !block.is_freed);
                blocks.for_each(|&block| note(block.address, book.block_bytes_on_host(block)));
            }
        }
    }
}
