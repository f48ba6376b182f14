//! Serving an allocation from the pool.

use super::{Memory, Pooling, calls};
use crate::abi::Arg;
use crate::call::Call;
use gpumemtrace_capture::ContextId;

/// True if the pool served the call. Otherwise the driver must, and so every error is the driver's own.
#[inline]
pub fn allocate(call: &mut Call, memory: Memory, out: Arg<u64>, size: u64) -> bool {
    super::active().is_some_and(|pooling| {
        !out.is_null()
            && pooling.allocate(call, memory, size).map(|address| out.set(address)).is_some()
    })
}

impl Pooling {
    fn allocate(&'static self, call: &mut Call, memory: Memory, size: u64) -> Option<u64> {
        let context = call.context();
        if context.id == ContextId::NONE
            || self.session.captures.any()
            || !calls::context_is_sound()
        {
            return None;
        }
        let pool = &self.arena(context, memory)?.pool;
        // Advice and migration apply to whole pages, so managed blocks share none.
        let whole = matches!(memory, Memory::Managed(_)) || self.may_be_shared(call);
        call.timed(|| if whole { pool.allocate_whole(size) } else { pool.allocate(size) })
    }
}
