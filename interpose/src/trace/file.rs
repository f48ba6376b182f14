//! The trace file. Its user may do anything to it meanwhile, so it is never mapped, and each
//! write follows a check that it is as we left it.

use super::ring::RingMemory;
use gpumemtrace_capture::format::{FileHeader, HEADER_BYTES};
use gpumemtrace_capture::writer::Store;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

/// Beside more than this the ring's place is small, and copying the rest would delay the exit.
const LARGEST_COPIED_LOG: u64 = 64 << 20;
/// Above those that a program expects to get from `open`, and below the usual limit.
const FIRST_DESCRIPTOR: i32 = 700;

pub struct TraceFile {
    folder: PathBuf,
    stem: String,
    path: PathBuf,
    /// Closed only straight after a check: the program may have closed it, and reused its number.
    file: ManuallyDrop<File>,
    /// The file as we last saw it, and the length that we gave it.
    seen: Metadata,
    len: u64,
    memory: RingMemory,
}

/// What somebody else has done to the file.
#[derive(Clone, Copy, PartialEq)]
pub enum Disturbance {
    Deleted,
    /// It was emptied, cut, written over or replaced, and is theirs now.
    Changed,
}

impl TraceFile {
    pub fn create(folder: &Path, stem: &str, memory: RingMemory, mode: u32) -> io::Result<Self> {
        let (path, file) = create_unused(folder, stem, mode)?;
        // The ring's place stays a hole, unless the process is killed.
        let len = memory.header.log_start();
        let seen = file
            .write_all_at(&memory.header.encode(), 0)
            .and_then(|()| file.set_len(len))
            .and_then(|()| file.metadata())
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        memory.shared.inspect(|shared| shared.label(&path, &seen));
        let (folder, stem, file) = (folder.to_owned(), stem.to_owned(), out_of_the_way(file));
        Ok(Self { folder, stem, path, file, seen, len, memory })
    }

    /// A new, empty trace beside this one, which no more people can read.
    pub fn successor(&self) -> io::Result<Self> {
        Self::create(&self.folder, &self.stem, self.memory, self.seen.mode() & 0o666)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn log_bytes(&self) -> u64 {
        self.len - self.memory.header.log_start()
    }

    /// What an ordinary user may still write on its file system, if that says.
    pub fn free_bytes(&self) -> Option<u64> {
        // SAFETY: `about` is plain data for the call to fill in.
        let about = unsafe {
            let mut about: libc::statvfs = std::mem::zeroed();
            (libc::fstatvfs(self.file.as_raw_fd(), &mut about) == 0).then_some(about)?
        };
        (about.f_blocks > 0).then(|| about.f_bavail.saturating_mul(about.f_frsize))
    }

    /// A new name or mode is no disturbance.
    pub fn disturbance(&mut self) -> Option<Disturbance> {
        // The program may close our descriptor in the middle of a look.
        self.look().and_then(|_| self.look())
    }

    fn look(&mut self) -> Option<Disturbance> {
        let Some(now) = self.open_metadata().or_else(|| self.reopen()).filter(|it| it.nlink() > 0)
        else {
            let is_replaced = self.path.symlink_metadata().is_ok();
            return Some(if is_replaced { Disturbance::Changed } else { Disturbance::Deleted });
        };
        self.seen = now;
        let mut header = [0; HEADER_BYTES as usize];
        let is_as_left = self.seen.len() == self.len
            && self.file.read_exact_at(&mut header, 0).is_ok()
            && header == self.memory.header.encode();
        (!is_as_left).then_some(Disturbance::Changed)
    }

    /// Gives a deleted file's space back.
    pub fn close(self) {
        if self.open_metadata().is_some() {
            drop(ManuallyDrop::into_inner(self.file));
        }
    }

    /// Replaces a finished trace with a copy that has no place for a ring. If that fails, the
    /// trace is whole as it is.
    pub fn drop_ring(mut self) {
        self.memory.release();
        let temporary = self.path.with_extension(format!("{:x}.tmp", self.memory.header.nonce));
        if self.is_replaceable() && self.replace_by_way_of(&temporary).is_err() {
            _ = fs::remove_file(temporary);
        }
    }

    /// A copy would part from the file's other names, and lack its access control list.
    fn is_replaceable(&mut self) -> bool {
        let list = c"system.posix_acl_access".as_ptr();
        self.disturbance().is_none()
            && self.path.symlink_metadata().is_ok_and(|it| identity(&it) == identity(&self.seen))
            && self.seen.nlink() == 1
            && self.len <= LARGEST_COPIED_LOG
            // SAFETY: the name is a C string, and with a size of 0 nothing is written.
            && unsafe { libc::fgetxattr(self.file.as_raw_fd(), list, std::ptr::null_mut(), 0) } < 0
    }

    fn replace_by_way_of(&mut self, temporary: &Path) -> io::Result<()> {
        let (mut copy, header) = (create_new(temporary, 0o600)?, self.memory.header);
        io::Write::write_all(&mut copy, &FileHeader { ring_slots: 0, ..header }.encode())?;
        self.file.seek(SeekFrom::Start(header.log_start()))?;
        io::copy(&mut *self.file, &mut copy)?;
        if !self.is_replaceable() {
            return Err(io::Error::other("it has changed meanwhile"));
        }
        fchown(&copy, Some(self.seen.uid()), Some(self.seen.gid()))?;
        copy.set_permissions(self.seen.permissions())?;
        fs::rename(temporary, &self.path)
    }

    /// `None` if the program has closed our descriptor.
    fn open_metadata(&self) -> Option<Metadata> {
        self.file.metadata().ok().filter(|open| identity(open) == identity(&self.seen))
    }

    fn reopen(&mut self) -> Option<Metadata> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(&self.path);
        let file = file.ok()?;
        let about = file.metadata().ok().filter(|it| identity(it) == identity(&self.seen))?;
        self.file = out_of_the_way(file);
        Some(about)
    }

    fn undisturbed(&mut self) -> io::Result<&File> {
        match self.disturbance() {
            None => Ok(&self.file),
            Some(_) => Err(io::Error::other("it was changed or deleted")),
        }
    }
}

impl Store for TraceFile {
    fn write_at(&mut self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        // Piece by piece, so that the length is known when a full disk takes only a part.
        while !bytes.is_empty() {
            let written = self.undisturbed()?.write_at(bytes, offset)?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            (offset, bytes) = (offset + written as u64, &bytes[written..]);
            self.len = self.len.max(offset);
        }
        Ok(())
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        self.undisturbed()?.set_len(len)?;
        self.len = len;
        Ok(())
    }
}

/// A process keeps its pid through `exec`, and containers reuse pids, so a name may be taken.
fn create_unused(folder: &Path, stem: &str, mode: u32) -> io::Result<(PathBuf, File)> {
    for attempt in 1..=10_000 {
        let suffix = if attempt == 1 { String::new() } else { format!("-{attempt}") };
        let path = folder.join(format!("{stem}{suffix}.gmt"));
        match create_new(&path, mode) {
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

fn identity(metadata: &Metadata) -> (u64, u64) {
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
pub fn size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}
