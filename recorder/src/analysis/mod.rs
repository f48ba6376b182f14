//! What a trace means: its failures and their causes, its leaks, and its misuse of memory.
//!
//! Each result is reached through a method of [`Model`](crate::model::Model).

pub(crate) mod activity;
mod bad_frees;
mod bursts;
pub(crate) mod calls;
mod death;
mod explain;
pub(crate) mod failures;
mod growth;
mod inner_loops;
pub(crate) mod leaks;
mod pools;
pub(crate) mod steps;
mod suppressions;
mod verdict;
mod workload;

pub use bad_frees::{BadFree, Mistake};
pub use calls::{ContextRecord, Tallied, Tally};
pub use death::Death;
pub use failures::Failure;
pub use leaks::{Leak, LeakKind, Outlook, Sample};
pub use steps::Steps;
pub use suppressions::{Suppressions, Topic};
pub use verdict::{Cause, Culprit, Room, Verdict};
