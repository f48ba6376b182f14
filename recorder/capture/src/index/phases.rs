//! The stretches and moments that a program named, through NVTX or the Python module.

use crate::ledger::Ledger;
use crate::{Dictionary, Event, NameId, OUT_OF_MEMORY, Op, ThreadId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::ops::Range;

/// Phases that are begun and never ended must not pile up.
const MAX_OPEN: usize = 256;
const MAX_KEPT: usize = 20_000;
/// More names than this that differ only in their numbers, as `step 17` does, are one phase.
const MAX_NUMBERED: usize = 8;

/// The key in the events of a phase that the Python module began, and got this number for.
pub fn python_key(number: u64) -> u64 {
    number << 2
}

/// One run of a phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: NameId,
    pub thread: ThreadId,
    pub times: Range<u64>,
    pub positions: Range<u64>,
    /// The lowest number that no other open phase of its thread had: its depth, if they nest.
    pub lane: usize,
    /// Device memory in use, by all threads.
    pub start_bytes: u64,
    pub peak_bytes: u64,
    pub end_bytes: u64,
    /// Whether memory ran out in it.
    pub failed: bool,
}

/// The phases that are open at one point of a replay.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct OpenPhases {
    open: Vec<(u64, Phase)>,
    level: u64,
    /// The highest level since the open phases were last brought up to date.
    high: u64,
}

impl OpenPhases {
    /// Takes in an event with the ledger after it, and returns the phase that it ended.
    #[inline]
    pub fn event(&mut self, event: &Event, ledger: &Ledger) -> Option<Phase> {
        // A new segment counts as in use until its first tensor shows what it is.
        if ledger.bytes_in_use() < self.level && !matches!(event.op, Op::Alloc { .. }) {
            self.high = self.high.max(self.level);
        }
        self.level = ledger.bytes_in_use();
        if event.status == OUT_OF_MEMORY {
            self.open.iter_mut().for_each(|(_, phase)| phase.failed = true);
        }
        match event.op {
            Op::PhaseBegin { name, key } => self.begin(name, key, event.thread, ledger),
            Op::PhaseEnd { key } => {
                self.catch_up(ledger);
                let index = self.open.iter().rposition(|(open, _)| *open == key)?;
                Some(self.open.remove(index).1)
            }
            _ => None,
        }
    }

    /// The thread's innermost phase. A worker, such as autograd's, takes that of another thread.
    pub fn innermost(&self, thread: ThreadId) -> Option<NameId> {
        let own = self.open.iter().rfind(|(_, phase)| phase.thread == thread);
        own.or(self.open.last()).map(|(_, phase)| phase.name)
    }

    /// Ends those that the trace leaves open.
    pub fn finish(&mut self, ledger: &Ledger) -> impl Iterator<Item = Phase> + use<> {
        self.catch_up(ledger);
        std::mem::take(&mut self.open).into_iter().map(|(_, phase)| phase)
    }

    fn begin(
        &mut self,
        name: NameId,
        key: u64,
        thread: ThreadId,
        ledger: &Ledger,
    ) -> Option<Phase> {
        self.catch_up(ledger);
        // A phase that began before the trace did has no thread, and lies around all others.
        let siblings =
            self.open.iter().filter(|(_, it)| [thread, ThreadId::NONE].contains(&it.thread));
        let mut taken = [false; MAX_OPEN + 1];
        siblings.for_each(|(_, phase)| taken[phase.lane] = true);
        let phase = Phase {
            name,
            thread,
            times: ledger.time()..ledger.time(),
            positions: ledger.position()..ledger.position(),
            lane: taken.iter().position(|taken| !taken).unwrap_or(MAX_OPEN),
            start_bytes: self.level,
            peak_bytes: self.level,
            end_bytes: self.level,
            failed: false,
        };
        self.open.push((key, phase));
        (self.open.len() > MAX_OPEN).then(|| self.open.remove(0).1)
    }

    fn catch_up(&mut self, ledger: &Ledger) {
        let high = std::mem::take(&mut self.high).max(self.level);
        for (_, phase) in &mut self.open {
            (phase.times.end, phase.positions.end) = (ledger.time(), ledger.position());
            phase.peak_bytes = phase.peak_bytes.max(high);
            phase.end_bytes = self.level;
        }
    }
}

/// All the runs of one phase.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PhaseTotals {
    pub name: String,
    pub runs: u64,
    pub nanoseconds: u64,
    pub peak_bytes: u64,
    /// What its runs left in use, less what they freed.
    pub growth_bytes: i64,
}

impl PhaseTotals {
    fn add(&mut self, other: &Self) {
        self.runs += other.runs;
        self.nanoseconds = self.nanoseconds.saturating_add(other.nanoseconds);
        self.peak_bytes = self.peak_bytes.max(other.peak_bytes);
        self.growth_bytes = self.growth_bytes.saturating_add(other.growth_bytes);
    }
}

/// A whole trace's phases and marks, in bounded space.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Phases {
    open: OpenPhases,
    runs: Vec<Phase>,
    marks: Vec<(u64, NameId)>,
    totals: FxHashMap<NameId, PhaseTotals>,
}

impl Phases {
    #[inline]
    pub(super) fn event(&mut self, event: &Event, ledger: &Ledger) {
        if let Some(phase) = self.open.event(event, ledger) {
            self.add(phase, ledger);
        } else if let Op::Mark { name } = event.op {
            if self.marks.len() >= MAX_KEPT {
                self.marks = self.marks.iter().copied().step_by(2).collect();
            }
            self.marks.push((event.time, name));
        }
    }

    pub(super) fn finish(&mut self, ledger: &Ledger) {
        self.open.finish(ledger).for_each(|phase| self.add(phase, ledger));
        self.runs.sort_by_key(|phase| phase.positions.start);
    }

    fn add(&mut self, phase: Phase, ledger: &Ledger) {
        let nanoseconds = phase.times.end - phase.times.start;
        self.totals.entry(phase.name).or_default().add(&PhaseTotals {
            name: String::new(),
            runs: 1,
            nanoseconds,
            peak_bytes: phase.peak_bytes,
            growth_bytes: phase.end_bytes.wrapping_sub(phase.start_bytes) as i64,
        });
        self.runs.push(phase);
        if self.runs.len() >= MAX_KEPT {
            self.keep_runs(MAX_KEPT / 2, ledger.peak().position);
        }
    }

    fn keep_runs(&mut self, most: usize, peak: u64) {
        self.runs.sort_by_key(|run| {
            let failed_at = run.failed.then_some(run.positions.end);
            Reverse((
                run.positions.contains(&peak),
                failed_at,
                run.times.end.saturating_sub(run.times.start),
            ))
        });
        self.runs.truncate(most);
    }

    pub(super) fn shrink(&mut self, most: usize) {
        self.keep_runs(most, u64::MAX);
        self.marks.drain(..self.marks.len().saturating_sub(most));
        super::keep_largest(&mut self.totals, most, |totals| totals.nanoseconds);
    }

    /// In order of their start. Of very many, those with the peak or a failure, and the longest.
    pub fn runs(&self) -> &[Phase] {
        &self.runs
    }

    /// Times and names. Of very many, the older ones are thinned out.
    pub fn marks(&self) -> &[(u64, NameId)] {
        &self.marks
    }

    pub fn path_at(&self, position: u64, dictionary: &Dictionary) -> Option<String> {
        let is_open = |run: &&Phase| (run.positions.start..=run.positions.end).contains(&position);
        let names = self.runs.iter().filter(is_open).filter_map(|run| dictionary.name(run.name));
        Some(names.collect::<Vec<_>>().join(" > ")).filter(|path| !path.is_empty())
    }

    /// By name, the highest peak first.
    pub fn totals(&self, dictionary: &Dictionary) -> Vec<PhaseTotals> {
        let mut families: FxHashMap<String, Vec<PhaseTotals>> = FxHashMap::default();
        for (&id, totals) in &self.totals {
            let name = dictionary.name(id).unwrap_or("[unknown]").to_owned();
            let family = families.entry(crate::without_numbers(&name)).or_default();
            family.push(PhaseTotals { name, ..totals.clone() });
        }
        let mut all = Vec::new();
        for (name, members) in families {
            if members.len() <= MAX_NUMBERED {
                all.extend(members);
                continue;
            }
            let mut family = PhaseTotals { name, ..PhaseTotals::default() };
            members.iter().for_each(|member| family.add(member));
            all.push(family);
        }
        all.sort_by(|a, b| b.peak_bytes.cmp(&a.peak_bytes).then_with(|| a.name.cmp(&b.name)));
        all
    }
}
