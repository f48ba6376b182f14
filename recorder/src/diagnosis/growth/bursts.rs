//! Finds memory that outlives its iteration and is then released in bursts, as Python's cycle
//! collector does it.

use crate::index::activity::{Activity, Track};
use crate::model::steps::{Loop, purpose_of};
use crate::model::{Purpose, Sites};
use crate::symbols::Role;

/// One expression can free this many of its temporaries at once.
const MOST_TEMPORARIES: u64 = 5;

/// A cheap test that its bursts matter.
pub(super) fn frees_in_bursts(track: &Track, activity: &Activity) -> bool {
    track.largest_burst.freed.bytes >= (activity.peak_bytes / 20).max(1 << 20)
}

/// Whether the blocks of a burst come from several iterations. If they come from one, they are
/// just that iteration's working set.
pub(super) fn is_freed_late(track: &Track, around: &Loop, sites: &Sites) -> bool {
    let burst = track.largest_burst;
    if sites.symbols().shows_collector(burst.stack) {
        return true;
    }
    let bursts = track.bursts as f64;
    let has_outer_loop = around.members.iter().any(|&(count, _)| count <= (bursts + 1.0) * 1.25);
    // A model's layers can share a stack, of which only the last one's output is kept. A burst then
    // has to hold blocks from most of the steps since the one before it.
    let is_mostly_prompt = (track.blocks_in_bursts + track.level.blocks) * 2 < track.frees;
    let least_steps = if is_mostly_prompt { around.steps / bursts / 2.0 } else { 1.0 };
    if track.bursts < 2
        || around.steps < 3.0 * bursts
        || (is_mostly_prompt && burst.freed.blocks <= MOST_TEMPORARIES)
        || has_outer_loop
        || around.is_one_pass
        || ((burst.newest - burst.oldest) as f64) < around.step_events() as f64 * least_steps
        || !matches!(purpose_of(track, sites), Purpose::Other | Purpose::Forward)
    {
        return false;
    }
    // A loop that only fills a list and drops it looks the same, so one more sign is needed.
    let (Some(first), Some(last)) = (track.points.first(), track.points.last()) else {
        return false;
    };
    let made = last.allocations - first.allocations;
    let prompt_frees: u64 =
        around.members.iter().map(|(_, it)| it.frees - it.blocks_in_bursts).sum();
    let works = prompt_frees.saturating_sub(burst.freed.blocks) >= made * 4 / 5;
    let spares_the_newest = burst.survivors > 0 && burst.survivors * 2 < burst.freed.blocks;
    let frames = sites.symbols().python_stack(track.stack());
    let has_owner = frames
        .iter()
        .any(|frame| frame.role == Role::User && frame.function.as_deref() == Some("__init__"));
    // Alone in a loop, a model's layers look like steps, and the drop of its graph like a burst.
    (works && !around.is_all_forward) || spares_the_newest || has_owner
}
