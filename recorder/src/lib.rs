//! Reads traces and explains them.

#![forbid(unsafe_code)]

pub mod symbols;
