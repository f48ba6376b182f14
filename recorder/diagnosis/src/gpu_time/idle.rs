//! Why the GPU stood idle, and how far copies overlapped kernels.
//!
//! A host that had not waited would have been that far ahead, and could have kept the GPU busy for
//! as long. So a wait is blamed for the idle time after it, up to its own length. In the same way,
//! the idle time that our own work on the host explains is left out.

use super::sample::{GpuSample, is_kernel};
use super::sites::crosses_a_link;
use super::{GpuSign, IdleCause, WorkTally};
use gpumemtrace_capture::{GpuWork, StackId};
use gpumemtrace_model::{GpuActivity, Origin, Work};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::sync::Arc;

/// The host's clock and the GPU's may differ by this many nanoseconds.
const CLOCK_ERROR: u64 = 100_000;
/// A shorter call has not waited.
const SHORTEST_WAIT: u64 = 10_000;
/// A framework takes less than this to get from one launch to the next.
const LONGEST_LAUNCH: u64 = 300_000;
/// Timing and recording take this part of the host's time between two launches, up to this much.
/// Both grow with the depth of the stack, as the program's own time does.
const OWN_COST_DIVISOR: u64 = 2;
const MOST_OWN_COST: u64 = 20_000;
/// A GPU takes this long between two kernels that are queued.
const QUEUED_GAP: u64 = 1_500;
/// What happens fewer times is no part of a loop.
const FEWEST_TIMES: u64 = 3;
const LEAST_SHARE: f64 = 0.05;
/// What timing adds to launches is partly an estimate, so it takes more to blame them.
const LEAST_SHARE_OF_LAUNCHES: f64 = 0.2;

#[derive(Clone)]
pub struct IdleTime {
    pub cause: IdleCause,
    pub origin: Arc<Origin>,
    pub stack: StackId,
    pub time: u64,
    pub count: u64,
    /// The time without its longest gaps, which a busy host may have made.
    recurring: u64,
}

/// The busy time, and the idle time with the longest first. Warm-up is in neither.
pub(super) fn find(sample: &GpuSample) -> (u64, Vec<IdleTime>) {
    let (stretch, sites) = (sample.stretch, sample.model.sites());
    let mut recurrences = FxHashMap::<StackId, u64>::default();
    stretch.calls.iter().for_each(|call| *recurrences.entry(call.stack).or_default() += 1);
    let mut tallies = FxHashMap::<_, (WorkTally, Vec<u64>)>::default();
    let mut blame = |cause, stack, time, count| {
        let line = (cause < IdleCause::Launches).then(|| sites.origin(stack, true));
        let (tally, gaps) = tallies.entry((cause, line)).or_default();
        gaps.push(time);
        (tally.time, tally.count) = (tally.time.saturating_add(time), tally.count + count);
        tally.blame(stack, time);
    };
    let mut waits = stretch.waits.iter().peekable();
    let (mut busy, mut busy_until, mut kernels_until) = (0, sample.activities[0].start, 0);
    // The latest long wait, what it can still be blamed for, and whether it is yet to be counted.
    let (mut waiter, mut lead, mut is_fresh) = (StackId::NONE, 0, false);
    // How much further ahead the host would be without us.
    let (mut follows_first, mut held_back, mut latest_call) = (false, 0u64, None);
    for (index, &activity) in sample.activities.iter().chain(&sample.next).enumerate() {
        let (call, stack) = (stretch.call_of(activity), stretch.stack_of(activity));
        while let Some(wait) =
            waits.next_if(|it| call.is_some_and(|call| it.position < call.position))
        {
            let waited = wait.times.end.min(kernels_until).saturating_sub(wait.times.start);
            let drained = wait.times.end.saturating_add(CLOCK_ERROR) >= kernels_until;
            if !drained || waited < SHORTEST_WAIT {
                continue;
            }
            held_back = 0;
            if waited >= lead / 2 {
                (waiter, lead, is_fresh) = (wait.stack, waited, true);
            }
        }
        let is_first = call.is_some_and(|call| call.is_first);
        if let Some(at @ 1..) = activity.call.filter(|_| latest_call < activity.call && !is_first) {
            let interval = stretch.calls[at].time.saturating_sub(stretch.calls[at - 1].time);
            held_back += (interval / OWN_COST_DIVISOR).min(MOST_OWN_COST);
            latest_call = activity.call;
        }
        let is_one_off =
            is_first || follows_first || call.is_some_and(|_| recurrences[&stack] < FEWEST_TIMES);
        let gap = activity.start.saturating_sub(busy_until);
        if gap > 0 && (!sample.steps.is_empty() || !is_one_off) && !is_first {
            if call.is_none_or(|call| call.time <= busy_until) {
                blame(IdleCause::Queue, stack, gap, 1);
            } else {
                let ours = gap.saturating_sub(QUEUED_GAP).min(held_back);
                held_back -= ours;
                let gap = gap - ours;
                let hidden = gap.min(lead);
                lead -= hidden;
                if hidden > 0 {
                    blame(IdleCause::Wait, waiter, hidden, std::mem::take(&mut is_fresh).into());
                }
                let cause = match gap {
                    ..=QUEUED_GAP => IdleCause::Queue,
                    _ if gap < LONGEST_LAUNCH => IdleCause::Launches,
                    _ if activity.work == GpuWork::CopyToGpu => IdleCause::Input,
                    _ if is_within_a_line(sample, activity) => IdleCause::Launches,
                    _ => IdleCause::Host,
                };
                if gap > hidden {
                    blame(cause, stack, gap - hidden, 1);
                }
            }
        }
        if index < sample.activities.len() {
            busy += activity.end().saturating_sub(busy_until.max(activity.start));
        }
        busy_until = busy_until.max(activity.end());
        if is_kernel(activity) {
            kernels_until = kernels_until.max(activity.end());
        }
        follows_first = is_first;
    }
    let idle = tallies.into_iter().map(|((cause, _), (tally, mut gaps))| {
        gaps.sort_unstable();
        let usual = gaps.iter().rev().skip(FEWEST_TIMES as usize - 1);
        let recurring = usual.copied().fold(0, u64::saturating_add);
        let (stack, WorkTally { time, count, .. }) = (tally.stack(sample.model), tally);
        IdleTime { cause, origin: sites.origin(stack, true), stack, time, count, recurring }
    });
    let mut idle = Vec::from_iter(idle);
    idle.sort_by_key(|it| (Reverse(it.time), it.cause, it.stack));
    (busy, idle)
}

/// Whether one run of a line made both this call and the one before, as a model's forward pass does.
/// No work of the user's lies between the two.
fn is_within_a_line(sample: &GpuSample, activity: &GpuActivity) -> bool {
    let Some(call @ 1..) = activity.call.filter(|_| !sample.steps.is_empty()) else { return false };
    let [before, stack] = [call - 1, call].map(|it| sample.stretch.calls[it].stack);
    let line = |stack| sample.model.sites().origin(stack, true).line.clone();
    // Otherwise the same stack again is the next turn of a loop.
    let repeats = matches!(sample.model.facts().work(stack), Work::Backward | Work::Optimizer);
    (before != stack || repeats)
        && sample.step_of(call - 1) == sample.step_of(call)
        && line(before) == line(stack)
}

pub(super) fn findings(idle: &[IdleTime], whole: f64) -> Vec<(GpuSign, WorkTally)> {
    let finding = |it: &IdleTime| {
        let least = match it.cause {
            IdleCause::Queue => return None,
            IdleCause::Launches => LEAST_SHARE_OF_LAUNCHES,
            _ => LEAST_SHARE,
        };
        let (count, time, stacks) = (it.count, it.time, [(it.stack, it.time)].into());
        let tally = WorkTally { count, time, saved: time, stacks, ..WorkTally::default() };
        (count >= FEWEST_TIMES && it.recurring as f64 >= least * whole)
            .then_some((GpuSign::Idle(it.cause), tally))
    };
    idle.iter().filter_map(finding).collect()
}

/// The time of copies over a link, and the part of it in which a kernel ran.
pub(super) fn overlap(sample: &GpuSample) -> (u64, u64) {
    let mut running: Vec<(u64, u64)> = Vec::new();
    for kernel in sample.kernels() {
        match running.last_mut().filter(|last| kernel.start <= last.1) {
            Some(last) => last.1 = last.1.max(kernel.end()),
            None => running.push((kernel.start, kernel.end())),
        }
    }
    let (mut copying, mut overlapped) = (0, 0);
    for copy in sample.activities.iter().filter(|it| crosses_a_link(it)) {
        let later = &running[running.partition_point(|it| it.1 <= copy.start)..];
        let beside = later.iter().take_while(|it| it.0 < copy.end());
        overlapped += beside.map(|it| it.1.min(copy.end()) - it.0.max(copy.start)).sum::<u64>();
        copying += copy.duration;
    }
    (copying, overlapped)
}
