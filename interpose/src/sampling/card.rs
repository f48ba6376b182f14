//! What we last saw of one card, and which of its processes is this one.

use super::nvml::NvmlGpu;
use crate::abi::Handle;
use crate::trace::LiveTrace;
use gpumemtrace_capture::{Op, Whose};

#[derive(Clone, Default, PartialEq)]
pub struct CardReading {
    /// Free and total bytes. NVML does not give them for an integrated GPU.
    pub memory: Option<(u64, u64)>,
    pub processes: Option<Vec<(u32, u64)>>,
}

impl CardReading {
    pub fn of(gpu: NvmlGpu) -> Option<Self> {
        let reading = Self { memory: gpu.memory(), processes: gpu.processes() };
        (reading != Self::default()).then_some(reading)
    }

    pub fn bytes_of(&self, pid: u32) -> Option<u64> {
        self.processes.as_ref()?.iter().find(|process| process.0 == pid).map(|process| process.1)
    }

    fn pids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().flatten().map(|process| process.0)
    }
}

#[derive(Default)]
pub struct SampledCard {
    pub ordinal: u8,
    pub uuid: String,
    pub gpu: Option<NvmlGpu>,
    /// Whether NVML gives its free memory, so that the background can sample it.
    pub is_watched: bool,
    pub last: CardReading,
    /// The driver's own pools that the program has drawn from.
    pub memory_pools: Vec<Handle>,
    pub has_graph_memory: bool,
    pub last_pool_sample: Option<Op>,
}

/// The pids under which the driver may list this process. In a container they are the host's, so
/// we go by which ones appear when we create a context.
#[derive(Default)]
pub struct OwnPids(Vec<u32>);

impl OwnPids {
    pub fn certain(&self) -> Option<u32> {
        self.0.first().copied().filter(|_| self.0.len() == 1)
    }

    /// Learns from the readings around a context's creation, and returns the bytes that it took.
    pub fn context_cost(&mut self, before: &CardReading, after: &CardReading) -> i64 {
        let appeared: Vec<u32> =
            after.pids().filter(|&pid| before.bytes_of(pid).is_none()).collect();
        if appeared.contains(&std::process::id()) {
            self.0 = vec![std::process::id()];
        } else if self.0.is_empty() {
            self.0 = appeared;
        } else {
            self.0.retain(|&pid| after.bytes_of(pid).is_some());
        }
        // Another candidate's context may be only half made, so the largest growth is the whole one.
        let growth = |&pid: &u32| {
            Some(after.bytes_of(pid)? as i64 - before.bytes_of(pid).unwrap_or(0) as i64)
        };
        let of_card = || Some(before.memory?.0 as i64 - after.memory?.0 as i64);
        self.0.iter().filter_map(growth).max().or_else(of_card).unwrap_or(0).max(0)
    }

    fn whose(&self, pid: u32) -> Whose {
        match self.certain() {
            Some(own) if own == pid => Whose::Own,
            None if self.0.contains(&pid) => Whose::Unsure,
            _ => Whose::Other,
        }
    }
}

impl SampledCard {
    pub fn record(&mut self, reading: CardReading, own: &OwnPids, trace: &LiveTrace) {
        let CardReading { memory: Some((free, total)), ref processes } = reading else { return };
        trace.note(
            self.ordinal,
            Op::DeviceSample { lists_processes: processes.is_some(), free, total },
        );
        for &(pid, bytes) in processes.iter().flatten() {
            trace.note(self.ordinal, Op::ProcessSample { whose: own.whose(pid), pid, bytes });
        }
        self.last = reading;
    }

    /// Whether other processes could disturb the card's own figure.
    pub fn is_shared(&self) -> bool {
        self.last.pids().count() > 1
    }
}
