//! The two functions through which PyTorch's allocator reports each tensor to its profiler.
//!
//! They run under the allocator's lock, which puts the events in their true order.

use crate::abi::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::call::with_call;
use crate::loader::{self, Address, Cached, Library};
use crate::session::{self, Context};
use crate::table::Api;
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space};
use std::ffi::CStr;
use std::mem::transmute;

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    kind: i8,
    index: i8,
}

const CUDA: i8 = 1;

/// `c10::reportMemoryUsageToProfiler`. `size` is negative for a free.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
unsafe extern "C-unwind" fn report_usage(
    address: u64,
    size: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    type Real = unsafe extern "C-unwind" fn(u64, i64, u64, u64, Device);
    static REAL: Cached = Cached::new();
    if size >= 0 {
        record(device, SUCCESS, tensor(address, size));
    } else if session::current().is_some() {
        // A forked worker frees tensors that it inherited, and that is no use of CUDA.
        record(device, SUCCESS, Op::Free { space: Space::Tensor, address });
    }
    let real = REAL.get_or_find(|| find(c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"));
    // SAFETY: the address is null or PyTorch's function, which has this signature.
    unsafe {
        transmute::<Address, Option<Real>>(real)
            .map(|real| real(address, size, allocated, reserved, device))
    };
}

/// `c10::reportOutOfMemoryToProfiler`.
#[unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")]
unsafe extern "C-unwind" fn report_out_of_memory(
    size: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    type Real = unsafe extern "C-unwind" fn(i64, u64, u64, Device);
    static REAL: Cached = Cached::new();
    record(device, OUT_OF_MEMORY, tensor(0, size));
    let real = REAL.get_or_find(|| find(c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE"));
    // SAFETY: the address is null or PyTorch's function, which has this signature.
    unsafe {
        transmute::<Address, Option<Real>>(real).map(|real| real(size, allocated, reserved, device))
    };
}

fn tensor(address: u64, size: i64) -> Op {
    let in_capture = session::current().is_some_and(|session| session.captures.any());
    let flags = AllocFlags::NONE.with(AllocFlags::IN_CAPTURE, in_capture);
    Op::Alloc { kind: MemoryKind::Tensor, flags, address, size: size.unsigned_abs() }
}

#[inline]
fn record(device: Device, status: Status, op: Op) {
    if device.kind != CUDA {
        return;
    }
    with_call(Api::None, &|| status, |call| {
        let device = device.index.max(0) as u8;
        if call.run_untimed() == SUCCESS {
            // Only a failure, which samples the card, needs to know the context.
            call.set_context(Context::default());
        }
        call.set_device(device);
        call.record(op)
    });
}

/// Python loads libc10 outside the global scope, where `RTLD_NEXT` does not look.
fn find(name: &CStr) -> Address {
    static LIBC10: Cached = Cached::new();
    match loader::next(name) {
        found if !found.is_null() => found,
        none => Library::find_loaded(&LIBC10, "libc10.so", c"libc10.so")
            .map_or(none, |library| library.symbol(name)),
    }
}
