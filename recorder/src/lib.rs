//! Reads traces and explains them. It prints nothing.
//!
//! The modules are stages, and each imports only from those before it:
//! [`trace`] → `index` → [`model`] → [`simulate`] → [`diagnosis`] → [`wording`] → [`export`].

#![forbid(unsafe_code)]

pub mod analysis;
pub mod cache;
pub mod diagnosis;
mod error;
pub mod export;
mod frameworks;
mod import;
mod index;
pub mod input;
pub mod model;
mod pickle;
pub mod simulate;
pub mod symbols;
pub mod trace;
pub mod transfers;
pub mod wording;
pub mod words;

pub use error::{Error, Problem};
pub use index::phases;

/// A sum that a damaged trace cannot overflow.
pub(crate) fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
