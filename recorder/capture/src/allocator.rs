//! Allocators that take memory from the driver, or from one another, and cut blocks from it.

use crate::{AllocFlags, MemoryKind};
use serde::{Deserialize, Serialize};

/// An allocator's number in its trace.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct AllocatorId(pub u8);

impl AllocatorId {
    /// No allocator in between: the program's own call to the driver.
    pub const DRIVER: Self = Self(0);
    pub const PYTORCH: Self = Self(1);
    pub const CUPY: Self = Self(2);
    /// Others are numbered from here, as they turn up.
    pub const FIRST_DECLARED: Self = Self(3);
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocator {
    pub id: AllocatorId,
    /// A framework's name, or what a home-made pool calls itself.
    pub name: String,
    /// Where it gets its memory.
    pub parent: AllocatorId,
}

impl Allocator {
    /// The two that a trace can use without defining them.
    pub(crate) fn predefined() -> impl Iterator<Item = Self> {
        let named = [(AllocatorId::PYTORCH, "PyTorch"), (AllocatorId::CUPY, "CuPy")];
        named.into_iter().map(|(id, name)| Self { id, name: name.to_owned(), ..Self::default() })
    }
}

impl AllocFlags {
    /// The allocator that cut a tensor, or that took a block of another kind for its own use.
    #[inline]
    pub fn allocator(self, kind: MemoryKind) -> AllocatorId {
        match (self.0 >> u8::BITS) as u8 {
            0 if self.contains(Self::CUPY) => AllocatorId::CUPY,
            0 if self.contains(Self::TORCH) || kind == MemoryKind::Tensor => AllocatorId::PYTORCH,
            number => AllocatorId(number),
        }
    }

    /// These circumstances, with that allocator.
    #[must_use]
    #[inline]
    pub fn by(self, allocator: AllocatorId) -> Self {
        Self(self.0 & u16::from(u8::MAX) | u16::from(allocator.0) << u8::BITS)
    }
}
