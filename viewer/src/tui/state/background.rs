//! Starts the work that the screen needs next, and takes in what has finished.

use super::subject::RESOLUTION;
use super::travel::FEWEST_EVENTS;
use super::{App, Findings, Matches, Subject, Task, ViewRequest};
use crate::tui::command::View;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

impl App {
    /// Whether the screen will change without input.
    pub fn is_busy(&self) -> bool {
        self.playing.is_some() || self.finding.is_some() || self.is_working()
    }

    /// Whether something that the user waits for is under way.
    pub fn is_working(&self) -> bool {
        (self.switching.is_some() || self.unfolding.is_some() || self.explaining.is_open())
            || (self.detail.is_open() || self.matches.is_open() || self.block_end.is_open())
    }

    /// Lets time pass. Returns whether the screen must be drawn again.
    pub fn tick(&mut self, elapsed: Duration) -> bool {
        let mut changed = self.playing.is_some();
        self.play(elapsed);
        if let Some((subject, window)) = Task::finish(&mut self.switching, Duration::ZERO) {
            let length = |range: Range<u64>| (range.end - range.start).max(1);
            let zoom = length(self.subject.range()) / length(self.window());
            self.install(subject);
            self.centre(window.unwrap_or(length(self.subject.range()) / zoom).max(FEWEST_EVENTS));
            changed = true;
        }
        changed |= self.follow();
        if let Some(findings) = Task::finish(&mut self.finding, Duration::ZERO) {
            (self.findings, changed) = (Some(findings), true);
        }
        if Task::finish(&mut self.unfolding, Duration::ZERO).is_some() {
            (self.shape.unfolded, changed) = (true, true);
        }
        if changed {
            self.inquire();
        }
        changed
            | self.detail.poll()
            | self.matches.poll()
            | self.block_end.poll()
            | self.explaining.poll()
    }

    /// Reads a running job again, for at most a quarter of the time.
    fn follow(&mut self) -> bool {
        if !self.is_following() || self.switching.is_some() {
            return false;
        }
        if self.reading.is_none() && self.finding.is_none() && Instant::now() >= self.read_at {
            self.reading = Some(self.source.open(Duration::ZERO, Some(&self.subject)));
            self.read_at = Instant::now();
        }
        let Some(outcome) = Task::finish(&mut self.reading, Duration::ZERO) else { return false };
        self.read_at = Instant::now() + ViewRequest::PAUSE.max(3 * self.read_at.elapsed());
        let Ok(subject) = outcome else {
            self.notice = Some("The trace cannot be read now; this is how it last stood.");
            return true;
        };
        let was_at_end = self.is_at_end();
        self.install(subject);
        if was_at_end {
            let fatal = self.subject.fatal_failure().filter(|_| !self.is_following());
            self.seek(fatal.map_or(u64::MAX, |(_, failure)| failure.position + 1));
        }
        true
    }

    pub fn is_following(&self) -> bool {
        self.source.follow && self.subject.is_running()
    }

    /// Changes the subject, and keeps the cursor at the same moment.
    fn install(&mut self, subject: Subject) {
        let old = std::mem::replace(&mut self.subject, Arc::new(subject));
        let (before, now) = (old.model(), self.subject.model());
        let is_same_process = before.trace().path() == now.trace().path();
        let wall_clock =
            before.process().started_unix_ns.saturating_add(self.present.snapshot.time);
        let time = wall_clock.checked_sub(now.process().started_unix_ns);
        if !is_same_process || old.device != self.subject.device {
            self.marks.clear();
            self.projected = None;
            self.selected_address = None;
        }
        if !is_same_process || old.has_time_axis() != self.subject.has_time_axis() {
            self.zoomed = None;
        }
        if is_same_process {
            self.seek(self.present.position());
        } else {
            self.findings = None;
            let overlaps = |time: &u64| self.subject.range().contains(time);
            match time.filter(|_| self.subject.has_time_axis()).filter(overlaps) {
                Some(time) => self.seek_on_axis(time),
                None => self.seek(self.opening()),
            }
        }

        (self.detail, self.matches, self.block_end, self.explaining) = Default::default();
        self.start_finding();
    }

    pub(super) fn start_finding(&mut self) {
        let subject = self.subject.clone();
        let earlier = self.findings.as_ref().map(|it| it.steps.clone()).unwrap_or_default();
        self.finding = Some(Task::spawn(move |_| Some(Findings::of(&subject, &earlier))));
    }

    /// `window` is the length of the stretch to show afterwards, if the zoom is not to stay.
    pub(super) fn switch(
        &mut self,
        process: usize,
        device: u8,
        by_events: bool,
        window: Option<u64>,
    ) {
        let (job, found) = (self.subject.job.clone(), self.subject.found.clone());
        self.reading = None;
        self.switching = Some(Task::spawn(move |progress| {
            Some((Subject::new(job, found, process, device, by_events, progress)?, window))
        }));
    }

    pub(super) fn switch_axis(&mut self, window: Option<u64>) {
        let Subject { process, device, by_events, .. } = *self.subject;
        if by_events || self.subject.has_time_axis() {
            self.switch(process, device, !by_events, window);
        } else {
            self.notice = Some("This trace has no times, so its axis counts events.");
        }
    }

    /// Naming a library's frames means reading it, which can take seconds.
    pub(super) fn toggle_frames(&mut self) {
        if std::mem::take(&mut self.shape.unfolded) || self.unfolding.take().is_some() {
            return;
        }
        let subject = self.subject.clone();
        let stacks: Vec<_> = self.present.blocks().map(|block| block.stack).collect();
        self.unfolding = Some(Task::spawn(move |_| {
            stacks.into_iter().for_each(|stack| drop(subject.model().symbols().stack(stack)));
            Some(())
        }));
    }

    /// Starts to replay the stretch that is zoomed in on.
    pub(super) fn begin_detail(&mut self) {
        let subject = self.subject.clone();
        self.detail.begin(self.zoomed.clone(), move |window, progress| {
            let (span, device) = (subject.span(window), subject.only_device());
            subject.model().timeline_of(span, RESOLUTION, device, progress)
        });
    }

    /// Asks what the present view needs to know.
    pub(super) fn inquire(&mut self) {
        let subject = self.subject.clone();
        let is_new = |index: &usize| !subject.diagnosis.of_focus().explanations.contains_key(index);
        let failure = self.failure().map(|(index, _)| index).filter(is_new);
        self.explaining.ask(failure, move |index, _| {
            Some(subject.diagnosis.of_focus().explain(subject.model(), index))
        });

        self.begin_detail();
        self.detail.await_briefly();

        let (subject, position) = (self.subject.clone(), self.present.position());
        if self.matches.answer().is_some_and(|matches| !matches.good_for.contains(&position)) {
            self.matches = Default::default();
        }
        let is_searching = self.view == View::Events && !self.filter.is_empty();
        self.matches.ask(is_searching.then(|| self.filter.clone()), move |filter, progress| {
            Matches::find(&subject, &filter, position, progress)
        });

        let subject = self.subject.clone();
        let is_wanted = self.view == View::Map && self.playing.is_none();
        let block = is_wanted.then(|| self.selected_block().map(|block| block.serial)).flatten();
        self.block_end
            .ask(block, move |serial, progress| subject.model().end_of(serial, position, progress));
    }
}
