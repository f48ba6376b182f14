//! All that the library knows of this process, from its first use of CUDA on.
//!
//! A session is never dropped. A forked child abandons its parent's, with any locks in it, and
//! starts its own if it uses CUDA.

mod background;
mod captures;
mod contexts;
mod lifecycle;
mod thread;

pub use background::{exit_if_only_ours_run, spawn};
pub use contexts::Context;
pub use lifecycle::{abandon, current, current_or_start, start_after};
pub use thread::{Guard, ThreadState};

use crate::hooks::code::FirstUses;
use crate::prefetch::Prefetcher;
use crate::sampling::Sampler;
use crate::settings::Settings;
use crate::trace::Trace;
use crate::warn;
use captures::Captures;
use contexts::Contexts;
use gpumemtrace_stacks::Stacks;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Session {
    pid: u32,
    /// `None` if recording is off, or the trace could not be created.
    pub trace: Option<&'static Trace>,
    pub stacks: Stacks,
    pub contexts: Contexts,
    pub captures: Captures,
    pub first_uses: FirstUses,
    pub sampler: Sampler,
    pub prefetcher: Prefetcher,
}

impl Session {
    fn new(starting_folder: &Path) -> Self {
        let settings = Settings::from_environment();
        let create = || {
            let folder = starting_folder.join(&settings.output);
            let trace = Trace::create(&folder, settings.max_size);
            let failed = |error: &_| {
                warn(format_args!(
                    "not recording: cannot write a trace in {}: {error}",
                    folder.display()
                ));
            };
            trace.inspect_err(failed).ok()
        };
        let trace = settings.record.then(create).flatten();
        Self {
            pid: std::process::id(),
            trace,
            stacks: Stacks::new(settings.stacks),
            contexts: Contexts::default(),
            captures: Captures::default(),
            first_uses: FirstUses::default(),
            sampler: Sampler::default(),
            prefetcher: Prefetcher::from_environment(),
        }
    }
}

/// A panic has stopped the recording already, so what it left behind does no harm.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
