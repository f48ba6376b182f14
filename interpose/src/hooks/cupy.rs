//! What the memory hook in python/startup calls for each of CuPy's blocks.

use super::blocks;
use gpumemtrace_capture::AllocFlags;
use std::ffi::c_int;

/// With no address, the request was empty or it failed.
#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_block_allocated(device: c_int, address: u64, size: u64) {
    match (address, size) {
        (0, 0) => {}
        (0, _) => blocks::refused(device as u8, size, AllocFlags::CUPY),
        _ => blocks::allocated(device as u8, address, size, AllocFlags::CUPY),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gpumemtrace_block_freed(device: c_int, address: u64) {
    blocks::freed(device as u8, address);
}
