//! One moment in the terms of a timeline's layers.

use super::site::by_stack;
use super::{Grouping, Model};
use gpumemtrace_capture::ledger::Block;
use rustc_hash::FxHashMap;

impl Model {
    /// The bytes of `blocks`, by the labels that [`Model::layers`] gives.
    pub fn parts<'a>(
        &self,
        blocks: impl IntoIterator<Item = &'a Block>,
        grouping: Grouping,
    ) -> FxHashMap<String, u64> {
        let mut parts: FxHashMap<String, u64> = FxHashMap::default();
        for (stack, (bytes, _)) in by_stack(blocks) {
            let sum = parts.entry(self.label(stack, grouping)).or_default();
            *sum = sum.saturating_add(bytes);
        }
        parts
    }

    /// The device to look at first: the one that ran out, or else the one that held the most.
    pub fn main_device(&self) -> u8 {
        let failed = self.fatal_failure().map(|index| self.failures()[index].event.device);
        let devices = self.devices().iter().copied().rev();
        failed.or_else(|| devices.max_by_key(|&device| self.most_held(device))).unwrap_or(0)
    }
}
