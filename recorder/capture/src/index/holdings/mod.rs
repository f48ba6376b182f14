//! The history of each stack's memory: the evidence for steps and leaks.

mod holder;
mod troughs;

pub use holder::{Amount, Burst, Holder, HolderKey, Resource};
pub use troughs::{Shift, Trough};

use crate::ledger::{Block, Fate, Observer};
use crate::{ContextId, DriverObject, Event, MemoryKind, OUT_OF_MEMORY, Op, StackId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use troughs::Troughs;

/// A live module, stream or graph.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct LiveObject {
    holder: u32,
    bytes: u64,
    serial: u64,
    context: ContextId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holdings {
    holders: Vec<Holder>,
    #[serde(skip)]
    by_key: FxHashMap<HolderKey, u32>,
    troughs: Troughs,
    objects: BTreeMap<(DriverObject, u64), LiveObject>,
    bytes: u64,
    frees: u64,
    last_allocation: u64,
    last_gap: u64,
    /// The position and the stack of the event that is being applied.
    current: Option<(u64, StackId)>,
}

impl Holdings {
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// In order. Their shifts, applied one after the other, give what each holder had.
    pub fn troughs(&self) -> &[Trough] {
        &self.troughs.stored
    }

    /// The position of the last lost events. What seems to grow before it may have been freed.
    pub fn last_gap(&self) -> u64 {
        self.last_gap
    }

    /// The position of the process's last allocation.
    pub fn last_allocation(&self) -> u64 {
        self.last_allocation
    }

    /// Makes one that was read from a file ready for more events. `None` if it is unsound.
    pub fn revived(mut self) -> Option<Self> {
        self.by_key = self.holders.iter().map(|holder| holder.key).zip(0..).collect();
        let is_known = |object: &LiveObject| (object.holder as usize) < self.holders.len();
        (self.troughs.has_only(self.holders.len()) && self.objects.values().all(is_known))
            .then_some(self)
    }

    /// Stores the lowest moment of the last few allocations too.
    pub fn finish(&mut self) {
        self.troughs.close(false);
    }

    /// Takes in an event that the ledger is about to apply.
    #[inline]
    pub fn before(&mut self, event: &Event, position: u64) {
        self.current = Some((position, event.stack));
        if event.status != 0 || !matches!(event.op, Op::Alloc { .. } | Op::Free { .. }) {
            self.before_other(event, position);
        }
    }

    fn before_other(&mut self, event: &Event, position: u64) {
        match event.op {
            _ if event.status == OUT_OF_MEMORY => {
                let (moment, holders) =
                    ([position, event.time, self.bytes, self.frees], &self.holders);
                self.troughs.keep_failure(moment, |index| holders[index as usize].held);
            }
            Op::Gap { .. } => self.last_gap = position,
            Op::ObjectCreate { kind, handle, bytes } => {
                self.end_object((kind, handle));
                let Some(holder) = HolderKey::of_object(event).map(|key| self.index(key)) else {
                    return;
                };
                let Event { context, time, .. } = *event;
                let bytes = bytes.max(0) as u64;
                self.allocate(holder, bytes, position, time);
                self.objects.insert(
                    (kind, handle),
                    LiveObject { holder, bytes, serial: position, context },
                );
            }
            Op::ObjectGrow { kind, handle, bytes: bytes @ 1.. } => {
                let Some(object) = self.objects.get_mut(&(kind, handle)) else { return };
                object.bytes = object.bytes.saturating_add(bytes as u64);
                let holder = object.holder;
                self.add(holder, Amount { bytes: bytes as u64, blocks: 0 });
            }
            Op::ObjectDestroy { kind, handle, .. } => self.end_object((kind, handle)),
            Op::ContextDestroy => {
                let ended = self.objects.iter().filter(|(_, it)| it.context == event.context);
                let ended: Vec<_> = ended.map(|(key, _)| *key).collect();
                ended.into_iter().for_each(|key| self.end_object(key));
            }
            _ => {}
        }
    }

    /// What the driver keeps of its memory serves the next object, so it is no longer this line's.
    fn end_object(&mut self, key: (DriverObject, u64)) {
        if let Some(LiveObject { holder, bytes, serial, .. }) = self.objects.remove(&key) {
            self.free(holder, bytes, serial);
        }
    }

    #[inline]
    fn index(&mut self, key: HolderKey) -> u32 {
        *self.by_key.entry(key).or_insert_with(|| {
            self.holders.push(Holder::new(key));
            self.troughs.add_holder();
            self.holders.len() as u32 - 1
        })
    }

    #[inline]
    fn allocate(&mut self, holder: u32, bytes: u64, position: u64, time: u64) {
        let (moment, holders) = ([position, time, self.bytes, self.frees], &self.holders);
        self.troughs.offer(moment, |index| holders[index as usize].held);
        self.holders[holder as usize].allocate(bytes, position, time);
        self.last_allocation = position;
        self.add(holder, Amount { bytes, blocks: 1 });
    }

    #[inline]
    fn free(&mut self, holder: u32, bytes: u64, serial: u64) {
        self.remove(holder, bytes);
        self.frees = self.frees.wrapping_add(1);
        let freed_by = self.current.map_or(StackId::NONE, |(_, stack)| stack);
        self.holders[holder as usize].free(bytes, serial, freed_by, self.last_allocation);
    }

    #[inline]
    fn add(&mut self, holder: u32, amount: Amount) {
        let held = &mut self.holders[holder as usize].held;
        (*held, self.bytes) = (held.plus(amount), self.bytes.saturating_add(amount.bytes));
        self.troughs.note_change(holder);
    }

    #[inline]
    fn remove(&mut self, holder: u32, bytes: u64) {
        let held = &mut self.holders[holder as usize].held;
        (*held, self.bytes) =
            (held.minus(Amount { bytes, blocks: 1 }), self.bytes.saturating_sub(bytes));
        self.troughs.note_change(holder);
    }
}

impl HolderKey {
    /// `None` unless the event makes a driver object.
    pub fn of_object(event: &Event) -> Option<Self> {
        let Op::ObjectCreate { kind, .. } = event.op else { return None };
        Some(Self { stack: event.stack, device: event.device, resource: Resource::Objects(kind) })
    }

    /// `None` if an allocator, and not the program, decides when the block goes.
    #[inline]
    pub fn of(block: &Block) -> Option<Self> {
        use MemoryKind::{Imported, ImportedHandle};
        let is_the_programs = block.is_in_use()
            || block.kind.is_pinned()
            || block.is_managed_in_use()
            || matches!(block.kind, Imported | ImportedHandle);
        let resource = if block.is_tensor() { Resource::Tensors } else { Resource::Memory };
        let Block { stack, device, kind, .. } = *block;
        is_the_programs.then(|| Self { stack, device, resource: resource(kind) })
    }
}

impl Observer for Holdings {
    #[inline]
    fn born(&mut self, block: &Block) {
        let Some(holder) = HolderKey::of(block).map(|key| self.index(key)) else { return };
        // A checkpoint's blocks, and those that a snapshot starts with, were not seen to come.
        if block.born > 0 && self.current.is_some_and(|(position, _)| position == block.serial) {
            self.allocate(holder, block.size, block.serial, block.born);
        } else {
            self.add(holder, Amount { bytes: block.size, blocks: 1 });
        }
    }

    #[inline]
    fn died(&mut self, block: &Block, _: Fate) {
        if let Some(holder) = HolderKey::of(block).map(|key| self.index(key)) {
            self.free(holder, block.size, block.serial);
        }
    }

    fn became_segment(&mut self, block: &Block) {
        if let Some(holder) = HolderKey::of(block).map(|key| self.index(key)) {
            self.remove(holder, block.size);
            self.holders[holder as usize].forget_allocations();
        }
    }
}
