//! The changes that can be made to a scenario.

mod checkpoint;
mod no_grad;
mod precision;
mod state;

pub(super) use no_grad::unconsumed;

use super::scenario::{INSTANT, Life, NEVER, Scenario, SizeSet, TensorUse};
use crate::frameworks::torch_training::OperatorKind;
use std::sync::Arc;

/// The loss is priced as computed in this many chunks.
const LOSS_CHUNKS: f64 = 8.0;

/// A change to a program that a replay can price.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Alteration {
    /// The blocks with these serials, in order, are never kept.
    Release(Arc<[u64]>),
    NoGrad,
    ExpandableSegments,
    FusedOptimizer,
    ChunkedLoss,
    Checkpointing,
    SmallerBatch {
        /// Of the recorded batch.
        share: f64,
    },
    /// A backward pass after each of the model's calls, where one pass waits for them all.
    BackwardEachCall {
        calls: u64,
    },
    MixedPrecision,
    LeanOptimizer,
    /// The layers are divided among this many cards of one process.
    Spread {
        cards: u32,
    },
    Shard {
        ranks: u32,
    },
}

impl Alteration {
    /// Those that go by recorded sizes come before those that change them.
    pub(super) fn turn(&self) -> u8 {
        match self {
            Self::ChunkedLoss | Self::NoGrad => 0,
            Self::MixedPrecision => 1,
            Self::Checkpointing => 2,
            Self::SmallerBatch { .. } | Self::BackwardEachCall { .. } => 4,
            _ => 3,
        }
    }

    pub(super) fn apply(&self, scenario: &mut Scenario) {
        match *self {
            Self::Release(ref serials) => {
                // The last pass needs what it has made itself.
                let last = scenario.passes.last().map_or(NEVER, |pass| pass.start);
                scenario
                    .lives
                    .retain(|it| it.born >= last || serials.binary_search(&it.serial).is_err());
            }
            Self::NoGrad => no_grad::apply(scenario),
            Self::ExpandableSegments => {}
            Self::FusedOptimizer => {
                scenario.lives.retain(|it| it.usage != TensorUse::OptimizerScratch)
            }
            Self::ChunkedLoss => chunk_loss(scenario),
            Self::Checkpointing => checkpoint::apply(scenario),
            Self::SmallerBatch { share } => {
                scenario.lives.iter_mut().filter(|it| it.scales).for_each(|it| it.scale(share));
                accumulate(scenario);
            }
            Self::BackwardEachCall { calls } => {
                Self::SmallerBatch { share: 1.0 / calls as f64 }.apply(scenario)
            }
            Self::MixedPrecision => precision::apply(scenario),
            Self::LeanOptimizer => state::lean_optimizer(scenario),
            Self::Spread { cards } => state::spread(scenario, cards),
            Self::Shard { ranks } => state::shard(scenario, ranks),
        }
    }
}

/// With accumulation the gradients are there during the forward pass too, and each new one is added to them.
fn accumulate(scenario: &mut Scenario) {
    let mut added = Vec::new();
    let mut freed: Vec<f64> = scenario.having(TensorUse::Gradient).map(|it| it.died).collect();
    freed.sort_by(f64::total_cmp);
    for pass in scenario.passes.clone() {
        let Some((first, last)) = pass.backward else { continue };
        let earlier = freed[..freed.partition_point(|&tick| tick < first)].last();
        let since = earlier.map_or(pass.start, |&tick| pass.start.max(tick + INSTANT));
        let lives = scenario.born_between(first, last + INSTANT);
        for life in scenario.lives[lives].iter().filter(|it| it.usage == TensorUse::Gradient) {
            added.push((life.born, life.twin(since, life.died)));
        }
    }
    for life in scenario.lives.iter_mut().filter(|it| it.usage == TensorUse::Gradient) {
        if added.binary_search_by(|it| it.0.total_cmp(&life.born)).is_ok() {
            (life.died, life.usage) = (life.born + 1.5, TensorUse::BackwardScratch);
        }
    }
    scenario.add(added.into_iter().map(|it| it.1));
}

/// The scores for each word, their copies and their gradients all shrink to one chunk's.
fn chunk_loss(scenario: &mut Scenario) {
    let weights = SizeSet::of(scenario.having(TensorUse::Weight));
    let mut added = Vec::new();
    for pass in scenario.passes.clone() {
        let lives = scenario.born_between(pass.start, pass.end);
        let kind = |index: &usize| scenario.traits(&scenario.lives[*index]).operator;
        let size = |index: &usize| scenario.lives[*index].size;
        let forward = || scenario.born_between(pass.start, pass.forward_end());
        let losses = forward().filter(|it| kind(it) == OperatorKind::Loss);
        let Some(loss) = losses.max_by_key(size) else { continue };
        // In half precision they are half as large, and a shift by one word makes them a little smaller.
        let scores = size(&loss) / 3..=size(&loss).saturating_add(size(&loss) / 4);
        let is_head = |it: &usize| kind(it) == OperatorKind::Weighted && scores.contains(&size(it));
        let head = (lives.start..loss)
            .rev()
            .take_while(|&it| scenario.lives[it].layer.is_none())
            .find(is_head);
        let Some(head) = head else { continue };
        // Layers' results can be as large, so the loss ends where the last layer's are first freed.
        let layers = scenario.lives[lives.start..head].iter().filter(|it| it.layer.is_some());
        let ends = layers.map(|it| it.died).filter(|&tick| tick > pass.forward_end());
        let end = ends.fold(pass.end, f64::min);
        let lives = head..scenario.born_between(0.0, end).end;
        let mut has_gradient = false;
        for life in scenario.lives[lives].iter_mut() {
            if life.scales && scores.contains(&life.size) {
                life.scale(1.0 / LOSS_CHUNKS);
            } else if !life.scales
                && !has_gradient
                && life.born > pass.forward_end()
                && weights.has(life.size)
            {
                // Each chunk has a gradient for the head's weight, which is added to the first.
                has_gradient = true;
                added.push(Life {
                    usage: TensorUse::BackwardScratch,
                    ..life.twin(life.born, life.born + 0.5)
                });
            }
        }
    }
    scenario.add(added);
}
