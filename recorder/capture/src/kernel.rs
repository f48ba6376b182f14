//! A kernel, as the driver described it after its first launch.

use crate::StackId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct KernelDefinition {
    /// A later definition with the same number is of a launch with more dynamic shared memory.
    pub id: u32,
    /// Mangled.
    pub name: String,
    pub stack: StackId,
    /// For each thread.
    pub registers: u32,
    pub local_bytes: u32,
    /// For each block.
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub threads: u32,
    pub constant_bytes: u32,
    pub chip: ChipLimits,
}

/// What one multiprocessor of the device can hold. A figure that is unknown is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct ChipLimits {
    pub multiprocessors: u32,
    pub threads: u32,
    pub blocks: u32,
    pub registers: u32,
    pub shared_bytes: u32,
    /// Shared memory that the driver takes for each block.
    pub reserved_shared_bytes: u32,
}
