//! Running a program under the library: its signals, its exit status, and the traces it leaves.

use super::bundle::LIBRARY_NAME;
use anyhow::{Context, Result};
use gpumemtrace_capture::definition::RUN_VARIABLE;
use gpumemtrace_capture::format::Ending;
use gpumemtrace_recorder::trace::{self, Ended, Trace};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::{env, fs, io};

const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// One run of a command, whose traces go to one folder.
pub struct Recording {
    folder: PathBuf,
    id: String,
    there_before: BTreeSet<PathBuf>,
}

impl Recording {
    /// Sets `command` up to be recorded.
    pub fn prepare(command: &mut Command, library: &Path, folder: &Path) -> Result<Self> {
        // The program may change folder before it starts another.
        let folder = absolute(folder).context("cannot tell the current folder")?;
        let id = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
        command.env("LD_PRELOAD", preload_list(library));
        command.env("GPUMEMTRACE_OUTPUT", &folder).env(RUN_VARIABLE, &id);
        Ok(Self { there_before: traces_in(&folder), folder, id })
    }

    /// The traces of this run: other jobs may share the folder.
    pub fn traces(&self) -> impl Iterator<Item = Trace> {
        let new =
            traces_in(&self.folder).into_iter().filter(|path| !self.there_before.contains(path));
        new.filter_map(|path| Trace::open(&path).ok()).filter(|trace| {
            let variables = &trace.dictionary().process.environment;
            variables.iter().any(|(name, value)| name == RUN_VARIABLE && *value == self.id)
        })
    }

    /// The paths of this run's traces, once the signal that killed process `pid`, if one did, is
    /// noted in its trace.
    pub fn finish(&self, pid: u32, status: ExitStatus) -> Vec<PathBuf> {
        let here = env::current_dir().unwrap_or_default();
        let (mut paths, mut killed) = (Vec::new(), Vec::new());
        for trace in self.traces() {
            let process = &trace.dictionary().process;
            if process.pid == pid && trace.ended() == Ended::Abrupt {
                killed.push((process.started_unix_ns, trace.path().to_owned()));
            }
            paths.push(trace.path().strip_prefix(&here).unwrap_or(trace.path()).to_owned());
        }
        // After an `exec`, only the last program was killed.
        if let (Some(signal), Some((_, path))) = (status.signal(), killed.into_iter().max()) {
            _ = trace::note_ending(&path, Ending::Signalled(signal as u8));
        }
        paths
    }
}

/// The folder for traces: the option, else the variable, else the empty path for the current one.
pub fn output_folder(option: Option<PathBuf>) -> PathBuf {
    option.or(env::var_os("GPUMEMTRACE_OUTPUT").map(PathBuf::from)).unwrap_or_default()
}

/// Unlike `std::path::absolute`, this takes the empty path.
pub fn absolute(folder: &Path) -> io::Result<PathBuf> {
    std::path::absolute(Path::new(".").join(folder))
}

/// Ours goes last, since sanitizers insist on being first, and replaces any other copy of ours.
fn preload_list(library: &Path) -> OsString {
    let existing = env::var("LD_PRELOAD").unwrap_or_default();
    let others =
        existing.split([' ', ':']).filter(|path| !path.is_empty() && !path.ends_with(LIBRARY_NAME));
    let mut list: OsString = others.map(|path| format!("{path}:")).collect::<String>().into();
    list.push(library);
    list
}

fn traces_in(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|path| path.extension().is_some_and(|extension| extension == "gmt")).collect()
}

/// Runs the command to its end, and passes on the signals that are sent to us meanwhile.
pub fn wait_for(command: &mut Command) -> io::Result<(u32, ExitStatus)> {
    // A signal that is ignored, as under nohup, must stay so for the program.
    let ignored = ignored_signals();
    let handled: Vec<i32> =
        FORWARDED.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0).collect();
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(handled.iter().chain(&[SIGCHLD]))?;
    let mut child = command.spawn()?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // What the terminal sends, such as Ctrl-C, reaches the program too.
        let from_a_process =
            signals.wait().filter(|info| info.si_code <= 0 && info.si_signo != SIGCHLD);
        for signal in from_a_process.filter_map(|info| Signal::from_named_raw(info.si_signo)) {
            _ = process::kill_process(Pid::from_child(&child), signal);
        }
    };
    // From here on, these interrupt the report as they would any program.
    for signal in handled {
        signal_hook::flag::register_conditional_default(signal, std::sync::Arc::new(true.into()))?;
    }
    Ok((child.id(), status))
}

fn ignored_signals() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

/// Ends this process as the program ended.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(2) as u8);
    };
    // Our core dump would replace the program's.
    _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    _ = signal_hook::low_level::emulate_default_handler(signal);
    ExitCode::from(128 + signal as u8)
}
