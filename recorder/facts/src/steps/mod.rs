//! The one step clock. It goes by the passes, and where there are none, by the loops that the
//! program's allocations show. docs/anatomy.md has the rules.

mod clock;
mod loops;
mod places;
mod turns;

pub use clock::{StepClock, Stretch};
pub use loops::TURNS_FOR_A_TREND;
pub(crate) use turns::is_training_call;

use crate::{Facts, Pass};
use gpumemtrace_capture::index::holdings::{HoldingKey, Resource};
use gpumemtrace_capture::{Event, MemoryKind, PassKind};
use gpumemtrace_trace::LazyMap;
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::sync::OnceLock;
use turns::{StepTurn, Turns, follows};

/// Two turns may be a warm-up and a run.
const FEWEST_STEPS: u64 = 3;
const FEWEST_RUNS_OF_COPIES: u64 = 4;
const MOST_STARTS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct KnownSteps {
    turns: OnceLock<Turns>,
    clocks: LazyMap<u64, StepClock>,
    main: OnceLock<Option<Steps>>,
    starts: OnceLock<Vec<(u64, u64)>>,
}

/// The program's main loop.
#[derive(Clone, Debug)]
pub struct Steps {
    pub count: u64,
    /// The mean length of a step, in nanoseconds.
    pub duration: u64,
    span: Range<u64>,
}

/// How far the program had come at some moment. All numbers count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub number: u64,
    /// That step was over, and the next had not begun. The number is 0 before the first.
    pub is_over: bool,
    /// The model was being evaluated, between two steps of training.
    pub is_evaluation: bool,
    /// Of the evaluation, or of a step that accumulates gradients.
    pub batch: Option<u64>,
    /// The token that was being generated, and the most that may be.
    pub token: Option<u64>,
    pub most_tokens: Option<u64>,
    pub is_inferred: bool,
}

impl Facts {
    fn turns(&self) -> &Turns {
        self.steps.turns.get_or_init(|| Turns::of(self, self.passes()))
    }

    /// The steps as they appeared after `end` events.
    pub fn step_clock(&self, end: u64) -> &StepClock {
        let end = if end < self.index.holdings.last_allocation() { end } else { u64::MAX };
        self.steps.clocks.get(end, || StepClock::new(self, end))
    }

    /// The loop of allocations in which the program did the most, if the steps are its turns. One that
    /// only set up what followed is not, nor is one that ran among the passes that give the steps.
    fn main_loop(&self) -> Option<&Stretch> {
        let (holdings, turns) = (&self.index.holdings, self.turns());
        let frees_by = |position| {
            let next = holdings.troughs().partition_point(|it| it.position <= position);
            holdings.troughs().get(next.saturating_sub(1)).map(|trough| trough.frees)
        };
        let stretches = self.step_clock(u64::MAX).stretches.iter().filter(|it| {
            frees_by(it.last_step_start) > frees_by(it.span.start)
                || it.span.end >= holdings.last_allocation()
        });
        let main = stretches.max_by_key(|stretch| stretch.span.end - stretch.span.start)?;
        let is_free = turns.list.last().is_none_or(|last| {
            let evaluates = turns.trains && self.passes().last().is_some_and(turns::is_evaluation);
            !evaluates && last.step < FEWEST_STEPS && last.positions.end <= main.span.start
        });
        (is_free && main.count() >= FEWEST_STEPS).then_some(main)
    }

    /// The program's main loop, if it has one.
    pub fn steps(&self) -> Option<&Steps> {
        let by_loop = || {
            let main = self.main_loop()?;
            Some(Steps { count: main.count(), duration: main.duration()?, span: main.span.clone() })
        };
        let by_passes = || {
            let mut starts = self.turns().list.iter().filter(|turn| turn.batch == 1);
            let (first, last) = (starts.next()?, starts.next_back()?);
            let duration = last
                .time
                .saturating_sub(first.time)
                .checked_div(last.step.checked_sub(first.step)?)?;
            let span = first.positions.start..last.positions.end.max(first.positions.start);
            (last.step >= FEWEST_STEPS).then_some(Steps { count: last.step, duration, span })
        };
        self.steps.main.get_or_init(|| by_loop().or_else(by_passes)).as_ref()
    }

    /// How many steps there were, or where allocations show none, how many runs of copies: the fewest
    /// of any stack that goes on through most of the copying.
    pub fn steps_or_runs_of_copies(&self) -> Option<u64> {
        self.steps().map(|steps| steps.count).or_else(|| {
            let log = &self.index.transfers.copies;
            let repeating =
                log.tallies.values().filter(|it| it.patterns.runs >= FEWEST_RUNS_OF_COPIES);
            let runs =
                repeating.map(|it| (it.patterns.runs, it.last_time.saturating_sub(it.first_time)));
            let longest = runs.clone().map(|it| it.1).max().filter(|_| log.launches > 0)?;
            runs.filter(|it| it.1 >= longest / 4 * 3).map(|it| it.0).min()
        })
    }

    /// Where the program was as it made the event at `position`. `None` before any step, and once a
    /// loop other than the main one has begun. This replays nothing, so in the middle of a long run it
    /// is an estimate, except at the peak and at failures.
    pub fn step_at(&self, position: u64) -> Option<Step> {
        let is_inferred = !self.has_recorded_passes();
        let clock = self.step_clock(u64::MAX);
        if let Some(main) = self.main_loop().filter(|it| it.span.start <= position) {
            let number = (main.steps_by(position, None) as u64).max(1)
                + u64::from(self.is_refused_start(main, position));
            let is_current = clock.stretch_at(position).is_some_and(|it| std::ptr::eq(it, main));
            return is_current.then(|| Step { number, is_inferred: true, ..Step::default() });
        }
        let (turns, passes) = (self.turns(), self.passes());
        let begun = &passes[..passes.partition_point(|it| it.positions.start <= position)];
        let earlier = turns.begun_by(position);
        let mut step = match (earlier.last(), turns.list.get(earlier.len())) {
            (Some(turn), Some(next))
                if position >= turn.positions.end && next.step > turn.step + 1 =>
            {
                let way = (position - turn.positions.end) as f64
                    / (next.positions.start - turn.positions.end) as f64;
                let number = turn.step + 1 + (way * (next.step - turn.step - 1) as f64) as u64;
                return Some(Step { number, is_inferred: true, ..Step::default() });
            }
            (Some(turn), _) if turn.is_open || position < turn.positions.end => {
                let batch = (turns.batches > 1).then_some(turn.batch);
                Step { number: turn.step, batch, ..Step::default() }
            }
            (None, _) if turns.list.is_empty() && self.main_loop().is_none() => {
                Step { number: begun.first().map(|_| 1)?, ..Step::default() }
            }
            (turn, _) => between(turn, begun)?,
        };
        let generate = begun.iter().rfind(|it| it.kind == PassKind::Generate);
        if let Some(generate) = generate.filter(|it| position < it.positions.end) {
            let token = begun.iter().rfind(|it| it.kind == PassKind::Token);
            let token = token.filter(|it| it.positions.start >= generate.positions.start);
            step.token = Some(token.map_or(1, |it| it.number.saturating_add(1)));
            step.most_tokens =
                generate.generation.map(|it| it.most_new_tokens).filter(|&it| it > 0);
        }
        Some(Step { is_inferred, ..step })
    }

    /// The position and time at which each step begins, up to about a million steps. The first
    /// call can replay the whole trace.
    pub fn step_starts(&self) -> &[(u64, u64)] {
        self.steps.starts.get_or_init(|| self.step_starts_in(0..u64::MAX))
    }

    /// The same, going on from what an `earlier` reading of a running process gave.
    pub fn step_starts_after(&self, earlier: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let last = earlier.last().map_or(0, |&(position, _)| position);
        let end = if earlier.len() < MOST_STARTS { u64::MAX } else { last + 1 };
        let later = self.step_starts_in(last..end);
        // The main loop may have turned out to be another.
        match earlier.split_last().filter(|(last, _)| later.first() == Some(last)) {
            Some((_, earlier)) => earlier.iter().chain(&later).copied().take(MOST_STARTS).collect(),
            None if earlier.is_empty() => later,
            None => self.step_starts().to_vec(),
        }
    }

    /// How many steps began among the events that the size cap dropped.
    pub fn dropped_steps(&self) -> u64 {
        let start = self.trace.positions().start;
        let Some(steps) = self.steps().filter(|steps| start > steps.span.start) else { return 0 };
        match self.step_starts().len() {
            MOST_STARTS => self.step_at(start).map_or(0, |step| step.number),
            kept => steps.count.saturating_sub(kept as u64),
        }
    }

    /// The positions at which the latest `most` steps up to `position` began, or under accumulation
    /// the latest batches. It can give fewer if they were unusually long.
    pub fn turn_starts_until(&self, position: u64, most: usize) -> Vec<u64> {
        let mut starts: Vec<u64> = match self.main_loop() {
            Some(main) => {
                let last = main.last_step_start.min(position);
                let reach = self.events_in_steps(2 * most as u64 + 1).unwrap_or(0);
                let starts =
                    self.step_starts_in(last.saturating_sub(reach)..last.saturating_add(1));
                let refused = self.is_refused_start(main, position).then_some(position);
                starts.into_iter().map(|(position, _)| position).chain(refused).collect()
            }
            None => {
                let turns = self.turns().begun_by(position);
                let latest = turns.chunk_by(|a, b| a.count + 1 == b.count).next_back();
                latest.into_iter().flatten().map(|turn| turn.positions.start).collect()
            }
        };
        starts.split_off(starts.len().saturating_sub(most))
    }

    /// About how many events there are in that many steps.
    pub(crate) fn events_in_steps(&self, steps: u64) -> Option<u64> {
        self.steps().map(|it| ((it.span.end - it.span.start) / it.count).saturating_mul(steps))
    }

    pub fn step_starts_in(&self, positions: Range<u64>) -> Vec<(u64, u64)> {
        if let Some(main) = self.main_loop() {
            return self.loop_starts_in(main, positions);
        }
        let positions = positions.start.max(self.trace.positions().start)..positions.end;
        let starts = |turns: &Turns| {
            let wanted = |it: &&StepTurn| it.batch == 1 && positions.contains(&it.positions.start);
            turns.list.iter().filter(wanted).map(|it| (it.positions.start, it.time)).collect()
        };
        if self.passes().chunk_by(follows).nth(1).is_none() {
            return starts(self.turns());
        }
        // A replay must begin and end outside the steps that are wanted.
        let margin = self.events_in_steps(2).unwrap_or(0);
        let around = positions.start.saturating_sub(margin)..positions.end.saturating_add(margin);
        starts(&Turns::of(self, &self.passes_in(around)))
    }

    /// Whether the driver refused, at `position`, the allocation that would have begun one more turn.
    fn is_refused_start(&self, main: &Stretch, position: u64) -> bool {
        let refusal = self.index.failures.failures.iter().find(|it| it.position == position);
        let refusal = refusal.filter(|it| !it.is_for_tensor() && position > main.last_step_start);
        refusal.and_then(|it| self.symbols.place(it.event.stack)).is_some_and(|place| {
            main.marker.iter().any(|it| self.symbols.place(it.key.stack) == Some(place))
        })
    }

    fn loop_starts_in(&self, main: &Stretch, positions: Range<u64>) -> Vec<(u64, u64)> {
        let mut keys = FxHashSet::default();
        for key in main.marker.iter().map(|holder| holder.key) {
            let is_managed = key.resource == Resource::Tensors(MemoryKind::Managed);
            let as_requested =
                HoldingKey { resource: Resource::Tensors(MemoryKind::Tensor), ..key };
            keys.extend([key].into_iter().chain(is_managed.then_some(as_requested)));
        }
        let is_marker = |(_, event): &(u64, Event)| {
            self.index.holdings.key_of_event(event).is_some_and(|key| keys.contains(&key))
        };
        let Range { start, end } = main.span;
        let events = self.trace.events(positions.start.max(start)..positions.end.min(end));
        let starts = events.filter(is_marker).map(|(position, event)| (position, event.time));
        starts.take(MOST_STARTS).collect()
    }
}

/// After `turn`, or before the first, where `begun` are the passes so far.
fn between(turn: Option<&StepTurn>, begun: &[Pass]) -> Option<Step> {
    let end = turn.map_or(0, |turn| turn.positions.end);
    let since = &begun[begun.partition_point(|it| it.positions.start < end)..];
    let mut evaluation = since.iter().filter(|it| it.depth == 0 && turns::is_evaluation(it));
    let first = evaluation.clone().next();
    let batch = first.and_then(|first| {
        evaluation.rfind(|it| it.subject == first.subject)?.number.checked_sub(first.number)
    });
    (turn.is_some() || first.is_some()).then(|| Step {
        number: turn.map_or(0, |turn| turn.step),
        is_over: true,
        is_evaluation: first.is_some(),
        batch: batch.map(|it| it.saturating_add(1)),
        ..Step::default()
    })
}
