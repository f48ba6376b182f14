//! Questions about addresses and free memory, answered as if each block were the driver's own.

use super::arena::Arena;
use super::{PoolCall, Pooling};
use crate::abi::{NOT_FOUND, SUCCESS, Status};
use crate::arguments::{Arg, AttributeOut, AttributeQuery};
use crate::driver;
use crate::layers::ReroutingLayer;
use gpumemtrace_pool::{MAX_SHARED, PAGE, PooledBlock};

/// Far above any that the driver gives out.
const FIRST_BUFFER_ID: u64 = 1 << 48;

pub fn memory_info(call: &mut PoolCall, free: Arg<u64>) -> Status {
    let status = call.forward();
    if let Some(device) = driver::current_device().filter(|_| status == SUCCESS) {
        free.set(free.get() + call.pooling.idle_bytes(device));
    }
    status
}

pub fn address_range(call: &mut PoolCall, start: Arg<u64>, size: Arg<u64>, address: u64) -> Status {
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

pub fn attributes(
    call: &mut PoolCall,
    query: AttributeQuery,
    address: u64,
    single: bool,
) -> Status {
    let pooling = call.pooling;
    let unknown = || query.answer_as_unknown(single);
    answer(call, address, unknown, |arena, block| {
        query.iter().for_each(|result| correct(pooling, arena, block, result));
    })
}

/// Lets the driver answer, and then has `correct` put a pooled block in the place of its slab.
fn answer(
    call: &mut PoolCall,
    address: u64,
    unknown: impl FnOnce() -> Status,
    correct: impl FnOnce(&Arena, PooledBlock),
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

fn correct(pooling: &Pooling, arena: &Arena, block: PooledBlock, result: AttributeOut) {
    let is_mapped = !block.whole && block.size > MAX_SHARED;
    result.set(match result.attribute {
        AttributeOut::BUFFER_ID => FIRST_BUFFER_ID + pooling.marks.update(block, |_| ()).serial,
        AttributeOut::SYNC_MEMOPS if !block.whole => {
            pooling.marks.update(block, |_| ()).synchronous.into()
        }
        AttributeOut::RANGE_START => block.address,
        AttributeOut::RANGE_SIZE => block.size,
        AttributeOut::CONTEXT if is_mapped => arena.owner.handle(),
        AttributeOut::MAPPING_START if is_mapped => block.address,
        AttributeOut::MAPPING_SIZE if is_mapped => block.size.next_multiple_of(PAGE),
        _ => return,
    });
}
