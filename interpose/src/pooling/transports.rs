//! Libraries that pass a program's buffers to peers we cannot see. Those need whole driver allocations.

use super::Pooling;
use crate::layers::Caller;
use crate::loader;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

/// Once loaded, these may export any buffer.
const MESSAGING: [&str; 6] = ["libmpi.", "libmpi_", "libmpich", "libucp.", "libuct", "libfabric."];
/// This exports the buffers that it allocates itself.
const NCCL: &str = "libnccl";

#[derive(Default)]
pub struct Transports {
    /// The coarse clock and the loader's count of libraries, at the last look.
    looked_at: AtomicI64,
    loads: AtomicU64,
    has_nccl: AtomicBool,
    nccl_called: AtomicBool,
    all_shared: AtomicBool,
}

/// Ticks every few milliseconds, and is read without a system call. No transport starts up faster.
fn coarse_clock() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

impl Pooling {
    /// Whether the block that `caller` asks for may be handed to another process.
    #[inline]
    pub(super) fn may_be_shared(&self, caller: &mut dyn Caller) -> bool {
        let (transports, now) = (&self.transports, coarse_clock());
        if transports.looked_at.load(Relaxed) != now {
            self.look_for_transports();
            transports.looked_at.store(now, Relaxed);
        }
        if transports.all_shared.load(Relaxed) {
            return true;
        }
        let by_nccl = transports.has_nccl.load(Relaxed) && caller.is_from(&[NCCL]);
        if by_nccl && !transports.nccl_called.swap(true, Relaxed) {
            self.session
                .notice("NCCL shares its buffers, so the pool gives it whole driver allocations");
        }
        by_nccl
    }

    #[cold]
    fn look_for_transports(&self) {
        let loads = loader::load_count();
        if self.transports.loads.load(Relaxed) == loads {
            return;
        }
        self.transports.has_nccl.store(loader::loaded_path(NCCL).is_some(), Relaxed);
        if let Some(path) = MESSAGING.into_iter().find_map(loader::loaded_path) {
            self.share_all(&format!("{} may share any buffer", path.to_string_lossy()));
        }
        self.transports.loads.store(loads, Relaxed);
    }

    pub(super) fn share_all(&self, reason: &str) {
        if !self.transports.all_shared.swap(true, Relaxed) {
            self.session.notice(&format!(
                "{reason}, so from here on each pooled block is a whole driver allocation"
            ));
        }
    }
}
