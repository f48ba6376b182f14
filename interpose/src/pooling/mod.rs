//! The pool's binding to the driver.
//!
//! Allocations are served from their handlers. Everything else that must know of the pool stands in for the real
//! function, *beneath* the recording: a trace shows what the program saw, and a pooled block never reaches the driver's
//! free, even after the recording has stopped on a fault.

mod allocate;
mod arena;
pub mod bounds;
mod calls;
pub mod free;
pub mod ipc;
pub mod marks;
mod numa;
mod options;
pub mod peers;
pub mod queries;
mod source;
mod transports;
mod upkeep;
mod waiting;

pub use allocate::allocate;
pub use arena::Memory;

use crate::abi::{Handle, INVALID_VALUE, OUT_OF_MEMORY, Status};
use crate::session::{Guard, Session};
use arena::Arenas;
use options::Options;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

static POOLING: AtomicPtr<Pooling> = AtomicPtr::new(null_mut());

pub struct Pooling {
    session: &'static Session,
    options: Options,
    arenas: Arenas,
    marks: marks::Marks,
    peers: peers::Peers,
    transports: transports::Transports,
    /// Calls of ours under way that would break a stream capture.
    fragile_calls: AtomicU32,
    /// Held while idle memory goes back, and while a context may be ending.
    upkeep: Mutex<()>,
    exiting: AtomicBool,
}

/// The pool, if it is switched on.
#[inline]
pub fn active() -> Option<&'static Pooling> {
    // SAFETY: a stored value is never freed.
    unsafe { POOLING.load(Acquire).as_ref() }
}

/// The pool, unless this thread is inside a hook already: then the call is ours, or the driver's own.
#[inline]
pub fn for_program() -> Option<&'static Pooling> {
    active().filter(|_| !Guard::is_held())
}

pub fn start(session: &'static Session) {
    let Some(options) = Options::from_environment(session.trace.is_some()) else { return };
    let (arenas, marks, peers, transports, fragile_calls, upkeep, exiting) = Default::default();
    let pooling = Pooling {
        session,
        options,
        arenas,
        marks,
        peers,
        transports,
        fragile_calls,
        upkeep,
        exiting,
    };
    let pooling: &'static Pooling = Box::leak(Box::new(pooling));
    POOLING.store(std::ptr::from_ref(pooling).cast_mut(), Release);
}

/// A forked child cannot use its parent's contexts, and leaves the pool and its locks behind.
pub fn abandon_after_fork() {
    POOLING.store(null_mut(), Relaxed);
}

/// A call of the program, on its way to the driver.
pub struct Rerouted<'a> {
    pub pooling: &'static Pooling,
    pub real: &'a dyn Fn() -> Status,
    /// Whether stream 0 means the per-thread default stream.
    pub per_thread: bool,
}

impl Rerouted<'_> {
    /// Runs the real function. If it runs out of memory, it gets all the pool's idle memory and another try.
    #[inline]
    pub fn forward(&self) -> Status {
        let status = self.forward_once();
        if status != OUT_OF_MEMORY {
            return status;
        }
        self.pooling.release_all();
        self.forward_once()
    }

    #[inline]
    pub fn forward_once(&self) -> Status {
        (self.real)()
    }

    pub fn refuse_if_pooled(&self, address: u64) -> Status {
        if self.pooling.arenas.lookup(address).is_some() { INVALID_VALUE } else { self.forward() }
    }

    fn is_captured(&self, stream: Handle) -> bool {
        let stream = if stream == 0 && self.per_thread {
            gpumemtrace_capture::PER_THREAD_STREAM
        } else {
            stream
        };
        self.pooling.session.is_capturing(stream)
    }
}

impl Pooling {
    /// Tells the user, and the reader of the report.
    fn notice(&self, text: &str) {
        crate::warn(text);
        if let Some(trace) = self.session.trace {
            trace.define(&gpumemtrace_capture::Definition::Notice(text.to_owned()));
        }
    }
}
