//! Memory that is shared with other processes and APIs.

use super::memory::record_alloc;
use crate::abi::{IpcHandle, Status};
use crate::arguments::Arg;
use crate::call::Call;
use crate::{driver, uses};
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space};

/// After a call that lets something else reach these bytes.
pub fn expose(status: Status, address: u64, size: u64) -> Status {
    uses::after(status, |watcher| watcher.expose(Space::Linear, address, size))
}

pub fn expose_handle(status: Status, handle: u64) -> Status {
    uses::after(status, |watcher| watcher.expose(Space::Handle, handle, 1))
}

pub fn export(call: &mut Call, out: Arg<IpcHandle>, address: u64) -> Status {
    call.run_and_record(Op::Other);
    let key = if call.succeeded() { out.get().key() } else { 0 };
    call.note(Op::Export { address, key })
}

pub fn open(call: &mut Call, out: Arg<u64>, handle: IpcHandle) -> Status {
    import(call, out, None);
    let address = if call.succeeded() { out.get() } else { 0 };
    call.note(Op::Import { address, key: handle.key() })
}

pub fn import(call: &mut Call, out: Arg<u64>, size: Option<u64>) -> Status {
    call.run();
    let size = size.or_else(|| {
        call.succeeded().then(|| driver::allocation_at(out.get()))?.map(|(_, size)| size)
    });
    record_alloc(call, MemoryKind::Imported, AllocFlags::NONE, out, size.unwrap_or(0))
}
