//! Tells when the memory in use has clearly grown, from its floor in one stretch after another.

use std::time::{Duration, Instant};

const FEWEST_ALLOCATIONS: u64 = 32;
/// A stretch lasts for this part of the run so far, or for this long.
const PART_OF_RUN: u64 = 16;
const LONGEST_STRETCH: Duration = Duration::from_secs(60);
/// A floor this many percent above the last is a rise. The first may be an optimizer's state, so
/// growth is measured from the second.
const RISE_PERCENT: u64 = 1;
const RISES: usize = 3;
const GROWTH_PERCENT: u64 = 5;
const FURTHER_GROWTH_PERCENT: u64 = 25;

/// The counts since the process began.
#[derive(Clone, Copy, Default)]
pub struct AllocationCounts {
    pub allocations: u64,
    pub frees: u64,
    pub stacks: u64,
    pub peak: u64,
}

pub struct GrowthWatch {
    stretch_began: (AllocationCounts, Instant),
    /// The floors that memory has never gone back under, lowest first.
    floors: Vec<u64>,
    has_settled: bool,
    grown_floor: u64,
    last: AllocationCounts,
    /// The peak when the program last did something new, or was last found to have grown.
    settled_peak: u64,
}

impl Default for GrowthWatch {
    fn default() -> Self {
        Self {
            stretch_began: (AllocationCounts::default(), Instant::now()),
            floors: Vec::new(),
            has_settled: false,
            grown_floor: 0,
            last: AllocationCounts::default(),
            settled_peak: 0,
        }
    }
}

impl GrowthWatch {
    /// Whether it is on its way to having grown, and still has what it gained.
    pub fn is_rising(&self, in_use: i64) -> bool {
        self.floors.len() >= RISES && self.floors.last().is_some_and(|&last| in_use >= last as i64)
    }

    /// `take_floor` gives the least in use since it was last called.
    pub fn has_grown(&mut self, now: AllocationCounts, take_floor: impl FnOnce() -> u64) -> bool {
        let has_grown = self.has_risen(now, take_floor) | self.has_soared(now);
        if has_grown {
            self.floors.drain(..self.floors.len().saturating_sub(1));
            self.grown_floor = self.floors.last().copied().unwrap_or(0);
            self.settled_peak = now.peak;
        }
        has_grown
    }

    /// A fast leak can fill the card within one stretch. It shows as a peak that grows by half while
    /// the program only repeats itself.
    fn has_soared(&mut self, now: AllocationCounts) -> bool {
        let last = std::mem::replace(&mut self.last, now);
        if now.stacks > last.stacks || !self.has_settled || !frees_enough(last, now) {
            self.settled_peak = now.peak;
        }
        now.peak / 3 * 2 > self.settled_peak
    }

    /// Ends the stretch if it is long enough, and compares its floor with the earlier ones.
    fn has_risen(&mut self, now: AllocationCounts, take_floor: impl FnOnce() -> u64) -> bool {
        let (before, began) = self.stretch_began;
        let allocations = now.allocations.saturating_sub(before.allocations);
        // A forward pass has a stack for most of its allocations, so no stretch lies within one.
        let is_over = allocations >= now.stacks.max(FEWEST_ALLOCATIONS)
            && (allocations >= now.allocations / PART_OF_RUN || began.elapsed() >= LONGEST_STRETCH);
        if !is_over {
            return false;
        }
        self.stretch_began = (now, Instant::now());
        let floor = take_floor();
        // While the program still does new things, it is warming up.
        if now.stacks.saturating_sub(before.stacks) * 8 > allocations {
            self.floors.clear();
            return false;
        } else if !frees_enough(before, now) {
            return false;
        }
        self.has_settled = true;
        let exceeds = |lower: u64, percent| floor > lower + lower / 100 * percent;
        self.floors.retain(|&earlier| earlier <= floor);
        if self.floors.last().is_none_or(|&last| exceeds(last, RISE_PERCENT)) {
            self.floors.push(floor);
        }
        self.floors.len() > RISES
            && exceeds(self.floors[1], GROWTH_PERCENT)
            && exceeds(self.grown_floor, FURTHER_GROWTH_PERCENT)
    }
}

/// Allocating without freeing is how a model is loaded.
fn frees_enough(before: AllocationCounts, now: AllocationCounts) -> bool {
    now.frees.saturating_sub(before.frees) * 8 >= now.allocations.saturating_sub(before.allocations)
}
