//! `GPUMEMTRACE_KERNELS`: times the GPU's work with CUPTI, over a few stretches of the run.
//!
//! A program that meets new kernels is warming up. So a *stretch* begins at a new kernel, and ends
//! once enough work has followed the latest. Between stretches, launches go the routine way.

mod activities;
mod counted;
mod rivals;

pub use rivals::before_lookup;

use crate::abi::{Api, Handle, SUCCESS, Status};
use crate::arguments::KernelLaunch;
use crate::call::{Call, with_call};
use crate::cupti::profiler::Counting;
use crate::cupti::{self, ActivityRecord, CuptiError};
use crate::driver::device_count;
use crate::layers::calls::{device_attribute, synchronize};
use crate::session::Session;
use crate::threads::{Guard, lock};
use crate::trace::LiveTrace;
use crate::{settings, uses, warn};
use activities::{FinishedWork, Subscription};
use counted::CounterChoice;
use gpumemtrace_capture::gpu::{ChipSpeeds, GpuNote, TimedStretch};
use gpumemtrace_capture::{Definition, Event, GpuWork, NameId, Op};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock};

/// A stretch ends after this much work with no new kernel, or after less of it in a long time.
const STEADY_WORK: u64 = 30_000;
const SLOW_WORK: u64 = 1_000;
const SLOW_NANOSECONDS: u64 = 20_000_000_000;
const MOST_WORK: u64 = 200_000;

static IS_TIMING: AtomicBool = AtomicBool::new(false);
static TIMER: OnceLock<Option<GpuTimer>> = OnceLock::new();

struct GpuTimer {
    session: &'static Session,
    trace: &'static LiveTrace,
    has_counters: bool,
    /// CUPTI's clock at the trace's time 0.
    epoch: AtomicU64,
    /// The calls so far, and the kernels of their graphs.
    work: AtomicU64,
    /// Taken before any other lock, and held while a launch is counted.
    book: Mutex<TimerBook>,
}

#[derive(Default)]
struct TimerBook {
    /// Kernels and graphs.
    known: BTreeSet<Handle>,
    open: Option<(TimedStretch, Subscription)>,
    /// The work and the time at the latest new kernel.
    steady_since: Option<(u64, u64)>,
    is_over: bool,
    counters: Option<CounterChoice>,
}

/// What a call gives the GPU to do.
#[derive(Clone, Copy)]
pub enum GpuOrder {
    Kernel(KernelLaunch),
    Graph(Handle),
    Copy,
}

/// A call that is being made within a stretch.
pub struct TimedCall {
    timer: &'static GpuTimer,
    order: GpuOrder,
    /// It is its kernel's first, or we held it up.
    is_first: bool,
    counting: Option<(Counting, MutexGuard<'static, TimerBook>)>,
}

/// Whether every launch must come to [`before`]. A kernel's first always does.
#[inline(always)]
pub fn is_timing() -> bool {
    IS_TIMING.load(Relaxed)
}

/// Comes before a call that gives the GPU work.
#[inline]
pub fn before(call: &mut Call, order: GpuOrder) -> Option<TimedCall> {
    TIMER.get_or_init(|| GpuTimer::new(call.session)).as_ref()?.before(call, order)
}

/// Makes a call that has no pointers to record.
#[inline]
pub fn around<'a>(
    call: &mut Call<'a>,
    order: GpuOrder,
    run: impl FnOnce(&mut Call<'a>) -> Status,
) -> Status {
    let timed = before(call, order);
    let status = run(call);
    timed.into_iter().for_each(|timed| timed.after(call, &[]));
    status
}

/// Comes after a fill, which has no handler.
#[inline]
pub fn filled(status: Status) {
    if is_timing() && status == SUCCESS {
        with_call(Api::NONE, &|| status, |call| {
            let timer = timer().filter(|it| it.may_time(call))?;
            let (order, is_first, counting) = (GpuOrder::Copy, false, None);
            TimedCall { timer, order, is_first, counting }.after(call, &[]);
            Some(())
        });
    }
}

/// Comes once a capture is known to be opening. A wait of ours that is under way would break it.
pub fn before_capture(call: &Call) {
    if let Some(timer) = timer().filter(|it| std::ptr::eq(it.session, call.session)) {
        drop(lock(&timer.book));
    }
}

fn timer() -> Option<&'static GpuTimer> {
    TIMER.get()?.as_ref()
}

impl GpuTimer {
    #[cold]
    fn new(session: &'static Session) -> Option<Self> {
        let modes = [("off", None), ("time", Some(false)), ("counters", Some(true))];
        let has_counters = settings::choice("GPUMEMTRACE_KERNELS", &modes)?;
        let counters = has_counters.then(CounterChoice::default);
        let book = Mutex::new(TimerBook { counters, ..TimerBook::default() });
        let (epoch, work) = Default::default();
        Some(Self { session, trace: session.trace?, has_counters, epoch, work, book })
    }

    #[cold]
    fn before(&'static self, call: &mut Call, order: GpuOrder) -> Option<TimedCall> {
        if !self.may_time(call) {
            return None;
        }
        // A capture may have opened while we waited for the lock.
        let mut book = Some(lock(&self.book)).filter(|_| self.may_time(call))?;
        let code = match order {
            GpuOrder::Kernel(launch) => Some(launch.kernel()),
            GpuOrder::Graph(graph) => Some(graph),
            GpuOrder::Copy => None,
        };
        let is_first = code.is_some_and(|it| !book.is_over && book.known.insert(it));
        self.advance(&mut book, is_first);
        book.open.as_ref()?;
        activities::take_last_call(true);
        let mut timed = TimedCall { timer: self, order, is_first, counting: None };
        if let GpuOrder::Kernel(launch) = order {
            match self.count(&mut book, call, launch, &mut timed.is_first) {
                Ok(counting) => timed.counting = counting.map(|it| (it, book)),
                Err(reason) => self.stop_counting(&mut book, reason),
            }
        }
        Some(timed)
    }

    /// A forked child has its parent's timer. CUPTI may wait for the GPU as it starts and stops,
    /// which a capture would not survive.
    fn may_time(&self, call: &Call) -> bool {
        std::ptr::eq(self.session, call.session) && !self.session.captures.any()
    }

    /// Begins or ends a stretch, if one is due.
    fn advance(&self, book: &mut TimerBook, is_new_kernel: bool) {
        let (work, now) = (self.work.load(Relaxed), self.trace.now());
        let is_first_call = book.steady_since.is_none();
        if is_new_kernel || is_first_call {
            book.steady_since = Some((work, now));
        }
        let (steady, since) =
            book.steady_since.map_or((0, 0), |it| (work.saturating_sub(it.0), it.1));
        book.is_over |= work >= MOST_WORK;
        let is_slow = steady >= SLOW_WORK && now >= since + SLOW_NANOSECONDS;
        if book.is_over || is_slow || steady >= STEADY_WORK {
            self.close(book);
        } else if book.open.is_none()
            && (is_new_kernel || is_first_call)
            && let Err(error) = self.open(book, is_first_call)
        {
            self.give_up(book, error.to_string());
        }
    }

    fn open(&self, book: &mut TimerBook, is_first: bool) -> Result<(), CuptiError> {
        cupti::load()?;
        self.epoch.store(cupti::epoch(|| self.trace.now())?, Relaxed);
        let subscription = Subscription::new(read)?;
        if is_first {
            cupti::before_exit(at_exit);
            rivals::watch();
            (0..device_count()).for_each(|it| self.note(GpuNote::Speeds(speeds(it))));
        }
        let stretch = TimedStretch { began: self.trace.now(), ..TimedStretch::default() };
        self.note(GpuNote::Sample(stretch));
        book.open = Some((stretch, subscription));
        IS_TIMING.store(true, Relaxed);
        Ok(())
    }

    fn close(&self, book: &mut TimerBook) {
        if let Some((stretch, subscription)) = book.open.take() {
            IS_TIMING.store(false, Relaxed);
            drop(subscription);
            self.note(GpuNote::Sample(TimedStretch { ended: Some(self.trace.now()), ..stretch }));
        }
    }

    fn give_up(&self, book: &mut TimerBook, reason: String) {
        if !std::mem::replace(&mut book.is_over, true) {
            self.close(book);
            warn(format_args!("the GPU is not timed from here on: {reason}"));
            self.note(GpuNote::NoTimes(reason));
        }
    }

    fn count(
        &self,
        book: &mut TimerBook,
        call: &mut Call,
        launch: KernelLaunch,
        is_held_up: &mut bool,
    ) -> Result<Option<Counting>, String> {
        let (Some(choice), Some((_, subscription))) = (&mut book.counters, &book.open) else {
            return Ok(None);
        };
        let is_first = *is_held_up;
        if let Some(reason) = counted::danger(call, launch, is_first) {
            return Err(reason.into());
        }
        *is_held_up |= choice.review();
        if !choice.takes(call, launch.kernel(), is_first) {
            return Ok(None);
        }
        *is_held_up = true;
        synchronize();
        subscription.pause();
        let counting = choice.start(call.context().device).map_err(counted::refusal);
        counting.map(Some).inspect_err(|_| self.resume(book))
    }

    fn resume(&self, book: &mut TimerBook) {
        if let Some(Err(error)) = book.open.as_ref().map(|it| it.1.resume()) {
            self.give_up(book, error.to_string());
        }
    }

    fn stop_counting(&self, book: &mut TimerBook, reason: String) {
        book.counters = None;
        warn(format_args!("there are no hardware counters from here on: {reason}"));
        self.note(GpuNote::NoCounters(reason));
    }

    fn note(&self, note: GpuNote) {
        self.trace.define(&Definition::Gpu(note));
    }
}

impl TimedCall {
    /// `pointers` are those among a kernel's arguments.
    #[cold]
    pub fn after(self, call: &mut Call, pointers: &[u64]) {
        let Self { timer, order, is_first, counting } = self;
        let kernel =
            if let GpuOrder::Kernel(launch) = order { Some(launch.kernel()) } else { None };
        let number = activities::take_last_call(!matches!(order, GpuOrder::Copy));
        let number = number.filter(|_| call.succeeded());
        if let Some((counting, mut book)) = counting {
            synchronize();
            let id = uses::watcher().zip(kernel).and_then(|(it, kernel)| it.kernel_id(kernel));
            match counting.finish(number.unwrap_or(0), id) {
                // A launch that the driver refused says nothing of the counters.
                _ if !call.succeeded() => {}
                Ok(counters) => timer.note(GpuNote::Counters(counters)),
                Err(error) => timer.stop_counting(&mut book, counted::refusal(error)),
            }
            timer.resume(&mut book);
        }
        timer.work.fetch_add(1, Relaxed);
        let Some(number) = number else { return };
        let stack = call.stack();
        call.note(Op::GpuCall { is_first, call: number });
        let (time, thread) = (timer.trace.now(), call.thread.id(timer.trace));
        for some in pointers.chunks(4) {
            let [first, second, third, fourth] =
                std::array::from_fn(|at| some.get(at).copied().unwrap_or(0));
            let op = Op::GpuArguments { first, second, third, fourth };
            timer.trace.write(&Event { time, thread, op, ..Event::default() });
        }
        if let Some(kernel) = kernel.filter(|_| timer.has_counters)
            && let Some(choice) = &mut lock(&timer.book).counters
        {
            choice.launched(number, kernel, stack);
        }
    }
}

fn read(record: ActivityRecord) {
    let Some((timer, it)) = timer().zip(FinishedWork::of(record)) else { return };
    let (trace, nanoseconds) = (timer.trace, it.end - it.start);
    let name = it.name.map(|name| timer.session.stacks.name(&name, &|it| trace.define(it)));
    timer.work.fetch_add(it.is_in_graph.into(), Relaxed);
    if timer.has_counters && it.work == GpuWork::Kernel {
        lock(&counted::TIMES).push((it.call, nanoseconds));
    }
    let op = Op::GpuRan {
        work: it.work,
        is_in_graph: it.is_in_graph,
        uses_shared_memory: it.uses_shared_memory,
        call: it.call,
        name: name.unwrap_or(NameId::NONE),
        start: it.start.saturating_sub(timer.epoch.load(Relaxed)),
        nanoseconds,
        amount: it.amount,
    };
    let (time, device, stream) = (trace.now(), it.device as u8, it.stream.into());
    trace.write(&Event { time, device, stream, op, ..Event::default() });
}

fn step_aside() {
    if let Some(timer) = timer().filter(|_| cupti::is_ours())
        && let Some(_guard) = Guard::enter()
    {
        timer.give_up(&mut lock(&timer.book), "the program started a profiler of its own".into());
    }
}

extern "C" fn at_exit() {
    if let Some(timer) = timer().filter(|_| cupti::is_ours())
        && let Some(_guard) = Guard::enter()
    {
        let book = &mut lock(&timer.book);
        book.is_over = true;
        timer.close(book);
    }
}

fn speeds(device: u8) -> ChipSpeeds {
    // By `CUdevice_attribute`.
    let [kilohertz, bus_bits, cache_bytes, multiprocessors, threads, major, minor] =
        [36, 37, 38, 16, 39, 75, 76].map(|it| device_attribute(it, device).unwrap_or(0) as u64);
    ChipSpeeds {
        device,
        // Data moves on both edges of the clock.
        bytes_per_second: 2 * 1000 * kilohertz * bus_bits / 8,
        cache_bytes,
        threads: multiprocessors * threads,
        generation: (10 * major + minor) as u32,
    }
}
