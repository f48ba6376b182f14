//! The command line: a file for each subcommand, and what they share.

mod bundle;
mod calibrate;
mod demo;
mod diff;
mod doctor;
mod export;
mod fit;
mod lib_path;
mod manual;
mod moment;
mod output_file;
mod python_query;
mod python_startup;
mod report;
mod run;
mod simulate;
mod snapshot;
mod supervise;
mod view;

pub use bundle::Bundle;

use crate::text::printable;
use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use gpumemtrace_recorder::model::{Job, Progress};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  gpumemtrace demo                     Try it, with no GPU
  gpumemtrace run -- python train.py   Record a program, and say why it ran out of memory
  gpumemtrace view                     Explore the latest run in this folder
  gpumemtrace report snapshot.pickle   Diagnose a PyTorch memory snapshot";

/// Records the GPU memory of unmodified CUDA programs, and says where it went.
#[derive(Parser)]
#[command(name = "gpumemtrace", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Arguments>),
    Report(report::Arguments),
    Snapshot(snapshot::Arguments),
    Diff(diff::Arguments),
    View(view::Arguments),
    Demo(demo::Arguments),
    LibPath(lib_path::Arguments),
    Doctor(doctor::Arguments),
    Simulate(simulate::Arguments),
    Fit(fit::Arguments),
    Export(export::Arguments),
    Completions(manual::Completions),
    Man(manual::ManPage),
    #[command(subcommand, hide = true)]
    PythonQuery(python_query::Question),
}

/// Runs the program. Every error exits with 2.
pub fn main(bundle: &Bundle) -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(arguments) => run::run(*arguments, bundle),
        Command::Report(arguments) => report::run(arguments),
        Command::Snapshot(arguments) => snapshot::run(arguments),
        Command::Diff(arguments) => diff::run(arguments),
        Command::View(arguments) => view::run(arguments),
        Command::Demo(arguments) => demo::run(arguments, bundle),
        Command::LibPath(arguments) => lib_path::run(arguments, bundle),
        Command::Doctor(arguments) => doctor::run(arguments, bundle),
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Fit(arguments) => fit::run(arguments),
        Command::Export(arguments) => export::run(arguments),
        Command::Completions(arguments) => manual::completions(arguments, Arguments::command()),
        Command::PythonQuery(question) => python_query::run(question),
        Command::Man(_) => manual::man(Arguments::command()),
    };
    outcome.unwrap_or_else(|error| {
        warn(&format!("{error:#}"));
        ExitCode::from(2)
    })
}

/// One line on standard error.
fn warn(message: &str) {
    _ = writeln!(io::stderr(), "gpumemtrace: {}", printable(message));
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
fn print(output: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

/// Reads traces, folders of them and snapshots.
fn load(paths: &[PathBuf]) -> Result<Job> {
    Ok(with_progress(|progress| Job::open(paths, progress))?)
}

/// Does `work`, with a progress bar if it takes long and standard error is a terminal.
fn with_progress<T>(work: impl FnOnce(&Progress) -> T) -> T {
    const PATIENCE: Duration = Duration::from_millis(200);
    let progress = Progress::default();
    let (working, finished) = crossbeam_channel::bounded::<()>(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let style = ProgressStyle::with_template("Reading {bar:30} {human_pos} events");
            let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
            while finished.recv_timeout(PATIENCE).is_err_and(|error| error.is_timeout()) {
                let (done, expected) = progress.events();
                bar.set_length(expected);
                bar.set_position(done);
            }
            bar.finish_and_clear();
        });
        let _working = working;
        work(&progress)
    })
}
