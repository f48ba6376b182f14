//! Freed blocks that the device may still be using. They wait in batches, each behind one fence.

use std::collections::VecDeque;

use crate::classes::SmallBlock;
use crate::upstream::Upstream;

#[derive(Clone, Copy)]
pub(crate) enum FreedBlock {
    Shared(SmallBlock),
    /// A block with memory of its own, and the rounded size of that.
    Own {
        address: u64,
        size: u64,
    },
}

impl FreedBlock {
    fn own_bytes(self) -> u64 {
        match self {
            Self::Shared(_) => 0,
            Self::Own { size, .. } => size,
        }
    }
}

struct FencedBatch {
    fence: u64,
    blocks: usize,
}

#[derive(Default)]
pub(crate) struct DeferredFrees {
    /// Oldest first: those that have passed their fence, those of each batch, then those with no fence yet.
    blocks: VecDeque<FreedBlock>,
    passed: usize,
    batches: VecDeque<FencedBatch>,
    unfenced: usize,
    pub unfenced_bytes: u64,
    pub bytes: u64,
}

impl DeferredFrees {
    pub fn push(&mut self, block: FreedBlock) {
        self.blocks.push_back(block);
        self.unfenced += 1;
        self.unfenced_bytes += block.own_bytes();
        self.bytes += block.own_bytes();
    }

    pub fn batches(&self) -> usize {
        self.batches.len()
    }

    /// Puts a fence behind the blocks that have none.
    pub fn seal(&mut self, upstream: &mut impl Upstream) {
        if self.unfenced > 0
            && let Some(fence) = upstream.fence()
        {
            self.batches.push_back(FencedBatch { fence, blocks: self.unfenced });
            (self.unfenced, self.unfenced_bytes) = (0, 0);
        }
    }

    /// Lets the oldest batch through, if its fence has passed.
    pub fn advance(&mut self, wait: bool, upstream: &mut impl Upstream) -> bool {
        let passed = self.batches.front().is_some_and(|batch| upstream.passed(batch.fence, wait));
        if passed {
            self.passed += self.batches.pop_front().map_or(0, |batch| batch.blocks);
        }
        passed
    }

    /// A block that is safe to use again.
    pub fn pop(&mut self) -> Option<FreedBlock> {
        self.passed = self.passed.checked_sub(1)?;
        self.blocks.pop_front().inspect(|block| self.bytes -= block.own_bytes())
    }
}
