//! Modules and launches. They are of interest only for the memory that they take or fail to get.

use crate::abi::{Handle, OUT_OF_MEMORY, Status};
use crate::call::Call;
use crate::sampling;
use gpumemtrace_capture::{Op, OverheadCause};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const TABLE_BITS: u32 = 14;
const PROBES: usize = 8;

/// The kernels and modules that have been used. Only a first use can take memory, so only that is
/// measured. Once the table is crowded, new ones go unmeasured.
pub struct FirstUses(Box<[AtomicU32]>);

impl Default for FirstUses {
    fn default() -> Self {
        Self((0..(1 << TABLE_BITS) + PROBES).map(|_| AtomicU32::new(0)).collect())
    }
}

impl FirstUses {
    #[inline]
    fn is_first(&self, key: u64) -> bool {
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (start, tag) = ((hash >> (64 - TABLE_BITS)) as usize, (hash >> 18) as u32 | 1);
        for slot in &self.0[start..start + PROBES] {
            match slot.load(Relaxed) {
                0 if slot.compare_exchange(0, tag, Relaxed, Relaxed).is_ok() => return true,
                seen if seen == tag => break,
                _ => {}
            }
        }
        false
    }
}

pub fn load(call: &mut Call) -> Status {
    call.run_measured(OverheadCause::Code, Op::ModuleLoad)
}

/// A call that may load the code of the kernel or module that `key` stands for.
pub fn touch(call: &mut Call, key: u64) -> Status {
    let bytes = run_measuring_first(call, OverheadCause::Code, key);
    if call.status == OUT_OF_MEMORY {
        call.record(Op::ModuleLoad);
    }
    call.note_overhead(OverheadCause::Code, bytes)
}

/// `kernel` is `None` for a graph, whose memory nodes the driver's pool figure covers.
pub fn launch(call: &mut Call, kernel: Option<Handle>) -> Status {
    let bytes = match kernel {
        Some(kernel) => run_measuring_first(call, OverheadCause::Launch, kernel),
        None => {
            call.run_untimed();
            0
        }
    };
    if !call.succeeded() {
        call.record(Op::Launch);
    } else if let Some(trace) = call.session.trace {
        trace.count_launch(call.recorded_stream());
    }
    call.note_overhead(OverheadCause::Launch, bytes)
}

#[inline]
fn run_measuring_first(call: &mut Call, cause: OverheadCause, key: u64) -> i64 {
    let session = call.session;
    if session.trace.is_some() && !session.captures.any() {
        // Asking the driver would cost more than the rest of the hook. A thread that moves to
        // another context nearly always allocates or copies there first.
        let scope = u64::from(call.thread.last_context().id.0) << 3 | cause as u64;
        if session.first_uses.is_first(key ^ scope.rotate_right(20)) {
            return sampling::measure(call);
        }
    }
    call.run_untimed();
    0
}
