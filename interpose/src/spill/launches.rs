//! Bringing a launch's memory to the card before it runs.
//!
//! Its arguments are all that we see. What it reaches in another way is used where it is.

use super::book::SpillBook;
use super::timing::TimedWork;
use super::{Spilling, active};
use crate::abi::{Handle, SUCCESS, Status};
use crate::arguments::KernelLaunch;
use crate::threads::lock;
use crate::{layers, uses};
use gpumemtrace_capture::Space;
use gpumemtrace_planner::{Leeway, PieceId, PieceState, PlannedMoves};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::time::{Duration, Instant};

/// How long a launch waits for the work before it, which may be waiting for this launch. It doubles
/// with each failure, in case that work is only long.
const PATIENCE: Duration = Duration::from_secs(4);
const MOST_DOUBLINGS: u32 = 4;
/// After a failure the program is left alone for this many times as long as it took, and then some.
const PAUSE_FACTOR: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// Of shared memory. A reduction takes less.
const SMALLEST_TILES: u32 = 16 << 10;

/// Keeps attempts at moves that come to nothing from taking the program's time.
#[derive(Default)]
pub struct MoveBackoff {
    doublings: AtomicU32,
    /// By the coarse clock.
    paused_until: AtomicI64,
}

impl MoveBackoff {
    fn is_paused(&self) -> bool {
        layers::coarse_clock() < self.paused_until.load(Relaxed)
    }

    /// `succeeds` is given its patience.
    fn attempt(&self, succeeds: impl FnOnce(Duration) -> bool) {
        let (since, doublings) = (Instant::now(), self.doublings.load(Relaxed));
        if succeeds(PATIENCE * (1 << doublings)) {
            return self.doublings.store(0, Relaxed);
        }
        self.doublings.store(MOST_DOUBLINGS.min(doublings + 1), Relaxed);
        let pause = since.elapsed() * PAUSE_FACTOR + SHORTEST_PAUSE * (1 << doublings);
        self.paused_until.store(layers::coarse_clock() + pause.as_nanos() as i64, Relaxed);
    }
}

/// Makes a launch that goes past the layers, unless one of them has to see it.
#[inline(always)]
pub fn launch_unwatched(real: impl FnOnce() -> Status) -> Option<Status> {
    let layers = layers::installed().len();
    let spilling = (layers == 1).then(active).flatten().filter(|it| !it.is_watching());
    let pass = spilling.map(|spilling| spilling.gate.enter());
    (layers == 0 || pass.is_some()).then(real)
}

impl Spilling {
    #[inline]
    fn is_watching(&self) -> bool {
        self.moves_ahead && self.is_on_host.load(Acquire)
    }

    pub(super) fn launch(
        &self,
        launch: KernelLaunch,
        stream: Handle,
        real: impl FnOnce() -> Status,
    ) -> Status {
        let (kernel, is_captured) = (launch.kernel(), self.session.is_capturing(stream));
        let is_wanted = self.is_watching() || (is_captured && self.moves_ahead);
        let words = (is_wanted && kernel != 0).then(|| uses::words_of(launch)).flatten();
        let pieces = words.map(|words| self.operands(&words, is_captured)).unwrap_or_default();
        // Such a kernel works in tiles, and takes ten to a hundred times as long over the link.
        let is_tiled = launch.shape.shared_bytes >= SMALLEST_TILES;
        let may_stay = || if is_tiled { 0 } else { lock(&self.trials).may_stay(kernel) };
        let on_trial = if is_captured { 0 } else { self.bring(kernel, pieces, may_stay) };
        let _pass = self.gate.enter();
        let work = (on_trial > 0).then(|| TimedWork::begin(stream)).flatten();
        let status = real();
        if let Some(work) = work.filter(|work| status == SUCCESS && work.end(stream)) {
            lock(&self.trials).launched(kernel, on_trial, work);
        }
        status
    }

    /// A graph is taken to use all that any captured launch did.
    pub(super) fn before_replay(&self, graph: Handle) {
        if self.is_watching() {
            let book = lock(&self.book);
            let captured = book.pieces.iter().filter(|(_, piece)| piece.is_in_graph);
            let pieces = captured.map(|(&id, _)| id).collect();
            drop(book);
            self.bring(graph, pieces, || 0);
        }
    }

    /// The pieces that these words point to, in order. A pointer reaches to the end of its tensor. In
    /// memory of no cache that we know, it reaches to where other pointers have been seen to begin.
    fn operands(&self, words: &[u64], is_captured: bool) -> Vec<PieceId> {
        let book = &mut *lock(&self.book);
        let mut found = Vec::new();
        for &word in words {
            let Some(first) = book.piece_at(word) else { continue };
            book.pieces.entry(first).and_modify(|piece| piece.is_pointed_at = true);
            match self.tensors.extents().end_of(word) {
                Some(end) => found.extend(book.pieces_in(word, end - word).map(|(_, id)| id)),
                None if book.pieces[&first].cache.is_some() => found.push(first),
                None => {
                    let end = match book.pieces[&first].owner {
                        (Space::Handle, handle) => book.physicals[&handle].pieces.end,
                        (_, start) => book.segments[&start].pieces.end,
                    };
                    let next = (first + 1..end).find(|id| book.pieces[id].is_pointed_at);
                    found.extend(first..next.map_or(end, |next| next + 1));
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        for id in found.iter().filter(|_| is_captured) {
            book.pieces.entry(*id).and_modify(|piece| piece.is_in_graph = true);
        }
        found
    }

    /// Notes a launch, and makes the moves that it calls for. Returns the bytes that stay on the host by choice.
    fn bring(
        &self,
        kernel: Handle,
        mut pieces: Vec<PieceId>,
        may_stay: impl FnOnce() -> u64,
    ) -> u64 {
        let mut book = lock(&self.book);
        let device_of = |id: &PieceId| Some(book.pieces.get(id)?.pages.device);
        let Some(device) = pieces.iter().find_map(device_of) else { return 0 };
        pieces.retain(|id| device_of(id) == Some(device));
        book.histories.entry(device).or_default().record(kernel, &pieces);
        let on_host = |book: &SpillBook| book.bytes_on_host(pieces.iter().copied());
        if on_host(&book) == 0 || self.backoff.is_paused() {
            return 0;
        }
        drop(book);
        let Some(spare) = self.spare_on_card(device, 1) else { return 0 };
        let may_stay = may_stay();
        let book = lock(&self.book);
        let early_plan = self.plan(&book, device, spare, may_stay);
        let planned_for = (book.revision, spare);
        drop(book);
        if !early_plan.to_card.is_empty() {
            self.backoff.attempt(|patience| {
                let Some(still) = self.stillness(patience) else { return false };
                // Other threads may have launched, allocated and freed meanwhile.
                lock(&self.book).histories.entry(device).or_default().repeat(kernel, &pieces);
                self.exchange(&still, device, |book, spare| match (book.revision, spare) {
                    now if now == planned_for => early_plan,
                    _ => self.plan(book, device, spare, may_stay),
                })
            });
        }
        Some(on_host(&lock(&self.book))).filter(|&bytes| bytes <= may_stay).unwrap_or(0)
    }

    fn plan(&self, book: &SpillBook, device: u8, spare: i64, may_stay: u64) -> PlannedMoves {
        let tensors = self.tensors.extents();
        let pieces = book.pieces.iter().filter(|(_, piece)| piece.pages.device == device);
        let states = Vec::from_iter(pieces.map(|(&id, piece)| {
            let (size, is_on_card) = (piece.pages.size, !piece.pages.is_on_host);
            let is_vacant = is_on_card
                && piece.cache.is_some()
                && piece.places.iter().all(|&at| tensors.will_leave_vacant(at..at + size));
            PieceState { id, size, is_on_card, is_vacant }
        }));
        let leeway = Leeway { spare, may_stay, is_growing: tensors.is_growing() };
        drop(tensors);
        book.histories[&device].plan(&states, leeway)
    }
}
