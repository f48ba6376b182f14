//! Snapshots and traces that were recorded on a real GPU.

use crate::common::{MIB, report};
use crate::support::*;
use serde_json::Value;

fn snapshot(name: &str) -> Value {
    report(&fixture(&format!("snapshots/{name}.pickle")))
}

#[test]
fn healthy_snapshots_raise_nothing() {
    for name in ["healthy", "expandable"] {
        let report = snapshot(name);
        assert!(list(&report["ooms"]).is_empty() && list(&report["leaks"]).is_empty(), "{name}");
    }
}

#[test]
fn faulty_snapshots_name_their_lines() {
    let has_line = |site: &Value, line| lines_in(&site["stack"], "cases.py").contains(&line);
    let leak = snapshot("leak_outputs");
    assert!(fatal(&leak)["cause"] == "leak" && has_line(&fatal(&leak)["culprits"][0], 51));

    let fragmented = snapshot("fragmentation_alternate");
    let failure = fatal(&fragmented);
    assert!(failure["cause"] == "fragmentation" && has_line(&failure["culprits"][0], 72));
    assert!(failure["requested_bytes"] == 200 * MIB && alarms(&fragmented).is_empty());

    let cycles = snapshot("cycles");
    let found = alarms(&cycles);
    assert!(list(&cycles["ooms"]).is_empty() && found.len() == 1);
    assert!(found[0]["kind"] == "late_freed" && has_line(found[0], 88));
}
