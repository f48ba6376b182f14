//! The preloaded library: hooks the CUDA driver and PyTorch, and writes the trace.
//!
//! `table` lists the entry points and `lookup` hands them out. Each goes through `call` to its
//! handler in `hooks`, which writes events to the `session`'s `trace`. With the pool on,
//! `pooling` stands between the handlers and the driver.

mod abi;
mod call;
mod counters;
mod driver;
mod entry;
mod hooks;
mod loader;
mod lookup;
mod phases;
mod pooling;
mod prefetch;
mod sampling;
mod session;
mod settings;
mod table;
mod trace;

use std::fmt::Display;
use std::io::Write;

/// Writes one line to standard error, in one piece and without the lock that a fork could leave
/// held.
fn warn(message: impl Display) {
    let mut line = Vec::new();
    _ = writeln!(line, "gpumemtrace: {}", message.to_string().replace(char::is_control, "?"));
    // SAFETY: the pointer and length are those of `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}
