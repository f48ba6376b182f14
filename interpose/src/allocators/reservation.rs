//! With `cuda_async`, JAX fills the driver's pool by taking most of the card and freeing it at once.

use crate::call::Call;
use gpumemtrace_capture::MemoryKind;
use std::env;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Another library may make small allocations before JAX starts.
const SMALLEST_RESERVATION: u64 = 64 << 20;

/// Whether this is that allocation, which never holds data.
pub fn is_one(call: &mut Call, kind: MemoryKind, size: u64) -> bool {
    static DEVICES_PASSED: AtomicU64 = AtomicU64::new(0);
    if kind != MemoryKind::StreamOrdered || size < SMALLEST_RESERVATION || !call.succeeded() {
        return false;
    }
    let device = 1 << (call.context().device % 64);
    let setting = |name| env::var(name).unwrap_or_default().to_ascii_lowercase();
    DEVICES_PASSED.fetch_or(device, Relaxed) & device == 0
        && setting("XLA_PYTHON_CLIENT_ALLOCATOR") == "cuda_async"
        && !matches!(setting("XLA_PYTHON_CLIENT_PREALLOCATE").as_str(), "false" | "0")
}
