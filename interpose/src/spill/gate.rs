//! The stillness in which pages can move: no call of the program under way, and no work on any device.
//!
//! A piece's addresses are unmapped for a moment as it moves, and a write to it during its copy would
//! be lost. Any kernel may hold a pointer to any piece, so no foresight can rule those out. But work
//! reaches a device only through a call. Every hooked call holds the gate, a mover closes it and waits
//! for them to leave, and then waits for all that they queued. Nothing runs until it opens the gate.
//!
//! A thread that waits at the gate may hold any lock: the GIL, an allocator's, the loader's. So behind a
//! closed gate we take none but our own, and wait without a bound only for our own copies.

use super::Spilling;
use crate::abi::{Handle, NOT_READY, SUCCESS};
use crate::layers::calls;
use crate::threads::lock;
use crate::{driver, session};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, RwLock};
use std::time::{Duration, Instant};

const CLOSED: u32 = 1 << 31;
/// A kernel or a call may be waiting for a call that we hold back, so every wait must end.
const LONGEST_CLOSURE: Duration = Duration::from_secs(1);
/// A call that has lasted this long is past the moment at which the driver looks for captures.
const LONGEST_MARK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct CallGate {
    /// The calls under way, and `CLOSED`.
    state: AtomicU32,
    /// Held while it is closed.
    closure: Mutex<()>,
    /// Keeps contexts from ending under a wait that has not closed the gate.
    pub context_ends: RwLock<()>,
    /// The calls under way that mark a context's work, which breaks a capture in any mode.
    marks: AtomicU32,
    /// A move could be neither finished nor undone, so the book may be wrong about what is mapped.
    is_jammed: AtomicBool,
}

/// A call is under way.
pub struct GatePass<'a>(&'a CallGate);

/// While one lives, no call passes the gate.
pub struct ClosedGate<'a>(&'a CallGate, #[expect(dead_code)] MutexGuard<'a, ()>);

impl Drop for GatePass<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Release);
    }
}

impl Drop for ClosedGate<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(!CLOSED, Release);
    }
}

impl CallGate {
    #[inline]
    pub fn enter(&self) -> GatePass<'_> {
        if self.state.fetch_add(1, Acquire) & CLOSED != 0 {
            self.wait_for_turn();
        }
        GatePass(self)
    }

    /// It enters with the lock in hand, so that the next closure cannot keep it out again.
    #[cold]
    fn wait_for_turn(&self) {
        self.state.fetch_sub(1, Relaxed);
        let _open = lock(&self.closure);
        self.state.fetch_add(1, Acquire);
    }

    /// For a thread that has said that it begins a capture. No mark begins after that.
    #[cold]
    pub fn let_marks_finish(&self) {
        wait_until(LONGEST_MARK, || (self.marks.load(SeqCst) == 0).then_some(()));
    }

    /// New calls wait from the start, so threads that keep calling cannot keep it open.
    fn close(&self) -> Option<ClosedGate<'_>> {
        let closed = ClosedGate(self, lock(&self.closure));
        self.state.fetch_or(CLOSED, Relaxed);
        wait_until(LONGEST_CLOSURE, || (self.state.load(Acquire) == CLOSED).then_some(()))?;
        (!self.is_jammed.load(Relaxed)).then_some(closed)
    }
}

impl ClosedGate<'_> {
    /// It will not close again.
    pub fn jam(&self) {
        self.0.is_jammed.store(true, Relaxed);
    }
}

/// It spins at first, as the driver's waits do, since the device stands idle until it notices.
pub fn wait_until<T>(longest: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    loop {
        match (attempt(), since.elapsed()) {
            (None, waited) if waited < Duration::from_millis(2) => std::thread::yield_now(),
            (None, waited) if waited < longest => std::thread::sleep(Duration::from_micros(50)),
            (result, _) => return result,
        }
    }
}

impl Spilling {
    /// Waits until pages can move. For as long as `patience`, other threads go on while the devices work
    /// off what they have. The caller must not hold the gate.
    pub(super) fn stillness(&self, patience: Duration) -> Option<ClosedGate<'_>> {
        // Without a session, nothing tells us of captures and contexts.
        let may_close = session::current().is_some()
            && !self.gate.is_jammed.load(Relaxed)
            && self.devices_become_idle(patience);
        let closed = may_close.then(|| self.gate.close())??;
        // A capture that has not begun by now waits at the gate.
        self.devices_become_idle(LONGEST_CLOSURE).then_some(closed)
    }

    /// A new event behind all the work in a context. `None` if a capture is open.
    pub(super) fn mark_context(&self, context: Handle) -> Option<Handle> {
        self.gate.marks.fetch_add(1, SeqCst);
        let event = (!self.session.captures.any()).then(|| calls::mark_context(context));
        self.gate.marks.fetch_sub(1, SeqCst);
        event?
    }

    /// False too if a capture is open.
    pub(super) fn devices_become_idle(&self, longest: Duration) -> bool {
        let _alive = self.gate.context_ends.read();
        let current = driver::current_context().unwrap_or(0);
        let mut contexts = self.session.contexts.handles_besides(current);
        contexts.extend((current != 0).then_some(current));
        contexts.into_iter().all(|context| {
            let Some(event) = self.mark_context(context) else { return false };
            let ended = || Some(calls::event_status(event, false)).filter(|&it| it != NOT_READY);
            let status = calls::relaxed(|| wait_until(longest, ended));
            calls::destroy_event(event);
            status == Some(SUCCESS)
        })
    }
}
