//! Our background threads, which must not keep a finished program alive.

use super::Guard;
use gpumemtrace_capture::identity::threads_after_main;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// A thread counts itself, so this is never more than the kernel's count of them.
static RUNNING: AtomicUsize = AtomicUsize::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

/// Starts a background thread that takes none of the program's signals, and whose own driver
/// calls are not recorded.
pub fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<std::thread::Thread> {
    let work = || {
        let _guard = Guard::enter();
        RUNNING.fetch_add(1, SeqCst);
        work();
        RUNNING.fetch_sub(1, SeqCst);
    };
    // SAFETY: the sets are plain data that these calls fill in. The mask is inherited by the new
    // thread, and put back for this one.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        spawned.map(|handle| handle.thread().clone())
    }
}

pub(super) fn forget_after_fork() {
    RUNNING.store(0, SeqCst);
    EXITING.store(false, SeqCst);
}

/// A program whose `main` calls `pthread_exit` ends with its last thread. The C library does not
/// see that moment while ours run, so they call this now and then.
pub fn exit_if_only_ours_run() {
    let ours = RUNNING.load(SeqCst);
    let is_over = threads_after_main() == Some(ours) && RUNNING.load(SeqCst) == ours;
    if is_over && !EXITING.swap(true, SeqCst) {
        // On a thread with no guard, so that the frees in destructors are seen.
        let spawned =
            std::thread::Builder::new().stack_size(8 << 20).spawn(|| std::process::exit(0));
        EXITING.store(spawned.is_ok(), SeqCst);
    }
}
