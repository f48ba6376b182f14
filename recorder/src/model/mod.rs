//! The memory model: what one pass over a trace learns, for reports, exports and the viewer.

mod job;
mod site;

pub use job::{Job, Progress};
pub use site::{Origin, Site, Sites};

use crate::analysis::Failure;
use crate::analysis::failures::FailureLog;
use crate::symbols::Symbols;
use crate::trace::{Ended, Replay, Trace};
use gpumemtrace_capture::definition::Process;
use gpumemtrace_capture::ledger::Ledger;

/// One process, read to its end.
pub struct Model {
    trace: Trace,
    sites: Sites,
    end: Ledger,
    failures: FailureLog,
}

impl Model {
    /// Reads the trace once. `None` if that was cancelled.
    pub fn build(trace: Trace, progress: &Progress) -> Option<Self> {
        const STRIDE: u64 = 1 << 16;
        let mut failures = FailureLog::default();
        let mut replay = Replay::new(&trace, &mut ());
        while let Some((event, ledger)) = replay.step(&mut ()) {
            failures.event(event, ledger.position() - 1);
            if ledger.position() % STRIDE == 0 {
                progress.advance(STRIDE)?;
            }
        }
        let end = replay.into_ledger();
        let sites = Sites::new(Symbols::new(trace.dictionary().clone()));
        Some(Self { trace, sites, end, failures })
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub fn process(&self) -> &Process {
        &self.trace.dictionary().process
    }

    pub fn sites(&self) -> &Sites {
        &self.sites
    }

    pub fn symbols(&self) -> &Symbols {
        self.sites.symbols()
    }

    /// The ledger after the last event, with the run's totals and its peak.
    pub fn ledger(&self) -> &Ledger {
        &self.end
    }

    /// Who held the device memory in use at the peak, largest first.
    pub fn top_sites(&self) -> Vec<Site> {
        self.sites.group(self.end.blocks_at_peak().filter(|block| block.is_in_use()))
    }

    /// The out-of-memory failures, in order. Of very many, the first and the latest.
    pub fn failures(&self) -> &[Failure] {
        &self.failures.failures
    }

    /// What the process still held when it exited.
    pub fn unfreed(&self) -> Vec<Site> {
        if self.trace.ended() != Ended::Exit || self.process().imported_from.is_some() {
            return Vec::new();
        }
        self.sites.group(self.end.blocks().filter(|block| {
            let managed = block.kind == gpumemtrace_capture::MemoryKind::Managed;
            (block.is_in_use() || managed || block.kind.is_pinned())
                && !self.end.may_have_lost_free(block)
        }))
    }
}
