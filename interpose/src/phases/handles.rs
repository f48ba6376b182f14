//! The text behind each of NVTX's handles. The table takes no lock, so a fork cannot break it.

use once_cell::race::OnceBox;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const BUCKETS: usize = 1024;
const MAX_ENTRIES: usize = 100_000;

struct NvtxEntryPoint {
    handle: u64,
    text: String,
    next: OnceBox<NvtxEntryPoint>,
}

pub struct Handles {
    buckets: [OnceBox<NvtxEntryPoint>; BUCKETS],
    len: AtomicUsize,
}

impl Handles {
    pub const fn new() -> Self {
        Self { buckets: [const { OnceBox::new() }; BUCKETS], len: AtomicUsize::new(0) }
    }

    pub fn insert(&self, handle: u64, text: &str) {
        if self.get(handle).is_some() || self.len.fetch_add(1, Relaxed) >= MAX_ENTRIES {
            return;
        }
        let new =
            || Box::new(NvtxEntryPoint { handle, text: text.to_owned(), next: OnceBox::new() });
        let mut entry = self.bucket(handle).get_or_init(new);
        while entry.handle != handle {
            entry = entry.next.get_or_init(new);
        }
    }

    pub fn get(&self, handle: u64) -> Option<&str> {
        let mut entries =
            std::iter::successors(self.bucket(handle).get(), |entry| entry.next.get());
        entries.find(|entry| entry.handle == handle).map(|entry| entry.text.as_str())
    }

    fn bucket(&self, handle: u64) -> &OnceBox<NvtxEntryPoint> {
        &self.buckets[hash(handle) as usize % BUCKETS]
    }
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
