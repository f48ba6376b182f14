//! The one pass over a trace.
//!
//! To gather something from every event, give [`Pass`] a field for it, call it from
//! [`Pass::event`] or the [`Observer`] methods, and move its result into the [`Index`].

use super::Index;
use super::calls::CallLog;
use super::cursor::{Checkpoints, Cursor};
use super::failures::FailureLog;
use super::phases::Phases;
use super::progress::Progress;
use super::slots::Slots;
use super::timeline::{Span, TimelineBuilder};
use super::transfers::TransferLog;
use crate::symbols::Symbols;
use crate::trace::Trace;
use gpumemtrace_capture::Event;
use gpumemtrace_capture::index::holdings::Holdings;
use gpumemtrace_capture::ledger::{Block, Fate, Ledger, Observer};

const TIMELINE_COLUMNS: usize = 1024;

struct Pass<'a> {
    symbols: &'a Symbols,
    timeline: TimelineBuilder,
    holdings: Holdings,
    failures: FailureLog,
    calls: CallLog,
    phases: Phases,
    transfers: TransferLog,
}

impl Pass<'_> {
    /// The observer has heard what the event did, and `ledger` has taken it in.
    #[inline]
    fn event(&mut self, event: &Event, position: u64, ledger: &Ledger) {
        self.failures.event(event, position, self.symbols);
        self.calls.event(event, position, ledger);
        self.phases.event(event, ledger);
        self.transfers.event(event, ledger);
    }
}

impl Observer for Pass<'_> {
    #[inline]
    fn born(&mut self, block: &Block) {
        self.timeline.born(block);
        self.holdings.born(block);
        self.transfers.born(block);
    }

    #[inline]
    fn died(&mut self, block: &Block, fate: Fate) {
        self.timeline.died(block, fate);
        self.holdings.died(block, fate);
        self.transfers.died(block, fate);
    }

    fn became_segment(&mut self, block: &Block) {
        self.timeline.became_segment(block);
        self.holdings.became_segment(block);
    }
}

impl Index {
    /// `budget` bounds the bytes that are kept for seeking and for the timeline. `None` if cancelled.
    pub fn build(
        trace: &Trace,
        symbols: &Symbols,
        budget: usize,
        progress: &Progress,
    ) -> Option<Self> {
        let slots = Slots::new(trace.dictionary());
        let start = Cursor::start(trace, &mut ()).ledger().time();
        let span = match trace.end_time() {
            end if end > start => Span::Time(start..end.saturating_add(1)),
            _ => Span::Events(trace.positions()),
        };
        let mut pass = Pass {
            symbols,
            timeline: TimelineBuilder::new(slots, span, TIMELINE_COLUMNS, None, budget / 4),
            holdings: Holdings::default(),
            failures: FailureLog::default(),
            calls: CallLog::default(),
            phases: Phases::default(),
            transfers: TransferLog::new(start..trace.end_time()),
        };
        let mut cursor = Cursor::start(trace, &mut pass);
        let mut checkpoints = Checkpoints::new(&cursor, budget - budget / 4);
        let mut meter = progress.meter();
        pass.timeline.begin(&cursor);
        while let Some(&event) = cursor.peek(&mut pass) {
            let position = cursor.ledger().position();
            pass.timeline.before(event.time, &cursor);
            pass.holdings.before(&event, position);
            let (event, ledger) = cursor.step(&mut pass)?;
            pass.event(event, position, ledger);
            pass.timeline.after(&cursor);
            checkpoints.offer(&cursor);
            meter.tick()?;
        }
        let Pass { timeline, mut holdings, mut failures, calls, mut phases, transfers, .. } = pass;
        holdings.finish();
        failures.add_spills(cursor.ledger().spills());
        phases.finish(cursor.ledger());
        let timeline = timeline.finish(&cursor);
        let end = cursor.into_state();
        let is_used = |device: &u8| {
            let gauge = end.gauges.device(*device);
            gauge.is_some_and(|gauge| gauge.allocations > 0 || gauge.own() > 0)
                || calls.contexts.iter().any(|context| context.device == *device)
                || failures.failures.iter().any(|failure| failure.event.device == *device)
        };
        let devices = (0..=u8::MAX).filter(is_used).collect();
        let transfers = transfers.finish();
        Some(Self {
            slots,
            devices,
            end,
            checkpoints,
            timeline,
            holdings,
            failures,
            calls,
            phases,
            transfers,
        })
    }
}
