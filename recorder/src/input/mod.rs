//! Finding and opening what a user names: traces, folders of them, and other tools' snapshots.

mod find;
mod job;
mod sniff;

pub use find::find;

use crate::trace::Trace;
use crate::{Error, Problem, import};
use flate2::read::MultiGzDecoder;
use gpumemtrace_capture::Bytes;
use sniff::{Content, HEAD_BYTES};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

/// The most that is held in memory of a gzipped file or a snapshot.
const MAX_BYTES: u64 = 2 << 30;
/// Real traces and snapshots shrink far less than gzip's limit of about 1,000 times.
const MAX_EXPANSION: u64 = 500;
/// A killed process leaves a ring of zeros, which gzip shrinks as far as it can.
const ALWAYS_ALLOWED_BYTES: u64 = 128 << 20;

/// Opens a file by its content, whatever its name, gzipped or not.
pub fn open(path: &Path) -> Result<Trace, Error> {
    let at = |problem: Problem| problem.at(path);
    let source = Source::open(path).map_err(at)?;
    match Content::of(&source.head) {
        Content::Trace if !source.gzipped => Trace::open(path),
        Content::Trace => Trace::from_bytes(path, source.read_all().map_err(at)?),
        Content::Pickle => {
            let convert = || import::torch_snapshot(&source.read_all()?, path);
            Trace::from_bytes(path, convert().map_err(at)?)
        }
        Content::Other(what) => Err(at(source.refuse(what))),
    }
}

/// A file's content, unpacked if it is gzipped, of which the start has been read.
struct Source {
    head: Vec<u8>,
    rest: Box<dyn Read>,
    file_bytes: u64,
    gzipped: bool,
}

impl Source {
    fn open(path: &Path) -> Result<Self, Problem> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or device" };
            return Err(Problem::Refused(format!("this is {what}, not a regular file")));
        }
        let mut file = File::open(path)?;
        let mut head = Vec::new();
        read_up_to(&mut file, HEAD_BYTES, &mut head)?;
        if !head.starts_with(b"\x1f\x8b") {
            return Ok(Self {
                head,
                rest: Box::new(file),
                file_bytes: metadata.len(),
                gzipped: false,
            });
        }
        file.rewind()?;
        head.clear();
        let mut rest = Box::new(MultiGzDecoder::new(file));
        read_up_to(&mut rest, HEAD_BYTES, &mut head)?;
        Ok(Self { head, rest, file_bytes: metadata.len(), gzipped: true })
    }

    fn read_all(mut self) -> Result<Vec<u8>, Problem> {
        if self.file_bytes > MAX_BYTES {
            let limit = Bytes(MAX_BYTES);
            return Err(Problem::Refused(format!(
                "it is larger than {limit}, the limit for a snapshot or a gzipped trace"
            )));
        }
        let limit = (self.file_bytes * MAX_EXPANSION).clamp(ALWAYS_ALLOWED_BYTES, MAX_BYTES);
        read_up_to(&mut self.rest, limit, &mut self.head)?;
        if self.head.len() as u64 <= limit {
            return Ok(self.head);
        }
        Err(Problem::Refused(format!(
            "it unpacks to more than {}, the limit for a gzipped file of its size: gunzip it first",
            Bytes(limit)
        )))
    }

    fn refuse(&self, what: &str) -> Problem {
        let subject = if self.gzipped { "unpacked, it" } else { "it" };
        Problem::Refused(format!(
            "not a gpumemtrace trace or a PyTorch memory snapshot: {subject} {what}"
        ))
    }
}

/// A gzip stream that is cut off gives what it has: the reader of the content says what is missing.
fn read_up_to(reader: &mut impl Read, limit: u64, bytes: &mut Vec<u8>) -> Result<(), Problem> {
    match reader.take(limit).read_to_end(bytes) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !bytes.is_empty() => Ok(()),
        Err(error) if error.raw_os_error().is_none() => {
            Err(Problem::Refused(format!("the gzip data is damaged: {error}")))
        }
        Err(error) => Err(error.into()),
    }
}
