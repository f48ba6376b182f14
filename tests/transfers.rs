//! Findings and the transfer profile, from programs that waste time and their corrected twins.

mod common;

use common::*;
use serde_json::{Value, json};
use tempfile::TempDir;

/// The program, its case, the kind of finding, and the marker of the line to blame.
const CASES: [[&str; 4]; 13] = [
    ["waste_copies", "pageable", "pageable_copy", "pageable"],
    ["waste_copies", "false_async", "pageable_copy", "false_async"],
    ["waste_copies", "small", "small_copies", "small"],
    ["waste_copies", "reads", "stalling_reads", "reads"],
    ["waste_copies", "blocking", "blocking_copies", "blocking"],
    ["waste_copies", "round_trip", "round_trip", "round_trip"],
    ["waste_copies", "pitch", "unaligned_pitch", "pitch"],
    ["waste_copies", "read_once", "zero_copy", "read_once"],
    ["waste_memory", "churn", "allocation_churn", "churn"],
    ["waste_memory", "pinned", "too_much_pinned", "pinned"],
    ["waste_memory", "unprefetched", "managed_not_prefetched", "managed"],
    ["waste_memory", "ping_pong", "managed_ping_pong", "managed"],
    ["waste_memory", "oversubscribed", "managed_oversubscribed", "managed"],
];

fn run(program: &str, case: &str, variant: &str) -> Recorded {
    record(example(program).args([case, variant]).env("GPUSIM_MEMORY", "2G"))
}

fn kinds(report: &Value) -> Vec<&str> {
    report["findings"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

fn line_in(finding: &Value, file: &str) -> Option<u64> {
    let mut frames = finding["stack"].as_array().unwrap().iter();
    frames.find(|it| it["file"].as_str().is_some_and(|path| path.ends_with(file)))?["line"].as_u64()
}

#[test]
fn each_wasteful_program_gets_its_finding_at_its_line() {
    for [program, case, kind, marker] in CASES {
        let report = run(program, case, "wasteful").report();
        assert_eq!(kinds(&report), [kind], "{case}");
        let line = line_of(&format!("fixtures/examples/{program}.c"), &format!("site: {marker}"));
        assert_eq!(line_in(&report["findings"][0], &format!("{program}.c")), Some(line), "{case}");
    }
}

#[test]
fn no_corrected_twin_gets_a_finding() {
    for [program, case, ..] in CASES {
        assert_eq!(run(program, case, "fixed").report()["findings"], json!([]), "{case}");
    }
}

#[test]
fn advice_is_in_the_terms_of_the_program() {
    let cases = [("batch", "pageable_copy", "pin_memory"), ("pieces", "small_copies", "torch.cat")];
    for (case, kind, word) in cases {
        let report = record(example("torch_transfers.py").arg(case)).report();
        assert_eq!(kinds(&report), [kind]);
        let line = line_of("fixtures/examples/torch_transfers.py", &format!("site: {case}"));
        assert_eq!(line_in(&report["findings"][0], "torch_transfers.py"), Some(line));
        assert!(report["findings"][0]["advice"].as_str().unwrap().contains(word));
    }
    let text = run("waste_copies", "false_async", "wasteful").report_text().replace("\n     ", " ");
    assert!(text.contains("cudaMallocHost") && text.contains("asynchronous, but block"), "{text}");
}

#[test]
fn an_asynchronous_call_is_never_timed_as_its_copy() {
    let report = run("waste_copies", "blocking", "fixed").report();
    let copies = &report["processes"][0]["copies"];
    let kind = &copies["kinds"][0];
    assert_eq!((&kind["count"], &kind["host_memory"]), (&json!(20), &json!("pinned")));
    assert_eq!(kind["bytes_per_second"], Value::Null);
    assert_eq!(copies["streams"].as_array().unwrap().len(), 2);
    assert_eq!(copies["sizes"][0]["from_bytes"], 8 * MIB);
    let columns = copies["timeline"]["bytes"]["host_to_device"].as_array().unwrap();
    assert_eq!(columns.iter().filter_map(Value::as_u64).sum::<u64>(), 160 * MIB);
}

#[test]
fn a_managed_range_keeps_its_first_and_last_requests() {
    let recorded = run("waste_memory", "ping_pong", "wasteful");
    let range = &recorded.report()["processes"][0]["managed_ranges"][0];
    assert_eq!([&range["prefetches"], &range["advices"]], [20, 1]);
    let history = range["history"].as_array().unwrap();
    assert_eq!([&history[0]["action"], &history[0]["place"]], ["set_preferred_location", "GPU 0"]);
    assert_eq!([&history[15]["action"], &history[15]["place"]], ["prefetch", "host"]);
    let text = succeed(gpumemtrace().args(["report", "--transfers"]).arg(recorded.path()));
    assert!(text.contains("prefetch 32.0 MiB: host"), "{text}");
}

#[test]
fn calibration_supplies_the_kind_of_copy_that_a_trace_lacks() {
    let cache = TempDir::new().unwrap();
    let recorded = run("waste_copies", "pageable", "wasteful");
    let pinned_source = || {
        let mut command = gpumemtrace();
        command.args(["report", "--json"]).arg(recorded.path()).env("XDG_CACHE_HOME", cache.path());
        let report: Value = serde_json::from_str(&succeed(&mut command)).unwrap();
        let mut models = report["processes"][0]["copies"]["models"].as_array().unwrap().iter();
        models.find(|it| it["host_memory"] == "pinned").map(|it| it["bandwidth_source"].clone())
    };
    assert_eq!(pinned_source(), None);
    let mut doctor = simulated(env!("CARGO_BIN_EXE_gpumemtrace"));
    let text = succeed(doctor.args(["doctor", "--calibrate"]).env("XDG_CACHE_HOME", cache.path()));
    assert!(text.contains("to host, pageable") && text.contains("GB/s"), "{text}");
    assert_eq!(pinned_source(), Some(json!("calibration")));

    std::fs::write(text.lines().last().unwrap().strip_prefix("Saved in ").unwrap(), "{").unwrap();
    assert_eq!(pinned_source(), None);
}

#[test]
fn counters_that_come_late_go_to_the_range_that_had_the_address() {
    let ranges = |variables: &[(&str, &str)]| {
        let run = record(example("managed_counters").envs(variables.to_vec()));
        (run.report()["processes"][0]["managed_ranges"].take(), run.stderr())
    };
    let (counted, messages) = ranges(&[("GPUMEMTRACE_COUNTERS", "on")]);
    let keys = ["host_write_faults", "gpu_read_faults", "gpu_write_faults", "bytes_to_gpu"];
    assert_eq!(keys.map(|key| counted[0]["counters"][key].as_u64().unwrap()), [1, 1, 0, MIB]);
    assert_eq!(keys.map(|key| counted[1]["counters"][key].as_u64().unwrap()), [1, 0, 1, 2 * MIB]);
    assert_eq!((messages.as_str(), &ranges(&[]).0[0]["counters"]), ("", &Value::Null));

    let (refused, messages) =
        ranges(&[("GPUMEMTRACE_COUNTERS", "on"), ("GPUSIM_NO_COUNTERS", "1")]);
    assert!(refused[0]["counters"].is_null() && messages.contains("does nothing"), "{messages}");
}

/// The trace is of tests/gpu/programs/managed_faults.cu, on an H200.
#[test]
fn a_real_cards_counters_give_the_kind_of_access_and_the_placement() {
    let report = report(&repository().join("fixtures/traces/managed_faults.gmt"));
    let ranges = report["processes"][0]["managed_ranges"].as_array().unwrap();
    let access = Vec::from_iter(ranges.iter().map(|it| it["counters"]["access"].as_str().unwrap()));
    assert_eq!(access, ["streaming", "random", "streaming", "streaming", "streaming"]);
    let advice = |mebibytes: u64| {
        let findings = report["findings"].as_array().unwrap().iter();
        Vec::from_iter(findings.filter(|it| it["bytes"] == mebibytes * MIB).map(|it| &it["kind"]))
    };
    assert_eq!([advice(32), advice(24)], [["managed_read_mostly"], ["managed_prefer_host"]]);
    assert!(advice(20).iter().all(|kind| *kind == "managed_not_prefetched"));
}
