//! Which forward passes are followed by a backward pass.

use super::{Model, Moment, Purpose, Site};
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::{Block, Fate, Observer};
use rustc_hash::FxHashSet;

/// How far back a backward pass is looked for, in events: many steps of even a large model.
const LOOK_BACK: u64 = 1 << 20;

/// What the backward passes before a position did.
#[derive(Default)]
struct BackwardPasses {
    last_position: Option<u64>,
    /// The stacks whose blocks they freed.
    consumed: FxHashSet<StackId>,
    freed: Vec<StackId>,
}

impl Observer for BackwardPasses {
    fn died(&mut self, block: &Block, _: Fate) {
        self.freed.push(block.stack);
    }
}

impl Model {
    fn backward_passes(&self, position: u64) -> &BackwardPasses {
        self.derived(position as usize, || {
            let mut passes = BackwardPasses::default();
            let mut cursor = self.cursor(Moment::Position(position.saturating_sub(LOOK_BACK)));
            while cursor.ledger().position() < position
                && let Some((event, ledger)) = cursor.step(&mut passes)
            {
                if event.op.is_call() && self.sites.purpose(event.stack) == Purpose::Backward {
                    passes.last_position = Some(ledger.position());
                    passes.consumed.extend(&passes.freed);
                }
                passes.freed.clear();
            }
            passes
        })
    }

    /// The position of the latest call in a backward pass, if that is not long before `position`.
    pub(crate) fn last_backward_before(&self, position: u64) -> Option<u64> {
        self.backward_passes(position).last_position
    }

    /// Whether none of the backward passes before `position` has freed anything from this site.
    pub(crate) fn awaits_no_backward(&self, site: &Site, position: u64) -> bool {
        let consumed = &self.backward_passes(position).consumed;
        consumed.iter().all(|&stack| self.sites.origin(stack, true) != site.origin)
    }
}
