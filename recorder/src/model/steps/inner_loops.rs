//! Tells a loop inside one pass of a model, whose memory piles up by design, from the step.

use super::{Cadence, MOST_SEARCHED};
use crate::index::activity::{Activity, Track};
use crate::model::purpose::is_forward;
use crate::model::{Purpose, Sites};
use std::collections::BTreeSet;
use std::ops::Range;

/// A graph that is unrolled over a sequence piles up until its backward pass. If this stack's did
/// so before, and was released, the span is only a longer sequence.
pub(super) fn awaits_backward(track: &Track, span: &Range<u64>, steps: f64, sites: &Sites) -> bool {
    let (freed_at, freed_by) = track.last_free;
    let blocks_per_step = track.level.blocks as f64 / steps;
    freed_at <= span.start + (span.end - span.start) / 4
        && track.highest_turn as f64 >= 3.0 * blocks_per_step.max(1.0)
        && sites.purpose(freed_by) == Purpose::Backward
}

/// Everything in a loop is inside a forward pass. Is the loop inside it too, or around it?
pub(super) fn is_over_layers(
    cadences: &[Cadence],
    span: &Range<u64>,
    steps: f64,
    activity: &Activity,
    sites: &Sites,
) -> bool {
    let symbols = sites.symbols();
    let members = || cadences.iter().flat_map(|cadence| cadence.members);
    // The outermost line of a `forward`, and the call that led into the model.
    let entry = |track: &Track| {
        let mut frames = symbols.python_stack(track.stack());
        let caller = frames.split_off(frames.iter().rposition(is_forward)? + 1);
        Some((frames.into_iter().rfind(|it| it.function.as_deref() == Some("forward")), caller))
    };
    let sampled = cadences.iter().flat_map(|cadence| &cadence.sample);
    let (lines, callers): (BTreeSet<_>, BTreeSet<_>) = sampled.filter_map(|it| entry(it.0)).unzip();
    if callers.len() > 1 {
        return false;
    }
    // A part of the same call that ran once, before the loop, such as an embedding.
    let places: BTreeSet<_> = members().map(|(_, track)| symbols.place(track.stack())).collect();
    let began = members().map(|(_, track)| track.first_clock()).min().unwrap_or(0);
    let just_before = span.start.saturating_sub(span.end - span.start + 16)..span.start;
    let ran_before = |track: &&Track| {
        let is_in_first_pass = track.first_clock() < began
            && track.allocations <= 2
            && !(began..span.end).contains(&track.last_clock);
        let is_before_the_history = track.points.is_empty();
        is_in_first_pass
            || is_before_the_history
            || (track.allocations > 1 && just_before.contains(&track.last_clock))
    };
    let earlier = activity.tracks.iter().filter(ran_before);
    let has_prelude = earlier.rev().take(MOST_SEARCHED).any(|track| {
        !places.contains(&symbols.place(track.stack()))
            && entry(track).is_some_and(|(_, caller)| callers.contains(&caller))
    });
    // A whole model has layers inside it. Layers have weights of their own, and keep much of what
    // they compute.
    let substantial = || cadences.iter().filter(|it| it.members.len() >= 2).map(Cadence::count);
    let is_nested = substantial().any(|slow| substantial().any(|fast| fast >= slow * 1.8));
    let kept: u64 = members().filter_map(|(_, it)| it.points.last()).map(|it| it.low.blocks).sum();
    let made: f64 = members().map(|(count, _)| count).sum();
    let before =
        activity.tracks.iter().filter(|track| track.last_clock < began || track.points.is_empty());
    let weights: u64 = before.map(|track| track.latest.blocks.max(track.level.blocks)).sum();
    let weights = weights as f64;
    let looks_like_a_layer = !is_nested && lines.len() <= 3 && steps <= weights;
    let uses_few_weights = (made / steps).max(steps) * 4.0 <= weights;
    has_prelude || ((looks_like_a_layer || uses_few_weights) && kept as f64 >= made / 6.0)
}
