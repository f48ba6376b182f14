//! When each live block was used.
//!
//! Uses are kept by address, and joined to blocks only when someone asks, so an allocation costs nothing here.

use super::{Block, Ledger};
use crate::{CopyFlags, Event, MemoryKind, Op, Side, Space};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

/// Past this many, every other period is joined to the next.
const MOST_PERIODS: usize = 256;
/// Addresses are merged into their blocks once there are this many more than twice the blocks.
const SPARE_ADDRESSES: usize = 4096;
const MOST_KERNELS: usize = 1 << 16;

/// The end of a period of launches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchPeriod {
    pub position: u64,
    pub time: u64,
    /// Since the start.
    pub launches: u64,
}

/// The uses of an address or a block, as positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UseHistory {
    pub first: u64,
    pub last: u64,
    pub last_time: u64,
    /// The two uses with the most events between them.
    pub longest_pause: (u64, u64),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Uses {
    by_address: BTreeMap<u64, UseHistory>,
    /// By their start: the end of each range or handle that others can reach, and since when.
    reachable: BTreeMap<(Space, u64), (u64, u64)>,
    periods: Vec<WatchPeriod>,
    /// Anything may have been used up to this position.
    blind_until: u64,
    blind_launches: u64,
    has_every_use: bool,
    kernels: BTreeMap<u32, u64>,
}

impl UseHistory {
    fn join(self, other: Self) -> Self {
        let longest = [self.longest_pause, other.longest_pause]
            .into_iter()
            .max_by_key(|it| it.1.saturating_sub(it.0));
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            last_time: self.last_time.max(other.last_time),
            longest_pause: longest.unwrap_or_default(),
        }
    }

    /// Without what an earlier block at the address did.
    fn since(self, serial: u64) -> Option<Self> {
        let (from, to) = self.longest_pause;
        let (first, longest_pause) = (self.first.max(serial), (from.max(serial), to.max(serial)));
        (self.last > serial).then_some(Self { first, longest_pause, ..self })
    }
}

impl Uses {
    /// In order. Empty if uses were not recorded.
    pub fn periods(&self) -> &[WatchPeriod] {
        &self.periods
    }

    /// The launches by the end of the period that has `position`.
    pub fn launches_by(&self, position: u64) -> u64 {
        let index = self.periods.partition_point(|period| period.position < position);
        self.periods.get(index).or(self.periods.last()).map_or(0, |period| period.launches)
    }

    /// An estimate of the launches before `position`, from the ends of its period.
    pub fn launches_near(&self, position: u64) -> u64 {
        let index = self.periods.partition_point(|period| period.position < position);
        let before =
            index.checked_sub(1).map_or(WatchPeriod::default(), |index| self.periods[index]);
        let Some(after) = self.periods.get(index) else { return before.launches };
        let part = position.saturating_sub(before.position) as f64
            / after.position.saturating_sub(before.position).max(1) as f64;
        before
            .launches
            .saturating_add((after.launches.saturating_sub(before.launches) as f64 * part) as u64)
    }

    pub fn blind_until(&self) -> u64 {
        self.blind_until
    }

    /// The launches in periods of which some uses could not be seen.
    pub fn blind_launches(&self) -> u64 {
        self.blind_launches
    }

    /// Whether each use has an event, and not only the first of each period.
    pub fn has_every_use(&self) -> bool {
        self.has_every_use
    }

    pub fn launches_of(&self, kernel: u32) -> u64 {
        self.kernels.get(&kernel).copied().unwrap_or(0)
    }

    /// For blocks that have lost their addresses.
    pub(super) fn forget_until(&mut self, position: u64) {
        self.by_address.clear();
        self.blind_until = position;
    }

    fn end_period(&mut self, period: WatchPeriod, is_blind: bool) {
        if is_blind {
            let before = self.periods.last().map_or(0, |last| last.launches);
            self.blind_launches =
                self.blind_launches.saturating_add(period.launches.saturating_sub(before));
            self.blind_until = period.position;
        }
        if self.periods.len() >= MOST_PERIODS {
            // Those that are closest together go, so that the rest stay spread over the run.
            let least = period.launches / (MOST_PERIODS as u64 / 2);
            let mut next = 0;
            self.periods.retain(|it| {
                it.launches >= next && {
                    next = it.launches.saturating_add(least.max(1));
                    true
                }
            });
            self.periods.truncate(MOST_PERIODS - 1);
        }
        self.periods.push(period);
    }
}

impl Ledger {
    pub fn uses(&self) -> &Uses {
        &self.uses
    }

    /// Where kernels find a block. Virtual memory can be in several places, and an array in none.
    pub fn addresses_of(&self, block: &Block) -> Vec<Range<u64>> {
        match block.kind {
            MemoryKind::Array => Vec::new(),
            MemoryKind::Physical => {
                let own = self.mappings.values().filter(|mapping| mapping.serial == block.serial);
                own.map(|mapping| mapping.address..mapping.address.saturating_add(mapping.size))
                    .collect()
            }
            _ => std::iter::once(block.address..block.end()).collect(),
        }
    }

    /// `None` if no use of it was seen.
    pub fn uses_of(&self, block: &Block) -> Option<UseHistory> {
        let all = self
            .addresses_of(block)
            .into_iter()
            .flat_map(|range| self.uses.by_address.range(range));
        all.filter_map(|(_, history)| history.since(block.serial)).reduce(UseHistory::join)
    }

    /// Whether it can be used without the trace showing it.
    pub fn is_reachable(&self, block: &Block) -> bool {
        let (all, ranges) = (&self.uses.reachable, self.addresses_of(block));
        let handle =
            all.get(&(Space::Handle, block.address)).filter(|_| block.kind == MemoryKind::Physical);
        let is_later = |&(_, since): &(u64, u64)| since > block.serial;
        ranges.is_empty()
            || handle.is_some_and(is_later)
            || ranges.into_iter().any(|Range { start, end }| {
                let [first, last] = [0, end].map(|address| (Space::Linear, address));
                let before_end = all.range(first..last).rev().map(|(_, entry)| entry);
                before_end.take_while(|entry| entry.0 > start).any(is_later)
            })
    }

    #[inline]
    pub(super) fn follow_uses(&mut self, event: &Event) {
        let (position, time) = (self.position, self.time);
        match event.op {
            Op::Use { address } => self.note_use(address),
            Op::Copy { source, destination, from, to, flags, .. }
                if !self.uses.periods.is_empty() && !flags.contains(CopyFlags::CAPTURED) =>
            {
                let ends = [(source, from), (destination, to)].into_iter();
                ends.filter(|end| matches!(end.0, Side::Device | Side::Unknown))
                    .for_each(|end| self.note_use(end.1));
            }
            Op::Reachable { space, address, size } => self.note_reachable(space, address, size),
            Op::Export { address, .. } => {
                let size = self.block(Space::Linear, address).map_or(1, |block| block.size);
                self.note_reachable(Space::Linear, address, size);
            }
            Op::Watched { is_blind, has_every_use, launches } => {
                self.uses.has_every_use = has_every_use;
                self.uses.end_period(WatchPeriod { position, time, launches }, is_blind);
            }
            Op::KernelCount { kernel, launches } if (kernel as usize) < MOST_KERNELS => {
                self.uses.kernels.insert(kernel, launches);
            }
            Op::Gap { .. } => self.uses.blind_until = position,
            _ => {}
        }
    }

    fn note_use(&mut self, address: u64) {
        let (position, last_time) = (self.position, self.time);
        let new = |from| UseHistory {
            first: position,
            last: position,
            last_time,
            longest_pause: (from, position),
        };
        let entry = self.uses.by_address.entry(address);
        entry.and_modify(|known| *known = known.join(new(known.last))).or_insert(new(position));
        self.prune_uses();
    }

    fn note_reachable(&mut self, space: Space, address: u64, size: u64) {
        self.uses
            .reachable
            .insert((space, address), (address.saturating_add(size.max(1)), self.position));
        self.prune_uses();
    }

    /// Leaves one entry of each kind for each live block.
    fn prune_uses(&mut self) {
        if self.uses.by_address.len().max(self.uses.reachable.len())
            < 2 * self.blocks().len() + SPARE_ADDRESSES
        {
            return;
        }
        let (mut by_address, mut reachable) = (BTreeMap::new(), BTreeMap::new());
        for block in self.blocks().filter(|block| block.is_in_use()) {
            let Some(range) = self.addresses_of(block).into_iter().next() else { continue };
            by_address.extend(self.uses_of(block).map(|history| (range.start, history)));
            if self.is_reachable(block) {
                reachable.insert((Space::Linear, range.start), (range.end, self.position));
            }
        }
        (self.uses.by_address, self.uses.reachable) = (by_address, reachable);
    }
}
