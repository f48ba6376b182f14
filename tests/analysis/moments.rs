//! Moments that a program named, and gates on a difference.

use crate::common::{MIB, Recorded, example, gpumemtrace, record, succeed, text};
use serde_json::Value;

fn phased() -> Recorded {
    record(&mut example("phased_job.py"))
}

#[test]
fn marks_and_phases_are_moments() {
    let recorded = phased();
    let in_use = |at: &str| {
        let mut diff = gpumemtrace();
        diff.args(["diff", "--json"]).arg(recorded.path()).arg(format!("@{at}"));
        serde_json::from_str::<Value>(&succeed(&mut diff)).unwrap()["after"]["bytes"]
            .as_u64()
            .unwrap()
            / MIB
    };
    let moments =
        ["mark:evaluating", "phase:step 3", "phase:step 3:end", "phase:eval:start", "phase:eval"];
    assert_eq!(moments.map(in_use), [32, 64, 32, 32, 132]);

    let wrong = gpumemtrace()
        .args(["snapshot", "--at", "mark:done"])
        .arg(recorded.path())
        .output()
        .unwrap();
    assert!(text(&wrong.stderr).contains("no mark `done`; it has `evaluating`"), "{wrong:?}");
}

#[test]
fn a_rise_beyond_a_size_or_a_percentage_fails_a_diff() {
    let recorded = phased();
    let status = |condition: &str| {
        let mut diff = gpumemtrace();
        diff.arg("diff").arg(format!("{}@phase:step 3", recorded.path().display())).arg("@peak");
        diff.args(["--fail-on", condition]).output().unwrap().status.code().unwrap()
    };
    let conditions =
        ["peak>+67M", "peak > +68 MiB", "peak>+106%", "peak>107%", "peak>20G", "peak>-5%"];
    assert_eq!(conditions.map(status), [1, 0, 1, 0, 2, 2]);
}
