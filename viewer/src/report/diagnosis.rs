//! What opens the text report: the failure or the death, then leaks and bad frees.

use super::Report;
use super::parts::{self, INDENT};
use crate::text::{Page, Tone};
use gpumemtrace_capture::Bytes;
use gpumemtrace_recorder::analysis::{Death, Leak, LeakKind};
use gpumemtrace_recorder::model::Model;
use gpumemtrace_recorder::words::{count, counted, duration};

const MOST_CULPRITS: usize = 3;
const MOST_LISTED: usize = 4;

impl Report<'_> {
    pub(super) fn diagnosis(&self, page: &mut Page, model: &Model) {
        let failure = model.fatal_failure();
        let ended_it = failure.is_some_and(|index| !model.failures()[index].was_survived());
        let death = model.death().filter(|_| !ended_it);
        if let Some(death) = &death {
            report_death(page, model, death);
        }
        if let Some(index) = failure {
            verdict(page, model, index, &self.within(model));
        } else if death.is_none() {
            let grows = self.leaks.iter().any(|(_, leak)| leak.kind == LeakKind::Growing);
            let failed = self.job.processes.iter().any(|model| !model.failures().is_empty());
            let opening = if failed { "No fatal" } else { "No" };
            let (tone, ending) = match grows {
                true => (Tone::Alarm, ", but memory is growing"),
                false => (Tone::Good, ", and nothing is growing"),
            };
            let is_one_moment = model.trace().end_time() == 0;
            let ending = if is_one_moment { "" } else { ending };
            page.section(tone, format!("{opening} out-of-memory failure{ending}."));
        }
        self.leaks_of_kind(page, LeakKind::Growing, "Growing");
        self.leaks_of_kind(page, LeakKind::LateFreed, "Freed late, in bursts");
        self.other_failures(page, model, failure);
        self.list_bad_frees(page);
    }

    /// The same leak in many ranks is shown once, from the rank where it is largest.
    fn leaks_of_kind(&self, page: &mut Page, kind: LeakKind, title: &str) {
        let mut distinct: Vec<(&Model, &Leak, u64)> = Vec::new();
        for (model, leak) in self.leaks.iter().filter(|(_, leak)| leak.kind == kind) {
            match distinct.iter_mut().find(|(_, known, _)| known.site.origin == leak.site.origin) {
                Some((.., processes)) => *processes += 1,
                None => distinct.push((model, leak, 1)),
            }
        }
        let Some(&(model, first, _)) = distinct.first() else { return };
        page.section(Tone::Heading, title);
        let is_explained = model
            .fatal_failure()
            .is_some_and(|index| model.verdict(index).advice.contains(&first.advice(model)));
        for (index, &(model, leak, processes)) in distinct.iter().take(MOST_LISTED).enumerate() {
            parts::row(page, leak.site.bytes, leak.site.blocks, leak.site.title());
            let place = match processes {
                1 => self.within(model),
                _ => format!(", in {}", counted(processes, "process")),
            };
            page.paragraph(Tone::Plain, INDENT, behaviour(model, leak) + &place);
            if index == 0 && !is_explained {
                parts::stack(page, INDENT, &leak.site.frames());
            }
        }
        let rest = distinct.iter().skip(MOST_LISTED).map(|(_, leak, _)| &leak.site);
        parts::sites(page, rest, 0);
        if let Some(outlook) = model.outlook(first.device).filter(|_| kind == LeakKind::Growing) {
            let time = outlook.seconds.map(|it| duration(it.saturating_mul(1_000_000_000)));
            let time = time.filter(|_| outlook.seconds > Some(0)).map(|time| format!(" ({time})"));
            let (device, steps) = (first.device, counted(outlook.steps, "more step"));
            let time = time.unwrap_or_default();
            page.line(
                Tone::Alarm,
                format!("  At this rate GPU {device} is full in {steps}{time}."),
            );
        }
        if !is_explained {
            page.paragraph(Tone::Plain, "  Try: ", first.advice(model));
        }
    }

    fn other_failures(&self, page: &mut Page, focus: &Model, shown: Option<usize>) {
        let mut failures: Vec<(&Model, usize)> = Vec::new();
        for model in &self.job.processes {
            let is_shown = |index: &usize| std::ptr::eq(model, focus) && Some(*index) == shown;
            let indices = (0..model.failures().len()).rev().filter(|index| !is_shown(index));
            failures.extend(indices.map(|index| (model, index)));
        }
        if failures.is_empty() {
            return;
        }
        failures.sort_by_key(|&(model, index)| model.failures()[index].recovered);
        let title = if shown.is_some() { "Other failures" } else { "Failures that were retried" };
        page.section(Tone::Heading, title);
        for &(model, index) in failures.iter().take(MOST_LISTED) {
            let (failure, verdict) = (&model.failures()[index], model.verdict(index));
            let outcome = if failure.recovered { "recovered" } else { "not recovered" };
            let (time, place) = (duration(failure.event.time), self.within(model));
            let text =
                format!("{outcome}: {}{place}; cause: {}", verdict.request, verdict.cause.label());
            page.paragraph(Tone::Plain, &format!("  {time:>9}  "), text);
        }
        let omitted: u64 = self.job.processes.iter().map(Model::omitted_failures).sum();
        if let more @ 1.. = omitted + failures.len().saturating_sub(MOST_LISTED) as u64 {
            page.line(Tone::Plain, format!("  and {} more", count(more)));
        }
    }

    fn list_bad_frees(&self, page: &mut Page) {
        for (model, free) in self.bad_frees.iter().take(MOST_LISTED) {
            let times = if free.count > 1 {
                format!(", {} times", count(free.count))
            } else {
                String::new()
            };
            let (mistake, place) = (free.mistake.label(), self.within(model));
            page.section(
                Tone::Alarm,
                format!("Bad free: {mistake}, {:#x}{times}{place}", free.address),
            );
            let allocated =
                free.block.map(|it| (format!("{} allocated", Bytes(it.size)), it.stack));
            let released = free.released_by.map(|stack| ("released".to_owned(), stack));
            let refused = Some(("refused".to_owned(), free.stack));
            for (what, stack) in [refused, released, allocated].into_iter().flatten() {
                page.line(Tone::Plain, format!("  {what} at"));
                parts::stack(page, "    ", &model.symbols().stack(stack));
            }
        }
        if let Some(more @ 1..) = self.bad_frees.len().checked_sub(MOST_LISTED) {
            page.line(Tone::Plain, format!("  and {more} more, in the report with --json"));
        }
    }

    pub(super) fn unfreed(&self, page: &mut Page, focus: &Model) {
        let unfreed = self
            .leaks
            .iter()
            .filter(|(model, leak)| leak.kind == LeakKind::Unfreed && std::ptr::eq(*model, focus));
        let sites: Vec<_> = unfreed.map(|(_, leak)| &leak.site).collect();
        if !sites.is_empty() {
            let bytes = Bytes(sites.iter().map(|site| site.bytes).fold(0, u64::saturating_add));
            page.section(
                Tone::Heading,
                format!("Unfreed at exit, long-lived but not growing: {bytes}"),
            );
            parts::sites(page, sites, MOST_CULPRITS);
        }
    }
}

fn verdict(page: &mut Page, model: &Model, index: usize, within: &str) {
    let (failure, verdict) = (&model.failures()[index], model.verdict(index));
    let went_on = if failure.was_survived() { " (the program went on)" } else { "" };
    let (time, cause) = (duration(failure.event.time), verdict.cause.label());
    let phase = super::phases::clause(model, failure.position + 1);
    page.section(
        Tone::Alarm,
        format!("Out of memory after {time}{within}{phase}{went_on}. Cause: {cause}."),
    );
    page.paragraph(Tone::Plain, "  ", format!("{}.", verdict.request));
    verdict.reasons.iter().for_each(|reason| page.paragraph(Tone::Plain, "  ", reason));
    if let Some(first) = verdict.culprits.first() {
        page.line(Tone::Plain, "");
        for (rank, culprit) in verdict.culprits.iter().take(MOST_CULPRITS).enumerate() {
            let site = &culprit.site;
            let pins = culprit.pinned_bytes.map(|bytes| format!(", pinning {}", Bytes(bytes)));
            parts::row(page, site.bytes, site.blocks, site.title() + &pins.unwrap_or_default());
            if rank == 0 {
                parts::stack(page, INDENT, &first.site.frames());
            }
        }
    }
    page.line(Tone::Plain, "");
    for (index, advice) in verdict.advice.iter().enumerate() {
        page.paragraph(Tone::Plain, if index == 0 { "  Try: " } else { "   Or: " }, advice);
    }
}

fn behaviour(model: &Model, leak: &Leak) -> String {
    let (per_step, steps) = (Bytes(leak.bytes_per_step), counted(leak.steps, "step"));
    if leak.kind == LeakKind::LateFreed {
        let freer = model.sites().origin(leak.freed_by, true).brief();
        let bursts = counted(leak.bursts, "burst");
        return format!(
            "piles up by {per_step} a step for {steps}; {bursts}, the largest at {freer}"
        );
    }
    let rate = Some(leak.bytes_per_second).filter(|&rate| rate > 0);
    let rate = rate.map(|rate| format!(" ({}/s)", Bytes(rate))).unwrap_or_default();
    let memory = match leak.is_on_device() {
        true => String::new(),
        false => format!(" of {} memory", parts::memory_name(leak.memory)),
    };
    format!("+{per_step}{memory} a step{rate} for {steps}")
}

fn report_death(page: &mut Page, model: &Model, death: &Death) {
    let time = duration(model.trace().end_time());
    let clause = match model.fatal_failure() {
        Some(_) => "long after its last GPU failure",
        None => "with no out-of-memory failure on the GPU",
    };
    page.section(Tone::Alarm, format!("{} {} after {time}, {clause}.", model.name(), death.how));
    death.evidence.iter().for_each(|text| page.paragraph(Tone::Plain, "  ", text));
}
