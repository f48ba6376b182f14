//! What one pass over a run's events gathers, in bounded space. It judges nothing.

pub mod holdings;
