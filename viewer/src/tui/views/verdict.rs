//! The overview's diagnosis, in words.

use super::leaks;
use crate::tui::canvas::wrap;
use crate::tui::state::App;
use crate::tui::theme::Theme;
use crate::tui::widgets::stack;
use gpumemtrace_capture::Bytes;
use gpumemtrace_recorder::analysis::LeakKind;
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
            Some((index, failure)) => it.failure(app, index, failure.recovered),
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
        self.say(label, &site.origin.to_string(), Style::new().bold());
        let code = site.origin.line.as_ref().and_then(|frame| stack::source_line(app, frame));
        self.lines
            .extend(code.map(|code| Line::styled(format!("{:8}{code}", ""), self.theme.faint())));
        self.culprit = Some(site.clone());
    }

    fn failure(&mut self, app: &App, index: usize, recovered: bool) {
        let (verdict, plain) = (app.model().verdict(index), Style::new());
        let cause = verdict.cause.label();
        self.title = match recovered {
            true => Line::styled(
                format!("! Out of memory, then recovered: {cause}"),
                self.theme.warning(),
            ),
            false => Line::styled(format!("✗ Out of memory: {cause}"), self.theme.alarm()),
        };
        if let Some(culprit) = verdict.culprits.first() {
            self.blame(app, "Culprit", &culprit.site);
        }
        self.say("Failed", &format!("{}.", verdict.request), plain);
        self.say("Why", &verdict.reasons.join(" "), plain);
        verdict.advice.iter().for_each(|advice| self.say("Try", advice, plain));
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
            _ => Line::styled("● No fatal failure, and nothing grows", theme.good()),
        };
        if let Some(death) = death.filter(|death| !death.evidence.is_empty()) {
            self.say("Why", &death.evidence.join(" "), plain);
        }
        if let Some(leak) = leak {
            self.blame(app, "Culprit", &leak.site);
            self.say("Why", &leaks::describe(app, leak), plain);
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
        let (model, trace) = (app.model(), app.model().trace());
        let failures = app.subject.failures().count() as u64 + model.omitted_failures();
        let mut notes = Vec::new();
        if failures > u64::from(app.failure().is_some()) {
            notes.push(format!("{} did not fit; f goes to each", counted(failures, "request")));
        }
        if app.findings.as_ref().is_some_and(|findings| !findings.bad_frees.is_empty()) {
            notes.push("the driver refused some frees; Leaks lists them".to_owned());
        }
        notes.extend(trace.damage().iter().map(ToString::to_string));
        if let lost @ 1.. = model.ledger().totals().lost_events {
            notes.push(format!("the trace lacks {}", counted(lost, "lost event")));
        }
        if let dropped @ 1.. = trace.positions().start {
            notes.push(format!("the size cap dropped the first {}", counted(dropped, "event")));
        }
        notes.extend(trace.dictionary().notices.iter().cloned());
        notes.extend(app.subject.job.unreadable.iter().map(ToString::to_string));
        notes.iter().for_each(|note| self.say("Note", note, self.theme.warning()));
    }
}
