//! Verdicts that reach beyond one process or GPU.

use crate::common::{Recorded, record_any};
use crate::support::*;

const JOBS: &str = "shared_card.py";

fn on_one_card(source: &str, case: &str) -> Recorded {
    let card = tempfile::TempDir::new().unwrap();
    let mut command = command(source, case);
    record_any(command.env("GPUSIM_MEMORY", "4G").env("GPUSIM_CARD", card.path().join("card")))
}

#[test]
fn another_processs_idle_cache_is_named_with_its_lines() {
    let recorded = on_one_card(JOBS, "idle_trainer");
    let (report, text) = (recorded.report(), recorded.report_text());
    assert_eq!(fatal(&report)["cause"], "other_process", "{text}");
    assert_at(&fatal(&report)["culprits"][0]["stack"], JOBS, "fills the cache");
    assert_on_first_screen(&text, "idle in PyTorch's cache");
    assert_on_first_screen(&text, "call torch.cuda.empty_cache() before it waits");
    assert_on_first_screen(&text, &format!("{JOBS}:{}", marked(JOBS, "last use")));
}

#[test]
fn imports_that_a_peer_never_closes_are_blamed_for_the_owners_failure() {
    const SOURCE: &str = "peer_keeps_imports.c";
    let recorded = on_one_card(SOURCE, "");
    let report = recorded.report();
    assert_eq!(fatal(&report)["cause"], "other_process", "{}", recorded.report_text());
    assert_at(&fatal(&report)["culprits"][0]["stack"], SOURCE, "import");
    assert_on_first_screen(&recorded.report_text(), "cudaIpcCloseMemHandle");
    assert!(list(&on_one_card(SOURCE, "--fixed").report()["ooms"]).is_empty());
}

#[test]
fn workers_that_their_pool_dismissed_do_not_hide_the_parents_leak() {
    let recorded = run(JOBS, "pool_then_leak");
    let text = recorded.report_text();
    assert!(text.starts_with("No out-of-memory failure, but memory is growing."), "{text}");
    assert_at(&alarms(&recorded.report())[0]["stack"], JOBS, "kept");
    assert!(!text.contains("abruptly"), "{text}");
}

#[test]
fn a_peak_over_several_gpus_says_so() {
    let text = run(JOBS, "two_gpus").report_text();
    assert_on_first_screen(&text, "400 MiB in use on 2 GPUs together");
    assert_on_first_screen(&text, "GPU 0 100 MiB, GPU 1 300 MiB");
}

#[test]
fn advice_on_churn_names_the_call_that_empties_the_cache() {
    let report = run(JOBS, "emptied_cache").report();
    let churn = list(&report["findings"]).iter().find(|it| it["kind"] == "allocation_churn");
    let wanted = format!("empty_cache() at {JOBS}:{}", marked(JOBS, "emptied"));
    assert!(churn.unwrap()["advice"].as_str().unwrap().contains(&wanted), "{churn:#?}");
}
