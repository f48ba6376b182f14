//! Runs the agent's Python code, where the interpreter offers, and records what it saw.

use super::holders::find_holders;
use super::interpreter::{CPython, Locked, Object};
use super::{Agent, Reason};
use crate::loader::Address;
use crate::threads::lock;
use crate::trace::LiveTrace;
use gpumemtrace_capture::{Definition, LookPart};
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};

/// Small enough for the smallest ring.
const PART_BYTES: usize = 8 << 10;

const fn c_string(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the text holds a zero byte"),
    }
}

macro_rules! sources {
    ($($name:literal),*) => {[$((
        c_string(concat!("_gpumemtrace_agent.", $name, "\0")),
        c_string(concat!(include_str!(concat!("../../../python/agent/", $name, ".py")), "\0")),
        c_string(concat!("<gpumemtrace>/", $name, ".py\0")),
    )),*]};
}

/// Each module's name, source and file, after those that it imports.
const SOURCES: [(&CStr, &CStr, &CStr); 11] = sources![
    "objects", "frames", "kinds", "arrays", "walk", "paths", "orphans", "roots", "modules", "look",
    "schedule"
];

/// The last of these, which is never freed. A forked child inherits it with the interpreter.
static SCHEDULE: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
static CANNOT_LOAD: AtomicBool = AtomicBool::new(false);

/// The program's own exception, raised by a signal handler while the agent ran.
struct Interrupted;

fn load(python: Locked) -> Option<Address> {
    if SCHEDULE.load(SeqCst).is_null() {
        let mut last = Some(python.import(c"_gpumemtrace_agent", c"", c"<gpumemtrace>")?);
        for (name, source, file) in SOURCES {
            last = Some(python.import(name, source, file)?);
        }
        let schedule = std::mem::ManuallyDrop::new(last?);
        let [a, b, c] = [on_failure as *const (), on_exit as *const (), find_holders as *const ()];
        let callbacks = format!("{a:p} {b:p} {c:p}");
        // SAFETY: we own the module.
        unsafe { python.call(schedule.address(), c"start", callbacks)? };
        SCHEDULE.store(schedule.address(), SeqCst);
    }
    Some(SCHEDULE.load(SeqCst))
}

impl Agent {
    fn serve(&self, python: Locked, trace: &LiveTrace, reason: Reason) -> Result<(), Interrupted> {
        let Some(schedule) = load(python) else {
            if !python.drop_own_error() {
                return Err(Interrupted);
            }
            CANNOT_LOAD.store(true, Relaxed);
            self.record(trace, 0, r#"{"error":"it could not be loaded"}"#);
            return Ok(());
        };
        let calls = std::mem::take(&mut *lock(&self.module_calls));
        let is_rising = u8::from(lock(&self.growth).is_rising(self.in_use.load(Relaxed)));
        let allocations = self.allocations.load(Relaxed);
        let (blocks, bytes) =
            (allocations.saturating_sub(self.frees.load(Relaxed)), self.in_use.load(Relaxed));
        let message =
            format!("{} {allocations} {blocks} {bytes} {is_rising} {calls}", reason.name());
        let began = trace.now();
        // SAFETY: the module is never freed.
        let answer: Object =
            unsafe { python.call(schedule, c"serve", message) }.ok_or(Interrupted)?;
        answer.text().inspect(|text| self.record(trace, began, text));
        Ok(())
    }

    fn record(&self, trace: &LiveTrace, began: u64, text: &str) {
        // Definitions stay for good, so they must not crowd the events out of a capped trace.
        let take = |room: u64| room.checked_sub(text.len() as u64);
        if self.room.fetch_update(Relaxed, Relaxed, take).is_err() {
            let notice =
                "Some looks at what keeps the tensors were dropped, to stay under the size cap.";
            if !self.has_dropped.swap(true, Relaxed) {
                trace.define(&Definition::Notice(notice.to_owned()));
            }
            return;
        }
        let (look, ended) = (self.looks.fetch_add(1, Relaxed), trace.now());
        // The record is ASCII, so it can be cut anywhere.
        for (part, bytes) in (0..).zip(text.as_bytes().chunks(PART_BYTES)) {
            let text = String::from_utf8_lossy(bytes).into_owned();
            trace.define(&Definition::Look(LookPart { look, part, began, ended, text }));
        }
    }
}

fn own_agent() -> Option<&'static Agent> {
    super::current().filter(|agent| agent.pid == std::process::id())
}

/// Serves `reason`, and whatever else was asked for, on a thread that holds the interpreter's lock.
fn enter(reason: Option<Reason>) -> Result<(), Interrupted> {
    let (Some(agent), Some(python)) = (own_agent(), CPython::running().and_then(CPython::locked))
    else {
        return Ok(());
    };
    let Some(trace) = agent.trace else { return Ok(()) };
    if CANNOT_LOAD.load(Relaxed) || agent.is_serving.swap(true, SeqCst) {
        return Ok(());
    }
    let result = match reason.max(Reason::most_urgent(agent.wanted.swap(0, SeqCst))) {
        Some(reason) => python.without_compiler(|| agent.serve(python, trace, reason)),
        None => Ok(()),
    };
    agent.is_serving.store(false, SeqCst);
    result
}

pub(super) extern "C" fn on_pending_call(_: Address) -> c_int {
    own_agent().inspect(|agent| agent.queued.store(0, SeqCst));
    enter(None).map_or(-1, |()| 0)
}

/// PyTorch's out-of-memory observer. This and the next two are called through `ctypes`, which
/// raises an exception that they leave set.
extern "C" fn on_failure(_device: i64, _size: i64, _allowed: i64, _free: i64) {
    _ = enter(Some(Reason::Observer));
}

extern "C" fn on_exit() {
    _ = enter(Some(Reason::Exit));
}

/// Looks at what keeps the program's tensors: at once on a thread that holds the interpreter's
/// lock, and otherwise as soon as the interpreter offers. Returns 0 if there will be no look.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_look() -> c_int {
    let (Some(agent), Some(python)) = (own_agent(), CPython::running()) else { return 0 };
    match python.locked() {
        Some(_) => _ = enter(Some(Reason::Request)),
        None => agent.want(Reason::Request),
    }
    1
}
