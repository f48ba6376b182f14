//! The GPU memory pool, in safe Rust over an upstream allocator.
