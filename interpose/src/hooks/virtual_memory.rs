//! Physical memory handles.

use super::memory;
use crate::abi::{MemoryLocation, Status};
use crate::arguments::Arg;
use crate::call::Call;
use gpumemtrace_capture::{MemoryKind, Op};

pub fn create(call: &mut Call, out: Arg<u64>, size: u64, location: MemoryLocation) -> Status {
    let kind = match location.device() {
        Some(device) => {
            call.set_device(device as u8);
            MemoryKind::Physical
        }
        None => MemoryKind::PhysicalHost,
    };
    memory::alloc(call, kind, out, size)
}

pub fn retain(call: &mut Call, out: Arg<u64>) -> Status {
    call.run();
    call.record(Op::RetainHandle { handle: if call.succeeded() { out.get() } else { 0 } })
}
