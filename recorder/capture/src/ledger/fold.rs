//! A ledger with fewer blocks and the same sums, for a checkpoint that would outgrow the size cap.

use super::{Block, Ledger};
use crate::{Space, StackId};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// No processor maps memory from here on.
const UNUSED_ADDRESSES: u64 = 1 << 62;

impl Ledger {
    /// Keeps about `most` blocks. The smallest of each stack become one, whose parts' frees are
    /// then not known for what they are.
    pub(crate) fn folded(&mut self, most: usize) -> Self {
        let (peak, blocks) = (self.peak().position, std::mem::take(&mut self.blocks));
        let mut folded = self.clone();
        folded.blocks = fold(blocks.iter().copied().collect(), most, peak).into();
        folded.peak.died_since = fold(std::mem::take(&mut folded.peak.died_since), most, peak);
        folded.uses.forget_until(self.position);
        self.blocks = blocks;
        folded
    }
}

fn fold(blocks: Vec<Block>, most: usize, peak: u64) -> Vec<Block> {
    // Mappings refer to handles.
    let (mut kept, mut blocks): (Vec<_>, Vec<_>) =
        blocks.into_iter().partition(|block| block.space() == Space::Handle);
    if blocks.len() > most / 2 {
        blocks.select_nth_unstable_by_key(most / 2, |block| (Reverse(block.size), block.serial));
    }
    let mut stacks = join(blocks.split_off(blocks.len().min(most / 2)), peak);
    let mut rest = stacks.split_off(stacks.len().min(most / 2));
    rest.iter_mut().for_each(|block| block.stack = StackId::NONE);
    stacks.extend(join(rest, peak));
    // Where one of its parts was, a sum would overlap other blocks. A tensor has to stay in a segment.
    let mut unused = UNUSED_ADDRESSES;
    for sum in stacks.iter_mut().filter(|block| block.space() != Space::Tensor) {
        (sum.address, unused) = (unused, unused.saturating_add(sum.size.max(1)));
    }
    kept.extend(blocks.into_iter().chain(stacks));
    kept
}

/// One block for each stack and kind, the largest first. Those of the peak stay apart.
fn join(blocks: Vec<Block>, peak: u64) -> Vec<Block> {
    let mut sums: FxHashMap<_, Block> = FxHashMap::default();
    for block in blocks {
        let key = (block.stack, block.kind, block.flags, block.device, block.serial < peak);
        let sum = sums.entry(key).or_insert(Block { size: 0, ..block });
        sum.size = sum.size.saturating_add(block.size);
    }
    let mut sums: Vec<Block> = sums.into_values().collect();
    sums.sort_unstable_by_key(|block| (Reverse(block.size), block.serial));
    sums
}
