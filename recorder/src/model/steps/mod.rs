//! Finds a program's iterations from its allocations alone.
//!
//! The stacks of one loop allocate equally often, so they form a *cadence*. A training run has
//! several, for layers, steps and epochs, and the stacks' purposes say which is the step.

mod inner_loops;

use super::{Model, Moment, Purpose, Sites};
use crate::index::activity::{Activity, Track};
use crate::index::slots::Slots;
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::{Block, Observer};
use inner_loops::{awaits_backward, is_over_layers};
use std::cmp::Reverse;
use std::ops::Range;

/// Purposes are looked up for this many stacks of this many cadences at most.
const MOST_SAMPLED: usize = 48;
pub(crate) const MOST_SEARCHED: usize = 1024;
const MOST_CADENCES: usize = 16;
const MOST_STARTS: usize = 1 << 20;

/// The program's main loop.
#[derive(Clone, Debug)]
pub struct Steps {
    pub count: u64,
    /// The mean length of a step, in nanoseconds.
    pub duration: u64,
    /// The slot of the stack that allocates first in each step, once.
    marker: usize,
}

impl Steps {
    pub(crate) fn find(activity: &Activity, sites: &Sites) -> Option<Self> {
        // Start-up and shut-down can be long, so the loop is looked for in the middle.
        let clock = activity.clock;
        let spans = [clock / 5..clock - clock / 10, clock / 2..clock];
        let found = spans.into_iter().find_map(|span| Loop::find(activity, sites, span, None))?;
        let marker = Some(found.marker).filter(|_| !found.is_one_pass && found.steps >= 2.0)?;
        let time = marker.last_time.saturating_sub(marker.points.first()?.time);
        let duration = time / marker.allocations.saturating_sub(1).max(1);
        Some(Self { count: marker.allocations, duration, marker: marker.slot })
            .filter(|steps| steps.count >= 3)
    }
}

impl Model {
    /// The program's main loop, if it has one.
    pub fn steps(&self) -> Option<&Steps> {
        self.derived(0, || Steps::find(&self.index.activity, self.sites())).as_ref()
    }

    /// The position and time at which each step begins, up to about a million steps. The first
    /// call replays the whole trace.
    pub fn step_starts(&self) -> &[(u64, u64)] {
        struct Starts((StackId, bool), Vec<(u64, u64)>);
        impl Observer for Starts {
            fn born(&mut self, block: &Block) {
                if (block.stack, block.is_tensor()) == self.0 && !block.is_segment() {
                    self.1.push((block.serial, block.born));
                }
            }
        }
        &self
            .derived(0, || {
                let Some(steps) = self.steps() else {
                    return Starts(Default::default(), Vec::new());
                };
                let mut starts = Starts(Slots::meaning(steps.marker), Vec::new());
                let mut cursor = self.cursor(Moment::Position(0));
                while starts.1.len() < MOST_STARTS && cursor.step(&mut starts).is_some() {}
                starts
            })
            .1
    }
}

/// The loop that ran through a span of the clock.
pub(crate) struct Loop<'a> {
    pub span: Range<u64>,
    pub marker: &'a Track,
    pub steps: f64,
    /// The stacks that allocate all through the span, and how often.
    pub members: Vec<(f64, &'a Track)>,
    /// It is a loop over layers, parameters or a sequence, inside one pass of a step.
    pub is_one_pass: bool,
    /// Nothing in it allocates outside a forward pass.
    pub is_all_forward: bool,
}

pub(crate) struct Cadence<'a, 'b> {
    pub members: &'b [(f64, &'a Track)],
    pub sample: Vec<(&'a Track, Purpose)>,
}

impl Cadence<'_, '_> {
    pub fn count(&self) -> f64 {
        self.members[self.members.len() / 2].0
    }

    /// About how many of its stacks have this purpose.
    fn having(&self, purpose: Purpose) -> usize {
        let sampled = self.sample.iter().filter(|(_, found)| *found == purpose).count();
        (sampled * self.members.len()).div_ceil(self.sample.len())
    }
}

fn starts_backward(track: &Track, sites: &Sites) -> bool {
    let frames = sites.symbols().python_stack(track.stack());
    frames
        .first()
        .and_then(|it| it.function.as_deref())
        .is_some_and(crate::frameworks::torch::starts_backward)
}

pub(crate) fn purpose_of(track: &Track, sites: &Sites) -> Purpose {
    if track.is_tensor() || !sites.symbols().python_stack(track.stack()).is_empty() {
        sites.purpose(track.stack())
    } else {
        Purpose::Other
    }
}

impl<'a> Loop<'a> {
    /// Of equally likely cadences, that of `hint` wins.
    pub fn find(
        activity: &'a Activity,
        sites: &Sites,
        span: Range<u64>,
        hint: Option<&Track>,
    ) -> Option<Self> {
        let members = recurring(activity, &span);
        let cadences = cadences(&members, sites);
        let largest = cadences.iter().map(|cadence| cadence.members.len()).max()?;
        // A model's first and last layers can be very few stacks beside those of its blocks.
        let is_likely = |cadence: &&Cadence| {
            cadence.members.len() * 10 >= largest || cadence.having(Purpose::Forward) >= 2
        };
        let likely = || cadences.iter().filter(is_likely);
        let has_hint = |cadence: &Cadence| {
            hint.is_some_and(|hint| cadence.members.iter().any(|(_, it)| it.slot == hint.slot))
        };
        // The slowest cadence that starts a backward pass is the step. Without one, it is the
        // cadence with the most stacks outside the model.
        let step = likely().find(|cadence| {
            cadence.members.iter().take(MOST_SEARCHED).any(|(_, it)| starts_backward(it, sites))
        });
        let starts_backward = step.is_some();
        let step = step.or_else(|| {
            likely().min_by_key(|cadence| match cadence.having(Purpose::Other) {
                0 => (Reverse(0), false),
                outside => (Reverse(outside), !has_hint(cadence)),
            })
        })?;
        let typical = step.members[step.members.len() / 2].1.allocations;
        let candidates = step.members.iter().map(|&(_, track)| track);
        let marker =
            candidates.min_by_key(|it| (it.allocations.abs_diff(typical) > 1, it.first_clock()))?;
        let has = |purpose| cadences.iter().any(|cadence| cadence.having(purpose) > 0);
        let is_all_forward =
            cadences.iter().all(|it| it.having(Purpose::Forward) == it.members.len());
        let steps = step.count();
        let is_one_pass = match is_all_forward {
            _ if members.iter().any(|(_, it)| awaits_backward(it, &span, steps, sites)) => true,
            true => is_over_layers(&cadences, &span, steps, activity, sites),
            false => !(starts_backward || has(Purpose::Other) || has(Purpose::Forward)),
        };
        Some(Self { span, marker, steps, members, is_one_pass, is_all_forward })
    }

    pub fn step_ticks(&self) -> u64 {
        ((self.span.end - self.span.start) as f64 / self.steps) as u64
    }

    /// About how many events a step has.
    pub fn step_events(&self) -> u64 {
        let ends = self.marker.points.first().zip(self.marker.points.last());
        ends.and_then(|(first, last)| {
            (last.position - first.position).checked_div(last.allocations - first.allocations)
        })
        .unwrap_or(0)
    }

    /// Whether this can stand in for the loop of a nearly equal span.
    pub fn covers(&self, span: &Range<u64>) -> bool {
        let slack = (self.span.end - self.span.start) / 8;
        self.span.start.abs_diff(span.start) <= slack && self.span.end.abs_diff(span.end) <= slack
    }
}

/// The stacks that allocate about as often in both halves of the span, the rarest first.
fn recurring<'a>(activity: &'a Activity, span: &Range<u64>) -> Vec<(f64, &'a Track)> {
    let length = span.end.saturating_sub(span.start);
    let mut members: Vec<(f64, &Track)> = Vec::new();
    for track in activity.tracks.iter().filter(|track| track.allocations >= 2) {
        let before = |clock| track.allocations_before(clock);
        let count = before(span.end) - before(span.start);
        let early = before(span.start + length / 2) - before(span.start);
        let is_even = (early - count / 2.0).abs() <= count / 4.0 + 0.5;
        if count >= 1.5 && is_even && early > 0.0 && early < count {
            members.push((count, track));
        }
    }
    members.sort_by(|a, b| a.0.total_cmp(&b.0));
    members
}

/// The largest groups of stacks that allocate about equally often, the rarest first.
fn cadences<'a, 'b>(mut members: &'b [(f64, &'a Track)], sites: &Sites) -> Vec<Cadence<'a, 'b>> {
    let mut groups = Vec::new();
    while let Some(&(first, _)) = members.first() {
        let (group, rest) =
            members.split_at(members.partition_point(|it| it.0 <= first * 1.1 + 1.0));
        groups.push(group);
        members = rest;
    }
    groups.sort_by_key(|group| Reverse(group.len()));
    groups.truncate(MOST_CADENCES);
    groups.sort_by(|a, b| a[0].0.total_cmp(&b[0].0));
    let cadence = |members: &'b [(f64, &'a Track)]| {
        let sampled = members.iter().step_by(members.len().div_ceil(MOST_SAMPLED));
        Cadence { members, sample: sampled.map(|&(_, it)| (it, purpose_of(it, sites))).collect() }
    };
    groups.into_iter().map(cadence).collect()
}
