//! Lets each Python under `run` start with our sitecustomize, which shows CuPy's arrays.

use super::{bundle, warn};
use std::ffi::OsString;
use std::process::Command;

const FILES: &[(&str, &[u8])] = &[
    ("sitecustomize.py", include_bytes!("../../../python/startup/sitecustomize.py")),
    ("gpumemtrace_cupy.py", include_bytes!("../../../python/startup/gpumemtrace_cupy.py")),
];

pub(super) fn add_to(command: &mut Command) {
    let mut path: OsString = match bundle::unpack(FILES) {
        Ok(folder) => folder.into(),
        Err(error) => return warn(&format!("CuPy's arrays will not be shown: {error:#}")),
    };
    // An empty entry would stand for the current folder.
    if let Some(existing) = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty()) {
        path.push(":");
        path.push(existing);
    }
    command.env("PYTHONPATH", path);
}
