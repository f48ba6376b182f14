//! Whether `--fix=stream_weights` would hide what an episode of spilling spent on copies.

use crate::spill_bound::spill_size_for;
use gpumemtrace_capture::fixes::fix_name;
use gpumemtrace_capture::ledger::SpillEpisode;
use gpumemtrace_model::{Anatomy, Model, TensorKind};

/// What came to the card this many times over comes in every pass.
const FEWEST_RETURNS: u64 = 3;
/// The fix keeps some more on the host than spilling does.
const MARGIN_DIVISOR: u64 = 2;

/// The bound of spilling to use with it, if so.
pub(crate) fn size_to_stream_with(
    model: &Model,
    episode: &SpillEpisode,
    anatomy: &Anatomy,
) -> Option<u64> {
    let is_new = model.dictionary().fixes.iter().all(|it| fix_name(&it.fix) != "stream_weights");
    let (most, weights) = (episode.most_bytes, anatomy.categories[&TensorKind::Weights]);
    let would_help = episode.to_card / FEWEST_RETURNS >= most && weights >= most;
    (model.uses_pytorch() && is_new && would_help && is_inference(model, episode))
        .then(|| spill_size_for(most.saturating_add(most / MARGIN_DIVISOR)))
}

/// This replays some steps.
fn is_inference(model: &Model, episode: &SpillEpisode) -> bool {
    let end = episode.end.map_or(model.ledger().position(), |it| it.0);
    let passes = model.facts().around(end).passes().iter();
    let mut within = passes.filter(|it| (episode.position..end).contains(&it.positions.start));
    within.clone().next().is_some() && within.all(|it| !it.used_grad)
}
