//! The agent, which sees what keeps a Python program's tensors. Its source is in python/agent.
//!
//! Hooks only count, and ask the interpreter for a pending call when there is a reason to look.

pub mod errands;
mod growth;
mod guest;
mod holders;
mod interpreter;

pub use interpreter::PythonThread;

use crate::settings;
use crate::threads::lock;
use crate::trace::LiveTrace;
use gpumemtrace_capture::{AllocatorId, Definition, MemoryKind, OUT_OF_MEMORY, Op};
use growth::{AllocationCounts, GrowthWatch};
use interpreter::CPython;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU8, AtomicU32, AtomicU64};

/// Probes grow rarer as the run goes on, and are this many allocations apart at least.
const CLOSEST_PROBES: u64 = 4;
const PROBES_PER_DOUBLING: u64 = 16;
const MOST_ALLOCATIONS_UNCHECKED: u64 = 256;
const MOST_MODULE_CALL_BYTES: usize = 1 << 20;
/// Looks may take this part of the trace's size cap.
const PART_OF_SIZE_CAP: u64 = 8;

/// Why the agent runs, the least urgent first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    /// A few microseconds, in which it decides whether this is a moment for a glance.
    Probe,
    Exit,
    Growth,
    Failure,
    Observer,
    Request,
}

impl Reason {
    fn most_urgent(wanted: u8) -> Option<Self> {
        let pending = [Self::Request, Self::Failure, Self::Growth, Self::Probe];
        pending.into_iter().find(|&reason| wanted & 1 << reason as u8 != 0)
    }

    fn name(self) -> &'static str {
        ["probe", "exit", "growth", "failure", "observer", "request"][self as usize]
    }
}

/// This process's agent, or in a forked child its parent's until it has one of its own.
static CURRENT: AtomicPtr<Agent> = AtomicPtr::new(null_mut());

#[derive(Default)]
struct Agent {
    pid: u32,
    trace: Option<&'static LiveTrace>,
    allocations: AtomicU64,
    frees: AtomicU64,
    stacks: AtomicU64,
    in_use: AtomicI64,
    /// The least in use since the growth watch last took it.
    floor: AtomicI64,
    peak: AtomicI64,
    next_check: AtomicU64,
    next_probe: AtomicU64,
    growth: Mutex<GrowthWatch>,
    /// The sizes of the blocks whose frees do not say them.
    sizes: Mutex<BTreeMap<u64, i64>>,
    has_sizes: AtomicBool,
    /// The number and the module's address of each call that the agent has not heard of.
    module_calls: Mutex<String>,
    /// A bit for each [`Reason`].
    wanted: AtomicU8,
    /// Whether a call is pending: a bit for the main thread, and one for any.
    queued: AtomicU8,
    is_serving: AtomicBool,
    looks: AtomicU32,
    room: AtomicU64,
    has_dropped: AtomicBool,
}

/// Gives this process an agent, if it is recorded, runs Python and wants one.
pub fn start(trace: Option<&'static LiveTrace>, size_cap: u64) {
    let is_on = settings::choice("GPUMEMTRACE_KEEPERS", &[("on", true), ("off", false)]);
    let agent = (is_on && trace.is_some() && CPython::linked().is_some()).then(|| {
        let room = AtomicU64::new(size_cap / PART_OF_SIZE_CAP);
        Box::new(Agent { pid: std::process::id(), trace, room, ..Agent::default() })
    });
    CURRENT.store(agent.map_or(null_mut(), Box::into_raw), SeqCst);
}

#[inline]
fn current() -> Option<&'static Agent> {
    // SAFETY: a stored agent is never freed.
    unsafe { CURRENT.load(SeqCst).as_ref() }
}

/// One of PyTorch's tensors was allocated, or freed if `bytes` is negative.
#[inline]
pub fn tensor_changed(bytes: i64) {
    current().inspect(|agent| agent.count(bytes));
}

/// Any event. It finds the failures, and the arrays whose frees do not say their size.
#[inline(always)]
pub fn recorded(op: &Op, status: u16) {
    let Some(agent) = current() else { return };
    match *op {
        Op::Alloc { kind, flags, address, size } => {
            let allocator = flags.allocator(kind);
            let (is_cut, is_torch) =
                (kind == MemoryKind::Tensor, allocator == AllocatorId::PYTORCH);
            let is_async_tensor = is_torch && kind == MemoryKind::StreamOrdered;
            // When the driver refuses an allocator a segment, that frees its cache and asks again.
            let is_final = is_cut || is_async_tensor || allocator == AllocatorId::DRIVER;
            if status == OUT_OF_MEMORY && is_final {
                agent.want(Reason::Failure);
            } else if status == 0 && (is_async_tensor || (is_cut && !is_torch)) {
                agent.has_sizes.store(true, Relaxed);
                lock(&agent.sizes).insert(address, size as i64);
                agent.count(size as i64);
            }
        }
        Op::Free { address, .. } if agent.has_sizes.load(Relaxed) => {
            let size = lock(&agent.sizes).remove(&address);
            size.inspect(|size| agent.count(-size));
        }
        _ => {}
    }
}

/// A definition of the stacks'.
pub fn defined(definition: &Definition) {
    match (current(), definition) {
        (Some(agent), Definition::Stack(_)) => _ = bump(&agent.stacks),
        (Some(agent), Definition::ModuleCall(call)) => {
            let mut calls = lock(&agent.module_calls);
            if calls.len() < MOST_MODULE_CALL_BYTES {
                _ = write!(calls, "{} {} ", call.id.0, call.address);
            }
            agent.next_probe.store(0, Relaxed);
            agent.next_check.store(0, Relaxed);
        }
        _ => {}
    }
}

impl Agent {
    #[inline]
    fn count(&self, bytes: i64) {
        let in_use = self.in_use.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        if bytes < 0 {
            bump(&self.frees);
            if in_use < self.floor.load(Relaxed) {
                self.floor.store(in_use, Relaxed);
            }
            return;
        }
        if in_use > self.peak.load(Relaxed) {
            self.peak.store(in_use, Relaxed);
        }
        if bump(&self.allocations) >= self.next_check.load(Relaxed) {
            self.check();
        }
    }

    #[cold]
    fn check(&self) {
        let [allocations, frees, stacks] =
            [&self.allocations, &self.frees, &self.stacks].map(|count| count.load(Relaxed));
        let spacing = (allocations / PROBES_PER_DOUBLING).max(CLOSEST_PROBES);
        self.next_check.store(allocations + spacing.min(MOST_ALLOCATIONS_UNCHECKED), Relaxed);
        let take_floor = || self.floor.swap(self.in_use.load(Relaxed), Relaxed).max(0) as u64;
        let activity =
            AllocationCounts { allocations, frees, stacks, peak: self.peak.load(Relaxed) as u64 };
        if self.growth.try_lock().is_ok_and(|mut watch| watch.has_grown(activity, take_floor)) {
            self.want(Reason::Growth);
        } else if allocations >= self.next_probe.load(Relaxed) {
            self.next_probe.store(allocations + spacing, Relaxed);
            self.want(Reason::Probe);
        }
    }

    #[cold]
    fn want(&self, reason: Reason) {
        let Some(python) = CPython::running() else { return };
        self.wanted.fetch_or(1 << reason as u8, SeqCst);
        let thread = if is_worker_thread() { PythonThread::Any } else { PythonThread::Main };
        let bit = 1 << thread as u8;
        let is_queued = self.queued.fetch_or(bit, SeqCst) & bit != 0;
        if !is_queued && !python.call_soon(guest::on_pending_call, null_mut(), thread) {
            self.queued.fetch_and(!bit, SeqCst);
        }
    }
}

/// A count that may miss one when two threads meet, which is cheaper than one that cannot.
#[inline]
fn bump(count: &AtomicU64) -> u64 {
    let bumped = count.load(Relaxed) + 1;
    count.store(bumped, Relaxed);
    bumped
}

/// The main thread may wait for a worker for ever. It waits for autograd's threads only until the
/// end of the backward pass, which is the best moment to look.
fn is_worker_thread() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: the kernel writes at most 16 bytes of name.
    let thread = unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        libc::syscall(libc::SYS_gettid) as u32
    };
    thread != std::process::id() && !name.starts_with(b"pt_autograd")
}
