//! One resolved frame of a stack.

use crate::text::is_obeyed;
use serde::Serialize;
use std::fmt;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Frame {
    /// Demangled, without parameters.
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// The path of the executable or library, for recorded native frames.
    pub module: Option<Arc<str>>,
    /// The return address within `module`. Inlined frames share it with the frame around them.
    pub offset: Option<u64>,
    pub kind: FrameKind,
    #[serde(skip)]
    pub role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FrameKind {
    Python,
    /// Python code of another thread, which waited while this one worked.
    Waiting,
    #[default]
    Native,
}

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    #[default]
    User,
    /// Frameworks, installed packages, standard libraries and generated code.
    Library,
    /// The CUDA runtime, static or shared, and the driver.
    CudaRuntime,
    /// The interpreter, and what starts processes and threads.
    Plumbing,
}

impl Frame {
    /// The source file without its folder.
    pub fn file_name(&self) -> Option<&str> {
        self.file.as_deref().map(base_name)
    }

    /// The module without its folder.
    pub fn module_name(&self) -> Option<&str> {
        self.module.as_deref().map(base_name)
    }

    /// `model.py:88`, or failing that the module, with the offset if the function is unknown.
    pub fn location(&self) -> Option<String> {
        Some(match self.location_parts()? {
            (file, Some(line), _) => format!("{file}:{line}"),
            (module, _, Some(offset)) => format!("{module}+{offset:#x}"),
            (name, ..) => name.to_owned(),
        })
    }

    pub fn has_location_of(&self, other: &Self) -> bool {
        self.location_parts() == other.location_parts()
    }

    fn location_parts(&self) -> Option<(&str, Option<u32>, Option<u64>)> {
        let offset = self.offset.filter(|_| self.function.is_none());
        let in_module = || Some((self.module_name()?, None, offset));
        self.file_name().map(|file| (file, self.line, None)).or_else(in_module)
    }
}

pub(super) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `forward (model.py:88)`, `gemm (libblas.so)`, `app+0x1a2b` or `main (train.py:9, waiting)`.
/// Control characters are replaced, as names come from the trace.
impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.kind == FrameKind::Waiting { ", waiting" } else { "" };
        let text = match (&self.function, self.location()) {
            (Some(function), Some(location)) => format!("{function} ({location}{mark})"),
            (Some(function), None) => format!("{function}{mark}"),
            (None, Some(location)) => format!("{location}{mark}"),
            (None, None) => "[unknown code]".to_owned(),
        };
        formatter.pad(&text.replace(is_obeyed, "\u{fffd}"))
    }
}
