//! `gpumemtrace diff`.

use super::moment::When;
use crate::report::difference::{Difference, Holdings};
use crate::text::wants_colour;
use anyhow::{Result, anyhow};
use gpumemtrace_recorder::model::{Job, Model, Moment};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const EXAMPLES: &str = "\
A moment is peak, oom, start, end, step:N, event:N, or a time such as 90s.

Examples:
  gpumemtrace diff before.gmt after.gmt          two runs, each at its peak
  gpumemtrace diff run.gmt@step:10 @step:200     two moments of one run";

/// Compare the memory in use, by call site, between two runs or two moments
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A trace, a folder of traces or a PyTorch snapshot, as PATH or PATH@MOMENT
    a: PathBuf,
    /// The same, or @MOMENT for another moment of A
    b: PathBuf,
    /// The moment of a side that names none
    #[arg(long, value_name = "MOMENT", default_value = "peak")]
    at: When,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (path_a, when_a) = split(&arguments.a, arguments.at)?;
    let (path_b, when_b) = split(&arguments.b, arguments.at)?;
    let load = |path: Option<&Path>| super::load(&Vec::from_iter(path.map(Path::to_owned)));
    let job_a = load(path_a)?;
    let other = path_b.filter(|_| path_b != path_a).map(|path| load(Some(path))).transpose()?;
    let name = |path: Option<&Path>, when| {
        format!("{} at {when}", path.map_or("the latest run".into(), Path::to_string_lossy))
    };
    let before = Holdings::new(name(path_a, when_a), moments(&job_a, when_a)?);
    let after = moments(other.as_ref().unwrap_or(&job_a), when_b)?;
    let after = Holdings::new(name(path_b.or(path_a), when_b), after);
    let found = Difference::new([before, after], other.is_some());
    super::print(match arguments.json {
        true => format!("{:#}\n", found.json()),
        false => found.text(wants_colour(&std::io::stdout())),
    })?;
    Ok(ExitCode::SUCCESS)
}

/// A file's own name can have an `@` in it.
fn split(word: &Path, usual: When) -> Result<(Option<&Path>, When)> {
    let bytes = word.as_os_str().as_bytes();
    let Some(at) = bytes.iter().rposition(|&byte| byte == b'@').filter(|_| !word.exists()) else {
        return Ok((Some(word), usual));
    };
    let when = String::from_utf8_lossy(&bytes[at + 1..]).parse().map_err(|choices| {
        anyhow!("{}: no such file, and no moment after the @: {choices}", word.display())
    })?;
    Ok(((at > 0).then(|| Path::new(OsStr::from_bytes(&bytes[..at]))), when))
}

/// Those of a job's processes that have such a moment, each with it.
fn moments(job: &Job, when: When) -> Result<Vec<(&Model, Moment)>> {
    // The blocks of the peak are known even where the size cap has dropped its events.
    if when == When::Peak {
        return Ok(job.processes.iter().map(|model| (model, model.peak())).collect());
    }
    let each = job.processes.iter().map(|model| Ok((model, when.find(model)?)));
    let (found, missing): (Vec<Result<_>>, Vec<_>) = each.partition(Result::is_ok);
    if found.is_empty() { missing } else { found }.into_iter().collect()
}
