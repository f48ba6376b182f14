//! An episode of spilling in words.

use crate::words::{counted, duration};
use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::ledger::{SpillEpisode, spill_reserve};
use gpumemtrace_diagnosis::{Explanation, SpillShortfall};
use gpumemtrace_model::SpillCost;

/// What it needed, beside what the card could give the process at its start.
pub(super) fn need(cost: SpillCost, found: &Explanation) -> String {
    let (need, card) = (Bytes(cost.need_bytes), &found.card);
    let room = Bytes(card.reserved().saturating_add(found.room.available_bytes));
    match card.free.and(card.total).map(|total| Bytes(spill_reserve(total))) {
        Some(reserve) => format!(
            "The program needed {need} at once. The card had {room} for it, beside {reserve} kept free for launches."
        ),
        None => format!("The program needed {need} at once."),
    }
}

pub(super) fn cost(episode: &SpillEpisode, cost: SpillCost) -> String {
    let lasted = match episode.end {
        Some(_) => format!("for {}", duration(cost.duration)),
        None => format!("for the last {} of the trace", duration(cost.duration)),
    };
    let lost = match cost.lost {
        Some((steps, time)) => {
            format!("That cost {} in {}.", duration(time), counted(steps, "step"))
        }
        None => "There is no step on the card to compare its time with.".to_owned(),
    };
    let moved = match (Bytes(episode.to_card), Bytes(episode.to_host)) {
        (_, Bytes(0)) => String::new(),
        (to_card, to_host) => format!(
            " Moving {to_card} to the card and {to_host} off it took {}.",
            duration(episode.moving_time)
        ),
    };
    format!("Up to {} spilled to host memory, {lasted}.{moved} {lost}", Bytes(episode.most_bytes))
}

pub(super) fn streaming(size: u64) -> String {
    format!(
        "To have weights come while layers compute, use `run --spill {}G --fix=stream_weights`.",
        size >> 30
    )
}

/// Why spilling did not serve a request.
pub(super) fn refusal(found: SpillShortfall) -> String {
    let SpillShortfall { limit, wanted, size_to_try } = found;
    let (limit, wanted) = (Bytes(limit), Bytes(wanted));
    match size_to_try {
        Some(size) => format!(
            "Spilling reached its bound of {limit}, and this request takes it to {wanted}: try `--spill {}G`.",
            size >> 30
        ),
        None => format!(
            "Spilling could not take {wanted} to the host, though its bound allows it: the notes say why."
        ),
    }
}
