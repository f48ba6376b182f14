//! The blocks that a framework's allocator cuts from its segments.

use crate::abi::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::call::with_call;
use crate::session::{self, Context};
use crate::table::Api;
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space};

#[inline]
pub fn allocated(device: u8, address: u64, size: u64, flags: AllocFlags) {
    record(device, SUCCESS, tensor(address, size, flags));
}

#[inline]
pub fn freed(device: u8, address: u64) {
    // A forked worker frees blocks that it inherited, and that is no use of CUDA.
    if session::current().is_some() {
        record(device, SUCCESS, Op::Free { space: Space::Tensor, address });
    }
}

pub fn refused(device: u8, size: u64, flags: AllocFlags) {
    record(device, OUT_OF_MEMORY, tensor(0, size, flags));
}

fn tensor(address: u64, size: u64, flags: AllocFlags) -> Op {
    let in_capture = session::current().is_some_and(|session| session.captures.any());
    let flags = flags.with(AllocFlags::IN_CAPTURE, in_capture);
    Op::Alloc { kind: MemoryKind::Tensor, flags, address, size }
}

#[inline]
fn record(device: u8, status: Status, op: Op) {
    with_call(Api::None, &|| status, |call| {
        if call.run_untimed() == SUCCESS {
            // Only a failure, which samples the card, needs to know the context.
            call.set_context(Context::default());
        }
        call.set_device(device);
        call.record(op)
    });
}
