//! What a trace means: its failures and their causes, its leaks, and its misuse of memory.

pub(crate) mod failures;

pub use failures::Failure;
