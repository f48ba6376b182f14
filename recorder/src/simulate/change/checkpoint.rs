//! Activation checkpointing: a layer keeps only its input, and runs again in the backward pass.

use crate::simulate::scenario::{INSTANT, Life, Scenario, TensorUse};

pub(super) fn apply(scenario: &mut Scenario) {
    let mut added = Vec::new();
    for pass in scenario.passes.clone() {
        let Some((backward, _)) = pass.backward else { continue };
        let calls = scenario.layer_calls(scenario.born_between(pass.start, backward));
        let ends: Vec<_> = calls.iter().map(|it| (it.result(scenario), it.end(scenario))).collect();
        // A layer's input is kept until the last of what it had saved would have gone.
        let mut input: Option<usize> = None;
        for (call, (result, end)) in calls.into_iter().zip(ends) {
            let is_dropped =
                |index: usize, life: &Life| life.usage == TensorUse::Saved && Some(index) != result;
            let dropped = call.0.clone().filter(|&index| is_dropped(index, &scenario.lives[index]));
            let freed: Vec<f64> = dropped.map(|index| scenario.lives[index].died).collect();
            let (Some(first), Some(last)) =
                (freed.iter().copied().reduce(f64::min), freed.iter().copied().reduce(f64::max))
            else {
                input = result;
                continue;
            };
            if let Some(input) = input.map(|index| &mut scenario.lives[index]) {
                input.died = input.died.max(last);
            }
            input = result;
            // The whole call is repeated within half a tick, before the first node that needs it.
            let (start, again) = (scenario.lives[call.0.start].born, node_start(scenario, first));
            let repeated = |tick: f64| again - 0.5 + 0.5 * (tick - start) / (end - start + 1.0);
            for index in call.0 {
                let life = &mut scenario.lives[index];
                if is_dropped(index, life) {
                    added.push(Life { layer: None, ..life.twin(repeated(life.born), life.died) });
                    // Autocast keeps its copies of the weights until the forward pass ends.
                    life.died = if life.scales { end } else { backward } - INSTANT;
                    life.usage = TensorUse::Passing;
                } else if life.died < end {
                    added.push(Life {
                        layer: None,
                        ..life.twin(repeated(life.born), repeated(life.died))
                    });
                }
            }
        }
    }
    scenario.add(added);
}

/// The tick of the first of the allocations that come straight before a free.
fn node_start(scenario: &Scenario, freed: f64) -> f64 {
    let before = &scenario.lives[scenario.born_between(0.0, freed)];
    let mut start = freed;
    for life in before.iter().rev().take_while(|it| it.usage != TensorUse::Saved) {
        if start - life.born > 1.0 {
            break;
        }
        start = life.born;
    }
    start
}
