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
