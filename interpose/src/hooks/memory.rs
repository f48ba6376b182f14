//! Allocations and frees of device, host and stream-ordered memory.

use crate::abi::{Handle, PlainMemory, Status};
use crate::allocators;
use crate::arguments::Arg;
use crate::call::Call;
use crate::driver::{self, Residence};
use crate::layers::{self, DriverRequest};
use crate::uses;
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space, StackId};

/// The same bit for `cuMemHostAlloc` and `cuMemHostRegister`.
const DEVICE_MAP: u32 = 2;
const TORCH_ALLOCATOR: &[&str] = &["libc10_cuda"];

pub fn alloc(call: &mut Call, kind: MemoryKind, out: Arg<u64>, size: u64) -> Status {
    run_alloc(call);
    record_alloc(call, kind, AllocFlags::NONE, out, size)
}

pub fn alloc_plain(call: &mut Call, memory: PlainMemory, out: Arg<u64>, size: u64) -> Status {
    call.session.sampler.note_memory_change();
    call.run_as(&DriverRequest::Allocate { memory, out, size });
    call.session.sampler.note_memory_change();
    let flags =
        if let PlainMemory::Pinned(flags) = memory { host_flags(flags) } else { AllocFlags::NONE };
    record_alloc(call, memory.kind(), flags.with(AllocFlags::POOLED, call.pooled), out, size)
}

pub fn alloc_pitched(
    call: &mut Call,
    out: Arg<u64>,
    pitch: Arg<u64>,
    width: u64,
    height: u64,
) -> Status {
    run_alloc(call);
    let row = if call.succeeded() { pitch.get() } else { width };
    record_alloc(call, MemoryKind::Pitched, AllocFlags::NONE, out, row.saturating_mul(height))
}

pub fn register(call: &mut Call, address: u64, size: u64, flags: u32) -> Status {
    call.run_and_record(Op::Alloc {
        kind: MemoryKind::Registered,
        flags: host_flags(flags),
        address,
        size,
    })
}

/// `pool` is `None` for the device's current pool.
pub fn alloc_async(call: &mut Call, out: Arg<u64>, size: u64, pool: Option<Handle>) -> Status {
    let sampler = &call.session.sampler;
    let mut kind = if call.is_captured() { MemoryKind::Graph } else { MemoryKind::StreamOrdered };
    run_alloc(call);
    if call.succeeded() && size > 0 && call.session.trace.is_some() {
        // A pool can belong to another device or to the host, and even the device's own can be managed.
        match (kind != MemoryKind::Graph).then(|| layers::residence(out.get())).flatten() {
            Some(Residence::Device(device)) => call.set_device(device),
            Some(Residence::Managed(_)) => kind = MemoryKind::Managed,
            Some(Residence::Host) => kind = MemoryKind::Pinned,
            None => {}
        }
        let device = call.context().device;
        if kind == MemoryKind::Graph {
            sampler.add_graph_memory(device);
        } else if kind == MemoryKind::StreamOrdered && call.thread.is_new_memory_pool(device, pool)
        {
            let pool = pool.or_else(|| driver::current_memory_pool(device));
            pool.inspect(|&pool| sampler.add_memory_pool(device, pool));
        }
    }
    record_alloc(call, kind, AllocFlags::NONE, out, size)
}

pub fn free(call: &mut Call, space: Space, address: u64) -> Status {
    call.session.prefetcher.leave_alone(address, 1);
    call.run_release(Op::Free { space, address })
}

/// A call that makes the driver give back what its pools hold.
pub fn trim(call: &mut Call) -> Status {
    run_alloc(call);
    call.record(Op::Other);
    call.sample_now();
    call.status
}

pub fn destroy_pool(call: &mut Call, pool: Handle) -> Status {
    call.session.sampler.remove_memory_pool(pool);
    call.thread.forget_memory_pool();
    trim(call)
}

/// Runs a call that changes how much memory the card has free.
pub fn run_alloc(call: &mut Call) {
    call.session.sampler.note_memory_change();
    call.run();
    call.session.sampler.note_memory_change();
}

pub fn record_alloc(
    call: &mut Call,
    kind: MemoryKind,
    flags: AllocFlags,
    out: Arg<u64>,
    size: u64,
) -> Status {
    // A host allocation of no bytes succeeds without writing its result.
    let written = call.succeeded() && (size > 0 || !kind.is_pinned());
    record_alloc_at(call, kind, flags, if written { out.get() } else { 0 }, size)
}

pub fn record_alloc_at(
    call: &mut Call,
    kind: MemoryKind,
    flags: AllocFlags,
    address: u64,
    size: u64,
) -> Status {
    let by_torch = call.session.trace.is_some() && kind.is_device() && is_from_torch(call);
    let flags = (flags | allocators::segment_flags(call, kind, size))
        .with(AllocFlags::TORCH, by_torch)
        .with(AllocFlags::IN_CAPTURE, call.session.captures.any());
    if address != 0
        && (kind == MemoryKind::Managed || (kind.is_device() && kind.space() == Space::Linear))
    {
        uses::after(call.status, |watcher| watcher.add_memory(address, size));
    }
    call.record(Op::Alloc { kind, flags, address, size })
}

/// A stack's answer is remembered, which saves a second walk.
fn is_from_torch(call: &mut Call) -> bool {
    let stack = call.stack();
    let slot = stack.0 as usize % call.thread.from_torch.len();
    let settled = stack != StackId::NONE && call.session.stacks.identifies_callers();
    if !settled || call.thread.from_torch[slot].0 != stack {
        call.thread.from_torch[slot] = (stack, call.is_from(TORCH_ALLOCATOR));
    }
    call.thread.from_torch[slot].1
}

fn host_flags(flags: u32) -> AllocFlags {
    AllocFlags::NONE.with(AllocFlags::MAPPED, flags & DEVICE_MAP != 0)
}
