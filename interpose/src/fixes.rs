//! `GPUMEMTRACE_FIX`: runs the Python package of fixes as PyTorch is imported, and records what
//! came of each. Without the variable none of it is loaded.

use crate::loader::{self, Address};
use crate::threads::lock;
use crate::trace::LiveTrace;
use crate::{session, warn};
use gpumemtrace_capture::Definition;
use gpumemtrace_capture::fixes::{
    FIX_VARIABLE, FORECAST_VARIABLE, FixForecast, FixOutcome, parse_fixes,
};
use gpumemtrace_cpython::{Gil, Interpreter, NativeFunction, Object, Owned};
use std::env;
use std::ffi::{CStr, CString};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Python looks this up to import `torch._C`, as it does for other packages' modules of that name.
const TORCH_ENTRY: &CStr = c"PyInit__C";
const LONGEST_REASON: usize = 400;

macro_rules! sources {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../python/fix/", $name, ".py")))),*]
    };
}

const LOADER: &str = include_str!("../../python/fix/loader.py");
const SOURCES: [(&str, &str); 18] = sources!(
    "allocator" "caches" "calls" "catalogue" "chunked_loss" "cross_entropy" "host_blocks" "logits"
    "no_grad" "offload" "optimizer" "outcome" "recompute" "side_effects" "slices" "stream_weights"
    "targets" "writes"
);

static RECORD: NativeFunction = NativeFunction::new(c"record", record);
static IS_LOADED: AtomicBool = AtomicBool::new(false);
/// For a trace that starts later, as a forked child's does.
static OUTCOMES: Mutex<Vec<FixOutcome>> = Mutex::new(Vec::new());

fn asked() -> Result<Vec<String>, String> {
    parse_fixes(&env::var_os(FIX_VARIABLE).unwrap_or_default().to_string_lossy())
}

/// The thread that imports an extension has the interpreter's lock when it looks up its entry.
pub fn note_lookup(name: &CStr) {
    if name == TORCH_ENTRY {
        gpumemtrace_apply_fixes();
    }
}

/// For a caller that holds the interpreter's lock, and set the variable after it imported PyTorch.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn gpumemtrace_apply_fixes() {
    let fixes = asked();
    if fixes.as_ref().is_ok_and(Vec::is_empty) {
        return;
    }
    let Some(gil) = Interpreter::running(loader::global).and_then(Interpreter::locked) else {
        return;
    };
    if gil.loaded("torch", "__spec__").is_none() || IS_LOADED.swap(true, Relaxed) {
        return;
    }
    // Another library may have begun the trace before PyTorch came.
    if let Some(trace) = session::current().and_then(|session| session.trace) {
        record_early(trace);
    }
    match fixes {
        Err(why) => warn(format_args!("{FIX_VARIABLE}: {why}; applying no fix")),
        Ok(fixes) if gil.with_error_aside(|| load(gil, &fixes.join(","))).is_none() => {
            warn("no fix is applied: their Python code could not be loaded");
        }
        Ok(_) => {}
    }
}

fn load(gil: Gil, fixes: &str) -> Option<Owned> {
    let text = |text: &str| gil.text(&CString::new(text).ok()?);
    let names = gil.execute(&CString::new(LOADER).ok()?, c"<gpumemtrace>/fix/loader.py")?;
    let (add, start) = (names.item("add")?.owned(), names.item("start")?.owned());
    for (name, source) in SOURCES {
        gil.call(&add, &[&*text(name)?, &*text(source)?])?;
    }
    gil.call(&start, &[&*text(fixes)?, &*gil.function(&RECORD)?])
}

extern "C" fn record(_: Address, _: Address, keywords: Address) -> Address {
    // SAFETY: Python calls a function with the lock held, and with a dictionary or null.
    let (gil, keywords) = unsafe { (Gil::assumed(), Object::at(keywords)) };
    let item = |name| keywords.and_then(|it| it.item(name));
    let text = |name| item(name).and_then(|it| it.text_within(usize::MAX)).unwrap_or_default();
    let outcome = FixOutcome {
        fix: text("fix").to_owned(),
        applied: item("applied").and_then(Object::number) == Some(1),
        reason: text("reason").chars().take(LONGEST_REASON).collect(),
    };
    let verb = if outcome.applied { "applied" } else { "did not apply" };
    warn(format_args!("{verb} {}: {}", outcome.fix, outcome.reason));
    lock(&OUTCOMES).push(outcome.clone());
    if let Some(trace) = session::current().and_then(|session| session.trace) {
        trace.define(&Definition::Fix(outcome));
    }
    gil.none().into_address()
}

/// Gives a new trace each fix that was asked for, as not applied until the package says otherwise.
pub fn record_early(trace: &LiveTrace) {
    let reason = match IS_LOADED.load(Relaxed) {
        true => "the program made no call that it applies to",
        false => "it is for PyTorch in a standard CPython, which had not been imported",
    };
    let unapplied = |fix, reason: &str| FixOutcome { fix, applied: false, reason: reason.into() };
    let mut outcomes = match asked() {
        Ok(fixes) => Vec::from_iter(fixes.into_iter().map(|fix| unapplied(fix, reason))),
        Err(why) => {
            let why: String = why.chars().take(LONGEST_REASON).collect();
            vec![unapplied(FIX_VARIABLE.to_owned(), &why)]
        }
    };
    if outcomes.is_empty() {
        return;
    }
    outcomes.extend(lock(&OUTCOMES).iter().cloned());
    outcomes.into_iter().for_each(|it| _ = trace.define(&Definition::Fix(it)));
    let forecast = env::var(FORECAST_VARIABLE).ok().and_then(|it| FixForecast::from_text(&it));
    forecast.map(|it| trace.define(&Definition::FixForecast(it)));
}
