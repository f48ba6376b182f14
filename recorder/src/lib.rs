//! Reads traces and explains them. It prints nothing.

#![forbid(unsafe_code)]

pub mod analysis;
pub mod cache;
mod error;
pub mod export;
mod import;
pub mod input;
pub mod model;
pub mod phases;
mod pickle;
pub mod simulate;
pub mod symbols;
pub mod trace;
pub mod transfers;
pub mod words;

pub use error::{Error, Problem};
