//! Growth that is no plain allocation, or that something hides.

#[path = "common/mod.rs"]
mod common;

use common::{MIB, Recorded, example, line_of, record_any};
use serde_json::Value;

fn run(source: &str, arguments: &[&str], card: &str) -> Recorded {
    let shared = tempfile::TempDir::new().unwrap();
    let mut command = example(source.trim_end_matches(".c"));
    command.args(arguments).env("GPUSIM_MEMORY", card).env("GPUSIM_DEVICES", "2");
    record_any(command.env("GPUSIM_CARD", shared.path().join("card")))
}

fn alarms(report: &Value) -> Vec<&Value> {
    report["leaks"].as_array().unwrap().iter().filter(|it| it["kind"] != "unfreed").collect()
}

/// The report, whose only alarm must be growth at the marked line.
#[track_caller]
fn grows_at(source: &str, case: &str, card: &str, marker: &str) -> Value {
    let recorded = run(source, &[case], card);
    let report = recorded.report();
    let line = line_of(&format!("fixtures/examples/{source}"), &format!("site: {marker}"));
    let is_at_line =
        |leak: &Value| leak["site"].as_str().unwrap().contains(&format!("{source}:{line}"));
    let is_right =
        matches!(alarms(&report)[..], [leak] if leak["kind"] == "growing" && is_at_line(leak));
    assert!(is_right, "{}", recorded.report_text());
    report
}

#[test]
fn modules_and_streams_that_are_never_released_are_the_cause() {
    for (case, card, object, per_step) in
        [("modules", "2G", "module", 24 * MIB), ("streams", "1G", "stream", 560 << 10)]
    {
        let report = grows_at("growth_cases.c", case, card, object);
        let leak = &report["leaks"][0];
        assert_eq!([&report["ooms"][0]["cause"], &leak["object"]], ["leak", object]);
        assert!(
            leak["bytes_per_step"].as_u64().unwrap().abs_diff(per_step) < per_step / 10,
            "{leak}"
        );
        assert!(leak["advice"].as_str().unwrap().contains(object), "{leak}");
    }
}

#[test]
fn imports_that_stay_open_are_a_leak() {
    let report = grows_at("growth_cases.c", "imports", "4G", "import");
    assert_eq!(
        [&report["leaks"][0]["blocks"], &report["leaks"][0]["bytes_per_step"]],
        [40, 16 * MIB]
    );
}

#[test]
fn a_line_that_serves_two_gpus_leaks_on_one_at_its_full_rate() {
    let report = grows_at("growth_cases.c", "second_gpu", "2G", "result");
    assert_eq!(
        [&report["leaks"][0]["device"], &report["leaks"][0]["bytes_per_step"]],
        [1, 32 * MIB]
    );
}

#[test]
fn programs_that_release_what_they_make_raise_nothing() {
    for (case, card) in
        [("modules", "2G"), ("streams", "1G"), ("imports", "4G"), ("second_gpu", "2G")]
    {
        let recorded = run("growth_cases.c", &[case, "fixed"], card);
        assert!(recorded.output.status.success(), "{case}: {}", recorded.stderr());
        assert!(alarms(&recorded.report()).is_empty(), "{}", recorded.report_text());
    }
}

#[test]
fn neither_a_caught_failure_nor_a_name_hides_growth() {
    for (case, marker, per_step) in [
        ("after_a_caught_failure", "after", 20),
        ("generate", "history", 10),
        ("under_generated_callers", "remembered", 2),
    ] {
        let report = grows_at("growth_cases.py", case, "4G", marker);
        let found = report["leaks"][0]["bytes_per_step"].as_u64().unwrap();
        assert!(found.abs_diff(per_step * MIB) < MIB / 10, "{case}: {found}");
    }
}

#[test]
fn a_buffer_that_triples_is_the_cause_even_of_a_request_larger_than_the_card() {
    for card in ["2G", "3G"] {
        let report = grows_at("growth_cases.py", "tripled_at_each_restart", card, "tripled");
        assert_eq!(report["ooms"][0]["cause"], "leak");
    }
}
