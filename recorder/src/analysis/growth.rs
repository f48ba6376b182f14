//! Tells memory that grows with the program's iterations from memory that only looks like it.
//!
//! A stack's *floor* at an instant is the least that it holds from then on. Temporaries leave the
//! floor flat; weights and caches raise it and stop; a leak keeps raising it.

use super::activity::{Activity, Level, Point, Track};
use super::steps::Loop;
use crate::model::Sites;
use gpumemtrace_capture::Event;
use std::ops::Range;

/// A steady rise of one stack's floor.
pub(super) struct Rise<'a> {
    pub track: &'a Track,
    /// The point before the first rise, and that of the last.
    pub from: Point,
    pub to: Point,
    pub bytes: u64,
    rises: usize,
    /// The longest wait for a rise, in ticks.
    longest_gap: u64,
    /// It keeps as many blocks, and they get larger.
    by_resizing: bool,
}

impl<'a> Rise<'a> {
    pub fn of(track: &'a Track, activity: &Activity) -> Option<Self> {
        let trusted = track.points.partition_point(|point| point.position < activity.last_gap);
        let points = &track.points[trusted..];
        if points.len() < 3 || points[points.len() - 1].low.bytes == 0 {
            return None;
        }
        let mut floor: Vec<Point> = points.to_vec();
        for index in (1..floor.len()).rev() {
            let (later, low) = (floor[index].low, &mut floor[index - 1].low);
            *low =
                Level { bytes: low.bytes.min(later.bytes), blocks: low.blocks.min(later.blocks) };
        }
        let rises: Vec<usize> =
            (1..floor.len()).filter(|&it| floor[it].low.bytes > floor[it - 1].low.bytes).collect();
        // What it has given back before shows how much of a rise is just its usual swing.
        let swing =
            points.iter().zip(&floor).map(|(it, floor)| it.low.bytes - floor.low.bytes).max()?;
        // A leak can begin long after a warm-up, so the rises after the longest pause count alone too.
        let gap = |pair: &[usize]| floor[pair[1]].clock - floor[pair[0]].clock;
        let pause = rises.windows(2).enumerate().max_by_key(|(_, pair)| gap(pair))?.0;
        let late = Some(&rises[pause + 1..]).filter(|late| late.len() >= 8);
        Self::steady(track, &floor, &rises, swing)
            .or_else(|| Self::steady(track, &floor, late?, swing))
    }

    fn steady(track: &'a Track, floor: &[Point], rises: &[usize], swing: u64) -> Option<Self> {
        let floor = &floor[rises.first()? - 1..=*rises.last()?];
        let (from, to) = (floor[0], floor[floor.len() - 1]);
        let ticks = to.clock - from.clock;
        let level_at = |thirds: u64| {
            let clock = from.clock + ticks / 3 * thirds + ticks % 3 * thirds / 3;
            let index = floor.partition_point(|it| it.clock <= clock).clamp(1, floor.len() - 1);
            let (a, b) = (floor[index - 1], floor[index]);
            let share = (clock - a.clock) as f64 / (b.clock - a.clock) as f64;
            a.low.bytes as f64 + share * (b.low.bytes - a.low.bytes) as f64
        };
        let [first, second, third] = [1, 2, 3].map(|it| level_at(it) - level_at(it - 1));
        let jumps = floor.windows(2).map(|pair| pair[1].low.bytes - pair[0].low.bytes);
        let mut risen = floor.to_vec();
        risen.dedup_by_key(|point| point.low.bytes);
        let longest_gap = risen.windows(2).map(|pair| pair[1].clock - pair[0].clock).max()?;
        let levels_off = third < second / 2.0 || third < (first - jumps.max()? as f64) / 3.0;
        let bytes = to.low.bytes - from.low.bytes;
        let is_steady = !levels_off && second > 0.0 && longest_gap <= ticks - ticks / 3;
        let by_resizing = (to.low.blocks - from.low.blocks) * 2 < rises.len() as u64;
        (is_steady && bytes / 5 * 2 >= swing).then_some(Self {
            track,
            from,
            to,
            bytes,
            rises: rises.len(),
            longest_gap,
            by_resizing,
        })
    }

    pub fn span(&self) -> Range<u64> {
        self.from.clock..self.to.clock
    }

    fn is_held(&self) -> bool {
        self.track.level.bytes >= self.to.low.bytes / 2
    }

    /// What it holds, or held last if the program has cleaned up.
    pub fn level(&self) -> Level {
        if self.is_held() { self.track.level } else { self.track.latest }
    }

    /// Ticks since the floor last rose.
    fn idle(&self, activity: &Activity) -> u64 {
        let next = self.track.points.iter().find(|point| point.clock > self.to.clock);
        activity.clock - next.map_or(self.track.last_clock, |point| point.clock)
    }

    fn patience(&self) -> u64 {
        self.longest_gap * 5 / 2
    }

    /// A cheap test that the rise has not stopped long ago.
    pub fn may_be_current(&self, activity: &Activity) -> bool {
        self.idle(activity) <= self.patience().max((self.to.clock - self.from.clock) / 3)
    }

    /// Whether this rise is a leak, at a failure or else at the end of the trace.
    pub fn is_leak(
        &self,
        around: &Loop,
        activity: &Activity,
        sites: &Sites,
        failure: Option<&Event>,
    ) -> bool {
        if around.is_one_pass || (self.by_resizing && self.follows_workload(around, sites)) {
            return false;
        }
        if self.idle(activity) > self.patience().max(around.step_ticks() * 5 / 2) {
            // It has stopped. That is levelling off, unless its whole loop stopped with it.
            let end = self.track.last_clock.min(self.to.clock + self.patience()) + self.patience();
            if !self.is_held() || around.members.iter().any(|(_, it)| it.last_clock > end) {
                return false;
            }
        }
        // A loop that only allocates is how programs set up, so it takes more to convict.
        let steps = around.steps * (self.to.clock - self.from.clock) as f64
            / (around.span.end - around.span.start) as f64;
        let works = (self.to.all_frees - self.from.all_frees) as f64 >= steps * 0.8;
        let fails_inside = failure.is_some_and(|failure| {
            around.members.iter().any(|(_, track)| track.stack() == failure.stack)
        });
        let least_steps = match (failure, works) {
            (Some(_), _) if !self.is_held() => return false,
            (Some(_), true) if fails_inside && around.members.len() >= 6 => 2.0,
            (Some(_), true) if fails_inside => 4.0,
            (Some(_), false) if fails_inside => 7.0,
            (Some(_), true) => 12.0,
            (None, true) if self.is_held() || around.members.len() >= 6 => 6.0,
            (None, true) => 12.0,
            (None, false) if self.track.frees == 0 && self.ran_to_the_end(activity) => 24.0,
            (_, false) => return false,
        };
        steps + 0.25 >= least_steps && (!self.by_resizing || self.rises >= 7)
    }

    /// Kernels are not recorded, so only time shows that a program worked on after its set-up.
    fn ran_to_the_end(&self, activity: &Activity) -> bool {
        const EXIT_NANOSECONDS: u64 = 50_000_000;
        let lasted = self.track.last_time.saturating_sub(self.from.time);
        self.idle(activity) <= self.patience()
            && activity.time.saturating_sub(self.track.last_time) <= lasted.max(EXIT_NANOSECONDS)
    }

    /// Blocks that get larger are no leak if the work does too: longer sequences, larger batches.
    fn follows_workload(&self, around: &Loop, sites: &Sites) -> bool {
        let temporary_grows = |track: &Track| {
            let inside = track.points.iter().filter(|point| around.span.contains(&point.clock));
            let points: Vec<&Point> = inside.collect();
            let largest = |points: &[&Point]| points.iter().map(|it| it.largest_block).max();
            let (early, late) = points.split_at(points.len() / 2);
            let (early_size, late_size) = (largest(early).unwrap_or(0), largest(late).unwrap_or(0));
            late.iter().any(|point| point.low.bytes == 0)
                && early_size > 0
                && late_size > early_size.saturating_add(early_size / 5)
        };
        let decodes = sites.symbols().python_stack(self.track.stack()).iter().any(|frame| {
            frame.function.as_deref() == Some("generate")
                || frame.file_name() == Some("cache_utils.py")
        });
        decodes || around.members.iter().any(|(_, track)| temporary_grows(track))
    }
}
