//! `gpumemtrace report`.

use super::gate;
use crate::report::Report;
use crate::report::json::versioned;
use crate::text::{Page, wants_colour};
use anyhow::{Context, Result, anyhow, ensure};
use gpumemtrace_capture::{Bytes, parse_size_setting};
use gpumemtrace_diagnosis::{Condition, Depth, LeakKind, Question, Suppressions};
use gpumemtrace_wording::gates;
use std::io::Read;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const MAX_SUPPRESSIONS_BYTES: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  gpumemtrace report
  gpumemtrace report traces/ --json
  gpumemtrace report --fail-on leak,oom,'peak>20G'";

/// Say why memory ran out, who held it at the peak, and what leaked
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ReportArguments {
    /// Traces, folders of traces or PyTorch snapshots [default: the latest run in this folder]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show libraries' frames, every retry, and memory in each section that it belongs to
    #[arg(long, short)]
    verbose: bool,
    /// Print every way to save time, and the whole profile of copies and managed ranges
    #[arg(long)]
    transfers: bool,
    /// Print where the GPU's time and bandwidth go, for a job recorded with --kernels
    #[arg(long)]
    time: bool,
    /// Print each kernel, with its registers, shared and local memory, and occupancy
    #[arg(long)]
    kernels: bool,
    /// Print every fix for the failure, or for the peak, with what it saves and whether the job then fits
    #[arg(long)]
    remedies: bool,
    /// Exit with 1 on any of: leak, oom, spill, stale, 'peak>SIZE', late-free, unfreed, bad-free
    #[arg(long, value_name = "CONDITION", value_delimiter = ',', value_parser = condition)]
    fail_on: Vec<Condition>,
    /// Leave out what matches a line of this file, such as leak:cache.py:88 or leak:libnccl*
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
}

fn condition(text: &str) -> Result<Condition, String> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(size) = text.strip_prefix("peak") {
        let size = size
            .trim_start()
            .strip_prefix('>')
            .ok_or("write 'peak>20G', in quotes for the shell")?;
        return parse_size_setting(size).map(Condition::PeakAbove);
    }
    match text.replace('_', "-").as_str() {
        "leak" | "leaks" | "growing" => Ok(Condition::Leak(LeakKind::Growing)),
        "late-free" | "late-freed" => Ok(Condition::Leak(LeakKind::LateFreed)),
        "unfreed" => Ok(Condition::Leak(LeakKind::Unfreed)),
        "oom" => Ok(Condition::Oom),
        "spill" | "spills" | "spilled" => Ok(Condition::Spill),
        "stale" => Ok(Condition::Stale),
        "bad-free" => Ok(Condition::BadFree),
        _ => Err(
            "the conditions are leak, oom, spill, stale, 'peak>SIZE', late-free, unfreed and bad-free".into(),
        ),
    }
}

pub fn run(arguments: ReportArguments) -> Result<ExitCode> {
    let mut suppressions = Suppressions::default();
    for path in &arguments.suppressions {
        let added = read_text(path).and_then(|text| {
            suppressions.add(&path.to_string_lossy(), &text).map_err(|it| anyhow!(it))
        });
        added.with_context(|| path.display().to_string())?;
    }
    // The exit frees a large model much faster than its destructors would.
    let job = ManuallyDrop::new(super::load(&arguments.paths)?);
    if !arguments.fail_on.is_empty() {
        job.verify();
    }
    let has_failed = job.processes.iter().any(|it| it.fatal_failure().is_some());
    let depth = match arguments.json {
        true => Depth::Everything,
        false if arguments.remedies && !has_failed => Depth::Detail,
        false => Depth::Report,
    };
    let report = Report::new(&job, &suppressions, depth);
    let colour = wants_colour(&std::io::stdout());
    super::print(match arguments.json {
        true => serde_json::to_string_pretty(&versioned(report.json()))? + "\n",
        false if arguments.remedies => report.remedies_text(colour),
        false if arguments.time => report.time_text(Page::for_report(colour, arguments.verbose)),
        false if arguments.kernels => report.kernels_text(colour),
        false if arguments.transfers => report.transfers_text(colour),
        false => report.text_on(Page::for_report(colour, arguments.verbose)),
    })?;
    for unused in suppressions.unmatched() {
        let (file, line, pattern) = (&unused.file, unused.line, unused.patterns.join(" via "));
        super::warn(&format!("{file}: line {line}: `{pattern}` matched nothing"));
    }
    if !arguments.json
        && (arguments.remedies || arguments.time || arguments.kernels || arguments.transfers)
    {
        gate::warn_of_gaps(&job, Question::Events);
    }
    let conditions = arguments.fail_on.iter();
    let breaches = conditions.clone().filter_map(|it| it.breach(&job, &report.diagnosis));
    let breaches = Vec::from_iter(breaches.map(gates::breach));
    gate::judge(&breaches, &Vec::from_iter(conditions.map(|it| (&*job, it.question()))))
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_SUPPRESSIONS_BYTES + 1).read_to_end(&mut bytes)?;
    let limit = Bytes(MAX_SUPPRESSIONS_BYTES);
    ensure!(bytes.len() as u64 <= limit.0, "a suppressions file may have at most {limit}");
    ensure!(!bytes.contains(&0), "a suppressions file must be text in UTF-8");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
