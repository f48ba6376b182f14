//! Small pieces of Python that other parts of the library need to have run.

use super::interpreter::{CPython, PythonThread};
use crate::loader::Address;
use std::cell::Cell;
use std::ffi::{CStr, c_int};

/// Gets a function that executes source in a namespace of its own. Its errors are dropped.
pub type Errand = fn(&dyn Fn(&CStr));

/// Has `errand` run once, in a pending call. False if this process runs no Python.
pub fn run_soon(errand: Errand, thread: PythonThread) -> bool {
    CPython::running().is_some_and(|python| python.call_soon(run, errand as Address, thread))
}

extern "C" fn run(errand: Address) -> c_int {
    let Some(python) = CPython::running().and_then(CPython::locked) else { return 0 };
    // SAFETY: it is the function that `run_soon` passed.
    let errand = unsafe { std::mem::transmute::<Address, Errand>(errand) };
    let is_interrupted = Cell::new(false);
    let execute = |source: &CStr| {
        if !is_interrupted.get() && python.execute(source, c"<gpumemtrace>").is_none() {
            is_interrupted.set(!python.drop_own_error());
        }
    };
    python.without_compiler(|| errand(&execute));
    -c_int::from(is_interrupted.get())
}
