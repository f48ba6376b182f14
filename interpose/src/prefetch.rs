//! `GPUMEMTRACE_MANAGED=prefetch`: moves managed ranges to the GPU before a kernel that takes them.
//!
//! Nothing says where a page is. But the host takes a page fault for each piece that it pulls back,
//! so a range is sent again only after enough faults to have moved a good part of it.

use crate::abi::{Handle, SUCCESS};
use crate::arguments::KernelLaunch;
use crate::threads::lock;
use crate::{driver, settings};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Below this a few faults cost no more than the call, and the range may be a flag that is polled.
const SMALLEST_RANGE: u64 = 256 << 10;
/// One fault moves 2 MiB at most, so this asks for a quarter of the range or more.
const BYTES_PER_FAULT: u64 = 8 << 20;
/// The host cannot have pulled much back between two launches this close.
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
/// A prefetch leaves this share of the card free, so that it evicts nothing.
const HEADROOM_DIVISOR: u64 = 20;

pub struct Prefetcher {
    enabled: AtomicBool,
    /// Whether `ranges` has any, so that other programs' launches take no lock.
    any: AtomicBool,
    /// The ranges that are ours to move, by address.
    ranges: Mutex<BTreeMap<u64, PrefetchedRange>>,
    said_memory_is_short: AtomicBool,
}

struct PrefetchedRange {
    size: u64,
    last_use: Option<RangeUse>,
}

#[derive(Clone, Copy)]
struct RangeUse {
    device: u8,
    time: Instant,
    host_faults: u64,
}

impl Prefetcher {
    pub fn from_environment() -> Self {
        let choices = [("observe", false), ("prefetch", true)];
        Self {
            enabled: settings::choice("GPUMEMTRACE_MANAGED", &choices).into(),
            any: false.into(),
            ranges: Mutex::default(),
            said_memory_is_short: false.into(),
        }
    }

    pub fn adopt(&self, address: u64, size: u64) {
        self.leave_alone(address, size);
        if self.enabled.load(Relaxed) && size >= SMALLEST_RANGE {
            let mut ranges = lock(&self.ranges);
            ranges.insert(address, PrefetchedRange { size, last_use: None });
            self.any.store(true, Relaxed);
        }
    }

    /// Forgets the ranges that these bytes touch: they are freed, or the program places them.
    #[inline]
    pub fn leave_alone(&self, address: u64, size: u64) {
        if !self.any.load(Relaxed) {
            return;
        }
        let mut ranges = lock(&self.ranges);
        while let Some((&start, range)) = ranges.range(..address.saturating_add(size)).next_back()
            && start + range.size > address
        {
            ranges.remove(&start);
        }
        self.any.store(!ranges.is_empty(), Relaxed);
    }

    #[inline]
    pub fn has_ranges(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// Sends the ranges that a launch takes, and tells `sent` of each. Returns what the user is to be told.
    pub fn before_launch(
        &self,
        launch: KernelLaunch,
        (device, stream): (u8, Handle),
        mut sent: impl FnMut(u64, u64),
    ) -> Option<String> {
        const INVALID_DEVICE: i32 = 101;
        let Some(words) = launch.words() else {
            return self.give_up("it needs a driver for CUDA 12.4 or later");
        };
        let mut skipped = false;
        for (address, size) in self.take_due(&words, device) {
            if !has_room(size) {
                skipped = true;
                continue;
            }
            match driver::prefetch(address, size, device, stream) {
                Some(SUCCESS) => sent(address, size),
                None | Some(INVALID_DEVICE) => {
                    return self.give_up("this GPU or system cannot prefetch managed memory");
                }
                // The range went with its context.
                Some(_) => self.leave_alone(address, size),
            }
        }
        (skipped && !self.said_memory_is_short.swap(true, Relaxed)).then(|| {
            "GPUMEMTRACE_MANAGED=prefetch skips ranges that the card has no room for".to_owned()
        })
    }

    /// The ranges that the words point into and that are likely to be on the host.
    fn take_due(&self, words: &[u64], device: u8) -> Vec<(u64, u64)> {
        let (time, mut faults, mut due) = (Instant::now(), None, Vec::new());
        let mut ranges = lock(&self.ranges);
        for &word in words {
            let Some((&start, range)) = ranges.range_mut(..=word).next_back() else { continue };
            match range.last_use {
                _ if word - start >= range.size => {}
                // Two GPUs would take it from each other.
                Some(last) if last.device != device => _ = ranges.remove(&start),
                Some(last) if time.saturating_duration_since(last.time) < SHORTEST_PAUSE => {}
                last => {
                    let host_faults = *faults.get_or_insert_with(host_faults);
                    let since = |last: RangeUse| host_faults.saturating_sub(last.host_faults);
                    if last.is_none_or(|last| since(last) > range.size / BYTES_PER_FAULT) {
                        due.push((start, range.size));
                    }
                    range.last_use = Some(RangeUse { device, time, host_faults });
                }
            }
        }
        due
    }

    fn give_up(&self, reason: &str) -> Option<String> {
        let was_enabled = self.enabled.swap(false, Relaxed);
        self.leave_alone(0, u64::MAX);
        was_enabled.then(|| format!("GPUMEMTRACE_MANAGED=prefetch does nothing: {reason}"))
    }
}

fn has_room(size: u64) -> bool {
    let fits = |(free, total): (u64, u64)| size.saturating_add(total / HEADROOM_DIVISOR) <= free;
    driver::memory_info().is_none_or(fits)
}

/// The page faults of all this process's threads so far.
fn host_faults() -> u64 {
    // SAFETY: `rusage` is plain numbers, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}
