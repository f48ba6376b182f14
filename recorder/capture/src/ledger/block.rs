//! A live piece of memory.

use crate::{AllocFlags, AllocatorId, ContextId, Event, MemoryKind, Op, Space, StackId, ThreadId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "BlockFields", into = "BlockFields")]
pub struct Block {
    pub kind: MemoryKind,
    pub flags: AllocFlags,
    pub address: u64,
    pub size: u64,
    /// The time of its allocation.
    pub born: u64,
    /// The position of its allocation among the trace's events, which no other block shares.
    pub serial: u64,
    pub stack: StackId,
    pub thread: ThreadId,
    pub device: u8,
    pub context: ContextId,
    pub stream: u64,
}

pub(super) type Key = (Space, u64);

impl Block {
    /// The one that a successful event allocates, before it is known what that lies in or holds.
    #[inline]
    pub(crate) fn of_event(event: &Event, born: u64, serial: u64) -> Option<Self> {
        let Op::Alloc { kind, flags, address, size } = event.op else { return None };
        let Event { stack, thread, device, context, stream, .. } = *event;
        #[rustfmt::skip]
        let block = Self {
            kind, flags, address, size, born, serial, stack, thread, device, context, stream,
        };
        // An empty allocation gives no address.
        (address != 0 || size != 0).then_some(block)
    }

    pub(super) fn key(&self) -> Key {
        (self.space(), self.address)
    }

    /// The space of its address. A tensor that lies in managed memory has that kind.
    #[inline]
    pub fn space(&self) -> Space {
        if self.is_managed_tensor() { Space::Tensor } else { self.kind.space() }
    }

    #[inline]
    pub fn is_managed_tensor(&self) -> bool {
        self.is_managed_in_use() && self.allocator() != AllocatorId::DRIVER
    }

    /// As [`is_in_use`](Self::is_in_use), for managed memory.
    #[inline]
    pub fn is_managed_in_use(&self) -> bool {
        self.kind == MemoryKind::Managed && !self.is_segment()
    }

    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }

    /// The allocator that cut this tensor, or that cuts tensors from this segment.
    #[inline]
    pub fn allocator(&self) -> AllocatorId {
        self.flags.allocator(self.kind)
    }

    /// Whether a framework cuts tensors from it.
    pub fn is_segment(&self) -> bool {
        self.flags.contains(AllocFlags::SEGMENT)
    }

    /// Under PyTorch's `cudaMallocAsync` backend, each tensor is a driver allocation of its own.
    pub fn is_tensor(&self) -> bool {
        match self.kind {
            MemoryKind::Tensor => true,
            MemoryKind::StreamOrdered | MemoryKind::Graph => self.flags.contains(AllocFlags::TORCH),
            _ => self.is_managed_tensor(),
        }
    }

    /// Whether it is device memory in use: a tensor, or a driver allocation that is no segment.
    /// Such blocks never overlap, so their sizes can be added.
    pub fn is_in_use(&self) -> bool {
        self.kind == MemoryKind::Tensor || (self.kind.is_device() && !self.is_segment())
    }
}

/// Blocks are many, so they are stored without field names.
type BlockFields =
    (MemoryKind, AllocFlags, u64, u64, u64, u64, StackId, ThreadId, u8, ContextId, u64);

impl From<BlockFields> for Block {
    fn from(fields: BlockFields) -> Self {
        let (kind, flags, address, size, born, serial, stack, thread, device, context, stream) =
            fields;
        Self { kind, flags, address, size, born, serial, stack, thread, device, context, stream }
    }
}

impl From<Block> for BlockFields {
    fn from(block: Block) -> Self {
        let Block { kind, flags, address, size, born, serial, stack, thread, device, .. } = block;
        (
            kind,
            flags,
            address,
            size,
            born,
            serial,
            stack,
            thread,
            device,
            block.context,
            block.stream,
        )
    }
}

/// Where a virtual-memory handle is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub address: u64,
    pub size: u64,
    pub handle: u64,
    /// The serial of the handle's block, since the driver reuses handles.
    pub serial: u64,
}

impl Mapping {
    pub(super) fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }
}

/// Why a block is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Or, for a tensor, the pages under it were unmapped.
    Freed,
    /// Its context was destroyed or reset.
    ContextEnded,
    /// Its free is among the lost events.
    Unrecorded,
}

/// Hears of each change to the set of live blocks.
pub trait Observer {
    fn born(&mut self, _block: &Block) {}
    fn died(&mut self, _block: &Block, _fate: Fate) {}
    /// `block`, as it stood, turned out to hold tensors: from now on it is a segment. If it was
    /// a tensor itself, nothing more is heard of it.
    fn became_segment(&mut self, _block: &Block) {}
}

impl Observer for () {}
