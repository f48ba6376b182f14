//! What chosen runs of the Python module's phases took, and what they left behind.

use super::{Model, Moment, Place};
use gpumemtrace_capture::Op;
use gpumemtrace_capture::index::phases::{OpenPhases, Phase, python_key};
use gpumemtrace_capture::ledger::{Block, Ledger};
use rustc_hash::FxHashMap;

pub struct PhaseUsage {
    /// What the module got for the phase.
    pub number: u64,
    pub phase: Phase,
    /// Allocated in it and still in use at its end, less what libraries keep for themselves.
    pub left: Vec<Block>,
    /// Whether events were lost in it.
    pub has_gap: bool,
    /// Whether the trace has its end.
    pub has_end: bool,
}

impl Model {
    /// Replays from the time `since` until these phases have ended. One that the trace lacks is
    /// left out, and one that is still open ends with the trace.
    pub fn phase_usage(&self, numbers: &[u64], since: u64) -> Vec<PhaseUsage> {
        // The trace rounds times down.
        let start = since.checked_sub(1_000_000).map_or(Moment::Position(0), Moment::Time);
        let mut cursor = self.cursor(start);
        let mut awaited: FxHashMap<u64, u64> =
            numbers.iter().map(|&number| (python_key(number), number)).collect();
        let (mut open, mut begun, mut last_gap) = (OpenPhases::default(), FxHashMap::default(), 0);
        let mut found = Vec::new();
        let mut close = |phase: Phase, begun: &FxHashMap<u64, u64>, last_gap, ledger: &Ledger| {
            let (number, left) = (begun[&phase.positions.start], self.left_by(&phase, ledger));
            let has_gap = last_gap > phase.positions.start;
            found.push(PhaseUsage { number, left, has_gap, has_end: true, phase });
        };
        while !awaited.is_empty()
            && let Some((event, ledger)) = cursor.step(&mut ())
        {
            match event.op {
                Op::PhaseBegin { key, .. } => match awaited.get(&key) {
                    Some(&number) => _ = begun.insert(ledger.position(), number),
                    None => continue,
                },
                Op::PhaseEnd { key } => _ = awaited.remove(&key),
                Op::Gap { .. } => last_gap = ledger.position(),
                _ => {}
            }
            if let Some(phase) = open.event(event, ledger) {
                close(phase, &begun, last_gap, ledger);
            }
        }
        let ledger = cursor.ledger();
        open.finish(ledger).for_each(|phase| close(phase, &begun, last_gap, ledger));
        found.iter_mut().for_each(|it| it.has_end = !awaited.contains_key(&python_key(it.number)));
        found
    }

    fn left_by(&self, phase: &Phase, ledger: &Ledger) -> Vec<Block> {
        let is_new = |block: &&Block| block.is_in_use() && block.serial >= phase.positions.start;
        let new = Vec::from_iter(ledger.blocks().filter(is_new));
        if new.is_empty() {
            return Vec::new();
        }
        let (anatomy, blocks) = self.anatomy_with_blocks(new, ledger.position());
        let parts = anatomy.parts.iter().zip(blocks);
        let own = parts.filter(|(part, _)| !matches!(part.place, Place::Library(_)));
        own.flat_map(|(_, blocks)| blocks).copied().collect()
    }
}
