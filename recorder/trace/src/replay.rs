//! Playing a trace's events into a ledger.

use super::{Ended, Trace};
use gpumemtrace_capture::ledger::{Ledger, Observer};
use gpumemtrace_capture::{Event, Op};
use std::ops::Range;

impl Trace {
    /// Looks for damage among all the events, of which a reader with a summary needs only a few.
    pub fn verify(&self) {
        let damaged = self.spans.iter().filter(|span| self.storage.payload(span).is_none());
        damaged.for_each(|span| self.note_damaged(span));
    }

    /// The position of the first event after `time`, if there is one.
    pub fn position_after(&self, time: u64) -> Option<u64> {
        let passed =
            self.spans[..self.spans.partition_point(|it| it.header.end_time <= time)].last();
        let start = passed.map_or(0, |it| it.header.first_event + u64::from(it.header.event_count));
        let mut later = self.events(start.max(self.positions.start)..self.positions.end);
        later.find(|(_, event)| event.time > time).map(|(position, _)| position)
    }

    /// The events that can be read at some positions, each with its own. They need no checkpoint
    /// and no ledger, which are most of what a replay costs.
    pub fn events(&self, positions: Range<u64>) -> impl Iterator<Item = (u64, Event)> {
        let Range { start: mut position, end } = positions;
        let (mut first, mut run) = (position, Vec::new());
        std::iter::from_fn(move || {
            if position < end && position - first >= run.len() as u64 {
                first = self.read_from(position, &mut run)?;
                position = position.max(first);
            }
            let event = *run.get((position - first) as usize).filter(|_| position < end)?;
            position += 1;
            Some((position - 1, event))
        })
        .fuse()
    }
}

/// A cursor over a trace, with the ledger as it stands there.
///
/// Events that cannot be read appear as one [`Op::Gap`], and the next checkpoint puts the ledger
/// right again. A trace that has dropped its early events begins with its oldest checkpoint. In
/// both cases the observer hears of the blocks that came and went.
pub struct Replay<'a> {
    trace: &'a Trace,
    ledger: Ledger,
    buffer: Vec<Event>,
    next: usize,
    /// Where the events resume, while the buffer holds a stand-in for missing ones.
    resume_at: Option<u64>,
    /// Whether the ledger has missed events that a checkpoint knows of.
    astray: bool,
}

impl<'a> Replay<'a> {
    /// Starts before the first event that the trace has.
    pub fn new(trace: &'a Trace, observer: &mut impl Observer) -> Self {
        let mut replay = Self::resume(trace, Ledger::default());
        if trace.positions.start > 0 {
            replay.astray = true;
            replay.restore_checkpoint(trace.positions.start, observer);
        }
        replay
    }

    /// Goes on from a ledger that an earlier replay of the same trace left.
    pub fn resume(trace: &'a Trace, ledger: Ledger) -> Self {
        Self { trace, ledger, buffer: Vec::new(), next: 0, resume_at: None, astray: false }
    }

    /// Starts after `position` events, by way of the nearest checkpoint.
    pub fn at_position(trace: &'a Trace, position: u64) -> Self {
        let mut replay = Self::from_last(trace, |found, _| found <= position);
        while replay.ledger.position() < position && replay.step(&mut ()).is_some() {}
        replay
    }

    /// Starts after the last event at or before `time`, by way of the nearest checkpoint.
    pub fn at_time(trace: &'a Trace, time: u64) -> Self {
        let mut replay = Self::from_last(trace, |_, found| found <= time);
        while replay.peek(&mut ()).is_some_and(|event| event.time <= time) {
            replay.step(&mut ());
        }
        replay
    }

    fn from_last(trace: &'a Trace, early_enough: impl Fn(u64, u64) -> bool) -> Self {
        match trace.last_checkpoint(early_enough) {
            Some(ledger) => Self::resume(trace, ledger),
            None => Self::new(trace, &mut ()),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Whether it has missed events, and awaits a checkpoint that puts its ledger right.
    pub fn is_astray(&self) -> bool {
        self.astray
    }

    /// See [`Ledger::lean_on`].
    pub fn lean_on(&mut self, later: &Ledger) {
        self.ledger.lean_on(later);
    }

    pub fn into_ledger(self) -> Ledger {
        self.ledger
    }

    /// The next event, which the ledger has not taken in yet.
    #[inline]
    pub fn peek(&mut self, observer: &mut impl Observer) -> Option<&Event> {
        if self.next >= self.buffer.len() {
            self.refill(observer);
        }
        self.buffer.get(self.next)
    }

    /// Applies the next event, and returns it with the ledger after it.
    #[inline]
    pub fn step(&mut self, observer: &mut impl Observer) -> Option<(&Event, &Ledger)> {
        self.peek(observer)?;
        let event = &self.buffer[self.next];
        self.next += 1;
        self.ledger.apply(event, observer);
        if let Some(position) = self.resume_at.take() {
            self.ledger.skip_to(position);
        }
        Some((event, &self.ledger))
    }

    fn refill(&mut self, observer: &mut impl Observer) {
        self.restore_checkpoint(self.ledger.position(), observer);
        let position = self.ledger.position();
        match self.trace.read_from(position, &mut self.buffer) {
            Some(first) if first <= position => self.next = (position - first) as usize,
            found => {
                self.buffer.clear();
                self.next = 0;
                let resume_at = found.unwrap_or(self.trace.positions.end);
                if resume_at > position {
                    (self.resume_at, self.astray) = (Some(resume_at), true);
                    self.push_gap(resume_at - position);
                } else if position == self.trace.positions.end && self.trace.ended != Ended::Running
                {
                    // Events that were lost at the very end have no later event to mark them.
                    let marked = self.ledger.totals().lost_events;
                    self.push_gap(self.trace.lost_events.saturating_sub(marked));
                }
            }
        }
    }

    fn push_gap(&mut self, lost: u64) {
        if lost > 0 {
            let (time, op) = (self.ledger.time(), Op::Gap { lost });
            self.buffer.push(Event { time, op, ..Event::default() });
        }
    }

    fn restore_checkpoint(&mut self, position: u64, observer: &mut impl Observer) {
        if !self.astray {
            return;
        }
        if let Some(checkpoint) = self.trace.checkpoint_at(position) {
            self.ledger.restore(checkpoint, observer);
            self.astray = false;
        }
    }
}
