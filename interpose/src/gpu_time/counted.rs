//! `GPUMEMTRACE_KERNELS=counters`: which launches get the hardware's counters.
//!
//! A kernel of the program's own may run just once, so its first launch gets them. A library's gets
//! them once the times so far show that it matters, at the line where it takes longest.

use crate::abi::Handle;
use crate::arguments::KernelLaunch;
use crate::call::Call;
use crate::cupti::profiler::{CounterPlan, Counting};
use crate::cupti::{self, CuptiError};
use crate::driver::{self, call_driver};
use crate::layers::calls::synchronize;
use crate::threads::lock;
use crate::{settings, trace};
use gpumemtrace_capture::StackId;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

const MOST_OF_EACH_SORT: usize = 24;
/// A kernel matters from this part of the time.
const PART_OF_TIME: u64 = 50;
const LIBRARIES: [&str; 7] =
    ["libtorch", "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse"];
const COMMUNICATORS: [&str; 2] = ["libnccl", "libnvshmem"];
const UNLOCKING: &str = "run as root, in a container with --cap-add SYS_ADMIN, or load the driver \
    with NVreg_RestrictProfilingToAdminUsers=0";

/// The nanoseconds of calls, as CUPTI reports them.
pub static TIMES: Mutex<Vec<(u32, u64)>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct CounterChoice {
    plan: Option<CounterPlan>,
    launches: BTreeMap<u32, (Handle, StackId)>,
    wanted: BTreeMap<Handle, StackId>,
    /// With whether it was for their time.
    counted: BTreeMap<Handle, bool>,
    reviewed: BTreeSet<u32>,
}

pub fn refusal(error: CuptiError) -> String {
    match error {
        CuptiError::Failed(_, cupti::NO_PRIVILEGES | cupti::NO_PRIVILEGES_IN_GUEST) => {
            format!("the driver keeps them for administrators. To unlock them, {UNLOCKING}")
        }
        CuptiError::Failed(_, cupti::HARDWARE_BUSY) => {
            format!("{error}. If that is DCGM, `dcgmi profile --pause` frees them")
        }
        // CUPTI gives other errors for a lock too.
        CuptiError::Failed(..) => format!("{error}. If they are locked, {UNLOCKING}"),
        _ => error.to_string(),
    }
}

/// Why a replay could hang the job or change its results. It runs a kernel alone, several times
/// over, and puts the memory back in between.
pub fn danger(call: &mut Call, launch: KernelLaunch, is_first: bool) -> Option<&'static str> {
    let has_peers = call.session.contexts.spans_several_devices()
        || (is_first && (trace::is_one_of_several_ranks() || call.is_from(&COMMUNICATORS)));
    if has_peers {
        Some("kernels that wait for other GPUs cannot be replayed; use one GPU")
    } else if !is_first {
        None
    } else if settings::size_or_off("GPUMEMTRACE_SPILL").is_some() {
        Some("kernels cannot be replayed while spilling moves their memory")
    } else {
        let is_shared = !call.is_from(&LIBRARIES) && launch.words()?.into_iter().any(is_pinned);
        is_shared.then_some("a kernel that shares memory with the host cannot be replayed")
    }
}

fn is_pinned(address: u64) -> bool {
    const MEMORY_TYPE: u32 = 2;
    const HOST_MEMORY: u32 = 1;
    let mut memory_type = 0;
    call_driver!(c"cuPointerGetAttributes"(
        1 => u32, &MEMORY_TYPE => *const u32, &mut &raw mut memory_type => *mut *mut u32, address => u64
    ));
    memory_type == HOST_MEMORY
}

impl CounterChoice {
    pub fn launched(&mut self, call: u32, kernel: Handle, stack: StackId) {
        self.launches.insert(call, (kernel, stack));
    }

    /// Each time that the launches have doubled, waits for their times. True if it did.
    pub fn review(&mut self) -> bool {
        if !self.launches.len().checked_ilog2().is_some_and(|it| self.reviewed.insert(it)) {
            return false;
        }
        synchronize();
        cupti::flush();
        let mut kernels: BTreeMap<Handle, BTreeMap<StackId, u64>> = BTreeMap::new();
        for (call, time) in lock(&TIMES).iter() {
            if let Some(&(kernel, stack)) = self.launches.get(call) {
                *kernels.entry(kernel).or_default().entry(stack).or_default() += time;
            }
        }
        let total: u64 = kernels.values().flat_map(BTreeMap::values).sum();
        kernels.retain(|_, stacks| stacks.values().sum::<u64>() * PART_OF_TIME >= total);
        let longest = |(kernel, stacks): (Handle, BTreeMap<StackId, u64>)| {
            Some((kernel, stacks.into_iter().max_by_key(|it| it.1)?.0))
        };
        self.wanted = kernels.into_iter().filter_map(longest).collect();
        true
    }

    pub fn takes(&mut self, call: &mut Call, kernel: Handle, is_first: bool) -> bool {
        let is_wanted = !is_first && self.wanted.get(&kernel) == Some(&call.stack());
        let takes = (is_wanted || (is_first && !call.is_from(&LIBRARIES)))
            && self.counted.get(&kernel) != Some(&true)
            && self.counted.values().filter(|&&it| it == is_wanted).count() < MOST_OF_EACH_SORT;
        if takes {
            self.counted.insert(kernel, is_wanted);
        }
        takes
    }

    pub fn start(&mut self, device: u8) -> Result<Counting, CuptiError> {
        let context = driver::current_context().unwrap_or(0);
        let plan = self.plan.take().map_or_else(|| CounterPlan::new(context, device), Ok)?;
        self.plan.insert(plan).start(context)
    }
}
