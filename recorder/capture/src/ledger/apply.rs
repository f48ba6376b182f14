//! How each event changes the ledger.

use super::block::Key;
use super::index::Ranges;
use super::{Block, Context, Fate, Ledger, Mapping, Observer};
use crate::{AllocFlags, ContextId, CopyFlags, Event, MemoryKind, Op, Space};

impl Ledger {
    /// Takes in the next event. Frees of unknown blocks, and failed calls, change no block.
    #[inline]
    pub fn apply(&mut self, event: &Event, observer: &mut impl Observer) {
        self.time = self.time.max(event.time);
        if event.op.is_call() {
            self.totals.calls = self.totals.calls.saturating_add(1);
        }
        if event.status == 0 {
            self.apply_success(event, observer);
            self.follow_uses(event);
            if self.spills.has_any()
                || matches!(event.op, Op::Spill { .. } | Op::SpillRefusal { .. })
            {
                self.follow_spills(event);
            }
        } else {
            self.totals.failed_calls = self.totals.failed_calls.saturating_add(1);
        }
        self.position = self.position.saturating_add(1);
        let device_bytes = self.totals.device_bytes();
        self.timeline.note(self.time, (self.bytes_in_use(), device_bytes));
    }

    /// Moves on to `position`, past events that cannot be read.
    pub fn skip_to(&mut self, position: u64) {
        self.position = self.position.max(position);
    }

    /// Becomes `checkpoint`, and tells the observer of the difference.
    pub fn restore(&mut self, checkpoint: Ledger, observer: &mut impl Observer) {
        let lacks = |ledger: &Ledger, block: &Block| ledger.blocks.get(block.key()) != Some(block);
        for block in self.blocks().filter(|block| lacks(&checkpoint, block)) {
            observer.died(block, Fate::Unrecorded);
        }
        let mut born: Vec<_> = checkpoint.blocks().filter(|block| lacks(self, block)).collect();
        born.sort_unstable_by_key(|block| block.serial);
        born.into_iter().for_each(|block| observer.born(block));
        *self = checkpoint;
    }

    #[inline]
    fn apply_success(&mut self, event: &Event, observer: &mut impl Observer) {
        match event.op {
            Op::Alloc { .. } => {
                if let Some(block) = Block::of_event(event, self.time, self.position) {
                    self.allocate(block, observer);
                }
            }
            Op::Free { space, address } => self.release((space, address), observer),
            Op::FreeRequested { address } => {
                if let Some(tensor) = self.blocks.get_mut((Space::Tensor, address)) {
                    tensor.flags = tensor.flags | AllocFlags::PENDING_FREE;
                }
            }
            Op::Map { address, size, handle } => self.map(address, size, handle, observer),
            Op::Unmap { address, size } => self.unmap(address, size, observer),
            Op::RetainHandle { handle } => _ = self.retain((Space::Handle, handle)),
            Op::Copy { source, destination, flags, from, to, bytes, .. }
                if !flags.contains(CopyFlags::CAPTURED) =>
            {
                self.totals.add_copy(self.direction((source, from), (destination, to)), bytes);
            }
            Op::ContextCreate { primary } => {
                let Event { device, stack, .. } = *event;
                let context =
                    Context { device, primary, born: self.time, stack, ..Context::default() };
                self.contexts.insert(event.context, context);
            }
            Op::ContextDestroy => self.end_context(event.context, observer),
            Op::Overhead { cause, bytes } => {
                let unseen = || Context { device: event.device, ..Context::default() };
                let context = self.contexts.entry(event.context).or_insert_with(unseen);
                let total = context.overhead.entry(cause).or_default();
                *total = total.saturating_add(bytes);
            }
            Op::Gap { lost } => {
                self.totals.lost_events = self.totals.lost_events.saturating_add(lost);
                self.last_gap = self.position;
            }
            _ => {}
        }
    }

    #[inline]
    fn allocate(&mut self, mut block: Block, observer: &mut impl Observer) {
        match block.kind {
            MemoryKind::Tensor => self.settle_tensor(&mut block, observer),
            // Opening the same import again gives the same address.
            MemoryKind::Imported | MemoryKind::ImportedHandle if self.retain(block.key()) => return,
            _ => {}
        }
        let by_torch = block.flags.contains(AllocFlags::TORCH);
        let tentative = by_torch && block.kind == MemoryKind::Physical;
        // With its cache switched off, PyTorch reports no tensors and has no segments.
        let caching = self.totals.tensor.allocations > 0 && block.kind == MemoryKind::Device;
        block.flags = block.flags.with(AllocFlags::SEGMENT, tentative || (by_torch && caching));

        if let Some(displaced) = self.blocks.insert(block) {
            self.retire(&displaced, Fate::Unrecorded, observer);
        }
        if tentative {
            self.tentative_handles.insert(block.address);
            self.totals.tentative_bytes = self.totals.tentative_bytes.saturating_add(block.size);
        }
        self.totals.add(&block);
        if block.is_in_use() {
            self.peak.rise(&block);
        }
        if matches!(block.space(), Space::Linear | Space::Tensor) {
            self.nesting.place(&block, block.address, block.end());
        }
        observer.born(&block);
    }

    /// Adds a reference to a live block. False if there is no such block.
    fn retain(&mut self, key: Key) -> bool {
        let live = self.blocks.get(key).is_some();
        if live {
            let references = self.extra_references.entry(key).or_default();
            *references = references.saturating_add(1);
        }
        live
    }

    #[inline]
    fn release(&mut self, key: Key, observer: &mut impl Observer) {
        if let Some(references) = self.extra_references.get_mut(&key).filter(|count| **count > 0) {
            *references -= 1;
        } else if let Some(block) = self.blocks.remove(key) {
            self.retire(&block, Fate::Freed, observer);
        } else if key.0 == Space::Tensor && !self.free_sleeper(key.1) {
            self.take_back(key.1, observer);
        }
    }

    /// Accounts for a block that has left the index.
    #[inline]
    pub(super) fn retire(&mut self, block: &Block, fate: Fate, observer: &mut impl Observer) {
        self.nesting.displace(block.space(), block.address);
        if block.space() != Space::Tensor {
            self.extra_references.remove(&block.key());
            self.settle_handle(block);
            self.spills.remove(block.key());
            if block.is_segment() && block.space() == Space::Linear {
                self.empty(block, observer);
            }
        }
        self.peak.note_death(block);
        self.totals.remove(block);
        observer.died(block, fate);
    }

    fn settle_handle(&mut self, block: &Block) {
        if block.kind == MemoryKind::Physical && self.tentative_handles.remove(&block.address) {
            self.totals.tentative_bytes = self.totals.tentative_bytes.saturating_sub(block.size);
        }
    }

    fn map(&mut self, address: u64, size: u64, handle: u64, observer: &mut impl Observer) {
        let Some(&block) = self.block(Space::Handle, handle) else { return };
        self.retain(block.key());
        self.settle_handle(&block);
        self.totals.raise_peaks();
        let mapping = Mapping { address, size, handle, serial: block.serial };
        self.mappings.insert(address, mapping);
        self.nesting.place(&block, address, mapping.end());
        self.wake(&mapping, observer);
    }

    /// One call can unmap several neighbouring mappings.
    fn unmap(&mut self, address: u64, size: u64, observer: &mut impl Observer) {
        let range = address..address.saturating_add(size);
        while let Some((&start, &mapping)) = self.mappings.range(range.clone()).next() {
            self.mappings.remove(&start);
            self.nesting.displace(Space::Linear, start);
            if let Some(&block) = self.mapped_block(&mapping) {
                // PyTorch itself unmaps only what is free.
                if block.is_segment() && !block.flags.contains(AllocFlags::TORCH) {
                    self.put_to_sleep(&mapping, &block, observer);
                }
                self.release((Space::Handle, mapping.handle), observer);
            }
        }
    }

    /// Virtual memory and stream-ordered memory outlive their context; the rest goes with it.
    fn end_context(&mut self, context: ContextId, observer: &mut impl Observer) {
        self.contexts.remove(&context);
        let goes = |block: &&Block| {
            block.context == context
                && !matches!(block.space(), Space::Handle | Space::Tensor)
                && !matches!(block.kind, MemoryKind::StreamOrdered | MemoryKind::Graph)
        };
        let mut gone: Vec<Block> = self.blocks().filter(goes).copied().collect();
        let mut segments = Ranges::default();
        for segment in gone.iter().filter(|block| block.is_segment()) {
            segments.insert(segment.address, segment.end(), ());
        }
        gone.extend(self.blocks().filter(|block| {
            block.space() == Space::Tensor
                && segments.overlapping(block.address, block.end()).is_some()
        }));
        gone.sort_unstable_by_key(|block| std::cmp::Reverse(block.serial));
        for block in gone {
            if let Some(block) = self.blocks.remove(block.key()) {
                self.retire(&block, Fate::ContextEnded, observer);
            }
        }
    }
}
