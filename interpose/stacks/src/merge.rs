//! Puts Python frames at their places among native ones.

use crate::native::{NativeFrame, ReturnSite};
use crate::python::{InterpreterRun, PythonLine};
use gpumemtrace_capture::MAX_STACK_DEPTH;

pub enum Merged<'a> {
    Native(&'static ReturnSite),
    Python(&'a PythonLine),
    Waiting(&'a PythonLine),
}

/// All innermost first. The interpreter's own frames give way to the Python frames they run.
pub fn merge<'a>(
    native: &[NativeFrame],
    mut calls: &'a [InterpreterRun],
    waiting: &'a [PythonLine],
) -> Vec<Merged<'a>> {
    let lines =
        |calls: &'a [InterpreterRun]| calls.iter().flat_map(|call| &call.lines).map(Merged::Python);
    let has_python = lines(calls).next().is_some();
    let mut merged = Vec::with_capacity(native.len() + waiting.len());
    for frame in native {
        let runs = |call: &InterpreterRun| match call.anchor {
            Some(anchor) => (frame.low..frame.high).contains(&anchor),
            None => frame.site.name.as_deref() == Some("_PyEval_EvalFrameDefault"),
        };
        if let Some(index) = calls.iter().position(runs) {
            merged.extend(lines(&calls[..=index]));
            calls = &calls[index + 1..];
            continue;
        }
        let is_left_out = match frame.site.module {
            Some(module) => module.is_ours || (has_python && module.is_python),
            // Generated code has no lasting address, so a run of it is one frame.
            None => matches!(merged.last(), Some(Merged::Native(last)) if last.module.is_none()),
        };
        if !is_left_out {
            merged.push(Merged::Native(frame.site));
        }
    }
    // These remain where the native walk ended early.
    merged.extend(lines(calls));
    merged.extend(waiting.iter().map(Merged::Waiting));
    merged.truncate(MAX_STACK_DEPTH);
    merged
}
