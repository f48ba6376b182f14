//! The reasons why a rising floor can be no leak.

use super::Excuse;
use super::passes::{has_level_inputs, is_first_step, is_within_call, outlives_prompts};
use super::suspect::Suspect;
use super::trend::TIMES_GIVEN_BACK;
use super::workload::{StepWorkload, enlargement};
use gpumemtrace_capture::index::holdings::StackHolding;
use gpumemtrace_model::facts::steps::{Stretch, TURNS_FOR_A_TREND};
use gpumemtrace_model::{Failure, Model, Work};
use gpumemtrace_trace::total;
use rustc_hash::{FxHashMap, FxHashSet};

/// Growth is over once the program has gone on, after its loop, for one part in this many of it.
const AFTERMATH_DIVISOR: u64 = 3;
/// Keys and values, for two layers or more.
const ATTENTION_CACHE_BLOCKS: u64 = 4;
/// A graph that has held this many steps' blocks until a backward pass is unrolled over a sequence.
const UNROLLED_STEPS: u64 = 3;
/// A list of losses grows too, and harms nobody.
const LEAST_TENSOR_GROWTH: u64 = 1 << 20;
/// Adam keeps two tensors for each weight, and three with AMSGrad.
const OPTIMIZER_STATE_PER_WEIGHT: u64 = 3;
/// Fewer steps suffice if the loop then fails, and what grew is one part in this many of the peak.
const STEPS_BEFORE_A_FAILURE: u64 = 3;
const PEAK_DIVISOR: u64 = 10;
/// A loop that frees nothing is how programs set up, so it needs more steps: if it fails, or not.
const SET_UP_STEPS_BEFORE_A_FAILURE: u64 = 8;
const SET_UP_STEPS: u64 = 25;
/// Kernels are not recorded, so only time shows that a program worked on. An exit takes this long.
const EXIT_NANOSECONDS: u64 = 50_000_000;

/// Gives each suspect the first excuse that holds, at a failure or else at the end of the run.
pub(super) fn apply(suspects: &mut [Suspect], model: &Model, failure: Option<&Failure>) {
    let holders = model.index.holdings.holders();
    let end = failure.map_or(model.index.holdings.last_allocation(), |it| it.position);
    excuse(suspects, Excuse::LoopEnded, |it| {
        let aftermath = end.saturating_sub(it.stretch.span.end);
        aftermath > it.last.position.saturating_sub(it.first.position) / AFTERMATH_DIVISOR
    });
    excuse(suspects, Excuse::ReleasedBefore, |it| was_released_before(it, model, end));
    excuse(suspects, Excuse::AttentionCache, |it| {
        is_attention_cache(it, model) && !is_never_reset(it, model)
    });

    // An attention cache is as long as the work.
    let lasting = suspects.iter().filter(|it| it.excuse != Some(Excuse::AttentionCache));
    let lasting: FxHashSet<_> = lasting.flat_map(|it| it.leak.holders.clone()).collect();
    let generates = suspects.iter().any(|it| it.excuse == Some(Excuse::AttentionCache));
    let mut workloads = FxHashMap::default();
    excuse(suspects, Excuse::FollowsWorkload, |it| {
        let span = (it.first.position, it.last.position);
        let temporaries = holders.iter().filter(|holder| !lasting.contains(&holder.key));
        let own = it.leak.is_regrown.then(|| enlargement(&it.holders, span)).flatten();
        // A step that works on all of a growing buffer makes its own temporaries larger.
        let is_appended_to = |own| {
            let operators = &model.facts().stack(it.leak.site.stack).operators;
            !generates
                && operators.iter().any(|name| name == "cat")
                && has_level_inputs(model, &it.span(), own)
        };
        own.filter(|&own| !is_never_reset(it, model) && !is_appended_to(own)).is_some_and(|own| {
            workloads
                .entry(span)
                .or_insert_with(|| StepWorkload::of(temporaries, span))
                .keeps_pace(own)
        })
    });

    let peak = model.ledger().peak().bytes;
    let mut by_site: FxHashMap<u64, u64> = FxHashMap::default();
    for Suspect { leak, .. } in unexcused(suspects) {
        let sum = by_site.entry(leak.site_key).or_default();
        *sum = sum.saturating_add(leak.site.bytes);
    }
    excuse(suspects, Excuse::Small, |it| {
        it.holders[0].is_tensor() && by_site[&it.leak.site_key] < LEAST_TENSOR_GROWTH.min(peak / 4)
    });

    let is_tensor = |it: &Suspect| it.holders[0].is_tensor();
    excuse(suspects, Excuse::WithinCall, |it| is_tensor(it) && is_within_call(model, &it.span()));
    excuse(suspects, Excuse::FirstStep, |it| is_tensor(it) && is_first_step(model, &it.span()));

    let grown = total(unexcused(suspects).map(|it| it.leak.site.bytes));
    let began = unexcused(suspects).map(|it| it.first.position).min().unwrap_or(0);
    let weights = holders.iter().filter(|it| it.is_tensor() && it.last() < began);
    let weights = weights.map(|holder| holder.latest.bytes.max(holder.held.bytes));
    let is_optimizers = unexcused(suspects).all(|it| it.history.work == Work::Optimizer)
        && grown / OPTIMIZER_STATE_PER_WEIGHT <= total(weights);
    excuse(suspects, Excuse::OptimizerState, |_| is_optimizers);

    let stretch =
        model.facts().step_clock(failure.map_or(u64::MAX, |it| it.position)).stretches.last();
    let loop_failed =
        failure.zip(stretch).is_some_and(|(it, stretch)| fails_in(stretch, it, model));
    excuse(suspects, Excuse::SetUp, |it| {
        let needed = if loop_failed { SET_UP_STEPS_BEFORE_A_FAILURE } else { SET_UP_STEPS };
        // A loop that spilled went on, so the trace shows whether work followed it.
        let did_nothing_else = match failure {
            Some(failure) if failure.spill().is_none() => loop_failed,
            _ => ran_until_the_exit(it, model),
        };
        it.is_set_up() && (it.leak.steps < needed || !did_nothing_else)
    });
    let had_a_part = loop_failed && grown >= peak / PEAK_DIVISOR;
    let needed = if had_a_part { STEPS_BEFORE_A_FAILURE } else { TURNS_FOR_A_TREND };
    excuse(suspects, Excuse::FewSteps, |it| it.leak.steps < needed);
}

fn excuse(suspects: &mut [Suspect], why: Excuse, mut holds: impl FnMut(&Suspect) -> bool) {
    for suspect in suspects.iter_mut().filter(|suspect| suspect.excuse.is_none()) {
        suspect.excuse = holds(suspect).then_some(why);
    }
}

fn unexcused<'a, 'b>(suspects: &'a [Suspect<'b>]) -> impl Iterator<Item = &'a Suspect<'b>> {
    suspects.iter().filter(|suspect| suspect.excuse.is_none())
}

/// The last round of a list that is filled and dropped again and again looks like growth. So does
/// a graph over a longer sequence, however much longer.
fn was_released_before(suspect: &Suspect, model: &Model, end: u64) -> bool {
    let (held, steps) = (suspect.trend.last().held.blocks, suspect.leak.steps.max(1));
    let releases = suspect.holders.iter().map(|holder| holder.largest_release_by(end));
    let is_by_backward = |it: &(u64, _)| model.facts().work(it.1) == Work::Backward;
    let by_backward = total(releases.clone().filter(is_by_backward).map(|it| it.0));
    !suspect.leak.is_regrown
        && (held <= total(releases.map(|it| it.0)).saturating_mul(TIMES_GIVEN_BACK)
            || by_backward / UNROLLED_STEPS >= held.div_ceil(steps))
}

fn is_attention_cache(suspect: &Suspect, model: &Model) -> bool {
    let is_in_layers = suspect.history.work == Work::Forward
        && suspect.trend.last().held.blocks >= ATTENTION_CACHE_BLOCKS;
    let keeps_cache = model.facts().stack(suspect.leak.site.stack).keeps_cache;
    suspect.leak.is_regrown && (is_in_layers || keeps_cache)
}

/// Such a cache makes the temporaries of attention larger too, so they say nothing of the workload.
fn is_never_reset(suspect: &Suspect, model: &Model) -> bool {
    let span = suspect.span();
    is_attention_cache(suspect, model)
        && enlargement(&suspect.holders, (span.start, span.end))
            .is_some_and(|own| outlives_prompts(model, &span, own))
}

/// Whether the failed request came from a place that repeats in this stretch.
fn fails_in(stretch: &Stretch, failure: &Failure, model: &Model) -> bool {
    let place = model.symbols().place(failure.event.stack);
    let (start, end) = (stretch.span.start, stretch.last_step_start);
    model.index.holdings.holders().iter().any(|holder| {
        holder.allocations_by(end) - holder.allocations_by(start) >= 1.0
            && holder.first().is_some_and(|first| first < end)
            && model.symbols().place(holder.key.stack) == place
    })
}

/// Whether it allocated until the process ended, and never freed.
fn ran_until_the_exit(suspect: &Suspect, model: &Model) -> bool {
    let last = suspect.holders.iter().map(|holder| holder.last_time).max().unwrap_or(0);
    let after = model.trace().end_time().saturating_sub(last);
    suspect.holders.iter().all(|holder: &&StackHolding| holder.held.blocks == holder.latest.blocks)
        && after <= last.saturating_sub(suspect.first.time).max(EXIT_NANOSECONDS)
}
