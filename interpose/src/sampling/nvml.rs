//! NVML, which can tell a card's memory, and each process's share, without a CUDA context.

use crate::loader::{Address, Library};
use std::ffi::{CString, c_char};
use std::mem::transmute;

const SUCCESS: u32 = 0;
const MAX_PROCESSES: usize = 1024;

type Init = unsafe extern "C" fn() -> u32;
type ByUuid = unsafe extern "C" fn(*const c_char, *mut usize) -> u32;
type MemoryInfo = unsafe extern "C" fn(usize, *mut [u64; 5]) -> u32;
type Processes = unsafe extern "C" fn(usize, *mut u32, *mut ProcessInfo) -> u32;

/// `nvmlProcessInfo_v2_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: u32,
    bytes: u64,
    instances: [u32; 2],
}

#[derive(Clone, Copy)]
pub struct Nvml {
    init: Init,
    by_uuid: ByUuid,
    memory_v1: Option<MemoryInfo>,
    memory_v2: Option<MemoryInfo>,
    /// Of compute work, and of graphics.
    processes: [Option<Processes>; 2],
}

/// One card, as NVML knows it.
#[derive(Clone, Copy)]
pub struct NvmlGpu {
    nvml: Nvml,
    handle: usize,
}

impl Nvml {
    pub fn load() -> Option<Self> {
        let library = Library::load(c"libnvidia-ml.so.1")?;
        let symbol = |name| library.symbol(name);
        // SAFETY: each address is null, or a function with this signature in nvml.h.
        unsafe {
            let processes = |name| transmute::<Address, Option<Processes>>(symbol(name));
            Some(Self {
                init: transmute::<Address, Option<Init>>(symbol(c"nvmlInit_v2"))?,
                by_uuid: transmute::<Address, Option<ByUuid>>(symbol(
                    c"nvmlDeviceGetHandleByUUID",
                ))?,
                memory_v1: transmute::<Address, Option<MemoryInfo>>(symbol(
                    c"nvmlDeviceGetMemoryInfo",
                )),
                memory_v2: transmute::<Address, Option<MemoryInfo>>(symbol(
                    c"nvmlDeviceGetMemoryInfo_v2",
                )),
                processes: [
                    [
                        c"nvmlDeviceGetComputeRunningProcesses_v3",
                        c"nvmlDeviceGetComputeRunningProcesses_v2",
                    ],
                    [
                        c"nvmlDeviceGetGraphicsRunningProcesses_v3",
                        c"nvmlDeviceGetGraphicsRunningProcesses_v2",
                    ],
                ]
                .map(|versions| versions.into_iter().find_map(processes)),
            })
        }
    }

    /// NVML counts its initialisations, so the program's own shutdown does not end ours.
    pub fn initialize(self) -> bool {
        // SAFETY: it takes no arguments.
        unsafe { (self.init)() == SUCCESS }
    }

    pub fn gpu(self, uuid: &str) -> Option<NvmlGpu> {
        let (uuid, mut handle) = (CString::new(uuid).ok()?, 0);
        // SAFETY: a C string, and a place for the handle.
        let status = unsafe { (self.by_uuid)(uuid.as_ptr(), &mut handle) };
        (status == SUCCESS).then_some(NvmlGpu { nvml: self, handle })
    }
}

impl NvmlGpu {
    /// Free and total bytes. Like CUDA's, the total leaves out what the driver reserves.
    pub fn memory(self) -> Option<(u64, u64)> {
        const VERSION_2: u64 = 2 << 24 | 40;
        let query = |function: Option<MemoryInfo>, first: u64| {
            let mut fields = [first, 0, 0, 0, 0];
            // SAFETY: the handle is NVML's, and both versions of the struct fit in `fields`.
            (unsafe { function?(self.handle, &mut fields) } == SUCCESS).then_some(fields)
        };
        query(self.nvml.memory_v2, VERSION_2)
            .map(|[_, total, reserved, free, _]| (free, total.saturating_sub(reserved)))
            .or_else(|| query(self.nvml.memory_v1, 0).map(|[total, free, ..]| (free, total)))
    }

    /// Each process's pid and bytes, where the driver gives a figure.
    pub fn processes(self) -> Option<Vec<(u32, u64)>> {
        let [compute, graphics] = self.nvml.processes.map(|function| self.list(function?));
        let mut all = compute?;
        // A process that does both is in both lists, with all its memory.
        for process in graphics.into_iter().flatten() {
            if all.iter().all(|known| known.0 != process.0) {
                all.push(process);
            }
        }
        Some(all)
    }

    fn list(self, function: Processes) -> Option<Vec<(u32, u64)>> {
        let mut list = vec![ProcessInfo::default(); MAX_PROCESSES];
        let mut count = MAX_PROCESSES as u32;
        // SAFETY: the handle is NVML's, and the list has room for `count` entries.
        let status = unsafe { function(self.handle, &mut count, list.as_mut_ptr()) };
        let known = list.iter().take(count as usize).filter(|process| process.bytes != u64::MAX);
        (status == SUCCESS).then(|| known.map(|process| (process.pid, process.bytes)).collect())
    }
}
