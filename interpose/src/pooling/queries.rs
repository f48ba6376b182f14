//! Questions about addresses and free memory, answered as if each block were the driver's own.

use super::arena::{Arena, Memory};
use super::{Rerouted, calls};
use crate::abi::{Arg, INVALID_VALUE, NOT_FOUND, SUCCESS, Status};
use crate::driver;
use gpumemtrace_pool::{Block, MAX_SHARED, PAGE};

const CONTEXT: u32 = 1;
const BUFFER_ID: u32 = 7;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPING_SIZE: u32 = 18;
const MAPPING_START: u32 = 19;
/// Far above any that the driver gives out.
const FIRST_BUFFER_ID: u64 = 1 << 48;

pub fn memory_info(call: &Rerouted, free: Arg<u64>) -> Status {
    let status = call.forward();
    if let Some(device) = driver::current_device().filter(|_| status == SUCCESS) {
        let on_device =
            |arena: &&Arena| (arena.owner.memory, arena.owner.device) == (Memory::Device, device);
        let idle: u64 =
            call.pooling.arenas.live().filter(on_device).map(|arena| arena.pool.releasable()).sum();
        free.set(free.get() + idle);
    }
    status
}

pub fn address_range(call: &Rerouted, start: Arg<u64>, size: Arg<u64>, address: u64) -> Status {
    let write = |range: [u64; 2]| {
        start.set(range[0]);
        size.set(range[1]);
    };
    let unknown = || {
        write([0; 2]);
        NOT_FOUND
    };
    answer(call, address, unknown, |_, block| write([block.address, block.size]))
}

pub fn attribute(call: &Rerouted, result: Arg<u64>, attribute: u32, address: u64) -> Status {
    answer(
        call,
        address,
        || INVALID_VALUE,
        |arena, block| correct(call, arena, block, attribute, result),
    )
}

pub fn attributes(
    call: &Rerouted,
    count: u32,
    attributes: Arg<u32>,
    results: Arg<Arg<u64>>,
    address: u64,
) -> Status {
    let unknown = || calls::describe_unknown(count, attributes.address(), results.address());
    answer(call, address, unknown, |arena, block| {
        (0..count as usize)
            .for_each(|index| correct(call, arena, block, attributes.at(index), results.at(index)));
    })
}

/// Lets the driver answer, and then has `correct` put a pooled block in the place of its slab.
fn answer(
    call: &Rerouted,
    address: u64,
    unknown: impl FnOnce() -> Status,
    correct: impl FnOnce(&Arena, Block),
) -> Status {
    match call.pooling.arenas.lookup(address) {
        None => call.forward(),
        Some((_, None)) => unknown(),
        Some((arena, Some(block))) => {
            let status = call.forward();
            if status == SUCCESS {
                correct(arena, block);
            }
            status
        }
    }
}

/// All the attributes that need it are 64 bits wide.
fn correct(call: &Rerouted, arena: &Arena, block: Block, attribute: u32, result: Arg<u64>) {
    let is_mapped = !block.whole && block.size > MAX_SHARED;
    result.set(match attribute {
        BUFFER_ID => FIRST_BUFFER_ID + call.pooling.marks.update(block, |_| ()).serial,
        RANGE_START => block.address,
        RANGE_SIZE => block.size,
        CONTEXT if is_mapped => arena.owner.handle(),
        MAPPING_START if is_mapped => block.address,
        MAPPING_SIZE if is_mapped => block.size.next_multiple_of(PAGE),
        _ => return,
    });
}
