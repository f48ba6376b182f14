//! The one pass over a trace.
//!
//! To add an analysis that looks at every event, give [`Pass`] a field for it, call it from
//! [`Pass::event`] or the [`Observer`] methods, and move its result into the model.

use super::cursor::{Checkpoints, Cursor};
use super::slots::Slots;
use super::timeline::TimelineBuilder;
use super::{Model, Progress, Sites, Span};
use crate::analysis::activity::Activity;
use crate::analysis::calls::CallLog;
use crate::analysis::failures::FailureLog;
use crate::analysis::leaks::LeakFinder;
use crate::analysis::steps::Steps;
use crate::phases::Phases;
use crate::symbols::Symbols;
use crate::trace::Trace;
use crate::transfers::TransferLog;
use gpumemtrace_capture::Event;
use gpumemtrace_capture::ledger::{Block, Fate, Ledger, Observer};
use std::sync::OnceLock;

const TIMELINE_COLUMNS: usize = 1024;

struct Pass<'a> {
    symbols: &'a Symbols,
    timeline: TimelineBuilder,
    activity: Activity,
    leaks: LeakFinder<'a>,
    failures: FailureLog,
    calls: CallLog,
    phases: Phases,
    transfers: TransferLog,
}

impl Pass<'_> {
    /// The observer has heard what the event did, and `ledger` has taken it in.
    #[inline]
    fn event(&mut self, event: &Event, position: u64, ledger: &Ledger) {
        self.activity.event(event, ledger);
        self.failures
            .event(event, position, self.symbols, || self.leaks.at_failure(&self.activity, event));
        self.calls.event(event, position, ledger);
        self.phases.event(event, ledger);
        self.transfers.event(event, ledger);
    }
}

impl Observer for Pass<'_> {
    #[inline]
    fn born(&mut self, block: &Block) {
        self.timeline.born(block);
        self.activity.born(block);
        self.transfers.born(block);
    }

    #[inline]
    fn died(&mut self, block: &Block, fate: Fate) {
        self.timeline.died(block, fate);
        self.activity.died(block, fate);
        self.transfers.died(block, fate);
    }

    fn became_segment(&mut self, block: &Block) {
        self.timeline.became_segment(block);
        self.activity.became_segment(block);
    }
}

/// `budget` bounds the bytes that the model keeps for seeking and for its timeline.
pub(super) fn run(trace: Trace, budget: usize, progress: &Progress) -> Option<Model> {
    let sites = Sites::new(Symbols::new(trace.dictionary().clone()));
    let slots = Slots::new(trace.dictionary());
    let start = Cursor::start(&trace, &mut ()).ledger().time();
    let span = match trace.end_time() {
        end if end > start => Span::Time(start..end.saturating_add(1)),
        _ => Span::Events(trace.positions()),
    };
    let mut pass = Pass {
        symbols: sites.symbols(),
        timeline: TimelineBuilder::new(slots, span, TIMELINE_COLUMNS, None, budget / 4),
        activity: Activity::new(slots, &trace),
        leaks: LeakFinder::new(&sites),
        failures: FailureLog::default(),
        calls: CallLog::default(),
        phases: Phases::default(),
        transfers: TransferLog::new(start..trace.end_time()),
    };
    let mut cursor = Cursor::start(&trace, &mut pass);
    let mut checkpoints = Checkpoints::new(&cursor, budget - budget / 4);
    let mut meter = progress.meter();
    pass.timeline.begin(&cursor);
    while let Some(&Event { time, stack, .. }) = cursor.peek(&mut pass) {
        let position = cursor.ledger().position();
        pass.timeline.before(time, &cursor);
        pass.activity.current_stack = stack;
        let (event, ledger) = cursor.step(&mut pass)?;
        pass.event(event, position, ledger);
        pass.timeline.after(&cursor);
        checkpoints.offer(&cursor);
        meter.tick()?;
    }
    let Pass { timeline, activity, leaks, failures, calls, mut phases, transfers, .. } = pass;
    phases.finish(cursor.ledger());
    let timeline = timeline.finish(&cursor);
    let end = cursor.into_state();
    let growth = match failures.failures.last().filter(|failure| !failure.was_survived()) {
        // What follows a fatal failure is only the clean-up.
        Some(fatal) => fatal.leaks.to_vec(),
        None => leaks.at_end(&activity),
    };
    let steps = Steps::find(&activity, &sites);
    let is_used = |device: &u8| {
        let gauge = end.gauges.device(*device);
        gauge.is_some_and(|gauge| gauge.allocations > 0 || gauge.own() > 0)
            || calls.contexts.iter().any(|context| context.device == *device)
            || failures.failures.iter().any(|failure| failure.event.device == *device)
    };
    Some(Model {
        devices: (0..=u8::MAX).filter(is_used).collect(),
        was_replaced: false,
        verdicts: failures.failures.iter().map(|_| OnceLock::new()).collect(),
        step_starts: OnceLock::new(),
        trace,
        sites,
        slots,
        end,
        checkpoints,
        timeline,
        steps,
        growth,
        failures,
        calls,
        phases,
        transfer_log: transfers.finish(),
        transfers: OnceLock::new(),
    })
}
