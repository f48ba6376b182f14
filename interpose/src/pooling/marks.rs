//! What the program has done to a live block that its next owner must not inherit.

use super::{PoolCall, calls};
use crate::abi::{INVALID_VALUE, SUCCESS, Status};
use crate::threads::lock;
use gpumemtrace_pool::{MAX_SHARED, PooledBlock};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Clone, Copy)]
pub struct BlockMark {
    /// Tells this block from every other, earlier ones at its address too.
    pub serial: u64,
    pub advised: bool,
    /// The program has asked that copies and fills of it always wait.
    pub synchronous: bool,
    /// No call can undo it: the block was exported, attached to a stream or made synchronous.
    pub spoilt: bool,
}

#[derive(Default)]
pub struct BlockMarks {
    by_address: Mutex<BTreeMap<u64, BlockMark>>,
    /// Spares most programs the lock.
    any: AtomicBool,
    serials: AtomicU64,
}

impl BlockMarks {
    pub fn update(&self, block: PooledBlock, change: impl FnOnce(&mut BlockMark)) -> BlockMark {
        let mut marks = lock(&self.by_address);
        let fresh = || BlockMark {
            serial: self.serials.fetch_add(1, Relaxed),
            advised: false,
            synchronous: false,
            spoilt: false,
        };
        let mark = marks.entry(block.address).or_insert_with(fresh);
        change(mark);
        self.any.store(true, Release);
        *mark
    }

    #[inline]
    pub fn remove(&self, address: u64) -> Option<BlockMark> {
        let mut marks = self.any.load(Acquire).then(|| lock(&self.by_address))?;
        marks.remove(&address).inspect(|_| self.any.store(!marks.is_empty(), Release))
    }

    pub fn retain(&self, is_live: impl Fn(u64) -> bool) {
        lock(&self.by_address).retain(|&address, _| is_live(address));
    }
}

pub fn advise(call: &mut PoolCall, address: u64) -> Status {
    forward_and_mark(call, address, |mark| mark.advised = true)
}

pub fn spoil(call: &mut PoolCall, address: u64) -> Status {
    forward_and_mark(call, address, |mark| mark.spoilt = true)
}

/// The driver keeps this attribute for a whole allocation, and for mapped pages not at all. So it is
/// set there for good, which only makes a neighbour's copies wait, and each block's answer is ours.
pub fn make_synchronous(call: &mut PoolCall, address: u64, on: bool) -> Status {
    let pooling = call.pooling;
    let Some((arena, block)) = pooling.arenas.lookup(address) else { return call.forward() };
    let Some(block) = block else { return INVALID_VALUE };
    let status = match block {
        PooledBlock { whole: true, .. } => call.forward(),
        _ if !on => SUCCESS,
        PooledBlock { size: ..=MAX_SHARED, .. } => call.forward(),
        _ => calls::in_context(arena.owner.handle(), calls::make_context_synchronous)
            .unwrap_or(INVALID_VALUE),
    };
    if status == SUCCESS {
        pooling
            .marks
            .update(block, |mark| (mark.synchronous, mark.spoilt) = (on, mark.spoilt || on));
        if on && !block.whole {
            pooling.share_all("a block was prepared for another device (SYNC_MEMOPS)");
        }
    }
    status
}

fn forward_and_mark(call: &mut PoolCall, address: u64, change: fn(&mut BlockMark)) -> Status {
    let status = call.forward();
    if let (SUCCESS, Some((_, Some(block)))) = (status, call.pooling.arenas.lookup(address)) {
        call.pooling.marks.update(block, change);
    }
    status
}
