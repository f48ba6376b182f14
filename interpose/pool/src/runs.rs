//! Segregated lists of free runs: best fit, splitting and merging, each in constant time.

use std::ops::Range;

use rustc_hash::FxHashMap;

/// Each length up to this many units has a list. The last list also holds all longer runs.
pub(crate) const MAX_UNITS: u64 = u128::BITS as u64;

pub(crate) struct FreeRuns<const UNIT: u64> {
    /// The starts of the runs of each length.
    lists: [Vec<u64>; MAX_UNITS as usize],
    occupied: u128,
    /// A run's end and its position in its list.
    by_start: FxHashMap<u64, (u64, usize)>,
    by_end: FxHashMap<u64, u64>,
}

impl<const UNIT: u64> Default for FreeRuns<UNIT> {
    fn default() -> Self {
        let lists = [const { Vec::new() }; MAX_UNITS as usize];
        Self { lists, occupied: 0, by_start: FxHashMap::default(), by_end: FxHashMap::default() }
    }
}

impl<const UNIT: u64> FreeRuns<UNIT> {
    fn list_of(length: u64) -> usize {
        (length / UNIT).min(MAX_UNITS) as usize - 1
    }

    /// Cuts `length`, at most [`MAX_UNITS`] units, from the shortest run that holds it.
    pub fn take(&mut self, length: u64) -> Option<u64> {
        let fitting = self.occupied & (u128::MAX << Self::list_of(length));
        let start = *self.lists.get(fitting.trailing_zeros() as usize)?.last()?;
        let end = self.remove(start)?;
        self.insert(start + length..end);
        Some(start)
    }

    /// Takes out the runs on either side of `run`, unless a wall is between, and returns the union.
    pub fn absorb_neighbours(
        &mut self,
        mut run: Range<u64>,
        is_wall: impl Fn(u64) -> bool,
    ) -> Range<u64> {
        if let Some(&start) = self.by_end.get(&run.start).filter(|_| !is_wall(run.start)) {
            self.remove(start);
            run.start = start;
        }
        if !is_wall(run.end) {
            run.end = self.remove(run.end).unwrap_or(run.end);
        }
        run
    }

    pub fn insert(&mut self, run: Range<u64>) {
        if run.is_empty() {
            return;
        }
        let list = Self::list_of(run.end - run.start);
        self.by_start.insert(run.start, (run.end, self.lists[list].len()));
        self.by_end.insert(run.end, run.start);
        self.lists[list].push(run.start);
        self.occupied |= 1 << list;
    }

    /// Takes out the run that begins at `start`, and returns its end.
    pub fn remove(&mut self, start: u64) -> Option<u64> {
        let (end, position) = self.by_start.remove(&start)?;
        self.by_end.remove(&end);
        let index = Self::list_of(end - start);
        let list = &mut self.lists[index];
        list.swap_remove(position);
        if let Some(moved) = list.get(position).and_then(|moved| self.by_start.get_mut(moved)) {
            moved.1 = position;
        } else if list.is_empty() {
            self.occupied &= !(1 << index);
        }
        Some(end)
    }

    /// Shortest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.lists.iter().flatten().map(|start| *start..self.by_start[start].0)
    }
}
