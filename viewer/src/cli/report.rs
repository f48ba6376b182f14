//! `gpumemtrace report`.

use crate::report;
use crate::text::wants_colour;
use anyhow::Result;
use std::path::PathBuf;
use std::process::ExitCode;

/// Say why memory ran out, who held it at the peak, and what leaked
#[derive(clap::Args)]
pub struct Arguments {
    /// Traces, folders of traces or PyTorch snapshots [default: the latest run in this folder]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let job = super::load(&arguments.paths)?;
    if arguments.json {
        super::print(format!("{:#}\n", report::json(&job)))?;
    } else {
        super::print(report::text(&job, wants_colour(&std::io::stdout())))?;
    }
    Ok(ExitCode::SUCCESS)
}
