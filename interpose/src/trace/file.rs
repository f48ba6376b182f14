//! The trace file and the mapping of its ring.

use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::format::{FileHeader, HEADER_BYTES, MIN_SIZE_CAP};
use gpumemtrace_capture::ring::{self, Ring};
use gpumemtrace_capture::writer::Store;
use std::fs::{self, File, OpenOptions};
use std::hash::BuildHasher;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

const RING_SLOTS: u64 = 1 << 16;
/// Beside more than this the ring is small, and copying the rest would delay the exit.
const LARGEST_COPIED_LOG: u64 = 64 << 20;
/// Above those that a program expects to get from `open`, and below the usual limit.
const FIRST_DESCRIPTOR: i32 = 700;

pub struct TraceFile {
    path: PathBuf,
    /// Never closed: the program may have closed the descriptor, and reused its number.
    file: ManuallyDrop<File>,
    identity: (u64, u64),
    header: FileHeader,
    /// Where the ring's file is mapped.
    mapping: usize,
    ring_is_local: bool,
    max_size: u64,
}

impl TraceFile {
    pub fn create(folder: &Path, stem: &str, max_size: u64) -> io::Result<(Self, Ring<'static>)> {
        let max_size = max_size.min(file_size_limit());
        if max_size < MIN_SIZE_CAP {
            let message =
                format!("the file size limit (ulimit -f) is below {}", Bytes(MIN_SIZE_CAP));
            return Err(io::Error::other(message));
        }
        fs::create_dir_all(folder)?;
        let (path, file) = create_unused(folder, stem)?;
        let ring_slots = RING_SLOTS.min(1 << (max_size / 4 / 64).ilog2()) as u32;
        let header =
            FileHeader { ring_slots, nonce: std::hash::RandomState::new().hash_one(&path) | 1 };
        let place_ring = || {
            file.write_all_at(&header.encode(), 0)?;
            if let Some(Ok(ring)) = holds_mappings_safely(&file).then(|| map_ring(&file, &header)) {
                return Ok((ring, false));
            }
            // The ring's place stays empty until a reader moves it there.
            file.set_len(HEADER_BYTES)?;
            file.set_len(header.log_start())?;
            io::Result::Ok((map_local_ring(&header)?, true))
        };
        let (ring, ring_is_local) = place_ring().inspect_err(|_| _ = fs::remove_file(&path))?;
        let (identity, file) = (identity(&file.metadata()?), out_of_the_way(file));
        let mapping = ring.nonce().as_ptr() as usize - HEADER_BYTES as usize;
        Ok((Self { path, file, identity, header, mapping, ring_is_local, max_size }, ring))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ring_is_local(&self) -> bool {
        self.ring_is_local
    }

    /// Takes the ring's page faults on this thread, so that the program's threads do not.
    pub fn populate_ring(&self) {
        // SAFETY: the range is our mapping, and this advice changes no byte of it. Kernels before
        // 5.14 refuse it, and then the pages come in as they are used.
        unsafe {
            let (start, len) =
                (self.mapping as *mut libc::c_void, self.header.log_start() as usize);
            libc::madvise(start, len, libc::MADV_POPULATE_WRITE);
        }
    }

    pub fn log_area(&self) -> Range<u64> {
        self.header.log_start()..self.max_size
    }

    /// Replaces a finished trace with a copy that has no ring. If that fails, the trace is whole
    /// as it is.
    pub fn drop_ring(mut self) {
        if self.ring_is_local {
            _ = fs::remove_file(self.header.local_ring_path());
        }
        let temporary = self.path.with_extension(format!("{:x}.tmp", self.header.nonce));
        if self.copy_log_to(&temporary).is_err() {
            _ = fs::remove_file(temporary);
        }
    }

    fn copy_log_to(&mut self, temporary: &Path) -> io::Result<()> {
        let at_path = self.path.symlink_metadata()?;
        if identity(&at_path) != self.identity || at_path.len() > LARGEST_COPIED_LOG {
            return Ok(());
        }
        let mut copy = create_new(temporary, 0o666)?;
        io::Write::write_all(&mut copy, &FileHeader { ring_slots: 0, ..self.header }.encode())?;
        let log_start = self.header.log_start();
        let mut file = self.file()?;
        file.seek(SeekFrom::Start(log_start))?;
        io::copy(&mut file, &mut copy)?;
        fs::rename(temporary, &self.path)
    }

    /// The file, opened again if the program has closed our descriptor.
    fn file(&mut self) -> io::Result<&File> {
        match self.file.metadata() {
            Ok(open) if identity(&open) == self.identity && open.nlink() > 0 => {}
            Ok(open) if identity(&open) == self.identity => {
                return Err(io::Error::other("it was deleted"));
            }
            _ => {
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                let file = OpenOptions::new()
                    .read(true)
                    .write(true)
                    .custom_flags(flags)
                    .open(&self.path)?;
                if identity(&file.metadata()?) != self.identity {
                    return Err(io::Error::other("another file has taken its place"));
                }
                self.file = out_of_the_way(file);
            }
        }
        Ok(&self.file)
    }
}

impl Store for TraceFile {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file()?.write_all_at(bytes, offset)
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.file()?.set_len(len)
    }
}

/// A process keeps its pid through `exec`, and containers reuse pids, so a name may be taken.
fn create_unused(folder: &Path, stem: &str) -> io::Result<(PathBuf, File)> {
    for attempt in 1..=10_000 {
        let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
        let path = folder.join(format!("{stem}{suffix}.gmt"));
        match create_new(&path, 0o666) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => return result.map(|file| (path, file)),
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}

/// Follows no symbolic link, and overwrites nothing.
fn create_new(path: &Path, mode: u32) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create_new(true).mode(mode).open(path)
}

fn identity(metadata: &fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn out_of_the_way(file: File) -> ManuallyDrop<File> {
    // SAFETY: the descriptor is open, and a successful duplicate is ours alone.
    ManuallyDrop::new(unsafe {
        match libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR) {
            ..0 => file,
            moved => File::from_raw_fd(moved),
        }
    })
}

/// Writing past this limit would kill the program with SIGXFSZ.
fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

fn holds_mappings_safely(file: &File) -> bool {
    // SAFETY: the descriptor is open, and `about` is plain data for the call to fill in.
    unsafe {
        let mut about: libc::statfs = std::mem::zeroed();
        libc::fstatfs(file.as_raw_fd(), &mut about) == 0
            && ring::is_safe_on_file_system(about.f_type as u32)
    }
}

fn map_local_ring(header: &FileHeader) -> io::Result<Ring<'static>> {
    let path = header.local_ring_path();
    let file = create_new(&path, 0o600)?;
    let ring = file.write_all_at(&header.encode(), 0).and_then(|()| map_ring(&file, header));
    ring.inspect_err(|_| _ = fs::remove_file(&path))
}

fn map_ring(file: &File, header: &FileHeader) -> io::Result<Ring<'static>> {
    let (descriptor, len) = (file.as_raw_fd(), header.log_start() as usize);
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(descriptor, 0, len as libc::off_t) } {
        0 => {}
        error => return Err(io::Error::from_raw_os_error(error)),
    }
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping overlaps nothing.
    let start =
        unsafe { libc::mmap(std::ptr::null_mut(), len, access, libc::MAP_SHARED, descriptor, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the mapping is page-aligned, this long, backed by the file, and never unmapped. It
    // is only ever used through these atomics.
    let words = unsafe { std::slice::from_raw_parts(start.cast::<AtomicU64>(), len / 8) };
    let ring = Ring::new(&words[HEADER_BYTES as usize / 8..]).ok_or(ErrorKind::InvalidInput)?;
    ring.nonce().store(header.nonce, SeqCst);
    Ok(ring)
}
