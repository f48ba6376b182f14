//! Placing pinned memory on the NUMA node nearest its GPU.

use super::calls;
use std::ptr::{null, null_mut};

const DEFAULT_POLICY: i32 = 0;
const PREFERRED_POLICY: i32 = 1;
const MASK_WORDS: usize = 16;

/// `None` where the system does not say, which it writes as -1.
pub fn nearest_node(device: u8) -> Option<u32> {
    let path = format!("/sys/bus/pci/devices/{}/numa_node", calls::pci_address(device)?);
    std::fs::read_to_string(path)
        .ok()?
        .trim()
        .parse()
        .ok()
        .filter(|&node| node < MASK_WORDS as u32 * 64)
}

/// Runs `work` with this thread's new pages going to `node`. A policy of the user's, as from `numactl`, stands.
pub fn preferring<T>(node: Option<u32>, work: impl FnOnce() -> T) -> T {
    let changed = node.is_some_and(|node| {
        let (mut policy, mut mask) = (-1, [0u64; MASK_WORDS]);
        mask[node as usize / 64] = 1 << (node % 64);
        // SAFETY: the kernel writes one int, and reads as many bits as the mask has.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut policy,
                null_mut::<u64>(),
                0usize,
                0usize,
                0usize,
            );
            policy == DEFAULT_POLICY
                && libc::syscall(
                    libc::SYS_set_mempolicy,
                    PREFERRED_POLICY,
                    mask.as_ptr(),
                    MASK_WORDS * 64 + 1,
                ) == 0
        }
    });
    let result = work();
    if changed {
        // SAFETY: the default policy takes no mask.
        unsafe { libc::syscall(libc::SYS_set_mempolicy, DEFAULT_POLICY, null::<u64>(), 0usize) };
    }
    result
}
