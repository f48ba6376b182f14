//! Each cause of a failure, with its culprit and its arithmetic.

use crate::common::{MIB, record, record_any, simulation};
use crate::support::*;
use serde_json::Value;

/// Checks the cause and the first culprit, in JSON and on the first screen, and returns the failure.
#[track_caller]
fn verdict(source: &str, case: &str, cause: &str, marker: &str) -> Value {
    let recorded = run(source, case);
    let failure = fatal(&recorded.report()).clone();
    assert_eq!(failure["cause"], cause, "{}", recorded.report_text());
    assert_at(&failure["culprits"][0]["stack"], source, marker);
    assert_on_first_screen(
        &recorded.report_text(),
        &format!("{source}:{}", marked(source, marker)),
    );
    failure
}

#[test]
fn a_leak_is_blamed_although_another_line_fails() {
    verdict(SCRIPT, "kept_outputs", "leak", "kept");
    verdict(SCRIPT, "uncollected_cycles", "leak", "cycle");
    verdict(SCRIPT, "validation_that_keeps_its_graphs", "leak", "activations");
    verdict(NATIVE, "leak", "leak", "leak");
}

#[test]
fn a_leak_is_blamed_under_expandable_segments() {
    let mut expandable = command(SCRIPT, "kept_outputs");
    let report =
        record(expandable.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")).report();
    assert_eq!(fatal(&report)["cause"], "leak");
}

#[test]
fn activations_that_pile_up_in_one_pass_are_a_peak() {
    verdict(SCRIPT, "deep_model", "peak", "activations");
}

#[test]
fn loops_inside_one_pass_and_rising_lengths_are_no_leak() {
    for case in ["layers_in_a_plain_loop", "longer_sequence", "rising_lengths", "second_episode"] {
        let recorded = run(SCRIPT, case);
        let report = recorded.report();
        let is_right = fatal(&report)["cause"] != "leak" && alarms(&report).is_empty();
        assert!(is_right, "{case}:\n{}", recorded.report_text());
    }
    verdict(SCRIPT, "layers_in_a_plain_loop", "peak", "expanded");
}

#[test]
fn a_long_generation_gets_advice_on_its_cache() {
    let report = run(SCRIPT, "generate").report();
    assert_eq!(fatal(&report)["cause"], "peak");
    assert!(fatal(&report)["advice"][0].as_str().unwrap().contains("past_key_values"));
}

#[test]
fn nothing_contributes_to_a_request_that_is_larger_than_the_card() {
    let report = run(SCRIPT, "impossible_request").report();
    assert_eq!(fatal(&report)["cause"], "peak");
    assert!(list(&fatal(&report)["contributing"]).is_empty());
}

#[test]
fn a_context_that_was_not_measured_still_fills_its_part_of_a_small_card() {
    let mut small = command(SCRIPT, "deep_model");
    small.env("LD_LIBRARY_PATH", simulation().join("lib")).env("GPUSIM_MEMORY", "1100M");
    assert_eq!(fatal(&record(&mut small).report())["cause"], "peak");
}

#[test]
fn one_long_batch_after_many_steps_is_a_peak() {
    assert_eq!(fatal(&run(SCRIPT, "long_batch").report())["cause"], "peak");
    verdict(SCRIPT, "long_batch_of_a_deep_model", "peak", "activations");
}

#[test]
fn a_request_larger_than_any_holder_is_the_culprit() {
    let failure = verdict(SCRIPT, "one_huge_request", "peak", "huge");
    assert_eq!(failure["requested_bytes"], 1200 * MIB);
    assert_eq!(failure["room"]["in_use_bytes"], 600 * MIB);
}

#[test]
fn small_survivors_are_blamed_for_the_holes_that_they_pin() {
    let failure = verdict(SCRIPT, "survivors", "fragmentation", "survivor");
    assert_eq!(failure["room"]["cached_free_bytes"], 12 * 88 * MIB);
    assert_eq!(failure["room"]["largest_hole_bytes"], 88 * MIB);
    assert_eq!(failure["culprits"][0]["blocks"], 12);
    assert_eq!(failure["culprits"][0]["pinned_bytes"], 12 * 88 * MIB);
    assert!(failure["advice"][0].as_str().unwrap().contains("expandable_segments"), "{failure:#}");
}

#[test]
fn a_library_starves_beside_an_idle_cache() {
    let failure = verdict(SCRIPT, "idle_cache", "idle_cache", "cached");
    assert_at(&failure["stack"], SCRIPT, "starved");
    assert!(failure["request"].as_str().unwrap().contains("libleaky.so"), "{failure:#}");
    assert!(failure["reasons"][0].as_str().unwrap().starts_with("1.27 GiB lies idle"));
    verdict(NATIVE, "idle_pool", "idle_cache", "pooled");
}

#[test]
fn memory_from_a_capture_is_not_called_fragmentation() {
    let failure = verdict(SCRIPT, "captured_temporary", "graph_pool", "captured");
    assert_eq!(failure["room"]["cached_free_bytes"], 0);
}

#[test]
fn another_process_is_blamed_with_or_without_nvml() {
    for has_nvml in [true, false] {
        let mut crowded = command(SCRIPT, "plain_request");
        if !has_nvml {
            crowded.env("LD_LIBRARY_PATH", simulation().join("lib"));
        }
        let report = record(crowded.env("GPUSIM_OTHER_USED", "1200M")).report();
        assert_eq!(fatal(&report)["cause"], "other_process");
        assert_eq!(fatal(&report)["card"]["other_processes"].is_array(), has_nvml);
    }
}

#[test]
fn a_cap_is_named_and_other_processes_are_then_not_blamed() {
    let report = record(command(SCRIPT, "capped").env("GPUSIM_OTHER_USED", "500M")).report();
    let failure = fatal(&report);
    assert_eq!(failure["cause"], "peak");
    assert_eq!(failure["room"]["cap_bytes"], 400 * MIB);
    assert!(failure["advice"].to_string().contains("set_per_process_memory_fraction"));
}

#[test]
fn a_retry_that_succeeds_is_not_fatal() {
    for (source, case) in [(SCRIPT, "retried"), (SCRIPT, "smaller_batch"), (NATIVE, "retry")] {
        let recorded = run(source, case);
        let report = recorded.report();
        let ooms = list(&report["ooms"]);
        assert!(!ooms.is_empty() && ooms.iter().all(|it| it["recovered"] == true), "{case}");
        assert_on_first_screen(&recorded.report_text(), "No fatal out-of-memory failure");
    }
}

#[test]
fn a_death_with_no_gpu_failure_comes_first() {
    let text = record_any(&mut command(SCRIPT, "killed")).report_text();
    assert!(text.lines().next().unwrap().contains("ended abruptly"), "{text}");
    assert_on_first_screen(&text, "no out-of-memory failure on the GPU");
    assert_on_first_screen(&text, "of host memory resident");
}
