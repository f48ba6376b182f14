//! Events, the ring, the ledger of live memory, and the trace format with its writer.
//!
//! This is all that the preloaded library shares with the programs that read its traces.

#![forbid(unsafe_code)]

mod allocator;
mod command;
pub mod definition;
mod dictionary;
mod event;
pub mod fixes;
pub mod format;
pub mod gpu;
pub mod host_memory;
pub mod identity;
pub mod index;
mod kernel;
mod kinds;
pub mod ledger;
mod look_part;
mod module_call;
mod raw;
pub mod record;
pub mod ring;
mod stack_map;
mod values;
pub mod writer;

pub use allocator::{Allocator, AllocatorId};
pub use command::{command_key, harmless_arguments, is_of_command, retyped_command};
pub use definition::{
    ContextId, Definition, FrameId, ModuleCallId, ModuleId, NameId, StackId, ThreadId,
};
pub use dictionary::{Dictionary, MAX_STACK_DEPTH, without_numbers};
pub use event::{Event, OUT_OF_MEMORY, Op, PER_THREAD_STREAM};
pub use kernel::{ChipLimits, KernelDefinition};
pub use kinds::*;
pub use look_part::{LinkKind, LookPart, Reach};
pub use module_call::ModuleCall;
pub use raw::RawEvent;
pub use stack_map::StackMap;
pub use values::{Bytes, parse_choice, parse_duration, parse_size, parse_size_setting};
