//! `gpumemtrace view`.

use anyhow::{Result, ensure};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  gpumemtrace view
  gpumemtrace view --follow traces/";

/// Explore a trace in the terminal: timeline, memory map, call tree, leaks and replay
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ViewArguments {
    /// Traces, folders of traces or PyTorch snapshots [default: the latest run in this folder]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Keep up with a job that is still running
    #[arg(short, long)]
    follow: bool,
    /// Draw with ASCII characters only
    #[arg(long)]
    ascii: bool,
}

pub fn run(arguments: ViewArguments) -> Result<ExitCode> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    ensure!(
        io::stdout().is_terminal() && !is_dumb,
        "view needs a terminal (with ssh, add -t); without one, use `gpumemtrace report`"
    );
    crate::tui::run(arguments.paths, arguments.follow, arguments.ascii)?;
    Ok(ExitCode::SUCCESS)
}
