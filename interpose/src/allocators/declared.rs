//! What include/gpumemtrace.h calls for a home-made pool. docs/own-pools.md describes it.

use super::instances::Instance;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const MOST_NAME_CHARACTERS: usize = 64;

/// The pool's number, or 0 if there is none left.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpumemtrace_declare_pool(name: *const c_char) -> c_int {
    static DECLARED: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the header asks for a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    let name = name.filter(|name| !name.is_empty()).unwrap_or("the program".into());
    let name: String =
        name.chars().filter(|it| !it.is_control()).take(MOST_NAME_CHARACTERS).collect();
    Instance::of(DECLARED.fetch_add(1, Relaxed), &name).map_or(0, |it| it.id.0.into())
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_declare_allocation(pool: c_int, address: u64, size: u64) {
    Instance::numbered(pool as usize).inspect(|pool| match (address, size) {
        (0, 1..) => pool.refused(size),
        _ => pool.allocated(address, size),
    });
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_declare_free(pool: c_int, address: u64) {
    Instance::numbered(pool as usize).inspect(|pool| pool.freed(address));
}
