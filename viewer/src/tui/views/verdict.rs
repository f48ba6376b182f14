//! The overview's diagnosis, in words.

use super::leaks;
use crate::report::notes_of;
use crate::tui::canvas::wrap;
use crate::tui::state::App;
use crate::tui::theme::Theme;
use crate::tui::widgets::stack;
use gpumemtrace_capture::Bytes;
use gpumemtrace_recorder::analysis::{Failure, LeakKind};
use gpumemtrace_recorder::model::Site;
use gpumemtrace_recorder::trace::Ended;
use gpumemtrace_recorder::words::{counted, percent};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

pub struct Diagnosis {
    pub title: Line<'static>,
    pub lines: Vec<Line<'static>>,
    pub culprit: Option<Site>,
    theme: Theme,
    width: u16,
}

impl Diagnosis {
    pub fn new(app: &App, theme: Theme, width: u16) -> Self {
        let mut it = Self { title: Line::default(), lines: vec![], culprit: None, theme, width };
        match app.failure() {
            Some((index, failure)) => it.failure(app, index, failure),
            None => it.no_failure(app),
        }
        it.notes(app);
        it
    }

    fn say(&mut self, label: &str, text: &str, style: Style) {
        let lead = Span::styled(format!("{label:<8}"), self.theme.accent());
        self.lines.extend(wrap(lead, text, style, self.width));
    }

    fn blame(&mut self, app: &App, label: &str, site: &Site) {
        self.say(label, &site.title(), Style::new().bold());
        let code = site.origin.line.as_ref().and_then(|frame| stack::source_line(app, frame));
        self.lines
            .extend(code.map(|code| Line::styled(format!("{:8}{code}", ""), self.theme.faint())));
        self.culprit = Some(site.clone());
    }

    fn failure(&mut self, app: &App, index: usize, failure: &Failure) {
        let (verdict, plain) = (app.model().verdict(index), Style::new());
        let cause = verdict.cause.label();
        let (title, style) = match (failure.recovered, failure.was_survived()) {
            (true, _) => ("! Out of memory, then recovered", self.theme.warning()),
            (_, true) => ("✗ Out of memory, and went on", self.theme.alarm()),
            _ => ("✗ Out of memory", self.theme.alarm()),
        };
        self.title = Line::styled(format!("{title}: {cause}"), style);
        if let Some(death) = app.model().death().filter(|_| failure.was_survived()) {
            let text = format!("Much later it {}. {}", death.how, death.evidence.join(" "));
            self.say("End", &text, self.theme.alarm());
        }
        if let Some(culprit) = verdict.culprits.first() {
            self.blame(app, "Culprit", &culprit.site);
        }
        self.say("Failed", &format!("{}.", verdict.request), plain);
        self.say("Why", &verdict.reasons.join(" "), plain);
        for (index, advice) in verdict.advice.iter().enumerate() {
            self.say(if index == 0 { "Try" } else { "Or" }, advice, plain);
        }
    }

    fn no_failure(&mut self, app: &App) {
        let (model, theme, plain) = (app.model(), self.theme, Style::new());
        let leak = app.leaks.list.iter().find(|leak| leak.kind != LeakKind::Unfreed);
        let death = model.death();
        self.title = match (&death, leak.map(|leak| leak.kind)) {
            _ if model.ledger().totals().calls == 0 => "No CUDA call was recorded".into(),
            (Some(death), _) => {
                Line::styled(format!("✗ No GPU failure: it {}", death.how), theme.alarm())
            }
            (_, Some(LeakKind::Growing)) => {
                Line::styled("! No failure, but memory grows", theme.warning())
            }
            (_, Some(_)) => Line::styled("! No failure, but memory is freed late", theme.warning()),
            _ if model.ended() == Ended::Running => {
                Line::styled("● Running; nothing grows", theme.good())
            }
            _ if model.trace().end_time() == 0 => "One moment, with no history".into(),
            _ if !model.failures().is_empty() => {
                Line::styled("● No fatal failure, and nothing grows", theme.good())
            }
            _ => Line::styled("● No failure, and nothing grows", theme.good()),
        };
        if let Some(death) = death.filter(|death| !death.evidence.is_empty()) {
            self.say("Why", &death.evidence.join(" "), plain);
        }
        if let Some(leak) = leak {
            self.blame(app, "Culprit", &leak.site);
            self.say("Why", &leaks::describe(app, leak), plain);
            self.say("Try", &leak.advice(model), plain);
        }
        let peak = app.subject.whole.columns.iter().map(|it| it.in_use).max().unwrap_or(0);
        let reserved = app.subject.whole.columns.iter().map(|it| it.reserved).max().unwrap_or(0);
        let share = model.capacity(Some(app.subject.device)).map(|capacity| {
            format!(", which is {} of the card's {}", percent(reserved, capacity), Bytes(capacity))
        });
        let text = format!(
            "{} in use; {} reserved{}.",
            Bytes(peak),
            Bytes(reserved),
            share.unwrap_or_default()
        );
        self.say("Peak", &text, plain);
        let totals = model.ledger().totals();
        for (label, memory) in [("Managed", totals.managed), ("Pinned", totals.pinned)] {
            if memory.peak_bytes > 0 {
                self.say(label, &format!("{} at most.", Bytes(memory.peak_bytes)), plain);
            }
        }
    }

    /// What else to look at, and what the trace lacks.
    fn notes(&mut self, app: &App) {
        let model = app.model();
        let failures = app.subject.failures().count() as u64 + model.omitted_failures();
        let mut notes = Vec::new();
        if failures > u64::from(app.failure().is_some()) {
            notes.push(format!("{} did not fit; f goes to each.", counted(failures, "request")));
        }
        if app.findings.as_ref().is_some_and(|findings| !findings.bad_frees.is_empty()) {
            notes.push("The driver refused some frees; Leaks lists them.".to_owned());
        }
        notes.extend(notes_of(model));
        notes.extend(app.subject.job.unreadable.iter().map(ToString::to_string));
        notes.iter().for_each(|note| self.say("Note", note, self.theme.warning()));
    }
}
