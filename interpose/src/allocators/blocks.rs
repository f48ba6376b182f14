//! The blocks that a framework's allocator cuts from its segments.

use super::instances::Instance;
use crate::abi::{Api, OUT_OF_MEMORY, SUCCESS};
use crate::call::with_call;
use crate::session;
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space};

#[inline]
pub fn allocated(by: &Instance, device: u8, address: u64, size: u64) {
    with_call(Api::NONE, &|| SUCCESS, |call| {
        by.define(call, address);
        call.record_block(device, tensor(address, size, by.flags()))
    });
}

#[inline]
pub fn freed(device: u8, address: u64) {
    // A forked worker frees blocks that it inherited, and that is no use of CUDA.
    if session::current().is_some() {
        let op = Op::Free { space: Space::Tensor, address };
        with_call(Api::NONE, &|| SUCCESS, |call| call.record_block(device, op));
    }
}

pub fn refused(by: &Instance, device: u8, size: u64) {
    with_call(Api::NONE, &|| OUT_OF_MEMORY, |call| {
        call.run_untimed();
        call.set_device(device);
        by.define(call, 0);
        call.record(tensor(0, size, by.flags()))
    });
}

#[inline(always)]
fn tensor(address: u64, size: u64, flags: AllocFlags) -> Op {
    let in_capture = session::current().is_some_and(|session| session.captures.any());
    let flags = flags.with(AllocFlags::IN_CAPTURE, in_capture);
    Op::Alloc { kind: MemoryKind::Tensor, flags, address, size }
}
