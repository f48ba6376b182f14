//! The layers that may reroute a call on its way from the recording to the driver.
//!
//! They stand in for the real function, *beneath* the handlers: a trace shows what the program saw,
//! and a layer's block never reaches the driver's free, even after the recording has stopped on a fault.

pub mod calls;
mod peers;
mod ranges;
mod request;

pub use peers::Peers;
pub use ranges::ByteRanges;
pub use request::DriverRequest;

use crate::abi::Status;
use crate::driver::{self, Residence};
use crate::session::LiveContext;
use crate::threads::Guard;
use gpumemtrace_capture::Op;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub trait ReroutingLayer: Sync {
    /// Answers the call itself, or passes it on, as often as it likes.
    fn serve(&'static self, request: &DriverRequest, beneath: &mut Beneath) -> Status;

    /// Device memory that the layer holds, and would give back.
    fn idle_bytes(&self, _device: u8) -> u64 {
        0
    }

    fn release_idle(&self) {}

    /// The device whose memory `address` stands in for, where the driver would say otherwise.
    fn device_of(&self, _address: u64) -> Option<u8> {
        None
    }

    /// The driver's destructors are about to run.
    fn before_exit(&self) {}
}

pub type LayerStack = &'static [&'static dyn ReroutingLayer];

/// What a layer can learn of who makes the call, and tell the recording.
pub trait Caller {
    fn context(&mut self) -> LiveContext;
    /// Whether the caller, past the CUDA runtime, is in a library whose name has such a prefix.
    fn is_from(&mut self, libraries: &[&str]) -> bool;
    fn note_pooled(&mut self);
    /// Records a fact about `device`, ahead of the call's own event.
    fn note_on(&mut self, device: u8, op: Op);
}

/// The rest of a call's way: the lower layers, and then the real function.
pub struct Beneath<'a, 'call> {
    pub layers: LayerStack,
    pub real: &'a dyn Fn() -> Status,
    /// `None` for a call that is not recorded, and after a fault of ours. A layer then takes no new memory.
    pub caller: Option<&'a mut (dyn Caller + 'call)>,
}

impl Beneath<'_, '_> {
    #[inline]
    pub fn pass(&mut self, request: &DriverRequest) -> Status {
        let Some((top, layers)) = self.layers.split_first() else { return (self.real)() };
        top.serve(
            request,
            &mut Beneath { layers, real: self.real, caller: self.caller.as_deref_mut() },
        )
    }
}

static INSTALLED: AtomicPtr<Vec<&'static dyn ReroutingLayer>> = AtomicPtr::new(null_mut());

/// Takes the layers that are switched on, the top one first.
pub fn install(layers: Vec<&'static dyn ReroutingLayer>) {
    if !layers.is_empty() {
        INSTALLED.store(Box::into_raw(Box::new(layers)), Release);
    }
}

#[inline]
pub fn installed() -> LayerStack {
    // SAFETY: a stored list is never changed or freed.
    unsafe { INSTALLED.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
}

/// The layers, unless this thread is inside a hook already: then the call is ours, or the driver's own.
#[inline]
pub fn for_program() -> LayerStack {
    Some(installed()).filter(|layers| !layers.is_empty() && !Guard::is_held()).unwrap_or(&[])
}

/// [`driver::residence`], as the program would be told.
pub fn residence(address: u64) -> Option<Residence> {
    let stands_in = || installed().iter().find_map(|layer| layer.device_of(address));
    driver::residence(address).map(|found| match found {
        Residence::Host => stands_in().map_or(found, Residence::Device),
        _ => found,
    })
}

/// A forked child cannot use its parent's contexts, and leaves the layers and their locks behind.
pub fn abandon_after_fork() {
    INSTALLED.store(null_mut(), Relaxed);
}

/// Ticks every few milliseconds, and is read without a system call. In nanoseconds.
pub fn coarse_clock() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
