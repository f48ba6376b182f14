//! `run --spill`: what does not fit waits in host memory, with no edit.

use super::offload::{link_speed, share_of_step};
use super::{Ladder, Offer, ladder};
use crate::remedies::{Proposal, Results, Situation};
use crate::spill_bound::spill_size_for;
use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::ledger::spill_reserve;
use gpumemtrace_model::Failure;
use gpumemtrace_predict::scenario::Scenario;
use gpumemtrace_predict::{Alteration, Turn};
use serde_json::json;

/// The share of the room that tensors are taken to fill. The cache's holes have the rest.
const FILLED: f64 = 0.9;
/// Bytes a nanosecond. On a fast link, mapping the host's pages takes longer than copying them.
const FASTEST_MOVE: f64 = 25.0;

struct SpillToHost {
    on_card: u64,
    /// What is known to be left for the host, and what may be.
    on_host: u64,
    at_most: u64,
}

pub(in crate::remedies) fn offer(job: &Situation, failure: Option<&Failure>) -> Ladder {
    let form = || {
        // Under a cap the driver is not asked, and a run that spills has been told of its bound.
        let failure = failure.filter(|it| it.driver_bytes.is_some() && it.spill().is_none())?;
        let card = job.model.trace().dictionary().devices.get(&failure.event.device)?;
        let room = job.replay.room_bytes()?.checked_sub(spill_reserve(card.total_bytes))?;
        let (need, on_card) = (job.replay.need_bytes(), (room as f64 * FILLED) as u64);
        let most = match job.replay.coverage().is_lower_bound() {
            true => job.replay.need_with_state_bytes().unwrap_or(2 * need).max(need),
            false => need,
        };
        let on_host = need.checked_sub(on_card)?;
        // The host must keep as much free as it gives.
        let host = job.model.host_memory().unwrap_or_default();
        let limits = [host.machine_total, host.cgroup_limit].into_iter().filter(|&it| it > 0);
        let has_host = limits.min().is_none_or(|it| it / 2 >= on_host);
        let is_new = job.model.ledger().spills().refusal().is_none();
        (has_host && is_new).then_some(SpillToHost { on_card, on_host, at_most: most - on_card })
    };
    ladder(form().filter(|_| job.model.can_use_run()))
}

impl Offer for SpillToHost {
    fn propose(&self, job: &Situation) -> Proposal {
        let size = format!("{}G", spill_size_for(self.at_most) >> 30);
        let about = if self.at_most > self.on_host { "at least" } else { "about" };
        // It comes back for the forward pass, and again for the backward pass and the update.
        let (crossings, unit) = if job.is_training() { (2.0, "step") } else { (1.0, "pass") };
        let moving = crossings * self.on_host as f64 / link_speed(job).min(FASTEST_MOVE);
        let milliseconds = (moving / 1e6).ceil();
        let mut instruction = format!(
            "Run it under `gpumemtrace run --spill {size}`, with no edit. By the replay {about} {} waits on the host; \
             the size is a bound with a margin. Moving that adds {about} {milliseconds} ms a {unit}.",
            Bytes(self.on_host)
        );
        if job.model.uses_pytorch() && !job.is_training() {
            instruction +=
                " For inference, add --fix=stream_weights: weights then come while layers compute.";
        }
        Proposal {
            details: json!({ "size": size, "host_bytes": self.on_host, "copy_seconds": milliseconds / 1e3 }),
            slowdown: share_of_step(job, moving).filter(|_| job.is_training()),
            is_slow: true,
            ..Proposal::new("spill", Results::Same, format!("run --spill {size}"), instruction)
        }
    }
}

impl Alteration for SpillToHost {
    fn turn(&self) -> Turn {
        Turn::Batch
    }

    /// Pieces move whatever lies in them, so holes between blocks refuse nothing.
    fn expands_segments(&self) -> bool {
        true
    }

    fn apply(&self, scenario: &mut Scenario) {
        let share = self.on_card as f64 / scenario.peak().0 as f64;
        scenario.lives.iter_mut().for_each(|it| it.scale(share.min(1.0)));
    }
}
