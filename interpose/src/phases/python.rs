//! What the `gpumemtrace` Python module calls.

use super::{PhaseKey, narrow};
use std::ffi::c_char;

/// Returns the number that ends the phase.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpumemtrace_phase_begin(name: *const c_char) -> u64 {
    let id = super::new_id();
    // SAFETY: the module passes a C string.
    super::begin(PhaseKey::Python(id), &unsafe { narrow(name) });
    id
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_phase_end(id: u64) {
    super::end(PhaseKey::Python(id));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpumemtrace_mark(name: *const c_char) {
    // SAFETY: the module passes a C string.
    super::mark(&unsafe { narrow(name) });
}
