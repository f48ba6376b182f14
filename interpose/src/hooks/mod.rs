//! The handlers: each runs the real function, and turns its arguments into events.

pub mod arrays;
mod blocks;
pub mod code;
pub mod contexts;
pub mod copies;
mod cupy;
pub mod graphs;
pub mod managed;
pub mod memory;
pub mod sharing;
pub mod streams;
mod torch;
pub mod virtual_memory;
