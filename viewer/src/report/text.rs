//! The report as text.

use crate::text::{Page, Tone};
use gpumemtrace_capture::Bytes;
use gpumemtrace_recorder::model::{Job, Model, Site};
use gpumemtrace_recorder::trace::Ended;
use gpumemtrace_recorder::words::{count, counted, duration};

pub fn text(job: &Job, colour: bool) -> String {
    let mut page = Page::new(colour);
    job.processes.iter().for_each(|model| process(&mut page, model));
    page.into_text()
}

fn process(page: &mut Page, model: &Model) {
    let (trace, process, totals) = (model.trace(), model.process(), model.ledger().totals());
    let ended = match trace.ended() {
        Ended::Exit => "exited",
        Ended::Abrupt => "ended abruptly",
        Ended::Running => "still running",
    };
    let (calls, time) = (counted(totals.calls, "call"), duration(trace.end_time()));
    let name = format!("{} (pid {})", process.program, process.pid);
    page.section(Tone::Heading, format!("{name}: {calls} in {time}, {ended}"));
    if model.failures().is_empty() {
        page.line(Tone::Good, "No out-of-memory failure.");
    }
    for (index, failure) in model.failures().iter().enumerate() {
        let verdict = model.verdict(index);
        let outcome = if failure.recovered { " (recovered)" } else { "" };
        page.line(Tone::Alarm, format!("Out of memory{outcome}: {}", verdict.request));
        page.line(Tone::Alarm, format!("Cause: {}", verdict.cause.label()));
        verdict
            .reasons
            .iter()
            .chain(&verdict.advice)
            .for_each(|it| page.paragraph(Tone::Plain, "  ", it));
    }
    page.section(Tone::Heading, format!("Peak: {} in use", Bytes(model.ledger().peak().bytes)));
    sites(page, &model.top_sites());
    for leaks in model.leaks().chunk_by(|a, b| a.kind == b.kind) {
        page.section(Tone::Heading, format!("{:?}", leaks[0].kind));
        sites(page, &Vec::from_iter(leaks.iter().map(|leak| leak.site.clone())));
    }
    page.section(Tone::Heading, "Totals");
    let kinds = [totals.device, totals.tensor, totals.managed, totals.pinned];
    for (name, memory) in ["device", "tensor", "managed", "pinned"].iter().zip(kinds) {
        let (made, freed) = (counted(memory.allocations, "allocation"), count(memory.frees));
        let peak = Bytes(memory.peak_bytes);
        page.line(Tone::Plain, format!("  {name:<8} peak {peak:>9}, {made}, {freed} freed"));
    }
    super::pool::section(page, model);
    let dictionary = trace.dictionary();
    let gaps = dictionary.coverage_gaps.iter().map(|name| format!("{name} is not recorded"));
    let lost = (totals.lost_events > 0).then(|| counted(totals.lost_events, "lost event"));
    let damage = trace.damage().into_iter().map(|damage| damage.to_string());
    for note in damage.chain(lost).chain(gaps).chain(dictionary.notices.iter().cloned()) {
        page.paragraph(Tone::Faint, "Note: ", note);
    }
}

fn sites(page: &mut Page, sites: &[Site]) {
    for site in sites.iter().take(8) {
        let (bytes, blocks) = (Bytes(site.bytes), counted(site.blocks, "block"));
        page.line(Tone::Plain, format!("  {bytes:>9} {blocks:>12}  {}", site.origin));
    }
}
