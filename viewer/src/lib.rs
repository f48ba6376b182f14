//! The command line, the text reports and the terminal viewer.

#![forbid(unsafe_code)]

pub mod cli;
mod report;
mod text;
mod tui;
