//! The later stages' answers as methods of [`Model`] and [`Job`], with the types that they return.

pub use crate::diagnosis::{
    BadFree, Cause, Culprit, Leak, LeakKind, Mistake, Outlook, Room, Sample, Suppressions, Topic,
};
pub use crate::model::{ContextRecord, Failure, Steps, Tallied, Tally};
pub use crate::wording::{Death, Verdict};

use crate::diagnosis::{self, BadEnd, growth};
use crate::model::{Job, Model};
use crate::wording;

impl Model {
    /// Why the failure with this index happened. The first call for each one seeks to it.
    pub fn verdict(&self, failure: usize) -> &Verdict {
        Verdict::of(self, failure)
    }

    /// What grows, then what is freed late, then what is unfreed at exit; the largest first.
    pub fn leaks(&self) -> Vec<Leak> {
        diagnosis::leaks(self).to_vec()
    }

    /// What rose with the steps and is no leak, with the reason. The largest first.
    pub fn excused(&self) -> &[crate::diagnosis::Excused] {
        growth::excused(self)
    }

    /// When what grows on a device will have filled it. `None` if nothing grows there, if the
    /// device's size is unknown, or if it is full already.
    pub fn outlook(&self, device: u8) -> Option<Outlook> {
        growth::outlook(self, device)
    }

    /// `None` if the process exited with 0, still runs, or is a worker that its parent dismissed.
    pub fn death(&self) -> Option<Death> {
        BadEnd::of(self).as_ref().map(Death::of)
    }

    /// What a reader should know of the recording: its own notices, and the pools it cannot open.
    pub fn notices(&self) -> Vec<String> {
        wording::notices(self)
    }
}

impl Job {
    /// The process to look at first: the first to fail for good, or else one that died, or else
    /// the one that leaked or used the most.
    pub fn focus(&self) -> usize {
        diagnosis::focus(&self.processes)
    }
}
