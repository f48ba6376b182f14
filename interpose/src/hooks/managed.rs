//! Managed memory: its allocation, prefetches and advice, and the launches that may use it.

use super::{code, memory};
use crate::abi::{MemoryLocation, PlainMemory, Status};
use crate::arguments::{Arg, ArgList, KernelLaunch};
use crate::call::Call;
use crate::gpu_time::{self, GpuOrder};
use crate::uses;
use gpumemtrace_capture::Op;

pub fn alloc(call: &mut Call, out: Arg<u64>, size: u64, flags: u32) -> Status {
    const ATTACH_GLOBAL: u32 = 1;
    memory::alloc_plain(call, PlainMemory::Managed(flags), out, size);
    if call.succeeded() && flags == ATTACH_GLOBAL {
        call.session.prefetcher.adopt(out.get(), size);
    }
    call.status
}

#[inline]
pub fn launch(call: &mut Call, launch: KernelLaunch) -> Status {
    let session = call.session;
    if session.prefetcher.has_ranges() && launch.kernel() != 0 && !session.captures.any() {
        let (device, stream) = (call.context().device, call.recorded_stream());
        let sent =
            |address, size| _ = call.record(Op::Prefetch { address, size, target: device.into() });
        if let Some(message) = session.prefetcher.before_launch(launch, (device, stream), sent) {
            session.notice(&message);
        }
    }
    let timed = gpu_time::before(call, GpuOrder::Kernel(launch));
    code::launch(call, Some(launch.kernel()));
    if let Some(watcher) = uses::watcher().filter(|_| call.succeeded()) {
        watcher.launched(launch, call.is_captured(), || call.stack());
    }
    if let Some(timed) = timed {
        let watcher = uses::watcher().filter(|_| call.succeeded());
        timed.after(call, &watcher.map(|it| it.pointers(launch)).unwrap_or_default());
    }
    call.status
}

pub fn advise(
    call: &mut Call,
    address: u64,
    size: u64,
    advice: u32,
    device: Option<i32>,
) -> Status {
    call.session.prefetcher.leave_alone(address, size);
    call.run_and_record(Op::Advise { advice: advice as u8, address, size, target: target(device) })
}

pub fn prefetch(call: &mut Call, address: u64, size: u64, device: Option<i32>) -> Status {
    call.session.prefetcher.leave_alone(address, size);
    call.run_and_record(Op::Prefetch { address, size, target: target(device) })
}

/// Each place applies from its first range up to the next place's.
pub fn prefetch_batch(
    call: &mut Call,
    (addresses, sizes): (ArgList<u64>, ArgList<u64>),
    (places, firsts): (ArgList<MemoryLocation>, ArgList<usize>),
) -> Status {
    call.run();
    if !call.succeeded() || places.get(0).is_none() {
        return call.record(Op::Prefetch { address: 0, size: 0, target: 0 });
    }
    let mut place = 0;
    for (index, (address, size)) in addresses.iter().zip(sizes.iter()).enumerate() {
        while firsts.get(place + 1).is_some_and(|first| first <= index) {
            place += 1;
        }
        let target = target(places.get(place).and_then(MemoryLocation::device));
        call.session.prefetcher.leave_alone(address, size);
        call.record(Op::Prefetch { address, size, target });
    }
    call.status
}

/// The older calls name the host as device -1, and so does the trace.
fn target(device: Option<i32>) -> i64 {
    device.unwrap_or(-1).into()
}
