//! Every segment and block at one moment, as they lie in the address space.

use super::{Card, Model, Moment, State, loans};
use gpumemtrace_capture::ledger::{Block, Ledger};
use gpumemtrace_capture::{AllocFlags, AllocatorId, MemoryKind, Op, Space, StackId};
use smallvec::SmallVec;
use std::collections::BTreeMap;

pub struct Snapshot {
    pub position: u64,
    pub time: u64,
    pub devices: Vec<DeviceMemory>,
    /// Managed, pinned and imported memory, which is no part of any device's sums.
    pub apart: Vec<Block>,
}

pub struct DeviceMemory {
    pub device: u8,
    /// In address order.
    pub segments: Vec<Segment>,
    /// Memory with no address: arrays, and virtual-memory handles that are not mapped.
    pub unplaced: Vec<Block>,
    pub card: Card,
}

/// Who can reuse a segment's free space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// The framework's allocator that the segment names.
    Torch,
    /// Only the CUDA graphs, or other users, of the private pool that it is in.
    Graph,
    /// Our pool.
    Pool,
    /// Nobody: the segment is one block, straight from the driver.
    Direct,
}

/// What the driver gave in one piece. Neighbouring pages of an expandable segment count as one.
#[derive(Clone, Debug)]
pub struct Segment {
    pub owner: Owner,
    pub allocator: AllocatorId,
    pub address: u64,
    pub size: u64,
    pub is_expandable: bool,
    pub born: u64,
    pub stream: u64,
    pub stack: StackId,
    /// In address order.
    pub blocks: SmallVec<[Block; 1]>,
}

/// Free space inside a segment, with the blocks that fence it.
#[derive(Clone, Copy, Debug)]
pub struct Hole<'a> {
    pub address: u64,
    pub size: u64,
    pub below: Option<&'a Block>,
    pub above: Option<&'a Block>,
}

impl Segment {
    pub(super) fn new(owner: Owner, block: &Block) -> Self {
        let Block { address, size, born, stream, stack, .. } = *block;
        let is_expandable = block.kind == MemoryKind::Physical
            && block.flags.contains(AllocFlags::TORCH)
            && owner != Owner::Direct;
        let blocks = (owner == Owner::Direct).then_some(*block).into_iter().collect();
        Self {
            owner,
            allocator: block.allocator(),
            address,
            size,
            is_expandable,
            born,
            stream,
            stack,
            blocks,
        }
    }

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }

    pub fn holes(&self) -> impl Iterator<Item = Hole<'_>> {
        (0..=self.blocks.len()).filter_map(|index| {
            let below = index.checked_sub(1).map(|index| &self.blocks[index]);
            let above = self.blocks.get(index);
            let address = below.map_or(self.address, Block::end);
            let size = above.map_or(self.end(), |block| block.address).checked_sub(address)?;
            // Blocks are aligned, so anything smaller is padding.
            (size >= 512).then_some(Hole { address, size, below, above })
        })
    }

    pub fn free_bytes(&self) -> u64 {
        self.holes().map(|hole| hole.size).sum()
    }
}

impl DeviceMemory {
    /// The blocks in use.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        let placed = self.segments.iter().flat_map(|segment| &segment.blocks);
        placed.chain(&self.unplaced).filter(|block| block.is_in_use())
    }
}

impl Snapshot {
    pub fn device(&self, device: u8) -> Option<&DeviceMemory> {
        self.devices.iter().find(|memory| memory.device == device)
    }

    /// The blocks in use on every device.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.devices.iter().flat_map(DeviceMemory::blocks)
    }
}

impl Model {
    pub fn snapshot(&self, moment: Moment) -> Snapshot {
        self.snapshot_of(&self.cursor(moment).into_state())
    }

    /// The device on which an allocator has just returned every empty segment that it could, and
    /// still failed. The empty segments that it has left are in private pools.
    fn just_flushed(&self, position: u64) -> Option<(u8, AllocatorId)> {
        let is_now = |it: &&super::Failure| (it.position..=it.position + 1).contains(&position);
        let failure = self.failures().iter().rfind(is_now)?;
        let pool = self.framework_of(failure.allocator())?.pool.as_ref()?;
        let is_final = matches!(failure.event.op, Op::Alloc { kind: MemoryKind::Tensor, flags, .. }
            if !flags.contains(AllocFlags::IN_CAPTURE));
        (pool.flushes_before_failing && is_final)
            .then(|| (failure.event.device, failure.allocator()))
    }

    pub fn snapshot_of(&self, state: &State) -> Snapshot {
        let ledger = state.ledger();
        let is_apart = |block: &&Block| {
            !block.kind.is_device()
                && !block.is_segment()
                && !matches!(block.kind, MemoryKind::Tensor | MemoryKind::PoolSlab)
        };
        let mut apart: Vec<Block> = ledger.blocks().filter(is_apart).copied().collect();
        apart.sort_unstable_by_key(|block| block.serial);
        let flushed = self.just_flushed(ledger.position());
        let device = |&device: &u8| {
            let (mut segments, unplaced) = lay_out(ledger, device);
            for segment in segments.iter_mut().filter(|it| it.owner == Owner::Torch) {
                if segment.allocator == AllocatorId::DRIVER {
                    segment.allocator = self.main_allocator();
                }
                if segment.blocks.is_empty() && flushed == Some((device, segment.allocator)) {
                    segment.owner = Owner::Graph;
                }
            }
            let card = Card::new(self, state, device, &segments, &unplaced);
            DeviceMemory { device, segments, unplaced, card }
        };
        let devices = self.devices().iter().map(device).collect();
        Snapshot { position: ledger.position(), time: ledger.time(), devices, apart }
    }
}

fn lay_out(ledger: &Ledger, device: u8) -> (Vec<Segment>, Vec<Block>) {
    let mut addresses = BTreeMap::new();
    for (mapping, _) in ledger.mappings() {
        addresses.entry(mapping.handle).or_insert(mapping.address);
    }
    let on_card = |block: &&Block| {
        block.device == device
            && (block.kind.is_device()
                || matches!(block.kind, MemoryKind::Tensor | MemoryKind::PoolSlab))
    };
    let (mut placed, mut unplaced) = (Vec::new(), Vec::new());
    let mut mapped = Vec::new();
    for block in ledger.blocks().filter(on_card) {
        match (block.kind.space(), addresses.get(&block.address)) {
            (Space::Handle, Some(&address)) => mapped.push(Block { address, ..*block }),
            (Space::Handle | Space::Array, _) => unplaced.push(*block),
            _ => placed.push(block),
        }
    }
    placed.extend(&mapped);
    placed.sort_unstable_by_key(|block| (block.address, block.serial));
    unplaced.sort_unstable_by_key(|block| block.serial);

    let mut caches = join(placed.iter().filter(|block| block.is_segment()).map(|block| {
        let in_capture = block.flags.contains(AllocFlags::IN_CAPTURE);
        Segment::new(if in_capture { Owner::Graph } else { Owner::Torch }, block)
    }));
    loans::cut_out(&mut caches, ledger, device);
    let slabs = placed.iter().filter(|block| block.kind == MemoryKind::PoolSlab);
    let mut slabs: Vec<Segment> = slabs.map(|block| Segment::new(Owner::Pool, block)).collect();
    // These can be very many, so they are never copied: not even by growing.
    let uncut = placed.iter().filter(|block| block.kind != MemoryKind::Tensor);
    let mut direct = Vec::with_capacity(uncut.count());
    for block in placed {
        let home = if block.kind == MemoryKind::Tensor {
            containing(&mut caches, block)
        } else if block.flags.contains(AllocFlags::POOLED) {
            containing(&mut slabs, block)
        } else {
            None
        };
        match home {
            Some(segment) => segment.blocks.push(*block),
            None if block.is_in_use() => direct.push(Segment::new(Owner::Direct, block)),
            None => {}
        }
    }
    let mut all = direct;
    all.extend(caches.into_iter().chain(slabs));
    all.sort_unstable_by_key(|it| (it.address, it.owner as u8, it.born));
    (all, unplaced)
}

fn join(pieces: impl Iterator<Item = Segment>) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for piece in pieces {
        match segments.last_mut() {
            Some(last)
                if last.is_expandable && piece.is_expandable && last.end() == piece.address =>
            {
                last.size = last.size.saturating_add(piece.size);
            }
            _ => segments.push(piece),
        }
    }
    segments
}

/// The segment that `block` starts in. One that runs on into the next segment takes that in.
fn containing<'a>(segments: &'a mut Vec<Segment>, block: &Block) -> Option<&'a mut Segment> {
    let index = segments.partition_point(|it| it.address <= block.address).checked_sub(1)?;
    while segments
        .get(index + 1)
        .is_some_and(|next| next.address == segments[index].end() && next.address < block.end())
    {
        segments[index].size = segments.remove(index + 1).end() - segments[index].address;
    }
    Some(&mut segments[index]).filter(|segment| block.address < segment.end())
}
