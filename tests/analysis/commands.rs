//! `snapshot`, `diff`, and the options of `report` that are for CI.

use crate::common::{MIB, gpumemtrace, succeed, text};
use crate::support::*;
use serde_json::Value;
use std::path::Path;

fn snapshot_path(name: &str) -> String {
    fixture(&format!("snapshots/{name}.pickle")).display().to_string()
}

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&succeed(gpumemtrace().args(arguments).arg("--json"))).unwrap()
}

/// The exit status and standard error.
fn outcome(arguments: &[&str]) -> (i32, String) {
    let output = gpumemtrace().args(arguments).output().unwrap();
    (output.status.code().unwrap(), text(&output.stderr))
}

#[test]
fn a_snapshot_lists_blocks_holes_and_pins() {
    let path = snapshot_path("fragmentation_alternate");
    let taken = json(&["snapshot", &path, "--at", "oom"]);
    let device = &taken["devices"][0];
    assert_eq!([&device["free_bytes"], &device["largest_hole_bytes"]], [450 * MIB, 30 * MIB]);
    assert_eq!(device["fragmentation"], 0.9333);
    let blocks = list(&device["segments"][0]["blocks"]);
    assert_eq!(
        blocks.iter().map(|it| it["pinned_bytes"].as_u64().unwrap()).sum::<u64>(),
        450 * MIB
    );
    let stack = &taken["stacks"][blocks[0]["stack"].as_u64().unwrap() as usize];
    assert!(lines_in(stack, "cases.py").contains(&72));

    let listing = succeed(gpumemtrace().args(["snapshot", &path]));
    assert_eq!(listing.matches(" tensor   age ").count(), 15, "{listing}");
    let packed = gpumemtrace().args(["snapshot", &path, "--format", "msgpack"]).output().unwrap();
    assert_eq!(gpumemtrace_capture::format::from_message_pack(&packed.stdout), Some(taken));
}

#[test]
fn a_moment_that_the_trace_lacks_is_refused_by_name() {
    let path = snapshot_path("healthy");
    for (moment, words) in [
        ("oom", "has no out-of-memory failure"),
        ("2h", "ends after 8.21 s"),
        ("step:99", "has 12 steps"),
        ("soon", "write peak, oom"),
    ] {
        let (status, message) = outcome(&["snapshot", &path, "--at", moment]);
        assert!(status == 2 && message.contains(words), "{moment}: {message}");
    }
}

#[test]
fn a_snapshot_never_overwrites_its_input() {
    let recorded = run(NATIVE, "work");
    let path = recorded.path().display().to_string();
    assert_eq!(outcome(&["snapshot", &path, "-o", &path]).0, 2);
    assert_eq!(list(&recorded.report()["processes"]).len(), 1);
}

#[test]
fn two_moments_differ_by_what_leaked_between_them() {
    let path = snapshot_path("leak_outputs");
    let found = json(&["diff", &format!("{path}@step:5"), "@step:15"]);
    let changes = list(&found["changes"]);
    assert_eq!(changes.len(), 1);
    assert_eq!([&changes[0]["bytes"], &changes[0]["blocks"]], [240 * MIB, 10]);
    assert_eq!(lines_in(&changes[0]["stack"], "cases.py")[0], 51);
}

#[test]
fn two_runs_match_although_an_edit_moved_their_lines() {
    let folder = tempfile::tempdir().unwrap();
    let record = |name: &str, blank_lines: usize, mib: u64| {
        let script = folder.path().join(name).join("job@1.py");
        std::fs::create_dir(script.parent().unwrap()).unwrap();
        let body =
            format!("import torch\na = torch.empty(8 << 20)\nb = torch.empty({mib} << 20)\n");
        std::fs::write(&script, "\n".repeat(blank_lines) + &body).unwrap();
        crate::common::record(crate::common::simulated("python3").arg(script))
    };
    let (old, new) = (record("old", 0, 20), record("new", 5, 50));
    let found = json(&["diff", old.path().to_str().unwrap(), new.path().to_str().unwrap()]);
    let changes: Vec<_> = list(&found["changes"]).iter().map(|it| &it["bytes"]).collect();
    assert_eq!(changes, [30 * MIB]);
}

#[test]
fn fail_on_sets_the_exit_status() {
    for (name, conditions, status) in [
        ("healthy", "leak,oom,late-free,bad-free,peak>1G", 0),
        ("healthy", "peak > 100 MiB", 1),
        ("cycles", "leak", 0),
        ("cycles", "late-free", 1),
        ("leak_outputs", "leak", 1),
        ("fragmentation_alternate", "leak", 0),
        ("fragmentation_alternate", "OOM", 1),
        ("healthy", "peak", 2),
    ] {
        let (found, message) = outcome(&["report", &snapshot_path(name), "--fail-on", conditions]);
        assert_eq!(
            (found, message.is_empty()),
            (status, status == 0),
            "{name} {conditions}: {message}"
        );
    }
}

#[test]
fn suppressed_findings_pass_the_gate_and_are_counted() {
    let folder = tempfile::tempdir().unwrap();
    let (path, file) = (snapshot_path("leak_outputs"), folder.path().join("known.txt"));
    let name = Path::to_str(&file).unwrap();
    let gate = |patterns: &str| {
        std::fs::write(&file, patterns).unwrap();
        outcome(&["report", &path, "--fail-on", "leak,oom", "--suppressions", name])
    };
    assert_eq!(gate("leak:cases.py:51\n").0, 1);
    assert_eq!(gate("leak:cases.py:5\noom:leak_*\n").0, 1);
    let (status, message) = gate("\nleek:cases.py\n");
    assert!(status == 2 && message.contains("known.txt: line 2"), "{message}");
    assert_eq!(gate("leak:cases.py:51\r\noom:leak_*\r\n").0, 0);
    let report = json(&["report", &path, "--suppressions", name]);
    assert!(alarms(&report).is_empty() && report["suppressed"] == 1);
}
