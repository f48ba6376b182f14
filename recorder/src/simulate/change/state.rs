//! Changes to the weights, the gradients and the optimizer's state.

use crate::simulate::scenario::{INSTANT, Life, NEVER, Scenario, TensorUse};
use crate::total;

/// Adafactor keeps a row and a column for each matrix, and updates one weight at a time.
pub(super) fn lean_optimizer(scenario: &mut Scenario) {
    let mut added = Vec::new();
    for pass in &scenario.passes {
        let Some((first, last)) = pass.backward else { continue };
        let made = &scenario.lives[scenario.born_between(first, last + INSTANT)];
        let gradients = made.iter().filter(|it| it.usage == TensorUse::Gradient);
        if let Some(largest) = gradients.max_by_key(|it| it.size) {
            let tick = largest.died.min(pass.end).min(last + 16.0) - 0.5;
            let update = largest.twin(tick, tick + INSTANT);
            added.push(Life { usage: TensorUse::OptimizerScratch, ..update });
        }
    }
    let is_optimizers =
        |it: &Life| matches!(it.usage, TensorUse::OptimizerState | TensorUse::OptimizerScratch);
    scenario.lives.retain(|it| !is_optimizers(it));
    scenario.add(added);
}

fn is_state(life: &Life) -> bool {
    use TensorUse::{Gradient, OptimizerScratch, OptimizerState, Weight};
    matches!(life.usage, Weight | Gradient | OptimizerState | OptimizerScratch)
}

/// Each card has its share of the layers, with their state and what they save.
pub(super) fn spread(scenario: &mut Scenario, cards: u32) {
    let moves =
        |it: &&mut Life| is_state(it) || (it.layer.is_some() && it.usage == TensorUse::Saved);
    scenario.lives.iter_mut().filter(moves).for_each(|it| it.scale(1.0 / f64::from(cards)));
}

/// FSDP, with each layer a unit. During a pass, a rank has all the weights outside the layers, and
/// those of two layers; in the backward pass, their gradients too.
pub(super) fn shard(scenario: &mut Scenario, ranks: u32) {
    let (outside, layer) = scenario.weights_outside_and_in_a_layer();
    let weights = total(scenario.having(TensorUse::Weight).map(|it| it.size));
    let Some(&like) = scenario.having(TensorUse::Weight).next() else { return };
    let mut added = Vec::new();
    for pass in &scenario.passes {
        let (first, last) = pass.backward.unwrap_or((NEVER, pass.end));
        let gradients = &scenario.lives[scenario.born_between(first, last + INSTANT)];
        let gradients = gradients.iter().filter(|it| it.usage == TensorUse::Gradient);
        let trained = total(gradients.map(|it| it.size)) as f64 / weights as f64;
        let whole = |size, born| Life { size, usage: TensorUse::Other, ..like.twin(born, last) };
        added.extend([outside, layer, layer].map(|size| whole(size, pass.start)));
        if pass.backward.is_some() {
            let gradient = |size: u64| {
                whole((size as f64 * trained.min(1.0)) as u64, first + (last - first) / 8.0)
            };
            added.extend([outside / 2, layer].map(gradient));
        }
    }
    scenario
        .lives
        .iter_mut()
        .filter(|it| is_state(it))
        .for_each(|it| it.scale(1.0 / f64::from(ranks)));
    scenario.add(added);
}
