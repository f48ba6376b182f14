//! The stream captures that are open. While there is one, we avoid calls that could break it.

use super::Session;
use crate::abi::{Handle, LEGACY_STREAM};
use crate::driver;
use crate::threads::lock;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// The driver judges a call as it begins, so a new capture need only let the calls under way get that far.
const LONGEST_CAPTURE_DELAY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Captures {
    /// Each thread's default stream has the same handle, so one can be here several times.
    streams: Mutex<Vec<Handle>>,
    any: AtomicBool,
    /// Calls of ours under way that would break a capture.
    fragile_calls: AtomicU32,
}

impl Captures {
    #[inline]
    pub fn any(&self) -> bool {
        self.any.load(SeqCst)
    }

    /// Runs calls that an open capture would not survive, unless one is open.
    #[inline]
    pub fn unless_open<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.fragile_calls.fetch_add(1, SeqCst);
        let result = (!self.any()).then(work);
        self.fragile_calls.fetch_sub(1, SeqCst);
        result
    }

    /// For a thread that is about to begin a capture.
    pub fn open(&self, stream: Handle) {
        let mut streams = lock(&self.streams);
        streams.push(stream);
        self.any.store(true, SeqCst);
        drop(streams);
        let since = Instant::now();
        while self.fragile_calls.load(SeqCst) > 0 && since.elapsed() < LONGEST_CAPTURE_DELAY {
            std::thread::sleep(Duration::from_micros(20));
        }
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
