//! Numbers the calls of PyTorch's modules, and the stacks within them, in bounded tables.

use crate::Define;
use gpumemtrace_capture::{Definition, ModuleCall, ModuleCallId, NameId};
use rustc_hash::FxHashMap;

/// More modules of one class than this, called from one module, are being made as the program
/// runs. They share one call, and leave the tables to the others.
const MOST_SIBLINGS: u32 = 1024;
const MOST_CALLS: usize = 1 << 16;

#[derive(Default)]
pub struct ModuleCalls {
    calls: FxHashMap<(ModuleCallId, u64, NameId), ModuleCallId>,
    siblings: FxHashMap<(ModuleCallId, NameId), u32>,
}

impl ModuleCalls {
    pub fn is_full(&self) -> bool {
        self.calls.len() >= MOST_CALLS
    }

    /// The call of a module from `outer`, which is `outer` itself if the table has no room.
    /// `None` if it could not be defined.
    pub fn call(
        &mut self,
        outer: ModuleCallId,
        mut address: u64,
        class: NameId,
        define: Define,
    ) -> Option<ModuleCallId> {
        if !self.calls.contains_key(&(outer, address, class))
            && self.siblings.get(&(outer, class)) >= Some(&MOST_SIBLINGS)
        {
            address = 0;
        }
        if let Some(&id) = self.calls.get(&(outer, address, class)) {
            return Some(id);
        } else if self.is_full() {
            return Some(outer);
        }
        let id = ModuleCallId(self.calls.len() as u32 + 1);
        define(&Definition::ModuleCall(ModuleCall { id, outer, address, class })).then_some(())?;
        self.calls.insert((outer, address, class), id);
        *self.siblings.entry((outer, class)).or_default() += 1;
        Some(id)
    }
}
