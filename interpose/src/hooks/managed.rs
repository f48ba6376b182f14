//! Prefetches and advice for managed memory.

use crate::abi::{Arg, Location, Status};
use crate::call::Call;
use gpumemtrace_capture::Op;

pub fn advise(
    call: &mut Call,
    address: u64,
    size: u64,
    advice: u32,
    device: Option<i32>,
) -> Status {
    call.run_and_record(Op::Advise { advice: advice as u8, address, size, target: target(device) })
}

pub fn prefetch(call: &mut Call, address: u64, size: u64, device: Option<i32>) -> Status {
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
        call.record(Op::Prefetch { address: addresses.at(index), size: sizes.at(index), target });
    }
    call.status
}

/// The older calls name the host as device -1, and so does the trace.
fn target(device: Option<i32>) -> i64 {
    device.unwrap_or(-1).into()
}
