//! Decides which memory is on the card when not all of it fits.
//!
//! Memory moves in *pieces*. When a launch needs one that is on the host, the planner finds the earlier
//! launch that is most like it, and expects what followed that one to follow again. The pieces that
//! free the most bytes for the longest then go. Only speed depends on the answer.

#![forbid(unsafe_code)]

mod history;
mod plan;

pub use history::LaunchHistory;
pub use plan::{Leeway, PieceState, PlannedMoves};

/// In the order of allocation, and never used for a second piece.
pub type PieceId = u64;
