//! `GPUMEMTRACE_COUNTERS=on`: records the page faults and migrations of managed memory, from CUPTI.

use crate::trace::LiveTrace;
use crate::{loader, settings, threads, warn};
use dlopen2::raw::Library;
use gpumemtrace_capture::{Definition, Op, Paging};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

const UNIFIED_MEMORY_COUNTER: u32 = 25;
const BUFFER_BYTES: usize = 1 << 20;
const FLUSH_PERIOD_MS: u32 = 500;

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

type RequestBuffer = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type CompleteBuffer = unsafe extern "C" fn(usize, u32, *mut u8, usize, usize);

struct Cupti {
    library: Library,
    pid: u32,
    trace: &'static LiveTrace,
    /// CUPTI's clock at the trace's time 0.
    epoch: u64,
}

static CUPTI: OnceLock<Cupti> = OnceLock::new();

/// Calls a CUPTI function. The types must be those of cupti_activity.h.
macro_rules! call {
    ($library:expr, $name:literal ($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use gives the function's documented signature and valid arguments.
        let status = unsafe {
            let function = $library.symbol::<unsafe extern "C" fn($($type),*) -> u32>($name);
            function.ok().map(|function| function($($argument),*))
        };
        match status {
            Some(0) => Ok(()),
            Some(status) => Err(format!("{} failed with CUPTI error {status}", $name)),
            None => Err(format!("CUPTI has no {}", $name)),
        }
    }};
}

pub fn start(trace: &'static LiveTrace) {
    if settings::choice("GPUMEMTRACE_COUNTERS", &[("off", false), ("on", true)])
        && let Err(reason) = enable(trace)
    {
        let message = format!("GPUMEMTRACE_COUNTERS=on does nothing: {reason}");
        warn(&message);
        trace.define(&Definition::Notice(message));
    }
}

fn enable(trace: &'static LiveTrace) -> Result<(), String> {
    const ALL_DEVICES: u32 = 2;
    let library = candidates().find_map(|path| Library::open(path).ok());
    let library = library.ok_or("libcupti.so was not found; add its folder to LD_LIBRARY_PATH")?;
    let mut now = 0;
    call!(library, "cuptiGetTimestamp"(&mut now => *mut u64))?;
    let (pid, epoch) = (std::process::id(), now.saturating_sub(trace.now()));
    let library = &CUPTI.get_or_init(|| Cupti { library, pid, trace, epoch }).library;
    let counters = [TO_GPU, TO_HOST, HOST_FAULT, GPU_FAULT, BETWEEN_GPUS];
    let config = counters.map(|counter| Config([ALL_DEVICES, counter, 0, 1]));
    call!(library, "cuptiActivityConfigureUnifiedMemoryCounter"(
        config.as_ptr() => *const Config, config.len() as u32 => u32
    ))?;
    call!(library, "cuptiActivityRegisterCallbacks"(lend_buffer => RequestBuffer, read_buffer => CompleteBuffer))?;
    call!(library, "cuptiActivityEnable"(UNIFIED_MEMORY_COUNTER => u32))?;
    // Without it a kill only loses more.
    _ = call!(library, "cuptiActivityFlushPeriod"(FLUSH_PERIOD_MS => u32));
    // SAFETY: the handler is a plain function in a library that is never unloaded. It is
    // registered after CUPTI's own, and so runs before them.
    unsafe { libc::atexit(flush) };
    Ok(())
}

/// `CUpti_ActivityUnifiedMemoryCounterConfig`: scope, counter, device, and whether it is on.
#[repr(C, align(8))]
struct Config([u32; 4]);

/// The program's own copy comes first, as two in one process would compete.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let loaded = loader::loaded_path("libcupti.so");
    let loaded = loaded.map(|path| PathBuf::from(OsStr::from_bytes(path.as_bytes())));
    let toolkit = PathBuf::from(std::env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let in_toolkit = ["lib64", "extras/CUPTI/lib64"].map(|it| toolkit.join(it).join("libcupti.so"));
    let names = ["libcupti.so.13", "libcupti.so.12", "libcupti.so"].map(PathBuf::from);
    loaded.into_iter().chain(names).chain(in_toolkit)
}

fn own() -> Option<&'static Cupti> {
    CUPTI.get().filter(|cupti| cupti.pid == std::process::id())
}

extern "C" fn flush() {
    const FORCED: u32 = 1;
    let _guard = threads::Guard::enter();
    own().map(|cupti| call!(cupti.library, "cuptiActivityFlushAll"(FORCED => u32)));
}

unsafe extern "C" fn lend_buffer(buffer: *mut *mut u8, size: *mut usize, records: *mut usize) {
    // SAFETY: CUPTI passes places for the three results. It takes a null buffer for a refusal.
    unsafe { (*buffer, *size, *records) = (libc::malloc(BUFFER_BYTES).cast(), BUFFER_BYTES, 0) };
}

unsafe extern "C" fn read_buffer(_: usize, _: u32, buffer: *mut u8, _: usize, used: usize) {
    let mut next: *const PagingRecord = std::ptr::null();
    while let Some(cupti) = own()
        && call!(cupti.library, "cuptiActivityGetNextRecord"(
            buffer => *mut u8, used => usize, &mut next => *mut *const PagingRecord
        ))
        .is_ok()
    {
        // SAFETY: every record starts with its kind, and those of this kind are a `PagingRecord`.
        let record = unsafe { (*next.cast::<u32>() == UNIFIED_MEMORY_COUNTER).then(|| &*next) };
        if let Some(op) = record.and_then(|record| record.op(cupti.epoch)) {
            cupti.trace.note(0, op);
        }
    }
    // SAFETY: `lend_buffer` allocated it, and CUPTI is done with it.
    unsafe { libc::free(buffer.cast()) };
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
