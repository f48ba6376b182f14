//! Moving through time: the cursor, the visible stretch, playing and marks.

use super::{App, Mark, Present};
use crate::tui::command::Way;
use gpumemtrace_model::Moment;
use std::ops::Range;
use std::time::Duration;

/// Each with how long it takes to play the visible stretch.
pub const SPEEDS: [(&str, u64); 6] = [
    ("1/4×", 80_000),
    ("1/2×", 40_000),
    ("1×", 20_000),
    ("2×", 10_000),
    ("4×", 5000),
    ("8×", 2500),
];
pub const NORMAL_SPEED: usize = 2;
pub const FEWEST_EVENTS: u64 = 8;
/// Times are recorded to the microsecond.
const SHORTEST_TIME: u64 = 16_000;

impl App {
    /// The stretch of the axis that charts show.
    pub fn window(&self) -> Range<u64> {
        self.zoomed.clone().unwrap_or_else(|| self.subject.range())
    }

    pub fn is_at_end(&self) -> bool {
        self.present.position() >= self.model().ledger().position()
    }

    pub(super) fn seek(&mut self, position: u64) {
        self.present = Present::at(&self.subject, Moment::Position(position));
        self.place(self.subject.coordinate(self.present.position(), self.present.snapshot.time));
    }

    pub(super) fn seek_on_axis(&mut self, at: u64) {
        let moment = match self.subject.has_time_axis() {
            true => Moment::Time(at),
            false => Moment::Position(at.saturating_add(1)),
        };
        self.seek_at(moment, at);
    }

    /// Where the moment's place is known, the chart around it is replayed during the seek.
    fn seek_at(&mut self, moment: Moment, at: u64) {
        self.place(at);
        self.begin_detail();
        self.present = Present::at(&self.subject, moment);
    }

    /// Puts the cursor on the axis, and scrolls to keep it in sight.
    fn place(&mut self, at: u64) {
        let whole = self.subject.range();
        self.at = at.min(whole.end.saturating_sub(1)).max(whole.start);
        if let Some(window) = self.zoomed.clone().filter(|window| !window.contains(&self.at)) {
            self.centre(window.end - window.start);
        }
    }

    /// Shows a stretch of this length around the cursor.
    pub(super) fn centre(&mut self, length: u64) {
        let whole = self.subject.range();
        self.zoomed = (length < whole.end - whole.start).then(|| {
            let start = self.at.saturating_sub(length / 2).clamp(whole.start, whole.end - length);
            start..start + length
        });
    }

    pub(super) fn zoom(&mut self, way: Way) {
        let length = self.window().end - self.window().start;
        let least = if self.subject.has_time_axis() { SHORTEST_TIME } else { FEWEST_EVENTS };
        match way {
            Way::Back => self.centre(length.saturating_mul(2)),
            Way::Forward if length > least => self.centre((length / 2).max(least)),
            // Several events can share a microsecond, so only their own axis parts them.
            Way::Forward if self.subject.has_time_axis() => {
                self.switch_axis(Some(4 * FEWEST_EVENTS));
            }
            Way::Forward => self.notice = Some("Each step of the chart is one event."),
        }
    }

    pub(super) fn move_by(&mut self, by: i64, columns: usize) {
        let (whole, window) = (self.subject.range(), self.window());
        let length = i128::from((window.end - window.start).max(1));
        let columns = (columns as i128).clamp(1, length);
        let column = i128::from(self.at.saturating_sub(window.start)) * columns / length;
        let edge = |column: i128| {
            let at = i128::from(window.start) + (column * length + columns - 1).div_euclid(columns);
            at.clamp(whole.start.into(), whole.end.into()) as u64
        };
        let column = column + i128::from(by);
        match edge(column)..edge(column + 1) {
            stretch if !stretch.is_empty() => self.visit(stretch),
            _ => self.seek(if by < 0 { 0 } else { u64::MAX }),
        }
    }

    /// Goes to the moment that a chart's column shows, so that the figures match the picture.
    pub(super) fn visit(&mut self, stretch: Range<u64>) {
        let detail = self.detail.answer().filter(|it| it.span.range().contains(&stretch.start));
        let chart = detail.unwrap_or(&self.subject.whole).resampled(stretch.clone(), 1);
        let (position, time) = (chart.columns[0].position, chart.columns[0].time);
        match self.subject.coordinate(position, time) {
            at if stretch.contains(&at) => self.seek_at(Moment::Position(position), at),
            _ => self.seek_on_axis(stretch.start),
        }
    }

    pub(super) fn step_iteration(&mut self, way: Way) {
        let Some(findings) = &self.findings else {
            return self.notice = Some("Still looking for the steps.");
        };
        let starts = findings.steps.iter().map(|&(position, _)| position + 1);
        match next(starts, self.present.position(), way) {
            Some(position) => self.seek(position),
            None if findings.steps.is_empty() => self.notice = Some("This run has no main loop."),
            None => self.notice = Some("No further step that way."),
        }
    }

    pub(super) fn step_failure(&mut self, way: Way) {
        let mut all = self.subject.failures().map(|(_, failure)| failure.position + 1);
        let found = next(all.clone(), self.present.position(), way);
        match found.or_else(|| if way == Way::Forward { all.next() } else { all.next_back() }) {
            Some(position) => {
                drop(all);
                self.seek(position);
            }
            None => self.notice = Some("No allocation failed on this GPU."),
        }
    }

    pub(super) fn toggle_play(&mut self) {
        if self.playing.take().is_none() {
            if self.is_at_end() || self.at_failure().is_some_and(|(_, it)| !it.recovered) {
                self.seek(0);
            }
            self.playing = Some(0.0);
        }
    }

    pub(super) fn play(&mut self, elapsed: Duration) {
        let Some(owed) = self.playing else { return };
        let length = (self.window().end - self.window().start) as f64;
        let owed = owed + length * elapsed.as_secs_f64() * 1e3 / SPEEDS[self.speed].1 as f64;
        let to = self.at.saturating_add(owed as u64);
        let fatal = self.subject.fatal_failure().map(|(_, it)| (it.position + 1, it.event.time));
        let reached = fatal.filter(|&(position, time)| {
            position > self.present.position() && self.subject.coordinate(position, time) <= to
        });
        match reached {
            Some((position, _)) => self.seek(position),
            None => self.seek_on_axis(to),
        }
        self.playing = (reached.is_none() && !self.is_at_end()).then_some(owed.fract());
    }

    /// Sets the first mark, then the second, then clears both.
    pub(super) fn mark(&mut self) {
        if self.marks.len() == 2 {
            self.marks.clear();
            return self.notice = Some("Marks cleared.");
        }
        let (position, time) = (self.present.position(), self.present.snapshot.time);
        self.marks.push(Mark { position, time, sites: self.sites().to_vec() });
        self.notice = Some(match self.marks.len() {
            1 => "Marked A. Move on, and Diff shows what has changed since.",
            _ => "Marked B. Diff now compares A with B; m clears both.",
        });
    }
}

fn next(mut sorted: impl DoubleEndedIterator<Item = u64>, from: u64, way: Way) -> Option<u64> {
    match way {
        Way::Forward => sorted.find(|&position| position > from),
        Way::Back => sorted.rfind(|&position| position < from),
    }
}
