//! The report as text: the diagnosis first, then the evidence, then what is not known.

use super::{Report, job, memory};
use crate::text::{Page, Tone};
use gpumemtrace_capture::{Bytes, Direction};
use gpumemtrace_recorder::model::Model;
use gpumemtrace_recorder::trace::Ended;
use gpumemtrace_recorder::words::{count, counted, duration};

const MOST_NOTES: usize = 12;

impl Report<'_> {
    pub fn text(&self, colour: bool) -> String {
        let mut page = Page::new(colour);
        let model = &self.job.processes[self.job.focus()];
        self.diagnosis(&mut page, model);
        memory::peak(&mut page, model, &self.within(model));
        memory::cards(&mut page, model);
        memory::apart(&mut page, model);
        super::phases::text(&mut page, model);
        self.unfreed(&mut page, model);
        self.transfers_in_brief(&mut page, model);
        job::gpus(&mut page, self.job);
        totals(&mut page, model);
        super::pool::section(&mut page, model);
        self.notes(&mut page);
        page.into_text()
    }

    fn notes(&self, page: &mut Page) {
        let mut notes: Vec<(String, Vec<&Model>)> = Vec::new();
        for model in &self.job.processes {
            for note in notes_of(model) {
                match notes.iter_mut().find(|(known, _)| *known == note) {
                    Some((_, models)) => models.push(model),
                    None => notes.push((note, vec![model])),
                }
            }
        }
        let attributed = notes.into_iter().map(|(note, models)| match models[..] {
            _ if self.job.processes.len() == 1 => note,
            [one] => format!("{}: {note}", one.name()),
            _ => format!("{}: {note}", counted(models.len() as u64, "process")),
        });
        let unreadable = self.job.unreadable.iter().map(|error| format!("Left out: {error}"));
        let mut notes: Vec<String> = unreadable.chain(attributed).collect();
        if notes.len() > MOST_NOTES {
            let more = notes.split_off(MOST_NOTES - 1).len();
            notes.push(format!("{more} more notes are in the report with --json."));
        }
        if self.suppressed > 0 {
            notes.push(format!("{} suppressed.", counted(self.suppressed as u64, "finding")));
        }
        if !notes.is_empty() {
            page.section(Tone::Heading, "Notes");
            notes.iter().for_each(|note| page.paragraph(Tone::Plain, "  - ", note));
        }
    }
}

pub fn notes_of(model: &Model) -> Vec<String> {
    let (trace, dictionary) = (model.trace(), model.trace().dictionary());
    let mut notes: Vec<String> =
        trace.damage().iter().map(|damage| format!("The trace is incomplete: {damage}.")).collect();
    if let lost @ 1.. = model.ledger().totals().lost_events {
        notes.push(format!(
            "{} lost: sizes may be too high or too low, and a lost free is never called a leak.",
            counted(lost, "event")
        ));
    }
    if let dropped @ 1.. = trace.positions().start {
        notes.push(format!(
            "The size cap dropped the first {}. Totals, the peak and live blocks cover the whole \
             run; steps, leaks and failures cover what is left.",
            counted(dropped, "event")
        ));
        let levels: Vec<String> =
            model.outline(10).into_iter().map(|bytes| Bytes(bytes).to_string()).collect();
        notes.push(format!(
            "The most in use, from the run's start to its end: {}.",
            levels.join(", ")
        ));
    }
    if !dictionary.coverage_gaps.is_empty() {
        notes
            .push(format!("Calls that are not recorded: {}.", dictionary.coverage_gaps.join(", ")));
    }
    notes.extend(model.notices());
    notes
}

fn totals(page: &mut Page, model: &Model) {
    let totals = model.ledger().totals();
    let mut facts = vec![format!(
        "{} in {}",
        counted(totals.calls, "call"),
        duration(model.trace().end_time())
    )];
    facts.extend(
        model.steps().map(|steps| {
            format!("{} of {}", counted(steps.count, "step"), duration(steps.duration))
        }),
    );
    facts.extend(match (model.death(), model.ended()) {
        (Some(death), _) => Some(death.how),
        (_, Ended::Running) => Some("still running".to_owned()),
        _ => model.process().imported_from.is_none().then(|| "exited".to_owned()),
    });
    page.section(Tone::Heading, format!("{}: {}", model.name(), facts.join(", ")));
    let kinds = [
        ("device", totals.device),
        ("tensors", totals.tensor),
        ("managed", totals.managed),
        ("pinned", totals.pinned),
    ];
    for (name, memory) in kinds.iter().filter(|(_, memory)| memory.allocations > 0) {
        let (made, freed) = (counted(memory.allocations, "allocation"), count(memory.frees));
        let (peak, live) = (Bytes(memory.peak_bytes), Bytes(memory.live_bytes));
        let figures = format!("{peak:>9} at most, {live} at the end; {made}, {freed} freed");
        page.line(Tone::Plain, format!("  {name:<8}{figures}"));
    }
    let copies = Direction::ALL.into_iter().filter_map(|direction| {
        let made = Some(totals.transfers(direction)).filter(|made| made.count > 0)?;
        let way = direction.key().replace('_', " ");
        Some(format!("{} {way} in {}", Bytes(made.bytes), counted(made.count, "call")))
    });
    let copies: Vec<String> = copies.collect();
    if !copies.is_empty() {
        page.paragraph(Tone::Plain, "  copies   ", copies.join("; "));
    }
}
