//! Walks native stacks, with rules compiled from the modules' unwind tables.

mod arch;
mod cursor;
mod exports;
mod image;
mod loader;
mod rule;
mod sites;
mod thread_stack;
mod unwinder;

pub use arch::{Registers, prefetch};
pub use exports::Exports;
pub use loader::is_loaded;
pub use sites::{LoadedModule, ReturnSite, ReturnSites};
pub use thread_stack::ThreadStack;
pub use unwinder::{NativeFrame, Unwinder};

#[cfg(test)]
mod tests;
