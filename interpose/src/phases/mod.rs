//! The names that a program gives to its stretches and moments, through NVTX or our Python module.
//!
//! These are no use of CUDA, so they never start a session.

mod handles;
mod injection;
mod nvtx;
mod python;

pub use injection::{INITIALIZER, find_initializer};

use crate::abi::Api;
use crate::call::with_call;
use crate::session::{self, Session};
use gpumemtrace_capture::index::phases::python_key;
use gpumemtrace_capture::{Definition, Event, NameId, Op, ThreadId, without_numbers};
use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};

const MAX_NAME_LENGTH: usize = 200;
/// Names are kept for good, so past this many their numbers go, and past twice as many all else.
const MAX_NAMES: u32 = 10_000;
const MAX_EARLY_PHASES: usize = 64;

/// The phases that began before the session did, and are still open.
static EARLY: Mutex<Vec<(u64, String)>> = Mutex::new(Vec::new());
/// The cells that a notebook ran before the session began.
static EARLY_ALIASES: Mutex<Vec<Definition>> = Mutex::new(Vec::new());

/// What an end has in common with its beginning.
#[derive(Clone, Copy)]
enum PhaseKey {
    /// From [`new_id`].
    Python(u64),
    /// From [`new_id`], or from another NVTX tool.
    Range(u64),
    /// This thread's stack of ranges in this NVTX domain.
    Stack(u64),
}

impl PhaseKey {
    fn number(self) -> u64 {
        match self {
            Self::Python(id) => python_key(id),
            Self::Range(id) => id << 2 | 1,
            Self::Stack(domain) => {
                // SAFETY: it has no preconditions.
                let thread = unsafe { libc::pthread_self() };
                handles::hash((domain, thread)) << 2 | 2
            }
        }
    }
}

fn new_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

fn begin(key: PhaseKey, name: &str) {
    let key = key.number();
    if session::current().is_some() {
        record(|session| Op::PhaseBegin { name: intern(session, name), key });
    } else if let Some(mut early) = try_lock(&EARLY) {
        if early.len() >= MAX_EARLY_PHASES {
            early.remove(0);
        }
        early.push((key, name.to_owned()));
    }
}

fn end(key: PhaseKey) {
    let key = key.number();
    if session::current().is_some() {
        record(|_| Op::PhaseEnd { key });
    } else if let Some(mut early) = try_lock(&EARLY) {
        early.iter().rposition(|(open, _)| *open == key).map(|index| early.remove(index));
    }
}

fn mark(name: &str) {
    if session::current().is_some() {
        record(|session| Op::Mark { name: intern(session, name) });
    }
}

fn alias_file(file: String, alias: String) {
    let definition = Definition::FileAlias(file, alias);
    match session::current() {
        Some(session) => _ = session.trace.map(|trace| trace.define(&definition)),
        None => _ = try_lock(&EARLY_ALIASES).map(|mut early| early.push(definition)),
    }
}

/// Tells a new trace of the phases that the program is in already, and of its cells.
pub fn record_early(session: &Session) {
    fn take<T>(list: &Mutex<Vec<T>>) -> Vec<T> {
        try_lock(list).map(|mut early| std::mem::take(&mut *early)).unwrap_or_default()
    }
    if let Some(trace) = session.trace {
        take(&EARLY_ALIASES).iter().for_each(|alias| _ = trace.define(alias));
    }
    for (key, name) in take(&EARLY) {
        write(session, ThreadId::NONE, Op::PhaseBegin { name: intern(session, &name), key });
    }
}

/// The wait has an end, as a fork can leave the lock held by a thread that no longer exists.
fn try_lock<T>(list: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..100).find_map(|_| list.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

fn record(op: impl FnOnce(&Session) -> Op) {
    with_call(Api::NONE, &|| 0, |call| {
        if let Some(trace) = call.session.trace {
            write(call.session, call.thread.id(trace), op(call.session));
        }
    });
}

fn write(session: &Session, thread: ThreadId, op: Op) {
    if let Some(trace) = session.trace {
        trace.write(&Event { time: trace.now(), thread, op, ..Event::default() });
    }
}

fn intern(session: &Session, name: &str) -> NameId {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let Some(trace) = session.trace else { return NameId::NONE };
    let define = |definition: &_| {
        COUNT.fetch_add(1, Relaxed);
        trace.define(definition)
    };
    match COUNT.load(Relaxed) / MAX_NAMES {
        0 => session.stacks.name(name, &define),
        1 => session.stacks.name(&without_numbers(name), &define),
        _ => session.stacks.name("[other phases]", &define),
    }
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn narrow(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `strnlen` stops at the string's end, so that many bytes are readable.
    let bytes =
        unsafe { std::slice::from_raw_parts(text.cast(), libc::strnlen(text, MAX_NAME_LENGTH)) };
    String::from_utf8_lossy(bytes).into_owned()
}
