//! Leaks by behaviour, healthy runs that resemble them, and bad frees.

use crate::common::{MIB, record};
use crate::support::*;
use serde_json::Value;

#[track_caller]
fn only_alarm(case: &str, kind: &str, marker: &str) -> Value {
    let recorded = run(SCRIPT, case);
    let report = recorded.report();
    let found = alarms(&report);
    assert!(found.len() == 1 && found[0]["kind"] == kind, "{}", recorded.report_text());
    assert_at(&found[0]["stack"], SCRIPT, marker);
    found[0].clone()
}

#[test]
fn growth_has_a_rate_and_a_date_even_if_it_is_freed_at_exit() {
    let leak = only_alarm("short_leak", "growing", "kept");
    assert_eq!([&leak["steps"], &leak["blocks"], &leak["bytes_per_step"]], [20, 20, 30 * MIB]);
    // The same job fails after 47 steps.
    let left = leak["full_in"]["steps"].as_u64().unwrap();
    assert!((24..=30).contains(&left), "{left}");
}

#[test]
fn leaks_that_are_rare_or_late_or_resize_one_block_are_found() {
    let rare = only_alarm("rare_leak", "growing", "rare");
    assert!(rare["bytes_per_step"].as_u64().unwrap().abs_diff(10 * MIB / 12) < MIB / 20);
    only_alarm("late_leak", "growing", "late");
    only_alarm("growing_history", "growing", "resized");
}

#[test]
fn ragged_batches_do_not_excuse_a_block_that_keeps_growing() {
    only_alarm("history_of_ragged_batches", "growing", "gathered");
}

#[test]
fn optimizer_state_is_growing_once_it_outweighs_the_model_many_times() {
    only_alarm("kept_optimizers", "growing", "state");
}

#[test]
fn a_native_leak_names_its_library_function_and_python_line() {
    let leak = only_alarm("native_leak", "growing", "extension");
    assert_at(&leak["stack"], "libleaky.c", "forgotten");
    assert_eq!(leak["library"], "libleaky.so");
    assert!(leak["site"].as_str().unwrap().starts_with("leaky_transform"));
    assert_eq!([&leak["blocks"], &leak["bytes_per_step"]], [40, 3 * MIB]);
    assert!(leak["bytes_per_second"].as_u64() > Some(0));
}

#[test]
fn what_the_collector_releases_is_freed_late() {
    let leak = only_alarm("cycles", "late_freed", "cycle");
    assert_at(&leak["free_stack"], SCRIPT, "collect");
    assert_eq!([&leak["steps"], &leak["bytes"]], [3, 1200 * MIB]);
}

#[test]
fn a_stack_is_freed_late_although_most_of_its_blocks_are_temporaries() {
    let leak = only_alarm("cycles_that_keep_the_last_layer", "late_freed", "last layer");
    assert_eq!([&leak["steps"], &leak["bursts"]], [10, 3]);
}

#[test]
fn memory_allocated_once_is_only_unfreed() {
    let report = run(NATIVE, "leak").report();
    let unfreed: Vec<_> =
        list(&report["leaks"]).iter().filter(|it| it["kind"] == "unfreed").collect();
    assert_eq!(unfreed.len(), 1);
    assert_at(&unfreed[0]["stack"], NATIVE, "table");
}

#[test]
fn steps_are_counted_and_layers_are_not() {
    assert_eq!(run(SCRIPT, "short_leak").report()["processes"][0]["steps"]["count"], 20);
}

#[test]
fn healthy_runs_raise_nothing() {
    let source = std::fs::read_to_string(fixture("examples").join(SCRIPT)).unwrap();
    let names = source.lines().filter_map(|line| line.strip_prefix("def ")?.strip_suffix("():"));
    let scripts: Vec<_> = names.filter(|name| name.starts_with("healthy")).collect();
    assert!(scripts.len() >= 10);
    for (source, case) in scripts.into_iter().map(|it| (SCRIPT, it)).chain([(NATIVE, "healthy")]) {
        let text = record(command(source, case).env("GPUSIM_MEMORY", "80G")).report_text();
        assert!(
            text.starts_with("No out-of-memory failure, and nothing is growing."),
            "{case}:\n{text}"
        );
        assert!(!text.contains("Freed late"), "{case}:\n{text}");
    }
}

#[test]
fn bad_frees_come_with_all_their_stacks() {
    let report = run(NATIVE, "bad_frees").report();
    let frees = list(&report["bad_frees"]);
    let kinds: Vec<_> = frees.iter().map(|free| &free["kind"]).collect();
    assert_eq!(kinds, ["double_free", "interior_pointer", "unknown_pointer", "free_after_reset"]);
    assert_at(&frees[0]["allocation_stack"], NATIVE, "first");
    assert_at(&frees[0]["free_stack"], NATIVE, "freed");
    assert_at(&frees[0]["stack"], NATIVE, "again");
    assert_eq!(frees[1]["bytes"], 4 * MIB);
}
