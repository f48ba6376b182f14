//! What a trace means, as data: causes, evidence and remedies with their bytes.
//!
//! Every output starts from one [`Diagnosis`], which is made before anything is rendered.

#![forbid(unsafe_code)]

mod bad_frees;
mod circumstances;
mod contents;
mod death;
mod evidence;
mod explanation;
mod gates;
pub mod gpu_time;
mod growth;
mod host;
mod job;
mod opaque_pools;
mod process;
mod proof;
mod remedies;
mod room;
mod sizing;
mod spill_bound;
mod spill_overlap;
mod stale;
mod suppressions;
pub mod transfers;
mod unseen;
mod warning;

pub use bad_frees::{BadFree, Mistake};
pub use contents::{ContentsForm, LooseContents};
pub use death::BadEnd;
pub use evidence::{Evidence, IdleHolder, NeighbourFault, Unexplained};
pub use explanation::{Cause, Culprit, Explanation};
pub use gates::{Breach, Condition};
pub use growth::{Excuse, Excused, HostGrowth, Leak, LeakKind, Outlook, Sample, UnusedGraph};
pub use host::{HostHolders, HostPressure, PinnedBlocks};
pub use job::{Depth, Diagnosis, Headline, MOST_LISTED, MemoryTrend, focus, focus_of};
pub use opaque_pools::OpaquePool;
pub use process::ProcessDiagnosis;
pub use remedies::{
    Fix, Pricing, Proposal, Remedy, Replayed, Results, can_compute_on_host, metric_of,
    usual_step_duration,
};
pub use room::Room;
pub use sizing::{BatchSizing, DeviceReplay};
pub use spill_bound::SpillShortfall;
pub use stale::{Disuse, UnusedMemory};
pub use suppressions::{Suppression, Suppressions, Topic};
pub use unseen::{Doubt, Question, Unseen};
pub use warning::Warning;
