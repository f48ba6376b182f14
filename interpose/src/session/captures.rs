//! The stream captures that are open. While there is one, we avoid calls that could break it.

use super::Session;
use crate::abi::{Handle, LEGACY_STREAM};
use crate::driver;
use crate::threads::lock;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub struct Captures {
    /// Each thread's default stream has the same handle, so one can be here several times.
    streams: Mutex<Vec<Handle>>,
    any: AtomicBool,
}

impl Captures {
    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub fn open(&self, stream: Handle) {
        let mut streams = lock(&self.streams);
        streams.push(stream);
        self.any.store(true, SeqCst);
    }

    pub fn close(&self, stream: Handle) {
        let mut streams = lock(&self.streams);
        if let Some(index) = streams.iter().position(|&open| open == stream) {
            streams.swap_remove(index);
        }
        self.any.store(!streams.is_empty(), SeqCst);
    }
}

impl Session {
    /// Whether work on `stream` goes into a graph. The legacy stream cannot capture.
    pub fn is_capturing(&self, stream: Handle) -> bool {
        self.captures.any() && stream > LEGACY_STREAM && driver::is_capturing(stream) == Some(true)
    }
}
