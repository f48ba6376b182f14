//! The CUDA program that `doctor --calibrate` records: blocking copies of every kind.

use crate::probe::{call, open_first_device};

const LARGEST: usize = 32 << 20;
/// Each size, and how often it is copied.
const ROUNDS: [(usize, usize); 4] = [(256, 100), (4 << 10, 100), (8 << 20, 10), (LARGEST, 10)];

pub fn copy_every_kind() -> Result<(), String> {
    let driver = open_first_device()?;
    let (mut device, mut pinned) = (0, std::ptr::null_mut());
    let mut pageable = vec![1u8; LARGEST];
    call!(driver, "cuMemAlloc_v2"(&mut device => *mut u64, 2 * LARGEST => usize))?;
    call!(driver, "cuMemAllocHost_v2"(&mut pinned => *mut *mut u8, LARGEST => usize))?;
    for size in ROUNDS.into_iter().flat_map(|(size, times)| std::iter::repeat_n(size, times)) {
        for host in [pinned, pageable.as_mut_ptr()] {
            call!(driver, "cuMemcpyHtoD_v2"(device => u64, host => *mut u8, size => usize))?;
            // An upload from pageable memory returns before its last part has arrived.
            call!(driver, "cuCtxSynchronize"())?;
            call!(driver, "cuMemcpyDtoH_v2"(host => *mut u8, device => u64, size => usize))?;
        }
        call!(driver, "cuMemcpyDtoD_v2"(device + LARGEST as u64 => u64, device => u64, size => usize))?;
        call!(driver, "cuCtxSynchronize"())?;
    }
    call!(driver, "cuMemFreeHost"(pinned => *mut u8))?;
    call!(driver, "cuMemFree_v2"(device => u64))
}
