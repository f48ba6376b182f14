//! The later stages' answers as methods of [`Model`] and [`Job`], with the types that they return.

pub use crate::diagnosis::{
    BadFree, Cause, Culprit, Death, Leak, LeakKind, Mistake, Outlook, Room, Sample, Suppressions,
    Topic, Verdict,
};
pub use crate::model::{ContextRecord, Failure, Steps, Tallied, Tally};

use crate::diagnosis::growth;
use crate::model::{Job, Model};

impl Model {
    /// Why the failure with this index happened. The first call for each one seeks to it.
    pub fn verdict(&self, failure: usize) -> &Verdict {
        self.derived(failure, || Verdict::new(self, failure))
    }

    /// What grows, then what is freed late, then what is unfreed at exit; the largest first.
    pub fn leaks(&self) -> Vec<Leak> {
        growth::leaks(self)
    }

    /// When what grows on a device will have filled it. `None` if nothing grows there, if the
    /// device's size is unknown, or if it is full already.
    pub fn outlook(&self, device: u8) -> Option<Outlook> {
        growth::outlook(self, device)
    }
}

impl Job {
    /// The process to look at first: the first to fail for good, or else one that died, or else
    /// the one that leaked or used the most.
    pub fn focus(&self) -> usize {
        let concern = |&index: &usize| {
            let model = &self.processes[index];
            let failed = model.fatal_failure().map(|failure| {
                let time = model.failures()[failure].event.time;
                std::cmp::Reverse(model.process().started_unix_ns.saturating_add(time))
            });
            let died = model.death().map(|death| death.host_was_full);
            let grew = growth::at_end(model).iter().map(|leak| leak.site.bytes).max();
            (failed, died, grew, model.ledger().peak().bytes, std::cmp::Reverse(index))
        };
        (0..self.processes.len()).max_by_key(concern).unwrap_or(0)
    }
}
