//! Tensors of the simulated PyTorch, whose libraries Python loads outside the global scope.

use crate::common::{Recorded, example};
use crate::support::{assert_has_line, undisturbed};
use serde_json::Value;

const SCRIPT: &str = "torch_steps.py";
const CACHING_ALLOCATORS: [&str; 2] = ["backend:native", "expandable_segments:True"];

/// The run, and the figures that the script printed. Those include what the profiler received, so
/// an undisturbed run shows that every report was passed on.
fn steps(allocator: &str) -> (Recorded, Value) {
    let run = undisturbed(
        example(SCRIPT).env("PYTORCH_CUDA_ALLOC_CONF", allocator).env("GPUSIM_MEMORY", "2G"),
    );
    let figures = serde_json::from_str(&run.stdout()).unwrap();
    (run, figures)
}

#[test]
fn tensor_count_and_peak_equal_the_allocators_own_and_the_profiler_still_hears() {
    for allocator in CACHING_ALLOCATORS {
        let (run, figures) = steps(allocator);
        let (tensors, stats) = (&run.process()["memory"]["tensor"], &figures["stats"]);
        assert_eq!(stats["allocation.all.allocated"], 82);
        assert_eq!(tensors["allocations"], 82, "host tensors must not count");
        assert_eq!(tensors["peak_bytes"], stats["allocated_bytes.all.peak"], "{allocator}");
        assert_eq!(figures["profiler"]["allocations"], 82);
        assert_eq!(figures["profiler"]["failures"], 1);
    }
}

#[test]
fn segments_are_counted_apart_from_tensors_and_without_a_failed_requests_spike() {
    for allocator in CACHING_ALLOCATORS {
        let (run, figures) = steps(allocator);
        let peak = &run.process()["memory"]["device"]["peak_bytes"];
        assert_eq!(*peak, figures["stats"]["reserved_bytes.all.peak"], "{allocator}");
    }
}

#[test]
fn the_async_backend_shows_each_tensor_as_a_device_allocation() {
    let (run, figures) = steps("backend:cudaMallocAsync");
    let device = &run.process()["memory"]["device"];
    assert_eq!(device["allocations"], 82);
    assert_eq!(device["peak_bytes"], figures["stats"]["allocated_bytes.all.peak"]);
}

#[test]
fn every_backend_names_the_top_line_and_the_one_failure() {
    for allocator in CACHING_ALLOCATORS.into_iter().chain(["backend:cudaMallocAsync"]) {
        let report = steps(allocator).0.report();
        assert_has_line(&report["top_sites"][0]["stack"], SCRIPT, "largest");
        assert_eq!(
            report["ooms"].as_array().unwrap().len(),
            1,
            "{allocator}: {:#}",
            report["ooms"]
        );
        assert_eq!(report["ooms"][0]["requested_bytes"], 3000u64 << 20, "{allocator}");
        assert_has_line(&report["ooms"][0]["stack"], SCRIPT, "impossible");
    }
}
