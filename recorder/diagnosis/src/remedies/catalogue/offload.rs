//! What some layers save for the backward pass waits in host memory.

use super::{Ladder, Offer, ladder};
use crate::remedies::targets::FirstLayers;
use crate::remedies::{Proposal, Results, Situation, usual_step_duration};
use gpumemtrace_predict::scenario::{INSTANT, Life, Scenario};
use gpumemtrace_predict::{Alteration, Turn};

/// As python/fix/offload.py has them.
const SMALLEST_BYTES: u64 = 1 << 20;
const COPIES_UNDER_WAY: usize = 2;
/// Bytes a nanosecond between pinned memory and the card: as measured over PCIe 5, and half of that.
const LINK_SPEEDS: (f64, f64) = (55.0, 27.0);
const CARDS_WITH_PCIE_5: [&str; 5] = ["H100", "H200", "B200", "RTX 50", "Blackwell"];

struct Offload(FirstLayers);

pub(super) fn offer(job: &Situation) -> Ladder {
    let applies = job.has_failed && job.is_training() && job.named_layer().is_some();
    let forms = if applies { job.for_layers(Offload) } else { Vec::new() };
    ladder(forms.into_iter().filter(|it| it.0.target.is_some()))
}

/// In bytes a nanosecond.
pub(super) fn link_speed(job: &Situation) -> f64 {
    let mut cards = job.model.trace().dictionary().devices.values();
    let is_fast = cards.any(|it| CARDS_WITH_PCIE_5.iter().any(|name| it.name.contains(name)));
    if is_fast { LINK_SPEEDS.0 } else { LINK_SPEEDS.1 }
}

/// An earlier step says nothing of the time of a larger one.
pub(super) fn share_of_step(job: &Situation, nanoseconds: f64) -> Option<f64> {
    let step = usual_step_duration(job.model).filter(|_| !job.has_grown());
    step.map(|it| nanoseconds / it as f64)
}

impl Offer for Offload {
    fn propose(&self, job: &Situation) -> Proposal {
        let layers = self.0.target.as_deref().unwrap_or_default();
        let instruction = format!(
            "Keep the activations of {layers} in host memory: call each under \
             torch.autograd.graph.save_on_cpu(pin_memory=True)."
        );
        let copying = 2.0 * self.0.kept_bytes as f64 / link_speed(job);
        Proposal {
            fix: Some(format!("offload:{layers}")),
            slowdown: share_of_step(job, copying),
            is_slow: true,
            ..Proposal::new("offload", Results::Same, format!("offload {layers}"), instruction)
        }
    }
}

impl Alteration for Offload {
    fn turn(&self) -> Turn {
        Turn::State
    }

    fn apply(&self, scenario: &mut Scenario) {
        let mut added = Vec::new();
        for pass in scenario.passes.clone() {
            let Some((backward, _)) = pass.backward else { continue };
            let calls = self.0.calls(scenario, &pass);
            // Each with the tick by which it has left. A layer's result is saved by the next.
            let mut leaving = Vec::new();
            for (number, call) in calls.iter().enumerate() {
                let (result, next) = (call.result(scenario), calls.get(number + 1));
                let is_moved = |it: &Life| it.is_saved && it.scales && it.size >= SMALLEST_BYTES;
                let moved = call.0.clone().filter(|&it| is_moved(&scenario.lives[it]));
                let by = |it| if Some(it) == result { next } else { Some(call) };
                leaving.extend(moved.filter_map(|it| Some((it, by(it)?.end(scenario)))));
            }
            let before = Vec::from_iter(leaving.iter().map(|it| scenario.lives[it.0]));
            for (at, (life, &(index, end))) in before.iter().zip(&leaving).enumerate() {
                let later = &before[at..before.len().min(at + COPIES_UNDER_WAY + 2)];
                let needed = later.iter().map(|it| it.died).fold(life.died, f64::min);
                added.push(Life {
                    layer: None,
                    ..life.twin((needed - 1.5).max(backward), life.died)
                });
                scenario.lives[index].died = end - INSTANT;
                scenario.lives[index].is_saved = false;
            }
        }
        scenario.add(added);
    }
}
