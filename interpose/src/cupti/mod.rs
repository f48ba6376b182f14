//! CUPTI, NVIDIA's collector. It is loaded only for `--counters` and `--kernels`.

pub mod profiler;

use crate::loader::{self, Address, Library};
use crate::threads::Guard;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub const FILE_PREFIX: &str = "libcupti.so";
const BUFFER_BYTES: usize = 1 << 20;
const FLUSH_PERIOD_MS: u32 = 500;

/// The path of the copy in use.
static PATH: OnceLock<CString> = OnceLock::new();
static READERS: [OnceLock<fn(ActivityRecord)>; 2] = [const { OnceLock::new() }; 2];
static OWNER: OnceLock<u32> = OnceLock::new();

pub enum CuptiError {
    NotFound,
    Lacks(&'static CStr),
    Failed(&'static CStr, u32),
}

// By `CUptiResult`.
pub const HARDWARE_BUSY: u32 = 26;
pub const NO_PRIVILEGES: u32 = 35;
const HAS_SUBSCRIBER: u32 = 39;
pub const NO_PRIVILEGES_IN_GUEST: u32 = 40;

impl fmt::Display for CuptiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound => formatter.write_str(
                "libcupti.so was not found. It comes with the CUDA toolkit, and with PyTorch; add \
                 its folder to LD_LIBRARY_PATH",
            ),
            Self::Failed(_, HARDWARE_BUSY | HAS_SUBSCRIBER) => {
                formatter.write_str("another profiler is at work")
            }
            Self::Lacks(name) => write!(formatter, "CUPTI is too old to have {name:?}"),
            Self::Failed(name, status) => {
                let status = name_of_status(*status).unwrap_or(format!("CUPTI error {status}"));
                write!(formatter, "{} failed with {status}", name.to_string_lossy())
            }
        }
    }
}

/// Calls a CUPTI function. The types must be those of its headers.
macro_rules! call_cupti {
    ($name:literal ($($argument:expr => $type:ty),*)) => {{
        use $crate::cupti::CuptiError;
        use $crate::loader::{Address, Cached};
        static FUNCTION: Cached = Cached::new();
        type CuptiFunction = Option<unsafe extern "C" fn($($type),*) -> u32>;
        let address = FUNCTION.get_or_find(|| $crate::cupti::symbol($name));
        // SAFETY: each use gives the function's documented signature and valid arguments.
        match unsafe { std::mem::transmute::<Address, CuptiFunction>(address).map(|it| it($($argument),*)) } {
            Some(0) => Ok(()),
            Some(status) => Err(CuptiError::Failed($name, status)),
            None => Err(CuptiError::Lacks($name)),
        }
    }};
}

pub(crate) use call_cupti;

fn name_of_status(status: u32) -> Option<String> {
    let mut name = std::ptr::null();
    call_cupti!(c"cuptiGetResultString"(status => u32, &mut name => *mut *const c_char)).ok()?;
    // SAFETY: on success it gives a static C string.
    Some(unsafe { CStr::from_ptr(name) }.to_string_lossy().into())
}

/// Null until [`load`] has succeeded.
pub fn symbol(name: &CStr) -> Address {
    let library = PATH.get().and_then(|path| Library::load(path));
    library.map_or(std::ptr::null_mut(), |library| library.symbol(name))
}

pub fn load() -> Result<(), CuptiError> {
    let mut paths = PATH.get().cloned().into_iter().chain(candidates().filter_map(c_path));
    _ = PATH.set(paths.find(|path| Library::load(path).is_some()).ok_or(CuptiError::NotFound)?);
    Ok(())
}

fn c_path(path: PathBuf) -> Option<CString> {
    CString::new(path.into_os_string().into_vec()).ok()
}

fn loaded_file(prefix: &str) -> Option<PathBuf> {
    loader::loaded_path(prefix).map(|path| OsStr::from_bytes(path.as_bytes()).into())
}

/// The program's own copy comes first, as two in one process would compete. Then come those of
/// its runtime's package, of the loader's path and of the toolkits.
fn candidates() -> impl Iterator<Item = PathBuf> {
    const NAMES: [&str; 3] = ["libcupti.so.13", "libcupti.so.12", FILE_PREFIX];
    let runtime = loaded_file("libcudart.so");
    let runtime = runtime.as_deref().and_then(Path::parent);
    let beside = runtime.map(|it| [it.to_owned(), it.join("../../cuda_cupti/lib")]);
    // A program from nvcc has its runtime within it, so only the compiler shows its toolkit.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let compiler = std::env::split_paths(&path).find_map(|it| it.join("nvcc").canonicalize().ok());
    let toolkits = [
        std::env::var_os("CUDA_HOME").map(PathBuf::from),
        compiler.and_then(|it| Some(it.parent()?.parent()?.to_owned())),
        Some("/usr/local/cuda".into()),
    ];
    let within =
        |toolkit: PathBuf| ["lib64", "lib", "extras/CUPTI/lib64"].map(|it| toolkit.join(it));
    let toolkits = toolkits.into_iter().flatten().flat_map(within);
    let folders = beside.into_iter().flatten().chain([PathBuf::new()]).chain(toolkits);
    loaded_file(FILE_PREFIX)
        .into_iter()
        .chain(folders.flat_map(|it| NAMES.map(|name| it.join(name))))
}

/// CUPTI's clock at the moment that another clock read 0. That is read last, as a first call takes long.
pub fn epoch(now: impl FnOnce() -> u64) -> Result<u64, CuptiError> {
    let mut time = 0;
    call_cupti!(c"cuptiGetTimestamp"(&mut time => *mut u64))?;
    Ok(time.saturating_sub(now()))
}

#[derive(Clone, Copy)]
pub enum RecordReader {
    Paging,
    GpuTime,
}

/// A record, for as long as a reader's call lasts.
#[derive(Clone, Copy)]
pub struct ActivityRecord(*const u32);

impl ActivityRecord {
    /// # Safety
    /// Records of this kind must begin with a `T`.
    pub unsafe fn of_kind<T>(self, kind: u32) -> Option<T> {
        // SAFETY: every record starts with its kind, and the caller vouches for the rest.
        unsafe { (self.0.read() == kind).then(|| self.0.cast::<T>().read_unaligned()) }
    }
}

/// Gives `read` every record from now on, on any thread.
pub fn read_records(reader: RecordReader, read: fn(ActivityRecord)) -> Result<(), CuptiError> {
    type RequestBuffer = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
    type CompleteBuffer = unsafe extern "C" fn(usize, u32, *mut u8, usize, usize);
    _ = READERS[reader as usize].set(read);
    _ = OWNER.set(std::process::id());
    call_cupti!(c"cuptiActivityRegisterCallbacks"(lend_buffer => RequestBuffer, read_buffer => CompleteBuffer))?;
    // Without it a kill only loses more.
    _ = call_cupti!(c"cuptiActivityFlushPeriod"(FLUSH_PERIOD_MS => u32));
    Ok(())
}

/// False in a forked child.
pub fn is_ours() -> bool {
    OWNER.get() == Some(&std::process::id())
}

/// Hands over all records, those of unfinished work too. It does not wait for the GPU.
pub extern "C" fn flush() {
    flush_with(true);
}

/// Unless it is forced, CUPTI keeps each buffer that has unfinished work.
pub fn flush_with(is_forced: bool) {
    let _guard = Guard::enter();
    _ = is_ours().then(|| call_cupti!(c"cuptiActivityFlushAll"(is_forced.into() => u32)));
}

/// Registered after CUPTI's own handlers, this one runs before them.
pub fn before_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function in a library that is never unloaded.
    unsafe { libc::atexit(handler) };
}

unsafe extern "C" fn lend_buffer(buffer: *mut *mut u8, size: *mut usize, records: *mut usize) {
    // SAFETY: CUPTI passes places for the three results. It takes a null buffer for a refusal.
    unsafe { (*buffer, *size, *records) = (libc::calloc(1, BUFFER_BYTES).cast(), BUFFER_BYTES, 0) };
}

unsafe extern "C" fn read_buffer(_: usize, _: u32, buffer: *mut u8, _: usize, used: usize) {
    let (is_ours, mut next) = (is_ours(), std::ptr::null());
    while is_ours
        && call_cupti!(c"cuptiActivityGetNextRecord"(
            buffer => *mut u8, used => usize, &mut next => *mut *const u32
        ))
        .is_ok()
    {
        READERS.iter().filter_map(OnceLock::get).for_each(|read| read(ActivityRecord(next)));
    }
    // SAFETY: `lend_buffer` allocated it, and CUPTI is done with it.
    unsafe { libc::free(buffer.cast()) };
}
