//! What each site held between one step and the next.

use super::Sample;
use gpumemtrace_capture::index::holdings::{Amount, HoldingKey, StackHolding, Trough};
use gpumemtrace_capture::without_numbers;
use gpumemtrace_model::facts::steps::StepClock;
use gpumemtrace_model::{Model, Site, Sites, Work};
use gpumemtrace_trace::symbols::Frame;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::sync::Arc;

/// Steps are counted by estimate, so two moments this many steps apart are in different ones.
const NEARLY_A_STEP: f64 = 0.9;
/// A moment lies between two steps if the process holds no less for this much of a step after it.
const MOST_OF_A_STEP: f64 = 0.75;

const MOST_SAMPLES: u64 = 64;

/// The holders that are judged together: those of one site, device and kind of memory. A library
/// does many things for one line of the user's, so each of its functions is kept apart.
pub(super) struct SiteHistory<'a> {
    pub holders: Vec<&'a StackHolding>,
    pub held: Vec<Held>,
    pub work: Work,
    /// The boundaries at which the sum had changed, by their index, and the new sum.
    pub levels: Vec<(usize, Amount)>,
}

/// What one holder had at the last boundary, and at the moment of the examination.
pub(super) struct Held {
    pub between_steps: Amount,
    pub now: Amount,
}

impl SiteHistory<'_> {
    pub fn device(&self) -> u8 {
        self.holders[0].key.device
    }

    /// What it had at the moment of the examination.
    pub fn now(&self) -> Amount {
        self.held.iter().fold(Amount::default(), |sum, held| sum.plus(held.now))
    }
}

/// These holders' amounts as one site, under the stack that has the most.
pub(super) fn as_site<'a>(
    parts: impl Iterator<Item = (&'a StackHolding, Amount)>,
    sites: &Sites,
) -> Option<Site> {
    let each =
        parts.map(|(it, held)| sites.site(it.key.stack, it.is_tensor(), held.bytes, held.blocks));
    each.reduce(|mut sum, site| {
        sum.absorb(site);
        sum
    })
}

/// Equal for the stacks of one site, even where generated code has a new number in each.
pub(super) fn site_key(holder: &StackHolding, sites: &Sites) -> u64 {
    let origin = sites.origin(holder.key.stack, holder.is_tensor());
    let key = |frame: &Frame| (function_key(frame), frame.line, frame.offset);
    let lines = [&origin.line, &origin.caller].map(|frame| frame.as_ref().map(key));
    FxBuildHasher.hash_one((lines, &origin.library, holder.key.device, holder.key.resource))
}

fn function_key(frame: &Frame) -> u64 {
    let names = [&frame.function, &frame.file].map(|name| name.as_deref().map(without_numbers));
    FxBuildHasher.hash_one((names, &frame.module))
}

/// The run up to one moment, seen only at the boundaries between its steps.
pub(super) struct Floors<'a> {
    pub boundaries: Vec<&'a Trough>,
    pub sites: Vec<SiteHistory<'a>>,
    pub is_at_failure: bool,
    /// For each device, the step at each boundary.
    steps: FxHashMap<u8, Vec<f64>>,
}

impl<'a> Floors<'a> {
    /// Up to a failure, or else to the start of the last step: what follows may be the clean-up.
    pub fn new(model: &'a Model, clock: &StepClock, failure: Option<u64>) -> Self {
        let (holdings, sites) = (&model.index.holdings, model.sites());
        let last_step = clock.last_step_start().unwrap_or(0);
        let troughs = holdings.troughs();
        let troughs =
            &troughs[..troughs.partition_point(|it| it.position <= failure.unwrap_or(last_step))];
        let is_boundary = boundaries(troughs, clock);

        let holders = holdings.holders();
        let (mut histories, mut homes) = (Vec::<SiteHistory>::new(), Vec::new());
        let (mut by_key, mut site_keys) = (FxHashMap::default(), FxHashMap::default());
        for holder in holders {
            let innermost =
                sites.symbols().python_frames(holder.key.stack).next().map(function_key);
            let work = model.facts().work_of_holding(holder);
            let HoldingKey { stack, device, resource } = holder.key;
            let origin = Arc::as_ptr(&sites.origin(stack, holder.is_tensor()));
            let site = site_keys.entry((origin, device, resource));
            let site = *site.or_insert_with(|| site_key(holder, sites));
            let home = *by_key.entry((site, innermost, work)).or_insert_with(|| {
                let (holders, held, levels) = Default::default();
                histories.push(SiteHistory { holders, held, work, levels });
                histories.len() - 1
            });
            histories[home].holders.push(holder);
            homes.push(home);
        }

        let mut now = vec![Amount::default(); holders.len()];
        let mut at_boundary = now.clone();
        let mut sums = vec![Amount::default(); histories.len()];
        let mut untrusted = sums.clone();
        let (mut boundaries, mut shifted) = (Vec::<&Trough>::new(), Vec::new());
        for (trough, is_boundary) in troughs.iter().zip(is_boundary) {
            for shift in &trough.shifts {
                let index = shift.holder as usize;
                now[index] = shift.applied_to(now[index]);
                sums[homes[index]] = shift.applied_to(sums[homes[index]]);
                shifted.push(index);
            }
            if !is_boundary {
                continue;
            }
            let lost_events = trough.gaps != boundaries.last().map_or(0, |it| it.gaps);
            for index in shifted.drain(..) {
                at_boundary[index] = now[index];
                let (home, levels) = (homes[index], &mut histories[homes[index]].levels);
                let earlier = levels.last().map_or(Amount::default(), |level| level.1);
                // What seems to have been added may have been freed among the lost events.
                if lost_events {
                    let added = sums[home].minus(untrusted[home]).minus(earlier);
                    untrusted[home] = untrusted[home].plus(added);
                }
                if sums[home].minus(untrusted[home]) != earlier {
                    levels.push((boundaries.len(), sums[home].minus(untrusted[home])));
                }
            }
            boundaries.push(trough);
        }
        for (index, holder) in holders.iter().enumerate() {
            let now = if failure.is_some() { now[index] } else { holder.held };
            histories[homes[index]].held.push(Held { between_steps: at_boundary[index], now });
        }
        let mut steps = FxHashMap::default();
        for device in holders.iter().map(|holder| holder.key.device) {
            let each = boundaries.iter().map(|it| clock.steps_by(it.position, Some(device)));
            steps.entry(device).or_insert_with(|| each.collect());
        }
        Self { boundaries, sites: histories, is_at_failure: failure.is_some(), steps }
    }

    pub fn steps(&self, device: u8) -> &[f64] {
        &self.steps[&device]
    }

    /// What the site held over time.
    pub fn series(&self, history: &SiteHistory) -> Vec<Sample> {
        let sample = |&(boundary, Amount { bytes, .. }): &(usize, Amount)| {
            let Trough { position, time, .. } = *self.boundaries[boundary];
            Sample { position, time, bytes }
        };
        let mut series: Vec<Sample> = history.levels.iter().rev().map(sample).collect();
        let newest = series.first().map_or(0, |it| it.position);
        let length = newest.saturating_sub(series.last().map_or(0, |it| it.position));
        series.dedup_by_key(|it| newest.saturating_sub(it.position) / (length / MOST_SAMPLES + 1));
        series.reverse();
        series
    }
}

/// Which troughs stand for the boundaries between steps: at most one for each step.
fn boundaries(troughs: &[Trough], clock: &StepClock) -> Vec<bool> {
    let steps: Vec<f64> = troughs.iter().map(|it| clock.steps_by(it.position, None)).collect();
    let mut next_step = 0.0;
    let is_boundary = |(index, (trough, &step)): (usize, (&Trough, &f64))| {
        let following = troughs.iter().zip(&steps).skip(index + 1);
        let mut soon = following.take_while(|(_, later)| **later < step + MOST_OF_A_STEP);
        let is_boundary = step >= next_step && soon.all(|(later, _)| later.bytes >= trough.bytes);
        if is_boundary {
            next_step = step + NEARLY_A_STEP;
        }
        is_boundary
    };
    troughs.iter().zip(&steps).enumerate().map(is_boundary).collect()
}
