//! The kinds of copy, and the sums that are kept for them.

use crate::{Direction, HostMemory};
use serde::{Deserialize, Serialize};
use std::fmt;

/// Below this size a copy's time is mostly latency.
pub const SMALL: u64 = 64 << 10;

/// A kind of copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Route {
    pub direction: Direction,
    /// `None` between plain device allocations.
    pub memory: Option<HostMemory>,
    /// From one GPU to another.
    pub peer: bool,
}

impl Route {
    pub fn crosses_link(self) -> bool {
        matches!(self.direction, Direction::HostToDevice | Direction::DeviceToHost)
    }

    pub fn is_pageable(self) -> bool {
        self.memory == Some(HostMemory::Pageable)
    }

    pub fn is_pinned(self) -> bool {
        matches!(self.memory, Some(HostMemory::Pinned | HostMemory::Mapped))
    }

    pub fn pinned(self) -> Self {
        Self { memory: Some(HostMemory::Pinned), ..self }
    }

    pub fn reversed(self) -> Self {
        let direction = match self.direction {
            Direction::HostToDevice => Direction::DeviceToHost,
            Direction::DeviceToHost => Direction::HostToDevice,
            other => other,
        };
        Self { direction, ..self }
    }

    /// The host memory's name in JSON and in text.
    pub fn memory_key(self) -> Option<&'static str> {
        self.memory.map(|memory| match memory {
            HostMemory::Pageable => "pageable",
            HostMemory::Pinned => "pinned",
            HostMemory::Mapped => "mapped",
            HostMemory::Managed => "managed",
        })
    }
}

/// `to GPU, pageable`.
impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = match self.direction {
            Direction::HostToDevice => "to GPU",
            Direction::DeviceToHost => "to host",
            Direction::DeviceToDevice if self.peer => "between GPUs",
            Direction::DeviceToDevice => "within GPU",
            Direction::HostToHost => "within host",
        };
        match self.memory_key() {
            Some(memory) => formatter.pad(&format!("{way}, {memory}")),
            None => formatter.pad(way),
        }
    }
}

/// Some copies, added up. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub count: u64,
    pub bytes: u64,
    /// Time in the calls, and in a wait that directly followed one. It includes waiting for
    /// earlier kernels, and of an asynchronous copy only the issuing.
    pub host_time: u64,
    /// The copies that the host sat through with nothing queued ahead, so that their own time is
    /// known.
    pub timed_count: u64,
    timed_bytes: u64,
    timed_time: u64,
}

impl Traffic {
    pub fn one(bytes: u64, host_time: u64, is_timed: bool) -> Self {
        let timed = |value| if is_timed { value } else { 0 };
        let (timed_count, timed_bytes, timed_time) = (timed(1), timed(bytes), timed(host_time));
        Self { count: 1, bytes, host_time, timed_count, timed_bytes, timed_time }
    }

    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.timed_count += other.timed_count;
        grow(&mut self.bytes, other.bytes);
        grow(&mut self.host_time, other.host_time);
        grow(&mut self.timed_bytes, other.timed_bytes);
        grow(&mut self.timed_time, other.timed_time);
    }

    pub fn mean_size(&self) -> u64 {
        self.bytes / self.count.max(1)
    }

    /// Bytes a second, over the timed copies alone. `None` if those are much smaller than the rest,
    /// since a small copy's time is all latency.
    pub fn bandwidth(&self) -> Option<u64> {
        (self.timed_time > 0 && self.timed_bytes / self.timed_count >= self.mean_size() / 2)
            .then(|| (self.timed_bytes as f64 * 1e9 / self.timed_time as f64) as u64)
    }
}

/// An addition that a damaged trace cannot overflow.
#[inline]
pub fn grow(total: &mut u64, amount: u64) {
    *total = total.saturating_add(amount);
}
