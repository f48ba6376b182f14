//! `GPUMEMTRACE_MANAGED=prefetch`, through a preloaded program.

mod common;

use common::*;
use gpumemtrace_capture::{Event, Op};

fn run(argument: &str, variables: &[(&str, &str)]) -> Recorded {
    let mut command = example("managed_prefetch");
    record(command.arg(argument).env("GPUMEMTRACE_MANAGED", "prefetch").envs(variables.to_vec()))
}

fn prefetches_to_gpu(run: &Recorded) -> Vec<Event> {
    let mut events = events(&run.trace());
    events.retain(|event| matches!(event.op, Op::Prefetch { target: 0, .. }));
    events
}

#[test]
fn a_range_is_prefetched_whole_on_the_launch_stream_and_not_for_every_launch() {
    for form in ["plain", "packed"] {
        let run = run(form, &[]);
        assert_eq!((run.stdout().as_str(), run.stderr().as_str()), ("7\n", ""));
        let prefetches = prefetches_to_gpu(&run);
        // Page faults that have nothing to do with the range can cause a few more.
        assert!((1..10).contains(&prefetches.len()), "{prefetches:?}");
        assert!(matches!(prefetches[0].op, Op::Prefetch { size, .. } if size == 32 * MIB));
        assert!(prefetches.iter().all(|it| it.op == prefetches[0].op && it.stream != 0));
    }
}

#[test]
fn a_range_is_prefetched_again_after_the_host_took_page_faults() {
    let run = run("touched", &[]);
    let events = events(&run.trace());
    let mut later = events.iter().skip_while(|event| !matches!(event.op, Op::Sync { .. }));
    assert!(later.any(|event| matches!(event.op, Op::Prefetch { .. })));
}

#[test]
fn ranges_that_the_program_places_and_captured_launches_are_left_alone() {
    for form in ["advised", "prefetched", "captured"] {
        assert_eq!(prefetches_to_gpu(&run(form, &[])), [], "{form}");
    }
    assert_eq!(prefetches_to_gpu(&run("plain", &[("GPUMEMTRACE_MANAGED", "observe")])), []);
}

#[test]
fn an_old_driver_or_a_full_card_gets_one_line_and_no_prefetch() {
    let cases = [("GPUSIM_DRIVER_VERSION", "12020", "12.4"), ("GPUSIM_MEMORY", "560M", "no room")];
    for (variable, value, reason) in cases {
        let run = run("touched", &[(variable, value)]);
        assert_eq!((run.stdout().as_str(), prefetches_to_gpu(&run)), ("7\n", vec![]));
        assert_eq!(run.stderr().matches(reason).count(), 1, "{}", run.stderr());
    }
}

#[test]
fn launches_are_counted_before_the_call_that_waits_for_them() {
    let events = events(&run("plain", &[]).trace());
    let mut calls = events.iter().map(|event| event.op);
    assert!(calls.any(|op| op == Op::Launched { count: 200 }));
    assert!(matches!(calls.find(Op::is_call), Some(Op::Sync { .. })));
}
