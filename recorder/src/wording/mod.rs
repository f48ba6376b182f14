//! A [`Diagnosis`](crate::diagnosis::Diagnosis) in words. The report, its JSON, the viewer and the
//! exports all take their sentences from here.

mod anatomy;
mod death;
mod headline;
pub mod keepers;
pub mod kernels;
mod leaks;
mod notes;
mod remedies;
mod remedies_priced;
mod spills;
pub mod stale;
mod steps;
mod verdict;

pub use death::Death;
pub use headline::{Severity, Title, caveat};
pub use notes::{notes, notices};
pub use verdict::Verdict;
