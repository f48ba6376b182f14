//! `gpumemtrace demo`.

use super::bundle::{self, Bundle};
use super::supervise::{self, Recording};
use crate::report;
use crate::text::{printable, wants_colour};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

const EXAMPLES: &str = "\
Examples:
  gpumemtrace demo && gpumemtrace view";

/// Record a small training job that runs out of memory on a simulated GPU, and report on it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct DemoArguments {
    /// The folder for the trace; by default the current one [GPUMEMTRACE_OUTPUT]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(arguments: DemoArguments, bundle: &Bundle) -> Result<ExitCode> {
    let home = bundle::unpack(bundle.demo)?;
    let mut command = Command::new(home.join("bin/train"));
    // The user's settings, and above all their path to a real driver, do not apply.
    command
        .env_clear()
        .env("LD_LIBRARY_PATH", home.join("nvml"))
        .current_dir(&home)
        .stdout(Stdio::null());
    let folder = supervise::output_folder(arguments.output);
    let recording = Recording::prepare(&mut command, &bundle.library_path()?, &folder)?;
    let mut child = command.spawn().context("cannot start the demo program")?;
    let traces = recording.finish(child.id(), child.wait()?);
    ensure!(!traces.is_empty(), "the demo left no trace; choose another folder with --output");

    let text = report::text(&super::load(&traces)?, wants_colour(&std::io::stdout()));
    let trace = traces[0].to_string_lossy();
    super::print(format!(
        "{text}\nThat was a C program on a simulated GPU. Its trace is {}\n\
         Record your own with: gpumemtrace run -- python train.py\n",
        printable(&trace)
    ))?;
    Ok(ExitCode::SUCCESS)
}
