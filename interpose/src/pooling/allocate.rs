//! Serving an allocation from the pool.

use super::{PoolCall, Pooling, calls};
use crate::abi::{PlainMemory, SUCCESS, Status};
use crate::arguments::Arg;
use crate::layers::Caller;
use gpumemtrace_capture::ContextId;

/// What the pool cannot serve goes on, and so every error is the driver's own.
#[inline]
pub fn serve(call: &mut PoolCall, memory: PlainMemory, out: Arg<u64>, size: u64) -> Status {
    if let Some(caller) = call.beneath.caller.as_deref_mut().filter(|_| !out.is_null())
        && let Some(address) = call.pooling.allocate(caller, memory, size)
    {
        caller.note_pooled();
        out.set(address);
        return SUCCESS;
    }
    call.forward()
}

impl Pooling {
    fn allocate(
        &'static self,
        caller: &mut dyn Caller,
        memory: PlainMemory,
        size: u64,
    ) -> Option<u64> {
        let context = caller.context();
        if context.id == ContextId::NONE
            || self.session.captures.any()
            || !calls::context_is_sound()
        {
            return None;
        }
        let pool = &self.arena(context, memory)?.pool;
        // Advice and migration apply to whole pages, so managed blocks share none.
        let whole = matches!(memory, PlainMemory::Managed(_)) || self.may_be_shared(caller);
        if whole { pool.allocate_whole(size) } else { pool.allocate(size) }
    }
}
