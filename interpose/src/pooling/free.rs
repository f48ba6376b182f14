//! Frees of pooled blocks.

use super::arena::Arena;
use super::{PoolCall, Pooling, calls};
use crate::abi::{Handle, INVALID_VALUE, NOT_SUPPORTED, PlainMemory, SUCCESS, Status};
use crate::{driver, session};
use gpumemtrace_pool::{Disposal, PooledBlock};

pub fn device(call: &mut PoolCall, address: u64) -> Status {
    let is_pinned = |memory| matches!(memory, PlainMemory::Pinned(_));
    free(call, address, |memory| !is_pinned(memory), Pooling::settle)
}

pub fn pinned(call: &mut PoolCall, address: u64) -> Status {
    free(call, address, |memory| matches!(memory, PlainMemory::Pinned(_)), Pooling::settle)
}

/// `cuMemFreeAsync`.
pub fn in_stream_order(call: &mut PoolCall, address: u64, stream: Handle) -> Status {
    free(
        call,
        address,
        |_| true,
        |pooling, arena| match arena.owner.memory {
            // A capture can take only the free of a graph's own allocation.
            _ if pooling.session.is_capturing(stream) => Err(INVALID_VALUE),
            PlainMemory::Device => Ok(Disposal::Defer),
            PlainMemory::Managed(_) => Err(NOT_SUPPORTED),
            PlainMemory::Pinned(_) => Err(INVALID_VALUE),
        },
    )
}

/// Frees a block of a kind that the call `takes`, in the way that `settle` decides.
#[inline]
fn free(
    call: &mut PoolCall,
    address: u64,
    takes: impl Fn(PlainMemory) -> bool,
    settle: impl Fn(&Pooling, &Arena) -> Result<Disposal, Status>,
) -> Status {
    let arenas = call.pooling.arenas.live().filter(|arena| takes(arena.owner.memory));
    // Of several, the current context's come first: that keeps each thread off the others' locks.
    let current = arenas.clone().nth(1).and_then(|_| driver::current_context());
    let is_current = |arena: &&Arena| current.is_none_or(|current| arena.owner.handle() == current);
    let mut status = SUCCESS;
    let mut in_turn =
        arenas.clone().filter(is_current).chain(arenas.filter(|arena| !is_current(arena)));
    let found = in_turn.any(|arena| {
        arena.pool.free(address, |block| match settle(call.pooling, arena) {
            Ok(disposal) => call.pooling.dispose(arena, block, disposal),
            Err(failure) => {
                status = failure;
                Disposal::Keep
            }
        })
    });
    // A bad address in the pool's memory must not reach the driver, which might free a whole page for it.
    if found { status } else { call.refuse_if_pooled(address) }
}

impl Pooling {
    /// Waits, or not, as a free in this arena must.
    #[inline]
    fn settle(&self, arena: &Arena) -> Result<Disposal, Status> {
        // Without a session, nothing tells us of captures.
        let tracked = session::current().is_some();
        if self.options.deferred
            && tracked
            && !self.session.captures.any()
            && calls::context_is_sound()
        {
            return Ok(Disposal::Defer);
        }
        let waited = tracked.then(|| self.wait_for_users(arena.owner)).flatten();
        match waited.unwrap_or_else(|| calls::free_decoy(arena.owner.handle())) {
            SUCCESS if waited.is_some() => Ok(Disposal::Reuse),
            SUCCESS => Ok(Disposal::Defer),
            failure => Err(failure),
        }
    }

    /// Undoes what the program did to the block, or has the driver take it back.
    #[inline]
    fn dispose(&self, arena: &Arena, block: PooledBlock, disposal: Disposal) -> Disposal {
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
