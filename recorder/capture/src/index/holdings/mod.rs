//! The history of each stack's memory: the evidence for steps and leaks.

mod holder;
mod troughs;

pub use holder::{Amount, Burst, HoldingKey, Resource, StackHolding};
pub use troughs::{Shift, Trough};

use crate::ledger::Block;
use crate::{ContextId, DriverObject, Event, MemoryKind, OUT_OF_MEMORY, Op, StackId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use troughs::Troughs;

/// No recording has more stacks, so a higher number is damage.
const MOST_STACKS: usize = 1 << 24;
/// A trend needs a leak and a step.
const FEWEST_HOLDERS: usize = 4;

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
    holders: Vec<StackHolding>,
    #[serde(skip)]
    by_key: FxHashMap<HoldingKey, u32>,
    /// By the number of a stack that lies within modules, the one that stands for it.
    #[serde(skip)]
    plain_stacks: Vec<StackId>,
    troughs: Troughs,
    objects: BTreeMap<(DriverObject, u64), LiveObject>,
    bytes: u64,
    frees: u64,
    last_allocation: u64,
    gaps: u64,
    /// The position and the stack of the event that is being applied.
    current: Option<(u64, StackId)>,
}

impl Holdings {
    pub fn holders(&self) -> &[StackHolding] {
        &self.holders
    }

    /// In order. Their shifts, applied one after the other, give what each holder had.
    pub fn troughs(&self) -> &[Trough] {
        &self.troughs.stored
    }

    /// The position of the process's last allocation.
    pub fn last_allocation(&self) -> u64 {
        self.last_allocation
    }

    /// From now on `stack` counts as `plain`, from which it differs only in its module objects.
    pub fn join_stacks(&mut self, stack: StackId, plain: StackId) {
        let index = stack.0 as usize;
        if index < MOST_STACKS && stack != plain {
            self.plain_stacks.resize(self.plain_stacks.len().max(index + 1), StackId::NONE);
            self.plain_stacks[index] = plain;
        }
    }

    #[inline]
    fn key(&self, stack: StackId, device: u8, resource: Resource) -> HoldingKey {
        let plain =
            self.plain_stacks.get(stack.0 as usize).filter(|&&plain| plain != StackId::NONE);
        HoldingKey { stack: *plain.unwrap_or(&stack), device, resource }
    }

    /// `None` if an allocator, and not the program, decides when the block goes.
    #[inline]
    pub fn key_of(&self, block: &Block) -> Option<HoldingKey> {
        use MemoryKind::{Imported, ImportedHandle};
        let is_the_programs = block.is_in_use()
            || block.kind.is_pinned()
            || block.is_managed_in_use()
            || matches!(block.kind, Imported | ImportedHandle);
        let resource = if block.is_tensor() { Resource::Tensors } else { Resource::Memory };
        is_the_programs.then(|| self.key(block.stack, block.device, resource(block.kind)))
    }

    /// Of the block or the driver object that an event makes. With no ledger, a tensor that lies in
    /// managed memory passes for an ordinary one.
    pub fn key_of_event(&self, event: &Event) -> Option<HoldingKey> {
        let block = Block::of_event(event, 0, 0).filter(|_| event.status == 0);
        block.map_or_else(|| self.key_of_object(event), |block| self.key_of(&block))
    }

    /// `None` unless the event makes a driver object.
    fn key_of_object(&self, event: &Event) -> Option<HoldingKey> {
        let Op::ObjectCreate { kind, .. } = event.op else { return None };
        Some(self.key(event.stack, event.device, Resource::Objects(kind)))
    }

    /// Keeps the history of the `most` holders that hold the most, and of as many that allocate
    /// the most often, since those show the steps. The others become one for each kind of memory.
    pub(super) fn shrink(&mut self, most: usize) {
        let count = self.holders.len();
        let mut is_kept = vec![false; count];
        let weights: [fn(&StackHolding) -> u64; 2] =
            [|it| it.held.bytes.max(it.latest.bytes), |it| it.allocations];
        for weight in weights {
            let mut order: Vec<usize> = (0..count).collect();
            order.sort_by_key(|&index| std::cmp::Reverse(weight(&self.holders[index])));
            order
                .into_iter()
                .take(most.max(FEWEST_HOLDERS))
                .for_each(|index| is_kept[index] = true);
        }
        let old = std::mem::take(&mut self.holders);
        self.by_key.clear();
        let homes: Vec<u32> = old
            .into_iter()
            .zip(is_kept)
            .map(|(holder, is_kept)| {
                let key = if is_kept {
                    holder.key
                } else {
                    HoldingKey { stack: StackId::NONE, ..holder.key }
                };
                let home = *self.by_key.entry(key).or_insert(self.holders.len() as u32);
                match self.holders.get_mut(home as usize) {
                    Some(known) => known.held = known.held.plus(holder.held),
                    None if is_kept => self.holders.push(holder),
                    None => self.holders.push(StackHolding::holding(key, holder.held)),
                }
                home
            })
            .collect();
        self.troughs.shrink(&homes, &self.holders, most);
        self.objects = std::mem::take(&mut self.objects).into_iter().take(most).collect();
        self.objects.values_mut().for_each(|object| object.holder = homes[object.holder as usize]);
    }

    /// Makes one that was read from a file ready for more events. `None` if it is unsound.
    pub(super) fn revived(mut self) -> Option<Self> {
        self.by_key = self.holders.iter().map(|holder| holder.key).zip(0..).collect();
        let is_known = |object: &LiveObject| (object.holder as usize) < self.holders.len();
        (self.troughs.has_only(self.holders.len()) && self.objects.values().all(is_known))
            .then_some(self)
    }

    /// Stores the lowest moment of the last few allocations too.
    pub(super) fn finish(&mut self) {
        self.troughs.close(false);
    }

    /// Takes in an event that the ledger is about to apply.
    #[inline]
    pub(super) fn before(&mut self, event: &Event, position: u64) {
        self.current = Some((position, event.stack));
        if event.status != 0 || !matches!(event.op, Op::Alloc { .. } | Op::Free { .. }) {
            self.before_other(event, position);
        }
    }

    fn before_other(&mut self, event: &Event, position: u64) {
        match event.op {
            _ if event.status == OUT_OF_MEMORY => {
                let (moment, holders) =
                    ([position, event.time, self.bytes, self.frees, self.gaps], &self.holders);
                self.troughs.keep_failure(moment, |index| holders[index as usize].held);
            }
            Op::Gap { .. } => self.gaps = self.gaps.wrapping_add(1),
            Op::ObjectCreate { kind, handle, bytes } => {
                self.end_object((kind, handle));
                let Some(holder) = self.key_of_object(event).map(|key| self.index(key)) else {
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
    fn index(&mut self, key: HoldingKey) -> u32 {
        *self.by_key.entry(key).or_insert_with(|| {
            self.holders.push(StackHolding::holding(key, Amount::default()));
            self.troughs.add_holder();
            self.holders.len() as u32 - 1
        })
    }

    #[inline]
    fn allocate(&mut self, holder: u32, bytes: u64, position: u64, time: u64) {
        let (moment, holders) =
            ([position, time, self.bytes, self.frees, self.gaps], &self.holders);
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

/// These hear of the ledger's changes, and give the index of the block's holder.
impl Holdings {
    #[inline]
    pub(super) fn born(&mut self, block: &Block) -> Option<u32> {
        let holder = self.index(self.key_of(block)?);
        // A checkpoint's blocks, and those that a snapshot starts with, were not seen to come.
        if block.born > 0 && self.current.is_some_and(|(position, _)| position == block.serial) {
            self.allocate(holder, block.size, block.serial, block.born);
        } else {
            self.add(holder, Amount { bytes: block.size, blocks: 1 });
        }
        Some(holder)
    }

    #[inline]
    pub(super) fn died(&mut self, block: &Block) -> Option<u32> {
        let holder = self.index(self.key_of(block)?);
        self.free(holder, block.size, block.serial);
        Some(holder)
    }

    pub(super) fn became_segment(&mut self, block: &Block) -> Option<u32> {
        let holder = self.index(self.key_of(block)?);
        self.remove(holder, block.size);
        self.holders[holder as usize].forget_allocations();
        Some(holder)
    }
}
