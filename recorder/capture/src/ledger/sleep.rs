//! Sleep mode: a serving engine unmaps the pages under live tensors, and later maps new ones.
//!
//! A sleeping tensor takes no memory, so it is no live block until it wakes.

use super::{Block, Fate, Ledger, Mapping, Observer};
use crate::{AllocatorId, Space};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Sleepers {
    tensors: BTreeMap<u64, Block>,
    /// The address, size and allocator of each unmapped segment. One that was empty is mapped
    /// again with the rest, and is still a segment.
    vacated: BTreeMap<u64, (u64, AllocatorId)>,
    any_has_slept: bool,
}

impl Ledger {
    /// The mapping of `segment` is about to go.
    #[cold]
    pub(super) fn put_to_sleep(
        &mut self,
        mapping: &Mapping,
        segment: &Block,
        observer: &mut impl Observer,
    ) {
        self.sleepers.vacated.insert(mapping.address, (mapping.size, segment.allocator()));
        while let Some(tensor) = self.take_tensor_within(mapping.address, mapping.end()) {
            self.peak.note_death(&tensor);
            self.totals.set_aside_tensor(&tensor);
            observer.died(&tensor, Fate::Freed);
            self.sleepers.tensors.insert(tensor.address, tensor);
            self.sleepers.any_has_slept = true;
        }
    }

    /// Makes a new mapping a segment if it takes the place of one, and wakes the tensors there.
    pub(super) fn wake(&mut self, mapping: &Mapping, observer: &mut impl Observer) {
        let vacated = self.sleepers.vacated.remove(&mapping.address);
        if !self.sleepers.any_has_slept {
            return;
        }
        let below = self.sleepers.tensors.range(..mapping.end()).rev().map(|(_, tensor)| *tensor);
        let woken: Vec<Block> = below.take_while(|it| it.end() > mapping.address).collect();
        let awake = self.tensor_within(mapping.address, mapping.end()).copied();
        let same_place = vacated.filter(|(size, _)| *size == mapping.size).map(|it| it.1);
        if let Some(allocator) =
            woken.first().or(awake.as_ref()).map(Block::allocator).or(same_place)
        {
            self.claim((Space::Handle, mapping.handle), allocator, observer);
        }
        for tensor in woken.into_iter().rev() {
            self.sleepers.tensors.remove(&tensor.address);
            let tensor = Block { born: self.time, ..tensor };
            if let Some(displaced) = self.blocks.insert(tensor) {
                self.retire(&displaced, Fate::Unrecorded, observer);
            }
            self.nesting.place(&tensor, tensor.address, tensor.end());
            self.totals.bring_back_tensor(&tensor);
            if tensor.is_in_use() {
                self.peak.rise_again(&tensor, self.position);
            }
            observer.born(&tensor);
        }
    }

    /// False if no tensor sleeps at this address.
    pub(super) fn free_sleeper(&mut self, address: u64) -> bool {
        let slept = self.sleepers.tensors.remove(&address).is_some();
        self.totals.tensor.frees = self.totals.tensor.frees.saturating_add(slept.into());
        slept
    }
}
