//! Several processes, read as one job.

use crate::common::{MIB, gpumemtrace, text};
use crate::support::*;

#[test]
fn a_stray_context_is_named_with_its_cost_and_the_call_that_opened_it() {
    let recorded = run(NATIVE, "ranks");
    let report = recorded.report();
    let gpus = list(&report["gpus"]);
    assert_eq!(gpus.len(), 2);
    let tenants = gpus.iter().flat_map(|gpu| list(&gpu["processes"]));
    let strays: Vec<_> = tenants.filter(|it| it["context"]["stray"] == true).collect();
    assert_eq!(strays.len(), 1, "{gpus:#?}");
    assert_eq!([&strays[0]["rank"], &strays[0]["device"]], [1, 0]);
    assert_eq!(strays[0]["context"]["bytes"], 526 * MIB);
    assert_at(&strays[0]["context"]["stack"], NATIVE, "stray");

    let text = recorded.report_text();
    assert!(text.contains("1 stray context, taking 526 MiB"), "{text}");
    let imbalance = text.split_once("Imbalance: ").expect(&text).1;
    assert!(imbalance.contains("rank 1") && imbalance.contains("+60.0 MiB"), "{imbalance}");
}

#[test]
fn gpus_are_told_apart_by_uuid_and_not_by_number() {
    let on = |visible| {
        crate::common::record(command(NATIVE, "work").env("CUDA_VISIBLE_DEVICES", visible))
    };
    let runs = [on("0"), on("1"), on("1,0")];
    let mut report = gpumemtrace();
    report.args(["report", "--json"]).args(runs.iter().map(|run| run.path()));
    let report: serde_json::Value =
        serde_json::from_str(&crate::common::succeed(&mut report)).unwrap();
    let tenants: Vec<_> =
        list(&report["gpus"]).iter().map(|gpu| list(&gpu["processes"]).len()).collect();
    assert_eq!(tenants, [1, 2]);
}

#[test]
fn an_exec_is_no_death() {
    let recorded = run(NATIVE, "replaced");
    let report = recorded.report();
    let endings: Vec<_> = list(&report["processes"]).iter().map(|it| &it["ended"]).collect();
    assert_eq!(endings, ["exit", "exit"]);
    assert!(recorded.report_text().starts_with("No out-of-memory failure"));
}

#[test]
fn a_broken_file_in_a_folder_is_named_and_never_passes_a_gate() {
    let recorded = run(NATIVE, "work");
    std::fs::write(recorded.folder.path().join("rank7.gmt"), "not a trace").unwrap();
    assert!(recorded.report_text().contains("rank7.gmt"));
    let gate = gpumemtrace()
        .args(["report", "--fail-on", "leak"])
        .arg(recorded.folder.path())
        .output()
        .unwrap();
    assert_eq!(gate.status.code(), Some(2), "{}", text(&gate.stderr));
}
