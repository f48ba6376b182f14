//! Whatever is done to a live trace, the job runs on.

use crate::common::{MIB, Recorded, record, record_any, simulated};
use crate::support::allocated_sizes;
use gpumemtrace_capture::format::{FileHeader, HEADER_BYTES};
use gpumemtrace_shared_ring::SharedRing;
use gpumemtrace_trace::Trace;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Holds 7 MiB, does `deed` to its trace, and fills its ring twice over.
fn job(deed: &str, ending: &str) -> Command {
    let script = format!(
        "import ctypes, glob, os, signal, subprocess, time, torch\n\
         kept = torch.empty(7 << 20)\n\
         os.chdir(os.environ['GPUMEMTRACE_OUTPUT'])\n\
         [trace] = glob.glob('*.gmt')\n\
         plain = dict(PATH=os.environ['PATH'], T=trace, P=str(os.getpid()))\n\
         subprocess.run({deed:?}, shell=True, check=True, env=plain)\n\
         for _ in range(40_000): torch.empty(1)\n\
         last = torch.empty(5 << 20)\n\
         print('done', flush=True)\n\
         {ending}"
    );
    let mut python = simulated("python3");
    python.args(["-c", &script]);
    python
}

/// Lets the first events reach the file: a deed in the instant of a write gets that chunk too.
fn between_writes(deed: &str) -> String {
    format!("sleep 1.5; {deed}")
}

const KILL: &str = "os.kill(os.getpid(), signal.SIGKILL)";

fn assert_has_both_tensors(run: &Recorded, path: &Path) {
    assert_eq!(run.output.status.signal(), Some(libc::SIGKILL), "{}", run.stderr());
    assert_eq!(run.stdout(), "done\n");
    let trace = Trace::open(path).unwrap();
    assert_eq!(trace.damage(), []);
    assert_eq!(allocated_sizes(&trace).last(), Some(&(5 * MIB)));
    let report = crate::common::report(path);
    assert_eq!(report["processes"][0]["memory"]["tensor"]["live_bytes"], 12 * MIB, "{report:#}");
}

fn successor_and_first(run: &Recorded) -> (PathBuf, PathBuf) {
    let [successor, first] = &run.files()[..] else { panic!("{:?}", run.files()) };
    assert!(successor.to_string_lossy().ends_with("-2.gmt"));
    (successor.clone(), first.clone())
}

#[test]
fn a_changed_trace_is_left_to_its_user_and_the_next_survives_a_kill() {
    for (deed, left) in [
        (": > $T", &b""[..]),
        ("truncate -s 8 $T", b"GPUMEMTR"),
        ("echo mine > $T", b"mine\n"),
        ("echo mine > new; mv new $T", b"mine\n"),
    ] {
        let run = record_any(&mut job(&between_writes(deed), KILL));
        let (successor, first) = successor_and_first(&run);
        assert_has_both_tensors(&run, &successor);
        assert_eq!(fs::read(first).unwrap(), left, "{deed}");
        run.assert_one_warning(&["was changed", "-2.gmt"]);
    }
}

#[test]
fn another_trace_copied_over_a_live_one_stays_as_it_is() {
    let other = crate::common::repository().join("fixtures/traces/format-1.gmt");
    let deed = format!("chmod 600 $T; cp '{}' $T", other.display());
    let run = record(&mut job(&between_writes(&deed), ""));
    let (successor, first) = successor_and_first(&run);
    assert_eq!(fs::read(first).unwrap(), fs::read(other).unwrap());
    assert_eq!(Trace::open(&successor).unwrap().damage(), []);
    assert_eq!(successor.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_trace_with_a_new_name_or_mode_goes_on_and_survives_a_kill() {
    for deed in ["mv $T renamed.gmt", "chmod 400 $T", "touch $T"] {
        let run = record_any(&mut job(deed, KILL));
        assert_has_both_tensors(&run, &run.path());
        assert_eq!(run.stderr(), "");
    }
}

#[test]
fn a_tightened_mode_outlasts_the_exit() {
    let run = record(&mut job("chmod 640 $T", ""));
    assert_eq!(header_of(&run.path()).ring_slots, 0);
    assert_eq!(run.path().metadata().unwrap().mode() & 0o777, 0o640);
}

#[test]
fn the_job_has_no_file_mapped_that_could_be_cut_under_it() {
    let run = record(&mut job("grep ' rw-s ' /proc/$P/maps >&2", ""));
    let files: Vec<_> = run.stderr().lines().map(str::to_owned).collect();
    assert!(files.iter().any(|line| line.contains("/SYSV")), "{files:?}");
    assert!(!files.iter().any(|line| line.contains("gpumemtrace-")), "{files:?}");
}

fn header_of(path: &Path) -> FileHeader {
    FileHeader::decode(&fs::read(path).unwrap()[..HEADER_BYTES as usize]).unwrap()
}

fn killed(example: &str, arguments: &[&str]) -> Recorded {
    record_any(crate::common::example(example).args(arguments))
}

#[test]
fn unread_rings_do_not_pile_up_and_their_traces_are_whole() {
    let first = killed("allocate_then_end", &["100", "kill"]);
    let header = header_of(&first.path());
    // Rings are ordered by the second in which they were made.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    let later: Vec<_> = (0..12).map(|_| killed("allocate_then_end", &["1", "kill"])).collect();
    record(&mut job("true", ""));
    assert!(SharedRing::find(&header).is_none());
    assert_eq!(allocated_sizes(&first.trace()).len(), 100);
    later.iter().for_each(|run| assert_eq!(allocated_sizes(&run.trace()), [1]));
}

#[test]
fn a_failure_is_in_the_file_even_if_the_ring_goes_with_the_process() {
    let fail = "torch.lib.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 50))";
    let run = record_any(&mut job("true", &format!("time.sleep(1); {fail}; {KILL}")));
    SharedRing::find(&header_of(&run.path())).inspect(SharedRing::remove);
    assert_eq!(run.report()["ooms"].as_array().unwrap().len(), 1);
}
