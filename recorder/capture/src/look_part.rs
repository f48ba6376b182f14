//! What the agent saw of a Python program's tensors.

use serde::{Deserialize, Serialize};

/// A piece of one look's record. The pieces, in order, are one JSON object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LookPart {
    pub look: u32,
    pub part: u32,
    /// Its times, in nanoseconds. It speaks only of blocks that were live from one to the other.
    pub began: u64,
    pub ended: u64,
    pub text: String,
}
