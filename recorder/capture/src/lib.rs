//! Events, the ring, the ledger of live memory, and the trace format with its writer.

#![forbid(unsafe_code)]

pub mod definition;
mod dictionary;

pub use definition::{ContextId, Definition, FrameId, ModuleId, NameId, StackId, ThreadId};
pub use dictionary::{Dictionary, MAX_STACK_DEPTH};
