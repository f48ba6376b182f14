//! Runs the examples with planted faults, and reads their reports.

use crate::common::{Recorded, example, line_of, record, repository};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

pub const SCRIPT: &str = "torch_faults.py";
pub const NATIVE: &str = "runtime_faults.c";

/// A case of either example, on cards of 2 GiB.
pub fn command(source: &str, case: &str) -> Command {
    let mut command = example(source.trim_end_matches(".c"));
    command.arg(case).env("GPUSIM_MEMORY", "2G").env("GPUSIM_DEVICES", "2");
    command
}

pub fn run(source: &str, case: &str) -> Recorded {
    record(&mut command(source, case))
}

pub fn fixture(name: &str) -> PathBuf {
    repository().join("fixtures").join(name)
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

/// The only failure that was not recovered.
pub fn fatal(report: &Value) -> &Value {
    let found: Vec<_> =
        list(&report["ooms"]).iter().filter(|it| it["recovered"] == false).collect();
    assert_eq!(found.len(), 1, "{:#}", report["ooms"]);
    found[0]
}

/// The leaks that are not merely unfreed at exit.
pub fn alarms(report: &Value) -> Vec<&Value> {
    list(&report["leaks"]).iter().filter(|leak| leak["kind"] != "unfreed").collect()
}

/// The lines of a stack that are in the file of this name.
pub fn lines_in(stack: &Value, source: &str) -> Vec<u64> {
    let is_in = |frame: &&Value| frame["file"].as_str().is_some_and(|file| file.ends_with(source));
    list(stack).iter().filter(is_in).filter_map(|frame| frame["line"].as_u64()).collect()
}

pub fn marked(source: &str, marker: &str) -> u64 {
    line_of(&format!("fixtures/examples/{source}"), &format!("site: {marker}"))
}

#[track_caller]
pub fn assert_at(stack: &Value, source: &str, marker: &str) {
    let lines = lines_in(stack, source);
    assert!(lines.contains(&marked(source, marker)), "{marker} is not among the lines {lines:?}");
}

/// The text must be in the first 24 lines, wherever they are wrapped.
#[track_caller]
pub fn assert_on_first_screen(report: &str, text: &str) {
    let words: Vec<&str> = report.lines().take(24).flat_map(str::split_whitespace).collect();
    assert!(words.join(" ").contains(text), "{text:?} is not on the first screen of:\n{report}");
}
