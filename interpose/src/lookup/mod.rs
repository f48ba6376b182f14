//! Hands out our hooks to a program that looks driver functions up at run time.

mod dlsym;
pub mod gaps;
pub mod resolver;

/// The name that the resolver knows a function by: `cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`.
fn base_name(name: &[u8]) -> &[u8] {
    name.split(|&byte| byte == b'_').next().unwrap_or(name)
}

/// Whether a function that the table lacks is one that takes, frees or moves memory.
fn looks_like_memory_call(name: &[u8]) -> bool {
    ["cuMemAlloc", "cuMemFree", "cuMemcpy"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
