//! The trace's clock.
//!
//! Between two of a framework's operators, `clock_gettime` finds its code and data out of the
//! cache, and costs a quarter of an event. So where the kernel itself goes by the processor's
//! counter, we soon read that directly.

use std::sync::OnceLock;

/// Long enough to get the counter's rate to about one part in a million.
const CALIBRATION_NANOSECONDS: u64 = 100_000_000;

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    nanoseconds: u64,
}

pub struct Clock {
    start: Reading,
    /// A later reading, and nanoseconds a tick in 32.32 fixed point.
    rate: OnceLock<Option<(Reading, u64)>>,
}

impl Clock {
    pub fn start() -> Self {
        Self { start: Reading::take(), rate: OnceLock::new() }
    }

    /// Nanoseconds since the start.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        let nanoseconds = match self.rate.get() {
            Some(Some((since, rate))) => {
                let ticks = u128::from(ticks().saturating_sub(since.ticks));
                since.nanoseconds + ((ticks * u128::from(*rate)) >> 32) as u64
            }
            _ => monotonic_nanoseconds(),
        };
        nanoseconds - self.start.nanoseconds
    }

    /// Switches to the counter, once enough time has passed to know its rate.
    pub fn calibrate(&self) {
        if self.rate.get().is_some() || self.now() < CALIBRATION_NANOSECONDS {
            return;
        }
        let source =
            std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
        let now = Reading::take();
        let elapsed = u128::from(now.nanoseconds - self.start.nanoseconds) << 32;
        let rate = elapsed.checked_div(now.ticks.saturating_sub(self.start.ticks).into());
        let is_trusted = source.is_ok_and(|name| name == b"tsc\n");
        _ = self.rate.set(rate.filter(|_| is_trusted).map(|rate| (now, rate as u64)));
    }
}

impl Reading {
    /// The best of a few tries, since a thread can be interrupted between the two clocks.
    fn take() -> Self {
        let tries = [(); 4].map(|()| (ticks(), monotonic_nanoseconds(), ticks()));
        let quickest =
            tries.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        let (before, nanoseconds, after) = quickest.unwrap_or_default();
        Self { ticks: before.midpoint(after), nanoseconds }
    }
}

#[inline(always)]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

fn monotonic_nanoseconds() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
