//! Completed calls outlive the process, and no trouble of the recorder's reaches the program.

use crate::common::{LIBRARY, Recorded, example, preload, record_any, simulated, simulation};
use crate::support::{allocated_sizes, assert_has_line, example_library, preloading, undisturbed};
use gpumemtrace_trace::{Damage, Ended, Trace};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use tempfile::{NamedTempFile, TempDir};

const OWN_EXIT_CODE: Option<i32> = Some(7);
/// Their events overflow the ring.
const MANY: u64 = 50_000;

fn allocating(count: u64, ending: &str) -> Command {
    let mut command = example("allocate_then_end");
    command.args([&count.to_string(), ending]);
    command
}

fn on_disk_that(state: &str, mut program: Command) -> Recorded {
    preloading(
        program.env("BAD_DISK", state),
        &[LIBRARY.as_ref(), &example_library("libbad_disk.so")],
    )
}

fn writing_to(folder: &Path) -> Recorded {
    let mut program = allocating(10, "exit");
    let output = preload(&mut program, folder).output().unwrap();
    Recorded { folder: TempDir::new().unwrap(), output }
}

fn assert_died_with_all(run: &Recorded, signal: i32, count: u64) {
    assert_eq!(run.output.status.signal(), Some(signal), "{}", run.stderr());
    let trace = run.trace();
    assert_eq!((trace.ended(), trace.damage()), (Ended::Abrupt, vec![]));
    let sizes = allocated_sizes(&trace);
    assert!(sizes.iter().copied().eq(1..=count), "{} of {count} allocations", sizes.len());
}

#[test]
fn every_completed_call_survives_a_kill_or_a_crash() {
    assert_died_with_all(&record_any(&mut allocating(1, "kill")), libc::SIGKILL, 1);
    assert_died_with_all(&record_any(&mut allocating(MANY, "kill")), libc::SIGKILL, MANY);
    assert_died_with_all(&record_any(&mut allocating(100, "crash")), libc::SIGABRT, 100);
}

#[test]
fn a_failure_and_its_stack_find_room_in_a_full_ring() {
    let mut program = example("long_run");
    program.arg("100000");
    let report = on_disk_that("stalls", program).report();
    assert!(report["processes"][0]["lost_events"].as_u64().unwrap() > 10_000);
    assert_has_line(&report["ooms"][0]["stack"], "long_run.c", "fatal");
}

#[test]
fn the_ring_keeps_calls_that_the_recorder_could_not_write() {
    for state in ["stalls", "fills"] {
        assert_died_with_all(
            &on_disk_that(state, allocating(15_000, "kill")),
            libc::SIGKILL,
            15_000,
        );
    }
}

#[test]
fn a_slow_disk_loses_nothing() {
    assert_died_with_all(&on_disk_that("slow", allocating(MANY, "kill")), libc::SIGKILL, MANY);
}

#[test]
fn a_descriptor_that_is_closed_between_check_and_use_is_opened_again() {
    let ending = |state| {
        let run = on_disk_that(state, allocating(MANY, "exit"));
        (run.stderr(), run.traces().iter().map(|it| allocated_sizes(it).len() as u64).collect())
    };
    let whole = || (String::new(), vec![MANY]);
    assert_eq!(["closes_at_read", "closes_at_write"].map(ending), [whole(), whole()]);
}

#[test]
fn without_shared_memory_a_run_that_exits_is_whole() {
    let run = on_disk_that("no_shared_memory", allocating(MANY, "exit"));
    assert_eq!((run.output.status.code(), run.trace().damage()), (OWN_EXIT_CODE, vec![]));
    assert_eq!(allocated_sizes(&run.trace()).len() as u64, MANY);
}

#[test]
fn a_trace_copied_away_from_its_ring_says_that_its_tail_is_missing() {
    let run = record_any(&mut allocating(MANY, "kill"));
    let bytes = std::fs::read(run.path()).unwrap();
    // Opening the original moves the ring into it, and out of the copy's reach.
    assert_eq!(run.trace().damage(), []);
    let copy = Trace::from_bytes(Path::new("copy.gmt"), bytes).unwrap();
    assert_eq!(copy.damage(), [Damage::MissingTail]);
}

#[test]
fn a_stalled_recorder_never_holds_the_program_and_the_loss_is_counted() {
    let run = on_disk_that("stalls", allocating(MANY, "exit"));
    assert_eq!(run.output.status.code(), OWN_EXIT_CODE);
    let process = run.process();
    let count = |key: &str| process["memory"]["device"][key].as_u64().unwrap();
    let (kept, lost) =
        (count("allocations") + count("frees"), process["lost_events"].as_u64().unwrap());
    assert!(kept > 0 && lost > 0 && kept + lost >= 2 * MANY - 2, "{kept} kept, {lost} lost");
}

#[test]
fn a_disk_that_fills_gives_one_line_and_a_readable_trace() {
    let run = on_disk_that("fills", allocating(MANY, "exit"));
    assert_eq!(run.output.status.code(), OWN_EXIT_CODE);
    run.assert_one_warning(&["No space left"]);
    assert!(run.process()["lost_events"].as_u64().unwrap() > 0);
    assert_eq!(run.report()["leaks"], serde_json::json!([]), "a lost free is no leak");
}

#[test]
fn a_disk_that_is_full_from_the_start_gives_one_line_and_no_file() {
    let run = on_disk_that("full", allocating(10, "exit"));
    assert_eq!(run.output.status.code(), OWN_EXIT_CODE);
    run.assert_one_warning(&["No space left"]);
    assert!(run.files().is_empty());
}

#[test]
fn a_file_size_limit_never_kills_the_program() {
    let limited = |blocks: u32| {
        let script = format!("ulimit -f {blocks}; exec \"$0\" {MANY} exit");
        let run = record_any(
            simulated("sh")
                .args(["-c", &script])
                .args([simulation().join("bin/allocate_then_end")]),
        );
        assert_eq!(run.output.status.code(), OWN_EXIT_CODE, "{}", run.output.status);
        run
    };
    limited(8).assert_one_warning(&["limit"]);
    assert_eq!(limited(4096).process()["memory"]["device"]["live_bytes"], 1 + MANY);
}

#[test]
fn an_unusable_folder_gives_one_line() {
    // Not even root can create anything below a file.
    let file = NamedTempFile::new().unwrap();
    let folder = file.path().join("traces");
    let run = writing_to(&folder);
    assert_eq!(run.output.status.code(), OWN_EXIT_CODE);
    run.assert_one_warning(&[folder.to_str().unwrap()]);
}

#[test]
fn a_missing_folder_with_an_odd_name_is_created() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("my runs/é 1");
    let run = writing_to(&folder);
    assert_eq!((run.stderr().as_str(), folder.read_dir().unwrap().count()), ("", 1));
}

#[test]
fn a_bad_setting_gives_one_line_with_the_choices_and_recording_goes_on() {
    for (variable, hint) in [
        ("GPUMEMTRACE_STACKS", "native"),
        ("GPUMEMTRACE_RECORD", "off"),
        ("GPUMEMTRACE_MAX_SIZE", "2G"),
    ] {
        let run = record_any(allocating(3, "exit").env(variable, "lots\nand lots"));
        assert_eq!(run.output.status.code(), OWN_EXIT_CODE);
        run.assert_one_warning(&[variable, hint]);
        assert_eq!(allocated_sizes(&run.trace()), [1, 2, 3]);
    }
}

#[test]
fn recording_can_be_turned_off_as_an_env_file_would_say_it() {
    let run = undisturbed(example("driver_memory").env("GPUMEMTRACE_RECORD", " Off\r"));
    assert!(run.files().is_empty());
}
