//! The driver functions that the program got unhooked.
//!
//! Look-ups mostly come before the trace exists, and a forked child keeps the functions, so the
//! list belongs to the process. It has no lock for a fork to leave held.

use crate::loader::Address;
use crate::session;
use gpumemtrace_capture::Definition;
use std::ffi::CStr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

struct Gap {
    description: String,
    older: Option<&'static Gap>,
}

static NEWEST: AtomicPtr<Gap> = AtomicPtr::new(std::ptr::null_mut());

/// Notes that `function` goes to the program as it is, and returns it.
pub fn pass_through(name: &CStr, version: Option<i32>, function: Address) -> Address {
    let name = name.to_string_lossy();
    let description = match version {
        Some(version) => format!("{name} (version {version})"),
        None => name.into_owned(),
    };
    if !all().any(|known| known == description) {
        let gap = Box::into_raw(Box::new(Gap { description: description.clone(), older: None }));
        _ = NEWEST.fetch_update(SeqCst, SeqCst, |newest| {
            // SAFETY: `gap` is ours alone until it is stored, and gaps are never freed.
            unsafe { (*gap).older = newest.as_ref() };
            Some(gap)
        });
        if let Some(trace) = session::current().and_then(|session| session.trace) {
            trace.define(&Definition::CoverageGap(description));
        }
    }
    function
}

pub fn all() -> impl Iterator<Item = &'static str> {
    // SAFETY: a stored gap is never changed or freed.
    let newest = unsafe { NEWEST.load(SeqCst).as_ref() };
    std::iter::successors(newest, |gap| gap.older).map(|gap| gap.description.as_str())
}
