//! Managed memory: its allocation, prefetches and advice, and the launches that may use it.

use super::{code, memory};
use crate::abi::{Arg, Handle, Location, Status};
use crate::call::Call;
use crate::pooling::Memory;
use crate::prefetch::Arguments;
use gpumemtrace_capture::Op;

pub fn alloc(call: &mut Call, out: Arg<u64>, size: u64, flags: u32) -> Status {
    const ATTACH_GLOBAL: u32 = 1;
    memory::alloc_poolable(call, Memory::Managed(flags), out, size);
    if call.succeeded() && flags == ATTACH_GLOBAL {
        call.session.prefetcher.adopt(out.get(), size);
    }
    call.status
}

pub fn launch(
    call: &mut Call,
    kernel: Handle,
    each: Arg<Arg<u64>>,
    extra: Arg<Arg<u64>>,
) -> Status {
    call.session.prefetcher.before_launch(call, kernel, Arguments { each, extra });
    code::launch(call, Some(kernel))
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
    (addresses, sizes, count): (Arg<u64>, Arg<u64>, usize),
    (places, firsts, place_count): (Arg<Location>, Arg<usize>, usize),
) -> Status {
    call.run();
    if !call.succeeded() || place_count == 0 {
        return call.record(Op::Prefetch { address: 0, size: 0, target: 0 });
    }
    let mut place = 0;
    for index in 0..count {
        while place + 1 < place_count && firsts.at(place + 1) <= index {
            place += 1;
        }
        let target = target(places.at(place).device());
        let (address, size) = (addresses.at(index), sizes.at(index));
        call.session.prefetcher.leave_alone(address, size);
        call.record(Op::Prefetch { address, size, target });
    }
    call.status
}

/// The older calls name the host as device -1, and so does the trace.
fn target(device: Option<i32>) -> i64 {
    device.unwrap_or(-1).into()
}
