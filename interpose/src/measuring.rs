//! Measuring the device memory that the driver takes inside one call.

use crate::call::Call;
use gpumemtrace_capture::{Op, OverheadCause};

/// Runs the call, and returns the bytes that it took. That is 0 if it cannot be told from what
/// other threads did meanwhile: such memory is left to the report's unexplained remainder.
#[cold]
pub fn measure(call: &mut Call) -> i64 {
    let session = call.session;
    if session.trace.is_none() || !call.can_query_memory() {
        call.run();
        return 0;
    }
    let growth = session.sampler.growth_during(call.context().device, || {
        call.run();
        !session.captures.any()
    });
    growth.unwrap_or(0)
}

/// Runs and records a call, and notes and returns the bytes that the driver takes in it.
pub fn run_and_record(call: &mut Call, cause: OverheadCause, op: Op) -> i64 {
    let bytes = measure(call);
    call.record(op);
    call.note_overhead(cause, bytes);
    bytes
}

/// Runs a call that creates a context on `device`, and returns the bytes that it took, or 0.
pub fn measure_context_creation(call: &mut Call, device: u8) -> i64 {
    let session = call.session;
    let Some(trace) = session.trace else {
        call.run();
        return 0;
    };
    let create = || {
        call.run();
        call.succeeded()
    };
    session.sampler.context_cost(trace, device, create).unwrap_or(0)
}
