//! The live blocks, found by key or by an address inside them.

use super::block::{Block, Key};
use crate::{AllocFlags, HostMemory, MemoryKind, Space};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize, Serializer};
use std::collections::BTreeMap;

/// Address ranges that do not overlap, each with a value.
#[derive(Clone, Debug)]
pub(super) struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy> Ranges<T> {
    pub fn insert(&mut self, start: u64, end: u64, value: T) {
        self.0.insert(start, (end, value));
    }

    pub fn remove(&mut self, start: u64) {
        self.0.remove(&start);
    }

    /// The start and value of the highest range that overlaps `start..end`.
    #[inline]
    pub fn overlapping(&self, start: u64, end: u64) -> Option<(u64, T)> {
        let (&found, &(found_end, value)) = self.0.range(..end).next_back()?;
        (found_end > start).then_some((found, value))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Block>")]
pub(super) struct BlockIndex {
    by_key: FxHashMap<Key, Block>,
    host: Ranges<HostMemory>,
}

impl BlockIndex {
    pub fn get(&self, key: Key) -> Option<&Block> {
        self.by_key.get(&key)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Block> {
        self.by_key.get_mut(&key)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Block> + Clone {
        self.by_key.values()
    }

    /// Returns the block that had the same key.
    #[inline]
    pub fn insert(&mut self, block: Block) -> Option<Block> {
        let displaced = self.by_key.insert(block.key(), block);
        if let Some(displaced) = &displaced {
            self.forget_host_range(displaced);
        }
        if let Some(memory) = host_memory_of(&block) {
            self.host.insert(block.address, block.end(), memory);
        }
        displaced
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<Block> {
        let block = self.by_key.remove(&key)?;
        self.forget_host_range(&block);
        Some(block)
    }

    pub fn host_memory(&self, address: u64) -> Option<HostMemory> {
        self.host.overlapping(address, address.saturating_add(1)).map(|(_, memory)| memory)
    }

    fn forget_host_range(&mut self, block: &Block) {
        if host_memory_of(block).is_some() {
            self.host.remove(block.address);
        }
    }
}

fn host_memory_of(block: &Block) -> Option<HostMemory> {
    match block.kind {
        MemoryKind::Managed => (!block.is_managed_tensor()).then_some(HostMemory::Managed),
        kind if !kind.is_pinned() || kind.space() == Space::Handle => None,
        _ if block.flags.contains(AllocFlags::MAPPED) => Some(HostMemory::Mapped),
        _ => Some(HostMemory::Pinned),
    }
}

impl From<Vec<Block>> for BlockIndex {
    fn from(blocks: Vec<Block>) -> Self {
        let mut index = Self::default();
        blocks.into_iter().for_each(|block| _ = index.insert(block));
        index
    }
}

impl Serialize for BlockIndex {
    /// In order of age, which compresses best.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut blocks: Vec<&Block> = self.iter().collect();
        blocks.sort_unstable_by_key(|block| block.serial);
        serializer.collect_seq(blocks)
    }
}
