//! Size classes of the blocks that share a page: steps of 512 B up to 8 KiB, then eight to each doubling.

use crate::{ALIGNMENT, MAX_SHARED};

pub(crate) const CLASSES: usize = SmallSizeClass::of(MAX_SHARED).index() + 1;

#[derive(Clone, Copy)]
pub(crate) struct SmallSizeClass(u8);

impl SmallSizeClass {
    /// The smallest class that holds `size`, which is from 1 to [`MAX_SHARED`].
    pub const fn of(size: u64) -> Self {
        let last_unit = (size - 1) / ALIGNMENT;
        let shift = (last_unit | 8).ilog2() - 3;
        Self((shift as u64 * 8 + (last_unit >> shift)) as u8)
    }

    pub const fn index(self) -> usize {
        self.0 as usize
    }

    pub const fn size(self) -> u64 {
        let shift = (self.0 / 8).saturating_sub(1);
        ((self.0 - shift * 8 + 1) as u64 * ALIGNMENT) << shift
    }
}

/// A block of a page in one word, never zero: its class, its address, and its place in its slab.
#[derive(Clone, Copy)]
pub(crate) struct SmallBlock(pub u64);

impl SmallBlock {
    pub const ADDRESS_BITS: u32 = 57;

    pub fn new(address: u64, class: SmallSizeClass, slot: u32) -> Self {
        Self(u64::from(class.0) << Self::ADDRESS_BITS | address | u64::from(slot))
    }

    pub fn address(self) -> u64 {
        self.0 & ((1 << Self::ADDRESS_BITS) - ALIGNMENT)
    }

    pub fn class(self) -> SmallSizeClass {
        SmallSizeClass((self.0 >> Self::ADDRESS_BITS) as u8)
    }

    pub fn slot(self) -> u32 {
        (self.0 % ALIGNMENT) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_tightest_class() {
        for size in (1..=MAX_SHARED).step_by(256).chain([MAX_SHARED]) {
            let class = SmallSizeClass::of(size);
            assert!(class.size() >= size && class.size() < size + (size / 8).max(ALIGNMENT));
            assert!(class.0 == 0 || SmallSizeClass(class.0 - 1).size() < size);
        }
    }
}
