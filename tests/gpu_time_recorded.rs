//! The analysis of the GPU's time, on traces from a real card.

mod common;

use common::*;
use serde_json::Value;

fn time_of(name: &str) -> Value {
    let path = repository().join("fixtures/gpu_time").join(name).with_extension("gmt");
    report(&path)["processes"][0]["gpu_time"].take()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The milliseconds are what following the finding saved of a step, on the same kind of card.
#[test]
fn a_models_first_finding_predicts_what_it_saved() {
    for (name, kind, saved) in [("llama", "unfused", 18.1), ("vgg", "layout", 35.0)] {
        let time = time_of(name);
        let first = &time["findings"][0];
        let predicted = 1e3 * number(&first["saves_seconds"]) / number(&time["steps"]);
        assert_eq!(first["kind"], kind, "{name}");
        assert!((saved / predicted - 1.0).abs() < 0.3, "{name}: {predicted} ms");
    }
}

#[test]
fn a_models_kernels_have_their_modules_and_bounds() {
    let time = time_of("llama");
    let sites = time["sites"].as_array().unwrap();
    let bound = |module| &sites.iter().find(|it| it["module"] == module).unwrap()["bound"];
    assert_eq!([bound("lm_head"), bound("model.layers.*.self_attn")], ["compute", "memory"]);
    let sum: f64 = sites.iter().map(|it| number(&it["seconds"])).sum();
    assert!((sum / number(&time["busy_seconds"]) - 1.0).abs() < 0.02);
}

/// In `waits`, the GPU's clock is a millisecond behind the host's.
#[test]
fn each_bad_program_has_its_finding_at_its_line_and_its_twin_has_none() {
    for (case, kind, line) in [
        ("chain", "unfused", 26),
        ("float32", "no_tensor_cores", 35),
        ("unaligned", "no_tensor_cores", 41),
        ("layout", "layout", 48),
        ("waits", "gpu_idle", 55),
        ("input", "gpu_idle", 75),
        ("uncoalesced", "uncoalesced", 83),
        ("bank_conflicts", "bank_conflicts", 93),
        ("untiled", "untiled", 93),
    ] {
        let [bad, good] = ["bad", "good"].map(|twin| time_of(&format!("{case}-{twin}")));
        let [found] = &bad["findings"].as_array().unwrap()[..] else { panic!("{case}: {bad:#}") };
        let mut frames = found["stack"].as_array().unwrap().iter();
        let own = frames.find(|it| it["file"].as_str().is_some_and(|it| it.ends_with("pairs.py")));
        assert_eq!((&found["kind"], &own.unwrap()["line"]), (&kind.into(), &line.into()), "{case}");
        assert_eq!(good["findings"].as_array().unwrap().len(), 0, "{case}: {good:#}");
    }
}
