//! Each operation gives exactly one event, with the right contents, by whichever route it is called.

use crate::common::{Recorded, events, example, record_any};
use crate::support::{api, assert_has_line, undisturbed};
use gpumemtrace_capture::{Event, MemoryKind, Op, OverheadCause, PER_THREAD_STREAM, Side, Space};
use serde_json::json;
use std::collections::HashMap;
use std::fs;
use tempfile::NamedTempFile;

const MIB: i64 = 1 << 20;
const ROUTES: [&[&str]; 6] = [
    &["linked"],
    &["dlsym"],
    &["resolver"],
    &["linked", "per-thread"],
    &["dlsym", "per-thread"],
    &["resolver", "per-thread"],
];

fn memory_name(kind: MemoryKind) -> &'static str {
    match kind {
        MemoryKind::Managed => "managed",
        _ if kind.is_pinned() => "pinned",
        _ if kind.is_device() => "device",
        _ => "other",
    }
}

fn side_name(side: Side) -> &'static str {
    match side {
        Side::Host => "host",
        Side::Device | Side::Array => "device",
        Side::Unknown => "unknown",
    }
}

/// The trace's memory operations, as the lines that the examples print for them.
fn recorded_lines(run: &Recorded) -> Vec<String> {
    let trace = run.trace();
    let mut blocks = HashMap::new();
    let mut describe = |event: &Event| {
        Some(match event.op {
            _ if event.status != 0 => format!("fail {} 0", event.status),
            Op::Alloc { kind, address, size, .. } => {
                blocks.insert((kind.space(), address), format!("{} {size}", memory_name(kind)));
                format!("alloc {} {size}", memory_name(kind))
            }
            Op::Free { space: Space::Handle, .. } => "release - 0".to_owned(),
            Op::Free { space, address } => {
                format!("free {}", blocks.remove(&(space, address)).unwrap())
            }
            Op::Map { size, .. } => format!("map - {size}"),
            Op::Unmap { size, .. } => format!("free device {size}"),
            Op::RetainHandle { .. } => "retain - 0".to_owned(),
            Op::Prefetch { size, target, .. } => format!("prefetch {target} {size}"),
            Op::Advise { size, target, .. } => format!("advise {target} {size}"),
            Op::Copy { source, destination, bytes, .. } => {
                format!("copy {}_to_{} {bytes}", side_name(source), side_name(destination))
            }
            _ => return None,
        })
    };
    let line = |event: &Event| Some(format!("{} {}", describe(event)?, api(&trace, event)));
    events(&trace).iter().filter_map(line).collect()
}

fn assert_records_what_it_prints(name: &str) {
    for route in ROUTES {
        let run = undisturbed(example(name).args(route));
        assert_eq!(recorded_lines(&run), run.stdout().lines().collect::<Vec<_>>(), "{route:?}");
    }
}

#[test]
fn every_kind_of_memory_is_recorded_once() {
    assert_records_what_it_prints("driver_memory");
}

#[test]
fn every_form_of_copy_is_recorded_once() {
    assert_records_what_it_prints("driver_copies");
}

#[test]
fn the_report_totals_each_kind_and_names_the_line() {
    let run = undisturbed(&mut example("driver_memory"));
    let totals = |allocations, frees, peak: i64, live| json!({"allocations": allocations, "frees": frees, "peak_bytes": peak, "live_bytes": live});
    let (report, memory) = (run.report(), &run.process()["memory"]);
    assert_eq!(memory["device"], totals(12, 11, 64 * MIB + 1 + 30 * 1024, 12345));
    assert_eq!(memory["managed"], totals(1, 1, 3 * MIB, 0));
    assert_eq!(memory["pinned"], totals(3, 3, 5000 + 6000 + 8192, 0));
    assert_has_line(&report["top_sites"][0]["stack"], "driver_memory.c", "largest");
    assert_has_line(&report["ooms"][0]["stack"], "driver_memory.c", "impossible");
}

#[test]
fn static_and_shared_runtimes_of_each_version_are_seen_once() {
    let without_function = |line: &str| line.rsplit_once(' ').unwrap().0.to_owned();
    for name in ["runtime_basics", "runtime_basics_static"] {
        for version in ["11.8", "12", "13", "dlsym"] {
            let mut program = example(name);
            let legacy = undisturbed(program.env("GPUSIM_RUNTIME", version));
            for run in [legacy, undisturbed(program.env("GPUSIM_PER_THREAD_STREAM", "1"))] {
                let recorded: Vec<_> =
                    recorded_lines(&run).iter().map(|line| without_function(line)).collect();
                let printed: Vec<_> = run.stdout().lines().map(without_function).collect();
                assert_eq!(recorded, printed, "{name} as CUDA {version}");
            }
        }
    }
}

#[test]
fn each_variant_is_forwarded_to_itself_with_its_own_meaning_of_the_default_stream() {
    for (version, prefetch) in [("11080", ""), ("12090", "_v2"), ("13000", "_v2")] {
        for (flags, twin, stream) in [("0", "", 0), ("2", "_ptsz", PER_THREAD_STREAM)] {
            let calls = NamedTempFile::new().unwrap();
            let run = record_any(
                example("variants").args([version, flags]).env("GPUSIM_CALLS", calls.path()),
            );
            assert!(run.output.status.success(), "{}", run.stderr());
            let (trace, calls) = (run.trace(), fs::read_to_string(calls).unwrap());
            for name in
                ["cuMemAllocAsync", "cuMemcpyAsync", &format!("cuMemPrefetchAsync{prefetch}")]
            {
                let name = format!("{name}{twin}");
                assert!(calls.lines().any(|line| line == format!("{name} 1")), "{name} in {calls}");
                let recorded =
                    events(&trace).into_iter().filter(|event| api(&trace, event) == name);
                assert_eq!(
                    recorded.map(|event| event.stream).collect::<Vec<_>>(),
                    [stream],
                    "{name}"
                );
            }
            assert!(trace.dictionary().coverage_gaps.is_empty());
        }
    }
}

#[test]
fn variants_from_a_future_driver_pass_through_and_are_listed() {
    for flags in ["0", "2"] {
        let mut program = example("variants");
        let run = undisturbed(program.env("GPUSIM_DRIVER_VERSION", "14000").args(["14000", flags]));
        let (gaps, report) =
            (run.trace().dictionary().coverage_gaps.clone(), run.report().to_string());
        assert_eq!(gaps.len(), 3, "{gaps:?}");
        for name in ["cuMemAllocAsync", "cuMemcpyAsync", "cuMemPrefetchAsync"] {
            assert!(
                gaps.iter().any(|gap| gap.contains(name) && report.contains(gap)),
                "{name}: {report}"
            );
        }
        assert_eq!(run.process()["memory"]["managed"]["allocations"], 1);
    }
}

#[test]
fn bad_frees_captures_and_resets_behave_as_without_the_library() {
    let trace = undisturbed(&mut example("driver_behaviour")).trace();
    let refused = events(&trace).into_iter().filter(|event| event.status == 900);
    let names: Vec<_> = refused.map(|event| api(&trace, &event)).collect();
    assert_eq!(names, ["cuMemAlloc_v2", "cuCtxSynchronize"]);
}

#[test]
fn contexts_code_and_failed_launches_are_recorded_with_their_cost() {
    let run = undisturbed(example("contexts_and_code").env("GPUSIM_DEVICES", "2"));
    let trace = run.trace();
    let events = events(&trace);
    let calls = events.iter().filter(|event| event.op.is_call());
    let calls: Vec<_> =
        calls.map(|event| (api(&trace, event), event.device, event.status)).collect();
    let expected = [
        ("cuCtxCreate_v2", 1, 0),
        ("cuMemAlloc_v2", 1, 0),
        ("cuCtxDestroy_v2", 1, 0),
        ("cuCtxCreate_v3", 0, 0),
        ("cuCtxDestroy", 0, 0),
        ("cuCtxCreate_v4", 1, 0),
        ("cuCtxDetach", 1, 0),
        ("cuDevicePrimaryCtxRetain", 0, 0),
        ("cuModuleLoadData", 0, 0),
        ("cuModuleLoadData", 0, 0),
        ("cuLaunchKernel", 0, 2),
        ("cuLaunchKernelEx_ptsz", 0, 2),
        ("cuLaunchCooperativeKernel", 0, 2),
        ("cuMemAlloc_v2", 0, 0),
        ("cuDevicePrimaryCtxReset", 0, 0),
        ("cuDevicePrimaryCtxRetain", 0, 0),
        ("cuMemAlloc_v2", 0, 0),
        ("cuCtxSynchronize_v2", 0, 0),
    ];
    assert_eq!(calls, expected);
    let costs = |wanted| -> Vec<i64> {
        let cost = |event: &Event| match event.op {
            Op::Overhead { cause, bytes } if cause == wanted => Some(bytes / MIB),
            _ => None,
        };
        events.iter().filter_map(cost).collect()
    };
    assert_eq!(costs(OverheadCause::Code), [2, 2]);
    assert_eq!(costs(OverheadCause::Launch), [30]);
    assert_eq!(run.process()["memory"]["device"]["live_bytes"], 3000);
}
