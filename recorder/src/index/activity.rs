//! The history of each stack's memory, in bounded space: the evidence for steps and leaks.
//!
//! It runs on a clock of its own, which ticks at each allocation, copy and wait. Wall time would
//! let a slow start-up or a pause outweigh the loop.

use super::slots::Slots;
use crate::trace::Trace;
use gpumemtrace_capture::ledger::{Block, Fate, Ledger, Observer};
use gpumemtrace_capture::{Event, MemoryKind, Op, StackId};

/// Fewer frees in a row are no burst.
const SHORTEST_BURST: u64 = 3;

/// A stretch of one stack's allocations. The instants are those of its first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Point {
    pub clock: u64,
    pub position: u64,
    pub time: u64,
    /// The stack's earlier allocations, and the process's earlier frees.
    pub allocations: u64,
    pub all_frees: u64,
    /// The least that the stack held just before any allocation of the stretch.
    pub low: Level,
    pub high: u64,
    pub largest_block: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Level {
    pub bytes: u64,
    pub blocks: u64,
}

impl Level {
    #[inline]
    pub fn least(self, other: Self) -> Self {
        Self { bytes: self.bytes.min(other.bytes), blocks: self.blocks.min(other.blocks) }
    }
}

/// Frees of one stack's blocks with nothing else between them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Burst {
    clock: u64,
    pub freed: Level,
    pub stack: StackId,
    pub survivors: u64,
    /// The positions at which its oldest and its newest block were allocated.
    pub oldest: u64,
    pub newest: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Track {
    pub slot: usize,
    pub kind: MemoryKind,
    pub device: u8,
    pub level: Level,
    /// The level and the instant of its latest allocation.
    pub latest: Level,
    pub last_clock: u64,
    pub last_time: u64,
    pub allocations: u64,
    pub frees: u64,
    /// The instant and the stack of its latest free.
    pub last_free: (u64, StackId),
    /// The most blocks that it has held just before a free.
    pub highest_turn: u64,
    pub points: Vec<Point>,
    /// Allocations to a point: a power of two.
    stride: u64,
    run: Burst,
    /// Only bursts that another allocation followed count, so the clean-up at exit does not.
    pub bursts: u64,
    pub blocks_in_bursts: u64,
    pub largest_burst: Burst,
}

impl Track {
    pub fn stack(&self) -> StackId {
        Slots::meaning(self.slot).0
    }

    pub fn is_tensor(&self) -> bool {
        Slots::meaning(self.slot).1
    }

    pub fn first_clock(&self) -> u64 {
        self.points.first().map_or(u64::MAX, |point| point.clock)
    }

    /// How many allocations it had made before `clock`: exact at its points, and even between.
    pub fn allocations_before(&self, clock: u64) -> f64 {
        let after = self.points.partition_point(|point| point.clock < clock);
        let Some(point) = after.checked_sub(1).map(|index| &self.points[index]) else { return 0.0 };
        let (end, count) = match self.points.get(after) {
            Some(next) => (next.clock, next.allocations),
            None => (self.last_clock + 1, self.allocations),
        };
        let share = (clock.min(end) - point.clock) as f64 / (end - point.clock) as f64;
        (point.allocations + 1) as f64 + share * (count - point.allocations - 1) as f64
    }

    /// The blocks of its latest frees, which no allocation has followed yet.
    pub fn open_burst_blocks(&self) -> u64 {
        self.run.freed.blocks
    }

    fn close_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        if run.freed.blocks >= SHORTEST_BURST {
            self.bursts += 1;
            self.blocks_in_bursts += run.freed.blocks;
            if run.freed.bytes > self.largest_burst.freed.bytes {
                self.largest_burst = run;
            }
        }
    }

    #[cold]
    fn halve_points(&mut self) {
        let merge = |pair: &[Point]| {
            let (first, last) = (pair[0], pair[pair.len() - 1]);
            let low = first.low.least(last.low);
            let largest_block = first.largest_block.max(last.largest_block);
            Point { low, high: first.high.max(last.high), largest_block, ..first }
        };
        self.points = self.points.chunks(2).map(merge).collect();
        self.stride *= 2;
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Activity {
    slots: Slots,
    /// For each slot, its place in `tracks` plus one.
    places: Vec<u32>,
    pub(crate) tracks: Vec<Track>,
    most_points: usize,
    pub(crate) clock: u64,
    pub(crate) frees: u64,
    pub(crate) time: u64,
    /// The position after the last lost events. What seems to grow before it may have been freed.
    pub(crate) last_gap: u64,
    pub(crate) peak_bytes: u64,
    /// Blocks from before this position or time were there when the history began.
    first_position: u64,
    first_time: u64,
    /// The stack of the event that is being applied.
    pub current_stack: StackId,
}

impl Activity {
    pub fn new(slots: Slots, trace: &Trace) -> Self {
        let is_snapshot = trace.dictionary().process.imported_from.is_some();
        Self {
            slots,
            places: vec![0; slots.count()],
            tracks: Vec::new(),
            most_points: ((1 << 21) / slots.count().next_power_of_two()).clamp(16, 64),
            clock: 0,
            frees: 0,
            time: 0,
            last_gap: 0,
            peak_bytes: 0,
            first_position: trace.positions().start,
            first_time: is_snapshot.into(),
            current_stack: StackId::NONE,
        }
    }

    #[inline]
    pub fn event(&mut self, event: &Event, ledger: &Ledger) {
        match event.op {
            Op::Copy { .. } | Op::Sync { .. } => self.clock += 1,
            Op::Gap { .. } => self.last_gap = ledger.position(),
            _ => {}
        }
        (self.time, self.peak_bytes) = (event.time, self.peak_bytes.max(ledger.bytes_in_use()));
    }

    #[inline]
    fn track(&mut self, block: &Block) -> &mut Track {
        let slot = self.slots.of(block);
        if self.places[slot] == 0 {
            self.add_track(slot, block);
        }
        &mut self.tracks[self.places[slot] as usize - 1]
    }

    #[cold]
    fn add_track(&mut self, slot: usize, block: &Block) {
        self.tracks.push(Track {
            slot,
            kind: block.kind,
            device: block.device,
            level: Level::default(),
            latest: Level::default(),
            last_clock: 0,
            last_time: 0,
            allocations: 0,
            frees: 0,
            last_free: (0, StackId::NONE),
            highest_turn: 0,
            points: Vec::new(),
            stride: 1,
            run: Burst::default(),
            bursts: 0,
            blocks_in_bursts: 0,
            largest_burst: Burst::default(),
        });
        self.places[slot] = self.tracks.len() as u32;
    }

    #[inline]
    fn remove(&mut self, block: &Block) -> &mut Track {
        let track = self.track(block);
        track.level.bytes = track.level.bytes.saturating_sub(block.size);
        track.level.blocks = track.level.blocks.saturating_sub(1);
        track
    }
}

/// Whether the program, and not an allocator on its behalf, decides when the block goes.
#[inline]
pub(crate) fn is_the_programs(block: &Block) -> bool {
    block.is_in_use() || block.kind == MemoryKind::Managed || block.kind.is_pinned()
}

impl Observer for Activity {
    #[inline]
    fn born(&mut self, block: &Block) {
        if !is_the_programs(block) {
            return;
        }
        let is_inherited = block.serial < self.first_position || block.born < self.first_time;
        let (clock, all_frees, most_points) = (self.clock, self.frees, self.most_points);
        self.clock += u64::from(!is_inherited);
        let track = self.track(block);
        let low = track.level;
        let high = low.bytes.saturating_add(block.size);
        track.level = Level { bytes: high, blocks: low.blocks + 1 };
        if is_inherited {
            return;
        }
        if track.run.freed.blocks > 0 {
            track.close_run();
        }
        match track.points.last_mut().filter(|_| track.allocations & (track.stride - 1) != 0) {
            Some(point) => {
                point.low = point.low.least(low);
                point.high = point.high.max(high);
                point.largest_block = point.largest_block.max(block.size);
            }
            None => {
                if track.points.len() == most_points {
                    track.halve_points();
                }
                let (position, time, allocations) = (block.serial, block.born, track.allocations);
                let largest_block = block.size;
                #[rustfmt::skip]
                track.points.push(Point {
                    clock, position, time, allocations, all_frees, low, high, largest_block,
                });
            }
        }
        (track.latest, track.last_clock, track.last_time) = (track.level, clock, block.born);
        track.allocations += 1;
    }

    #[inline]
    fn died(&mut self, block: &Block, _: Fate) {
        if !is_the_programs(block) {
            return;
        }
        self.frees += 1;
        let (clock, stack) = (self.clock, self.current_stack);
        let track = self.remove(block);
        if track.run.clock != clock {
            track.close_run();
        }
        let Burst { freed: Level { bytes, blocks }, oldest, newest, .. } = track.run;
        let freed = Level { bytes: bytes.saturating_add(block.size), blocks: blocks + 1 };
        let oldest = if blocks == 0 { block.serial } else { oldest.min(block.serial) };
        let (newest, survivors) = (newest.max(block.serial), track.level.blocks);
        track.run = Burst { clock, freed, stack, survivors, oldest, newest };
        track.last_free = (clock, stack);
        track.highest_turn = track.highest_turn.max(survivors + 1);
        track.frees += 1;
    }

    fn became_segment(&mut self, block: &Block) {
        let track = self.remove(block);
        track.points.clear();
        (track.allocations, track.stride) = (0, 1);
    }
}
