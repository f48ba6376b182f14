//! Which `torch.nn.Module` objects were being called when a stack was taken.

use crate::definition::{ModuleCallId, NameId};
use serde::{Deserialize, Serialize};

/// One module object, as it is called from within another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "CallFields", into = "CallFields")]
pub struct ModuleCall {
    pub id: ModuleCallId,
    /// The call around this one, which has a lower number.
    pub outer: ModuleCallId,
    /// Python's `id()` of the module, which a later object may have too. It is 0 where the program
    /// made too many modules to tell apart.
    pub address: u64,
    /// The `__name__` of its class.
    pub class: NameId,
}

/// Calls are many, so they are stored without field names.
type CallFields = (ModuleCallId, ModuleCallId, u64, NameId);

impl From<CallFields> for ModuleCall {
    fn from((id, outer, address, class): CallFields) -> Self {
        Self { id, outer, address, class }
    }
}

impl From<ModuleCall> for CallFields {
    fn from(call: ModuleCall) -> Self {
        (call.id, call.outer, call.address, call.class)
    }
}
