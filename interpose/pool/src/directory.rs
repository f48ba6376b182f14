//! Which blocks of the shared pages are live: a radix table by address, read and written without a lock.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::classes::{SmallBlock, SmallSizeClass};
use crate::{ALIGNMENT, MAX_SHARED, PAGE, PooledBlock};

const LEVEL_BITS: u32 = 12;
const FAN_OUT: usize = 1 << LEVEL_BITS;
const SLOT_BITS: u32 = 6;

type RadixLevel<T> = Box<[OnceLock<T>]>;
/// A word for each 512 B: the requested size and slab slot of the live block that starts there, or zero.
type RadixLeaf = Box<[AtomicU32]>;

pub(crate) struct LiveDirectory(RadixLevel<RadixLevel<RadixLevel<RadixLeaf>>>);

fn table<T: Default>() -> Box<[T]> {
    (0..FAN_OUT).map(|_| T::default()).collect()
}

fn index(address: u64, level: u32) -> usize {
    ((address / ALIGNMENT) >> (level * LEVEL_BITS)) as usize % FAN_OUT
}

impl LiveDirectory {
    pub fn new() -> Self {
        Self(table())
    }

    /// Whether blocks of a page at this address can be listed.
    pub fn can_hold(page: u64) -> bool {
        page != 0 && page.is_multiple_of(ALIGNMENT) && page < (1 << SmallBlock::ADDRESS_BITS) - PAGE
    }

    fn leaf(&self, address: u64) -> Option<&RadixLeaf> {
        if address >> SmallBlock::ADDRESS_BITS != 0 {
            return None;
        }
        self.0[index(address, 3)].get()?[index(address, 2)].get()?[index(address, 1)].get()
    }

    pub fn insert(&self, chunk: SmallBlock, size: u64) {
        let address = chunk.address();
        let middle = &self.0[index(address, 3)].get_or_init(table)[index(address, 2)];
        let leaf = middle.get_or_init(table)[index(address, 1)].get_or_init(table);
        leaf[index(address, 0)].store((size as u32) << SLOT_BITS | chunk.slot(), Release);
    }

    /// Takes out the live block that starts at `address`. Of two racing frees, one gets it.
    pub fn remove(&self, address: u64) -> Option<(SmallBlock, u64)> {
        if !address.is_multiple_of(ALIGNMENT) {
            return None;
        }
        let word = self.leaf(address)?[index(address, 0)].swap(0, AcqRel);
        let size = u64::from(word >> SLOT_BITS);
        (word != 0).then(|| {
            (SmallBlock::new(address, SmallSizeClass::of(size), word % (1 << SLOT_BITS)), size)
        })
    }

    /// The live block that holds `address`, which lies in the page at `page`.
    pub fn containing(&self, address: u64, page: u64) -> Option<PooledBlock> {
        let first = page.max(address.saturating_sub(MAX_SHARED)) / ALIGNMENT;
        let nearest =
            (first..=address / ALIGNMENT).rev().map(|unit| unit * ALIGNMENT).find_map(|start| {
                let size = self.leaf(start)?[index(start, 0)].load(Acquire) >> SLOT_BITS;
                (size != 0).then_some(PooledBlock {
                    address: start,
                    size: size.into(),
                    whole: false,
                })
            });
        nearest.filter(|block| address < block.end())
    }

    pub fn clear(&self, page: u64) {
        for address in (page..page + PAGE).step_by(ALIGNMENT as usize) {
            self.remove(address);
        }
    }
}
