//! The whole card accounted for, and the memory that stands apart from it.

use crate::common::{MIB, record};
use crate::support::*;
use serde_json::Value;

fn part(card: &Value, label: &str) -> u64 {
    let found = list(&card["parts"]).iter().find(|part| part["label"] == label);
    found.map_or(0, |part| part["bytes"].as_u64().unwrap())
}

#[test]
fn in_a_container_the_card_adds_up_and_we_are_not_another_process() {
    let mut shared = command(SCRIPT, "native_leak");
    shared.env("GPUSIM_OTHER_USED", "300M").env("GPUSIM_NVML_PID_SHIFT", "100000");
    let report = record(&mut shared).report();
    let card = &report["processes"][0]["cards"][0];
    assert_eq!(part(card, "other processes"), 300 * MIB, "{card:#}");
    assert_eq!(part(card, "CUDA context"), 526 * MIB);
    assert!(part(card, "libleaky.so") >= 117 * MIB && part(card, "tensors") >= 72 * MIB);
    assert_eq!(card["remainder_bytes"], 0, "{card:#}");
    let sum: u64 = list(&card["parts"]).iter().map(|part| part["bytes"].as_u64().unwrap()).sum();
    assert_eq!(card["used_bytes"], sum);
}

#[test]
fn tensors_at_the_peak_are_split_by_purpose() {
    let peak = run(SCRIPT, "healthy_one_step").report()["processes"][0]["peak"].take();
    let purposes = peak["purposes"].as_object().unwrap();
    assert_eq!(purposes.values().map(|it| it.as_u64().unwrap()).sum::<u64>(), peak["bytes"]);
    let report = run(SCRIPT, "deep_model").report();
    let forward = &report["processes"][0]["peak"]["purposes"]["forward"];
    assert!(forward.as_u64() > Some(900 * MIB), "{forward}");
}

#[test]
fn the_drivers_own_memory_is_tied_to_its_call_and_a_launch_can_fail() {
    let recorded = run(NATIVE, "driver_memory");
    let report = recorded.report();
    let limit = list(&report["processes"][0]["overhead"]).iter().find(|it| it["kind"] == "limit");
    assert_at(&limit.unwrap()["stack"], NATIVE, "limit");
    let failure = fatal(&report);
    assert_eq!(limit.unwrap()["bytes"], part(&failure["card"], "raised limits"));
    assert_at(&failure["stack"], NATIVE, "launch");
    assert_on_first_screen(&recorded.report_text(), "could not launch a kernel");
}

#[test]
fn managed_memory_stands_apart_and_may_exceed_the_card() {
    let recorded = run(NATIVE, "managed");
    let report = recorded.report();
    let process = &report["processes"][0];
    assert!(list(&report["ooms"]).is_empty());
    assert_eq!(process["memory"]["device"]["peak_bytes"], 0);
    assert_at(&process["managed_sites"][0]["stack"], NATIVE, "managed");
    let hints = list(&process["managed_hints"]);
    let labels: Vec<_> = hints.iter().map(|hint| &hint["label"]).collect();
    assert_eq!(labels, ["advise read-mostly", "prefetch to GPU 0"]);
    assert_eq!(hints[1]["bytes"], 1536 * MIB);
    assert!(recorded.report_text().contains("where they lie is not known"));
}
