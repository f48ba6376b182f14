//! What we make of an answer from `cuGetProcAddress`.
//!
//! One name stands for several functions with different signatures. The address that the driver
//! returned says which it is; the requested version decides only where the address does not.

use crate::abi::{SUCCESS, Status};
use crate::arguments::{Arg, ArgText};
use crate::entry::EntryPoint;
use crate::loader::Address;
use crate::{driver, gaps};

/// A later version may select signatures that the table does not have.
const NEWEST_KNOWN_VERSION: i32 = 13050;
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// Replaces the function in `out` with its hook.
pub fn substitute(
    entries: &[EntryPoint],
    status: Status,
    name: ArgText,
    out: Arg<usize>,
    version: i32,
    flags: u64,
) -> Status {
    let found = if status == SUCCESS { out.get() as Address } else { std::ptr::null_mut() };
    let Some(name) = (!found.is_null()).then(|| name.get()).flatten() else { return status };
    let base = base_name(name.to_bytes());
    let variants = entries.iter().filter(|entry| base_name(entry.name.to_bytes()) == base);
    let hooked = variants.clone().next().is_some();
    // A driver whose own references bind to our exports hands out a hook already.
    if !(hooked || looks_like_memory_call(base)) || variants.clone().any(|v| v.is_ours(found)) {
        return status;
    }

    let per_thread = flags & PER_THREAD_DEFAULT_STREAM != 0;
    let by_version = variants
        .clone()
        .filter(|entry| entry.since <= version && (per_thread || !entry.per_thread))
        .max_by_key(|entry| (entry.since, entry.per_thread));
    let is_found = |entry: &&EntryPoint| driver::symbol(entry.name) == found;
    let entry = by_version
        .into_iter()
        .chain(variants)
        .find(is_found)
        .or(by_version.filter(|_| version <= NEWEST_KNOWN_VERSION));
    let hook = entry.and_then(|entry| entry.stand_in_for(found));
    out.set(hook.unwrap_or_else(|| gaps::pass_through(name, Some(version), found)) as usize);
    status
}

/// The name that the resolver knows a function by: `cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`.
pub fn base_name(name: &[u8]) -> &[u8] {
    name.split(|&byte| byte == b'_').next().unwrap_or(name)
}

/// Whether a function that the table lacks is one that takes, frees or moves memory.
pub fn looks_like_memory_call(name: &[u8]) -> bool {
    ["cuMemAlloc", "cuMemFree", "cuMemcpy"].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
