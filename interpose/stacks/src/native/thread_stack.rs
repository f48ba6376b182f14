//! The extent of a thread's stack, and more room when it runs short.

use super::arch::call_on_stack;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Parsing unwind tables and encoding definitions need far less than this, even unoptimised.
const ROOM: usize = 96 << 10;
/// An unlimited main stack is reported as reaching down to the heap, which may grow into it.
const LARGEST_STACK: usize = 1 << 30;

/// Empty if the C library does not know it.
#[derive(Clone, Copy, Default)]
pub struct ThreadStack {
    low: usize,
    pub high: usize,
}

impl ThreadStack {
    pub fn current() -> Self {
        let mut attributes = MaybeUninit::uninit();
        let (mut low, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are read and destroyed only once they have been initialised.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
        }
        let high = low.addr() + size;
        Self { low: high - size.min(LARGEST_STACK), high }
    }

    #[inline]
    pub fn contains(self, address: usize) -> bool {
        (self.low..self.high).contains(&address)
    }

    /// Runs `work`, on a temporary stack if this one is nearly full or is not the one in use.
    pub fn with_room<T>(self, work: impl FnOnce() -> T) -> T {
        let here = std::ptr::from_ref(&self).addr();
        if self.contains(here) && here - self.low >= ROOM {
            return work();
        }
        let (mut work, mut result) = (Some(work), None);
        on_new_stack(&mut || result = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))));
        result.expect("the work ran").unwrap_or_else(|panic| resume_unwind(panic))
    }
}

fn on_new_stack(mut work: &mut dyn FnMut()) {
    unsafe extern "C" fn run(work: *mut c_void) {
        // SAFETY: this is the reference passed below, which outlives the call.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    let mut memory = Box::<[u8]>::new_uninit_slice(ROOM);
    let top = memory.as_mut_ptr_range().end.expose_provenance() & !15;
    // SAFETY: the memory is ours until the call returns, and `run` gets the argument it expects.
    unsafe { call_on_stack((&raw mut work).cast(), run, top) }
}
