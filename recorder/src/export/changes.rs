//! What one event did to the live blocks, kept until a writer can deal with it.

use gpumemtrace_capture::ledger::{Block, Fate, Observer};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    Born,
    Died,
    /// The block is given as it stood before.
    BecameSegment,
}

#[derive(Default)]
pub(super) struct Changes(Vec<(Change, Block)>);

impl Changes {
    pub fn take(&mut self) -> impl Iterator<Item = (Change, Block)> {
        self.0.drain(..)
    }
}

impl Observer for Changes {
    fn born(&mut self, block: &Block) {
        self.0.push((Change::Born, *block));
    }

    fn died(&mut self, block: &Block, _: Fate) {
        self.0.push((Change::Died, *block));
    }

    fn became_segment(&mut self, block: &Block) {
        self.0.push((Change::BecameSegment, *block));
    }
}
