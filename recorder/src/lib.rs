//! Reads traces and explains them. It prints nothing.

#![forbid(unsafe_code)]

mod error;
mod import;
pub mod input;
mod pickle;
pub mod simulate;
pub mod symbols;
pub mod trace;

pub use error::{Error, Problem};
