//! Rare calls that a report lists: contexts, the driver's own memory, hints for managed memory.

use crate::ledger::Ledger;
use crate::{ContextId, Event, MemoryKind, Op, OverheadCause, StackId, ThreadId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The driver's code for a pointer that it does not know.
const INVALID_VALUE: u16 = 1;
const MOST_TALLIES: usize = 4096;
const MOST_BAD_FREES: usize = 32;

/// The first context that a process opened on a device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextRecord {
    pub device: u8,
    pub stack: StackId,
    pub thread: ThreadId,
    /// What its creation was measured to take. 0 if that could not be measured.
    pub bytes: u64,
    id: ContextId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tallied {
    /// The driver took memory that no allocation asked for.
    Overhead(OverheadCause),
    /// The target is a device's ordinal, or -1 for the host.
    Prefetch {
        target: i64,
    },
    Advice {
        advice: u8,
        target: i64,
    },
}

/// The calls of one kind from one stack.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tally {
    pub what: Tallied,
    pub stack: StackId,
    pub calls: u64,
    pub bytes: u64,
    pub first_time: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CallLog {
    pub contexts: Vec<ContextRecord>,
    /// The position at which there was the most managed memory.
    pub managed_peak: u64,
    most_managed: u64,
    /// Of the moments after the driver took memory for itself, that with the most held, and how much.
    pub overhead_peak: (u64, u64),
    pub tallies: BTreeMap<(Tallied, StackId), Tally>,
    /// For each stack, its first refused free, the position of that, and how many there were.
    pub refused_frees: Vec<(Event, u64, u64)>,
}

impl CallLog {
    #[inline]
    pub fn event(&mut self, event: &Event, position: u64, ledger: &Ledger) {
        match (event.op, event.status) {
            (Op::Free { .. }, INVALID_VALUE) => self.refused_free(event, position),
            (_, 1..) => {}
            (Op::Alloc { kind: MemoryKind::Managed, .. }, _) => {
                let managed = ledger.totals().managed.live_bytes;
                if managed > self.most_managed {
                    (self.most_managed, self.managed_peak) = (managed, ledger.position());
                }
            }
            (Op::ContextCreate { .. }, _) => {
                let Event { device, stack, thread, context: id, .. } = *event;
                if self.contexts.iter().all(|known| known.device != device) {
                    self.contexts.push(ContextRecord { device, stack, thread, bytes: 0, id });
                }
            }
            (Op::Overhead { cause, bytes: bytes @ 1.. }, _) => {
                let context = self.contexts.iter_mut().find(|known| known.id == event.context);
                if let Some(context) = context.filter(|_| cause == OverheadCause::Context) {
                    context.bytes = context.bytes.saturating_add_signed(bytes);
                }
                let overhead = ledger.contexts().values().flat_map(|it| it.overhead.values());
                let own = overhead
                    .fold(ledger.totals().device_bytes(), |a, b| a.saturating_add_signed(*b));
                if own > self.overhead_peak.1 {
                    self.overhead_peak = (ledger.position(), own);
                }
                self.tally(Tallied::Overhead(cause), event, bytes as u64);
            }
            (Op::Prefetch { size, target, .. }, _) => {
                self.tally(Tallied::Prefetch { target }, event, size);
            }
            (Op::Advise { advice, size, target, .. }, _) => {
                self.tally(Tallied::Advice { advice, target }, event, size);
            }
            _ => {}
        }
    }

    pub(super) fn shrink(&mut self, most: usize) {
        let mut largest: Vec<_> = std::mem::take(&mut self.tallies).into_iter().collect();
        largest.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.bytes));
        self.tallies = largest.into_iter().take(most).collect();
    }

    fn tally(&mut self, what: Tallied, event: &Event, bytes: u64) {
        let Event { stack, time: first_time, .. } = *event;
        if self.tallies.len() < MOST_TALLIES || self.tallies.contains_key(&(what, stack)) {
            let first = Tally { what, stack, calls: 0, bytes: 0, first_time };
            let tally = self.tallies.entry((what, stack)).or_insert(first);
            (tally.calls, tally.bytes) = (tally.calls + 1, tally.bytes.saturating_add(bytes));
        }
    }

    fn refused_free(&mut self, event: &Event, position: u64) {
        let has_room = self.refused_frees.len() < MOST_BAD_FREES;
        let is_same = |first: &Event| {
            first.stack == event.stack && (event.stack != StackId::NONE || first.op == event.op)
        };
        match self.refused_frees.iter_mut().find(|(first, ..)| is_same(first)) {
            Some((.., count)) => *count += 1,
            None if has_room => self.refused_frees.push((*event, position, 1)),
            None => {}
        }
    }
}

impl Tallied {
    /// The name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Overhead(cause) => overhead_names(cause).0,
            Self::Prefetch { .. } => "prefetch",
            Self::Advice { .. } => "advice",
        }
    }
}

impl std::fmt::Display for Tallied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let place =
            |target| if target < 0 { "the host".to_owned() } else { format!("GPU {target}") };
        formatter.pad(&match *self {
            Self::Overhead(cause) => overhead_names(cause).1.to_owned(),
            Self::Prefetch { target } => format!("prefetch to {}", place(target)),
            Self::Advice { advice: 1, .. } => "advise read-mostly".to_owned(),
            Self::Advice { advice: 2, .. } => "withdraw read-mostly".to_owned(),
            Self::Advice { advice: 3, target } => format!("prefer {}", place(target)),
            Self::Advice { advice: 4, .. } => "withdraw preferred location".to_owned(),
            Self::Advice { advice: 5, target } => format!("advise access by {}", place(target)),
            Self::Advice { advice: 6, target } => format!("withdraw access by {}", place(target)),
            Self::Advice { advice, .. } => format!("advice {advice}"),
        })
    }
}

/// What JSON and people call it.
pub fn overhead_names(cause: OverheadCause) -> (&'static str, &'static str) {
    match cause {
        OverheadCause::Context => ("context", "CUDA context"),
        OverheadCause::Code => ("code", "loaded code"),
        OverheadCause::Launch => ("launch", "kernels' code and local memory"),
        OverheadCause::Limit => ("limit", "raised limits"),
        OverheadCause::Stream => ("stream", "streams"),
        OverheadCause::Graph => ("graph", "instantiated graphs"),
    }
}
