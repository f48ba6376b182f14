//! What the pass gathers of copies, costly allocations and managed ranges.

pub mod allocations;
pub mod copies;
pub mod managed;
pub mod paging;
pub mod route;
pub mod series;
pub mod tally;

use allocations::{AllocationLog, is_costly};
use copies::CopyLog;
use gpumemtrace_capture::ledger::{Block, Fate, Ledger, Observer};
use gpumemtrace_capture::{Event, MemoryKind, Op};
use managed::ManagedLog;
use std::ops::Range;

pub(crate) struct TransferLog {
    pub(crate) copies: CopyLog,
    pub(crate) allocations: AllocationLog,
    pub(crate) managed: ManagedLog,
    /// The machine's memory, or the cgroup's limit if that is less. 0 if unknown.
    pub(crate) host_bytes: u64,
}

impl TransferLog {
    pub fn new(span: Range<u64>) -> Self {
        Self {
            copies: CopyLog::new(span),
            allocations: AllocationLog::default(),
            managed: ManagedLog::default(),
            host_bytes: 0,
        }
    }

    #[inline]
    pub fn event(&mut self, event: &Event, ledger: &Ledger) {
        match event.op {
            _ if event.status != 0 => {}
            Op::Alloc { kind, flags, size, .. } if is_costly(kind, flags) => {
                self.allocations.allocated(event, kind, size);
            }
            Op::Free { .. } if self.allocations.freed.is_some() => {
                self.allocations.charge_free(event, self.copies.drain());
            }
            Op::Copy { .. } => self.copies.copy(event, ledger),
            Op::Sync { scope } => self.copies.sync(event, scope),
            Op::Launched { count } => self.copies.launched(event, count),
            Op::Prefetch { .. } | Op::Advise { .. } => self.managed.request(event),
            Op::Paging { kind, address, bytes, at } => self.managed.page(kind, address, bytes, at),
            Op::HostSample { cgroup_limit, machine_total, .. } => {
                let known = [cgroup_limit, machine_total].into_iter().filter(|&bytes| bytes > 0);
                self.host_bytes = known.min().unwrap_or(self.host_bytes);
            }
            _ => {}
        }
    }

    pub fn finish(mut self) -> Self {
        self.copies.close();
        self.managed.finish(self.copies.launches);
        self
    }
}

impl Observer for TransferLog {
    #[inline]
    fn born(&mut self, block: &Block) {
        if block.kind == MemoryKind::Managed && !block.is_managed_tensor() {
            self.managed.born(block, self.copies.launches);
        }
    }

    #[inline]
    fn died(&mut self, block: &Block, fate: Fate) {
        if is_costly(block.kind, block.flags) {
            self.allocations.died(block, fate == Fate::Freed);
        }
        if block.kind == MemoryKind::Managed && !block.is_managed_tensor() {
            self.managed.died(block.address, true, self.copies.launches);
        }
    }
}
