//! Frees of pooled blocks.

use super::arena::{Arena, Memory};
use super::waiting::free_decoy;
use super::{Pooling, Rerouted, calls};
use crate::abi::{Handle, INVALID_VALUE, SUCCESS, Status};
use crate::{driver, session};
use gpumemtrace_pool::{Block, Disposal};
use std::sync::atomic::Ordering::Relaxed;

pub fn device(call: &Rerouted, address: u64) -> Status {
    free(
        call,
        address,
        |memory| !matches!(memory, Memory::Pinned(_)),
        call.pooling.options.deferred,
    )
}

pub fn pinned(call: &Rerouted, address: u64) -> Status {
    free(call, address, |memory| matches!(memory, Memory::Pinned(_)), call.pooling.options.deferred)
}

/// `cuMemFreeAsync`. A capture can take only the free of a graph's own allocation.
pub fn in_stream_order(call: &Rerouted, address: u64, stream: Handle) -> Status {
    let pooling = call.pooling;
    let frees = |arena: &Arena| {
        !matches!(arena.owner.memory, Memory::Pinned(_)) && !call.is_captured(stream)
    };
    let settle = |arena, block| pooling.dispose(arena, block, Disposal::Defer);
    let mut arenas = pooling.arenas.live().filter(|arena| frees(arena));
    if arenas.any(|arena| arena.pool.free(address, |block| settle(arena, block))) {
        SUCCESS
    } else {
        refuse_or_forward(call, address)
    }
}

#[inline]
fn free(call: &Rerouted, address: u64, frees: impl Fn(Memory) -> bool, deferred: bool) -> Status {
    // With the driver shut down, it refuses any address.
    let Some(current) = driver::current_context().filter(|_| address != 0) else {
        return call.forward();
    };
    let pooling = call.pooling;
    let arenas = pooling.arenas.live().filter(|arena| frees(arena.owner.memory));
    let is_current = |arena: &&Arena| arena.owner.handle() == current;
    let mut status = SUCCESS;
    let found =
        arenas.clone().filter(is_current).chain(arenas.filter(|arena| !is_current(arena))).any(
            |arena| {
                arena.pool.free(address, |block| match pooling.settle(arena, deferred) {
                    Ok(disposal) => pooling.dispose(arena, block, disposal),
                    Err(failure) => {
                        status = failure;
                        Disposal::Keep
                    }
                })
            },
        );
    if found { status } else { refuse_or_forward(call, address) }
}

/// A bad address in the pool's memory must not reach the driver, which might free a whole page for it.
fn refuse_or_forward(call: &Rerouted, address: u64) -> Status {
    if call.pooling.arenas.lookup(address).is_some() { INVALID_VALUE } else { call.forward() }
}

impl Pooling {
    /// Waits, or not, as a free in this arena must.
    #[inline]
    fn settle(&self, arena: &Arena, deferred: bool) -> Result<Disposal, Status> {
        // Without a session, nothing tells us of captures.
        let tracked = session::current().is_some();
        if deferred && tracked && !self.session.captures.any() && !self.faulted.load(Relaxed) {
            return Ok(Disposal::Defer);
        }
        let waited = tracked.then(|| self.wait_for_users(arena.owner)).flatten();
        match waited.unwrap_or_else(|| free_decoy(arena.owner)) {
            SUCCESS if waited.is_some() => Ok(Disposal::Reuse),
            SUCCESS => Ok(Disposal::Defer),
            failure => Err(failure),
        }
    }

    /// Undoes what the program did to the block, or has the driver take it back.
    #[inline]
    fn dispose(&self, arena: &Arena, block: Block, disposal: Disposal) -> Disposal {
        let Some(mark) = self.marks.remove(block.address) else { return disposal };
        let clear = || {
            calls::in_context(arena.owner.handle(), || {
                calls::clear_advice(block.address, block.size)
            })
        };
        let spoilt = mark.spoilt || (mark.advised && clear() != Some(true));
        // The driver's free does its own waiting.
        if spoilt && block.whole { Disposal::Retire } else { disposal }
    }
}
