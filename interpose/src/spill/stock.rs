//! Host pages, which take the driver half a second a GiB to make. They are kept for as long as they
//! are needed again, and made ahead by a thread of ours while a card is nearly full.

use super::Spilling;
use super::allowance::HostAllowance;
use super::gate::wait_until;
use super::pages::{LARGEST_PIECE, OwnedPages};
use crate::driver;
use crate::layers::{calls, coarse_clock};
use crate::threads::{self, lock};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

/// In nanoseconds: how long idle pages outlast the last sign of a need, and the time between two looks at the card.
const IDLE_LIFE: i64 = 60_000_000_000;
const BETWEEN_LOOKS: i64 = 100_000_000;
/// A card is nearly full with less than this share free, and that share is then made ahead.
const NEARLY_FULL_DIVISOR: u64 = 8;
const MOST_AHEAD: u64 = 4 << 30;

pub struct HostStock {
    allowance: HostAllowance,
    shelf: Mutex<PageShelf>,
    /// By the coarse clock.
    next_look: AtomicI64,
    needed_until: AtomicI64,
    keeper: OnceLock<Option<Thread>>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct PageShelf {
    idle: Vec<OwnedPages>,
    /// The bytes that have been taken and not put back.
    in_use: u64,
    /// The device and size of each that is to be made ahead.
    orders: Vec<(u8, u64)>,
    /// Once they are done, no more are placed until all has been idle for long.
    has_ordered: bool,
}

impl PageShelf {
    fn has_had_orders(&self) -> bool {
        self.has_ordered && self.orders.is_empty()
    }

    fn held(&self) -> u64 {
        self.in_use + self.idle.iter().map(|pages| pages.size).sum::<u64>()
    }
}

impl HostStock {
    pub fn new(setting: u64) -> Self {
        let (shelf, next_look, needed_until, keeper, is_closed) = Default::default();
        let allowance = HostAllowance::new(setting);
        Self { allowance, shelf, next_look, needed_until, keeper, is_closed }
    }

    pub fn setting(&self) -> u64 {
        self.allowance.setting()
    }

    pub fn in_use(&self) -> u64 {
        lock(&self.shelf).in_use
    }

    /// Pages of all these sizes, or the reason why they cannot be had.
    pub fn take(
        &self,
        device: u8,
        sizes: impl Iterator<Item = u64>,
        bytes: u64,
    ) -> Result<Vec<OwnedPages>, String> {
        let shelf = &mut *lock(&self.shelf);
        self.allowance.check_setting(shelf.in_use.saturating_add(bytes))?;
        let (mut taken, mut missing) = (Vec::new(), Vec::new());
        for size in sizes {
            match shelf.idle.iter().rposition(|it| (it.device, it.size) == (device, size)) {
                Some(index) => taken.push(shelf.idle.swap_remove(index)),
                None => missing.push(size),
            }
        }
        let new: u64 = missing.iter().sum();
        let claim = |shelf: &PageShelf| match new {
            0 => Ok(()),
            _ => self.allowance.claim(shelf.held() + bytes, new),
        };
        let made = claim(shelf)
            .or_else(|_| {
                // Idle pages of other sizes make way.
                shelf.idle.clear();
                claim(shelf)
            })
            .and_then(|()| {
                let make = |&size: &u64| OwnedPages::on_host(device, size).map(|it| taken.push(it));
                Ok(missing.iter().try_for_each(make)?)
            });
        match made {
            Ok(()) => shelf.in_use += bytes,
            Err(_) => shelf.idle.append(&mut taken),
        }
        self.allowance.settle(shelf.held());
        made.map(|()| taken)
    }

    /// Keeps those on the host, with their windows, and releases the card's.
    pub fn put_back(&self, all: impl IntoIterator<Item = OwnedPages>) {
        for pages in all.into_iter().filter(|pages| pages.is_on_host) {
            let shelf = &mut *lock(&self.shelf);
            shelf.in_use -= pages.size;
            shelf.idle.push(pages);
            self.needed_until.store(coarse_clock() + IDLE_LIFE, Relaxed);
        }
    }

    /// After this our thread makes no call of the driver.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        // The wait has an end, since a signal's handler may call `exit` on a thread that has the lock.
        wait_until(Duration::from_secs(1), || self.shelf.try_lock().ok());
    }

    /// Makes the pages of one order, or releases some that are no longer needed. False if there is nothing to do.
    fn tend(&self) -> bool {
        let shelf = &mut *lock(&self.shelf);
        if self.is_closed.load(Relaxed) {
            return false;
        }
        let has_worked = if let Some((device, size)) = shelf.orders.pop() {
            // As much again must be left for the need itself, which may be of other sizes or another process's.
            let doubled = 2 * (shelf.held() + size);
            let is_allowed = self.allowance.claim(doubled, doubled).is_ok();
            match is_allowed.then(|| OwnedPages::on_host(device, size)) {
                Some(Ok(pages)) => shelf.idle.push(pages),
                _ => shelf.orders.clear(),
            }
            true
        } else if coarse_clock() > self.needed_until.load(Relaxed) {
            shelf.has_ordered = false;
            shelf.idle.pop().is_some()
        } else {
            false
        };
        self.allowance.settle(shelf.held());
        has_worked
    }
}

impl Spilling {
    /// Orders pages ahead if the current device's card is nearly full.
    #[inline]
    pub(super) fn stock_up_if_due(&'static self) {
        let now = coarse_clock();
        if now >= self.stock.next_look.load(Relaxed) {
            self.stock.next_look.store(now + BETWEEN_LOOKS, Relaxed);
            self.stock_up(now);
        }
    }

    #[cold]
    fn stock_up(&'static self, now: i64) {
        let figures = self.session.captures.unless_open(driver::memory_info).flatten();
        let Some((device, (free, total))) = driver::current_device().zip(figures) else { return };
        if free >= total / NEARLY_FULL_DIVISOR {
            return;
        }
        self.stock.needed_until.store(now + IDLE_LIFE, Relaxed);
        if lock(&self.stock.shelf).has_had_orders() {
            return;
        }
        // What will spill is probably cut like what the program has by now, and large pieces go first.
        let mut by_size = BTreeMap::from([(LARGEST_PIECE, 1)]);
        for piece in lock(&self.book).pieces.values() {
            *by_size.entry(piece.pages.size).or_default() += piece.pages.size;
        }
        let all: f64 = by_size.iter().map(|(&size, &bytes)| size as f64 * bytes as f64).sum();
        let mut shelf = lock(&self.stock.shelf);
        let wanted = (total / NEARLY_FULL_DIVISOR).min(MOST_AHEAD).saturating_sub(shelf.held());
        shelf.has_ordered = true;
        shelf.orders.clear();
        for (size, bytes) in by_size {
            let count = wanted as f64 * bytes as f64 / all;
            shelf.orders.extend(std::iter::repeat_n((device, size), count as usize));
        }
        drop(shelf);
        self.wake_keeper();
    }

    /// Starts it if need be.
    pub(super) fn wake_keeper(&'static self) {
        let keep = || loop {
            let tend = || calls::relaxed(|| self.stock.tend());
            let is_idle = {
                let shelf = lock(&self.stock.shelf);
                shelf.orders.is_empty() && shelf.idle.is_empty()
            };
            if !is_idle && self.session.captures.unless_open(tend) == Some(true) {
                // The program's calls get their turn at the driver, and at the shelf.
                std::thread::sleep(Duration::from_millis(1));
            } else {
                std::thread::park_timeout(Duration::from_millis(500));
                threads::exit_if_only_ours_run();
            }
        };
        let keeper = self.stock.keeper.get_or_init(|| threads::spawn("gpumemtrace-pin", keep).ok());
        keeper.iter().for_each(Thread::unpark);
    }
}
