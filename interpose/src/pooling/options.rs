//! The `GPUMEMTRACE_POOL*` variables.

use crate::settings::{choice, duration, size};
use gpumemtrace_pool::{Backing, PAGE, PoolSettings};
use std::time::Duration;

const DEFAULT_IDLE: Duration = Duration::from_secs(5);

pub struct PoolOptions {
    /// For device memory.
    pub settings: PoolSettings,
    pub deferred: bool,
    pub idle: Duration,
}

impl PoolOptions {
    /// `None` if the pool is off.
    pub fn from_environment(recording: bool) -> Option<Self> {
        let modes = [("off", None), ("on", Some(Backing::Whole)), ("vmm", Some(Backing::Virtual))];
        let backing = choice("GPUMEMTRACE_POOL", &modes)?;
        let initial = size("GPUMEMTRACE_POOL_INITIAL", 0).unwrap_or(0);
        let maximum = size("GPUMEMTRACE_POOL_MAX", PAGE).unwrap_or(u64::MAX);
        Some(Self {
            settings: PoolSettings { backing, initial, maximum, counts_requests: recording },
            deferred: choice("GPUMEMTRACE_POOL_FREE", &[("wait", false), ("deferred", true)]),
            idle: duration("GPUMEMTRACE_POOL_IDLE").unwrap_or(DEFAULT_IDLE),
        })
    }
}
