//! CuPy's pool, which tells a memory hook in Python of each block. python/startup has that hook.

use super::blocks;
use super::instances::CUPY;
use crate::agent::PythonThread;
use crate::agent::errands::run_soon;
use crate::spill::{self, CacheKind};
use std::ffi::{CStr, c_int};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

const HOOK: &str = concat!(include_str!("../../../python/startup/gpumemtrace_cupy.py"), "\0");
/// Python looks this up to import the module that defines hooks. That one has loaded once a few
/// more have begun to, and CuPy then imports dozens.
const HOOKS_MODULE: &CStr = c"PyInit_memory_hook";
const ATTEMPTS: u8 = 8;

/// Has the hook installed if CuPy is imported. Under `run`, a sitecustomize does so too.
pub fn install_soon() {
    run_soon(
        |execute| _ = CStr::from_bytes_with_nul(HOOK.as_bytes()).map(execute),
        PythonThread::Main,
    );
}

pub fn note_lookup(name: &CStr) {
    static ATTEMPTS_LEFT: AtomicU8 = AtomicU8::new(0);
    if name == HOOKS_MODULE {
        ATTEMPTS_LEFT.store(ATTEMPTS, Relaxed);
    } else if name.to_bytes().starts_with(b"PyInit_")
        && ATTEMPTS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    {
        install_soon();
    }
}

/// The pool is about to ask the driver.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_cupy_growing() {
    spill::cache_is_growing(CacheKind::CuPy);
}

/// With no address, the request was empty or it failed.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_block_allocated(device: c_int, address: u64, size: u64) {
    spill::cache_changed(device as u8, true, None);
    match (address, size) {
        (0, 0) => {}
        (0, _) => blocks::refused(&CUPY, device as u8, size),
        _ => blocks::allocated(&CUPY, device as u8, address, size),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_block_freed(device: c_int, address: u64) {
    spill::cache_changed(device as u8, false, None);
    blocks::freed(device as u8, address);
}
