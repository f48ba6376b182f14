//! Tells memory that grows with the program's iterations from memory that only looks like it.
//!
//! A stack's *floor* at an instant is the least that it holds from then on. Temporaries leave the
//! floor flat; weights and caches raise it and stop; a leak keeps raising it.

use super::workload::follows_workload;
use crate::index::activity::{Activity, Level, Point, Track};
use crate::model::Sites;
use crate::model::steps::Loop;
use gpumemtrace_capture::Event;
use std::ops::Range;

/// Growth has to last for this many steps, unless the loop fails first.
pub(super) const USUAL_STEPS: u64 = 6;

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
    floor: Vec<Point>,
}

impl<'a> Rise<'a> {
    /// The rise over the stack's whole history. A leak can begin long after a warm-up, so the rise
    /// after the longest pause follows as a second candidate.
    pub fn of(track: &'a Track, activity: &Activity, is_at_failure: bool) -> Vec<Self> {
        let trusted = track.points.partition_point(|point| point.position < activity.last_gap);
        let points = &track.points[trusted..];
        if points.len() < 3 || points[points.len() - 1].low.bytes == 0 {
            return Vec::new();
        }
        let mut floor: Vec<Point> = points.to_vec();
        // At the end of a trace, the last frees may be only the clean-up.
        let mut later = if is_at_failure { track.level } else { track.latest };
        for point in floor.iter_mut().rev() {
            later = later.least(point.low);
            point.low = later;
        }
        let rises: Vec<usize> =
            (1..floor.len()).filter(|&it| floor[it].low.bytes > floor[it - 1].low.bytes).collect();
        // What it has given back before shows how much of a rise is just its usual swing.
        let swing = |of: fn(&Point) -> u64| {
            points.iter().zip(&floor).map(|(it, floor)| of(it) - of(floor)).max().unwrap_or(0)
        };
        let (byte_swing, block_swing) = (swing(|it| it.low.bytes), swing(|it| it.low.blocks));
        let pause =
            (1..rises.len()).max_by_key(|&it| floor[rises[it]].clock - floor[rises[it - 1]].clock);
        let late = pause.map(|pause| &rises[pause..]).filter(|late| late.len() >= 8);
        let candidates = [Some(&rises[..]), late].into_iter().flatten();
        let mut found: Vec<Self> =
            candidates.filter_map(|it| Self::over(track, &floor, it)).collect();
        found.retain(|rise| {
            let blocks = rise.to.low.blocks - rise.from.low.blocks;
            rise.bytes / 5 * 2 >= byte_swing
                && (rise.by_resizing || blocks >= 2 * block_swing)
                && rise.may_be_current(activity)
        });
        found
    }

    fn over(track: &'a Track, floor: &[Point], rises: &[usize]) -> Option<Self> {
        let floor = floor[rises.first()? - 1..=*rises.last()?].to_vec();
        let (from, to) = (floor[0], floor[floor.len() - 1]);
        let mut risen = floor.clone();
        risen.dedup_by_key(|point| point.low.bytes);
        let longest_gap = risen.windows(2).map(|pair| pair[1].clock - pair[0].clock).max()?;
        let (bytes, ticks, rises) =
            (to.low.bytes - from.low.bytes, to.clock - from.clock, rises.len());
        // The first pass and an unfinished last one add blocks, so the middle is judged too.
        let [early, late] = [ticks / 4, ticks - ticks / 4]
            .map(|ticks| floor[floor.partition_point(|it| it.clock <= from.clock + ticks) - 1].low);
        let by_resizing = (to.low.blocks - from.low.blocks) * 2 < rises as u64
            || (early.blocks == late.blocks && early.bytes < late.bytes);
        (rises > 1 && longest_gap <= ticks - ticks / 3).then_some(Self {
            track,
            from,
            to,
            bytes,
            rises,
            longest_gap,
            by_resizing,
            floor,
        })
    }

    /// Whether the last or the middle third of the loop's steps added much less than the others.
    fn levels_off(&self, around: &Loop) -> bool {
        let step_at = |clock| around.marker.allocations_before(clock);
        let (first, last) = (step_at(self.from.clock), step_at(self.to.clock));
        // Steps that have passed since the next rise was due count too.
        let usual_wait = ((last - first) / self.rises as f64).max(1.0);
        let overdue = step_at(u64::MAX) - step_at(self.last_rise()) - usual_wait;
        let length = last - first + overdue.max(0.0);
        let level_at = |thirds: f64| {
            let step = first + length * thirds / 3.0;
            let index = self.floor.partition_point(|point| step_at(point.clock) <= step);
            let (a, b) =
                (self.floor[index.max(1) - 1], self.floor[index.min(self.floor.len() - 1)]);
            let share = (step - step_at(a.clock)) / (step_at(b.clock) - step_at(a.clock)).max(1e-9);
            a.low.bytes as f64 + share * (b.low.bytes - a.low.bytes) as f64
        };
        let [early, middle, late] = [1.0, 2.0, 3.0].map(|it| level_at(it) - level_at(it - 1.0));
        // One early jump is a warm-up, and says nothing of the pace.
        let jumps = self.floor.windows(2).map(|pair| pair[1].low.bytes - pair[0].low.bytes);
        let early = early - jumps.max().unwrap_or(0) as f64;
        let has_plateau = middle <= early.min(late).max(0.0) / 4.0;
        has_plateau || late < middle / 2.0 || late < early * 0.4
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

    /// The latest tick at which the floor can have risen.
    fn last_rise(&self) -> u64 {
        let next = self.track.points.iter().find(|point| point.clock > self.to.clock);
        next.map_or(self.track.last_clock, |point| point.clock)
    }

    fn idle(&self, activity: &Activity) -> u64 {
        activity.clock - self.last_rise()
    }

    fn patience(&self) -> u64 {
        self.longest_gap * 5 / 2
    }

    /// A cheap test that the rise has not stopped long ago.
    fn may_be_current(&self, activity: &Activity) -> bool {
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
        if around.is_one_pass
            || self.levels_off(around)
            || (self.by_resizing && follows_workload(self.track, around, sites))
        {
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
            let place = sites.symbols().place(failure.stack);
            around.members.iter().any(|(_, track)| sites.symbols().place(track.stack()) == place)
        });
        let least_steps = match (failure, works) {
            (Some(_), _) if !self.is_held() => return false,
            (Some(_), true) if fails_inside && around.members.len() >= 6 => 2.0,
            (Some(_), true) if fails_inside => 4.0,
            (Some(_), false) if fails_inside => 7.0,
            (Some(_), true) => 12.0,
            (None, true) if self.is_held() || around.members.len() >= 6 => USUAL_STEPS as f64,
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
}
