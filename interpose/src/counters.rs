//! `GPUMEMTRACE_COUNTERS=on`: records the page faults and migrations of managed memory, from CUPTI.

use crate::cupti::{self, ActivityRecord, CuptiError, RecordReader, call_cupti};
use crate::trace::LiveTrace;
use crate::{settings, warn};
use gpumemtrace_capture::{Definition, Op, Paging};
use std::sync::OnceLock;

const UNIFIED_MEMORY_COUNTER: u32 = 25;

const TO_GPU: u32 = 1;
const TO_HOST: u32 = 2;
const HOST_FAULT: u32 = 3;
const GPU_FAULT: u32 = 4;
const BETWEEN_GPUS: u32 = 8;

/// The start of `CUpti_ActivityUnifiedMemoryCounter2` and its successors.
#[repr(C)]
struct PagingRecord {
    kind: u32,
    counter: u32,
    value: u64,
    start: u64,
    end: u64,
    address: u64,
    places_stream_and_process: [u32; 4],
    flags: u32,
}

/// With CUPTI's clock at its time 0.
static TRACE: OnceLock<(&LiveTrace, u64)> = OnceLock::new();

pub fn start(trace: &'static LiveTrace) {
    if settings::choice("GPUMEMTRACE_COUNTERS", &[("off", false), ("on", true)])
        && let Err(reason) = enable(trace)
    {
        let message = format!("GPUMEMTRACE_COUNTERS=on does nothing: {reason}");
        warn(&message);
        trace.define(&Definition::Notice(message));
    }
}

fn enable(trace: &'static LiveTrace) -> Result<(), CuptiError> {
    const ALL_DEVICES: u32 = 2;
    cupti::load()?;
    _ = TRACE.set((trace, cupti::epoch(|| trace.now())?));
    let counters = [TO_GPU, TO_HOST, HOST_FAULT, GPU_FAULT, BETWEEN_GPUS];
    let config = counters.map(|counter| Config([ALL_DEVICES, counter, 0, 1]));
    call_cupti!(c"cuptiActivityConfigureUnifiedMemoryCounter"(
        config.as_ptr() => *const Config, config.len() as u32 => u32
    ))?;
    cupti::read_records(RecordReader::Paging, read)?;
    call_cupti!(c"cuptiActivityEnable"(UNIFIED_MEMORY_COUNTER => u32))?;
    cupti::before_exit(cupti::flush);
    Ok(())
}

/// `CUpti_ActivityUnifiedMemoryCounterConfig`: scope, counter, device, and whether it is on.
#[repr(C, align(8))]
struct Config([u32; 4]);

fn read(record: ActivityRecord) {
    // SAFETY: that is how cupti_activity.h begins a record of this kind.
    let record = unsafe { record.of_kind::<PagingRecord>(UNIFIED_MEMORY_COUNTER) };
    if let Some((trace, epoch)) = TRACE.get()
        && let Some(op) = record.and_then(|record| record.op(*epoch))
    {
        trace.note(0, op);
    }
}

impl PagingRecord {
    fn op(&self, epoch: u64) -> Option<Op> {
        const READ: u32 = 1;
        const PREFETCH: u32 = 4;
        let (kind, bytes) = match (self.counter, self.flags) {
            (TO_GPU, _) => (Paging::ToGpu, self.value),
            (TO_HOST, _) => (Paging::ToHost, self.value),
            (BETWEEN_GPUS, _) => (Paging::BetweenGpus, self.value),
            (HOST_FAULT, READ) => (Paging::HostRead, 0),
            (HOST_FAULT, _) => (Paging::HostWrite, 0),
            (GPU_FAULT, READ | PREFETCH) => (Paging::GpuRead, 0),
            (GPU_FAULT, _) => (Paging::GpuWrite, 0),
            _ => return None,
        };
        Some(Op::Paging {
            kind,
            address: self.address,
            bytes,
            at: self.start.saturating_sub(epoch),
        })
    }
}
