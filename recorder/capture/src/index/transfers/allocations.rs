//! What each stack spends on allocating and freeing, and how much host memory it pins.

use super::route::grow;
use crate::ledger::Block;
use crate::{AllocFlags, Event, MemoryKind, StackId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Turnover {
    pub allocations: u64,
    pub bytes: u64,
    /// Allocations that a block freed earlier could have stood in for.
    pub avoidable: u64,
    spare: u64,
    pub allocation_time: u64,
    /// Frees with no kernel to wait for, and their time.
    idle_frees: u64,
    idle_free_time: u64,
    frees: u64,
    free_time: u64,
    live_bytes: u64,
    pub peak_bytes: u64,
    /// The stack of its latest free.
    pub freed_by: StackId,
}

impl Turnover {
    /// The time of the avoidable allocations and their frees, less any waiting for kernels.
    pub fn avoidable_time(&self) -> u64 {
        let mean = |time: u64, count: u64| time as f64 / count.max(1) as f64;
        let allocation = mean(self.allocation_time, self.allocations);
        let free = match self.idle_frees {
            3.. => mean(self.idle_free_time, self.idle_frees),
            _ => allocation,
        };
        let free = free.min(mean(self.free_time, self.frees));
        ((allocation + free) * self.avoidable as f64) as u64
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AllocationLog {
    pub stacks: FxHashMap<(StackId, MemoryKind), Turnover>,
    /// The block that the current event freed.
    pub freed: Option<(StackId, MemoryKind)>,
}

/// Whether the driver makes each such block anew, with no pool in between.
#[inline]
pub fn is_costly(kind: MemoryKind, flags: AllocFlags) -> bool {
    use MemoryKind::*;
    matches!(kind, Device | Pitched | Array | Managed | Pinned | Registered)
        && !flags.contains(AllocFlags::POOLED)
}

impl AllocationLog {
    #[inline]
    pub fn allocated(&mut self, event: &Event, kind: MemoryKind, size: u64) {
        let stack = self.stacks.entry((event.stack, kind)).or_default();
        stack.allocations += 1;
        if stack.spare > 0 {
            stack.spare -= 1;
            stack.avoidable += 1;
        }
        grow(&mut stack.bytes, size);
        grow(&mut stack.allocation_time, event.duration);
        grow(&mut stack.live_bytes, size);
        stack.peak_bytes = stack.peak_bytes.max(stack.live_bytes);
    }

    #[inline]
    pub fn died(&mut self, block: &Block, was_freed: bool) {
        let key = (block.stack, block.kind);
        if let Some(stack) = self.stacks.get_mut(&key) {
            stack.live_bytes = stack.live_bytes.saturating_sub(block.size);
            self.freed = was_freed.then_some(key);
        }
    }

    /// Charges a free to the stack that allocated its block.
    #[inline]
    pub fn charge_free(&mut self, event: &Event, had_to_wait: bool) {
        let Some(stack) = self.freed.take().and_then(|key| self.stacks.get_mut(&key)) else {
            return;
        };
        stack.spare += 1;
        stack.freed_by = event.stack;
        stack.frees += 1;
        grow(&mut stack.free_time, event.duration);
        if !had_to_wait {
            stack.idle_frees += 1;
            grow(&mut stack.idle_free_time, event.duration);
        }
    }
}
