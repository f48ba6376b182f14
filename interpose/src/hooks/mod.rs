//! The handlers: each runs the real function, and turns its arguments into events.

pub mod arrays;
pub mod code;
pub mod contexts;
pub mod copies;
pub mod graphs;
pub mod managed;
pub mod memory;
pub mod sharing;
pub mod streams;
pub mod virtual_memory;
