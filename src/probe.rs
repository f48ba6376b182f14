//! The small CUDA program that `doctor` records, to see what a recording gets on this machine.

use dlopen2::raw::Library;
use std::mem::ManuallyDrop;

/// Calls a driver function, and turns a failure into a message.
macro_rules! call {
    ($driver:expr, $name:literal ($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use gives the function's signature in cuda.h, and valid arguments.
        let status = unsafe {
            let function = $driver.symbol::<unsafe extern "C" fn($($type),*) -> i32>($name);
            function.map_err(|_| format!("the driver has no {}", $name))?($($argument),*)
        };
        match status {
            0 => Ok(()),
            100 => Err("the driver finds no GPU".to_owned()),
            _ => Err(format!("{} failed with CUDA error {status}", $name)),
        }
    }};
}

pub(crate) use call;

/// The driver, with the first device's context current. It has threads of its own, and must stay
/// loaded.
pub fn open_first_device() -> Result<ManuallyDrop<Library>, String> {
    let driver = Library::open("libcuda.so.1").map_err(|_| "libcuda.so.1 is not installed")?;
    let (driver, mut context) = (ManuallyDrop::new(driver), 0);
    call!(driver, "cuInit"(0 => u32))?;
    call!(driver, "cuDevicePrimaryCtxRetain"(&mut context => *mut usize, 0 => i32))?;
    call!(driver, "cuCtxSetCurrent"(context => usize))?;
    Ok(driver)
}

/// Takes and frees a little memory on the first device.
pub fn allocate_and_free() -> Result<(), String> {
    let (driver, mut address) = (open_first_device()?, 0);
    call!(driver, "cuMemAlloc_v2"(&mut address => *mut u64, 1 << 20 => usize))?;
    call!(driver, "cuMemFree_v2"(address => u64))
}
