//! What a trace means: its failures and their causes, its leaks, and its misuse of memory.

pub(crate) mod bad_frees;
pub(crate) mod death;
mod explain;
pub(crate) mod growth;
mod pools;
mod suppressions;
mod verdict;

pub use bad_frees::{BadFree, Mistake};
pub use death::Death;
pub use growth::{Leak, LeakKind, Outlook, Sample};
pub use suppressions::{Suppressions, Topic};
pub use verdict::{Cause, Culprit, Room, Verdict};
