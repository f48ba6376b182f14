//! Physical memory handles.

use super::{memory, sharing};
use crate::abi::{MemoryLocation, Status};
use crate::arguments::Arg;
use crate::call::Call;
use crate::uses;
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

pub fn map(call: &mut Call, address: u64, size: u64, handle: u64) -> Status {
    uses::after(call.run_and_record(Op::Map { address, size, handle }), |watcher| {
        watcher.add_memory(address, size)
    })
}

/// Transports do this to share what is mapped at `address`.
pub fn retain(call: &mut Call, out: Arg<u64>, address: u64) -> Status {
    sharing::expose(call.run(), address, 1);
    call.record(Op::RetainHandle { handle: if call.succeeded() { out.get() } else { 0 } })
}
