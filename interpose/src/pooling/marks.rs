//! What the program has done to a live block that its next owner must not inherit.

use super::PoolCall;
use crate::abi::{SUCCESS, Status};
use crate::threads::lock;
use gpumemtrace_pool::PooledBlock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Clone, Copy)]
pub struct BlockMark {
    /// Tells this block from every other, earlier ones at its address too.
    pub serial: u64,
    pub advised: bool,
    /// No call can undo it: the block was exported, or attached to a stream.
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

fn forward_and_mark(call: &mut PoolCall, address: u64, change: fn(&mut BlockMark)) -> Status {
    let status = call.forward();
    if let (SUCCESS, Some((_, Some(block)))) = (status, call.pooling.arenas.lookup(address)) {
        call.pooling.marks.update(block, change);
    }
    status
}
