//! Reading a trace: its dictionary, how it ended, what it lacks, and its events.

#![forbid(unsafe_code)]

mod bookmark;
mod builder;
pub mod cache;
mod error;
pub mod frameworks;
mod import;
pub mod input;
mod lazy;
mod leftover;
mod liveness;
mod open;
pub mod pickle;
mod replay;
mod storage;
pub mod symbols;
pub mod text;

pub use bookmark::Bookmark;
pub use builder::TraceBuilder;
pub use error::{Error, Problem};
pub use lazy::{LazyMap, PerFrame, PerStack};
pub use leftover::note_ending;
pub use replay::Replay;

use gpumemtrace_capture::format::{Ending, decode_events, from_message_pack};
use gpumemtrace_capture::index::Summary;
use gpumemtrace_capture::ledger::Ledger;
use gpumemtrace_capture::{Dictionary, Event};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use storage::{Chunk, TraceBytes};

/// One process's trace, as it stood when it was opened. Events are read on demand, through a
/// [`Replay`]; to follow a running process, open it again and [resume](Replay::resume).
pub struct Trace {
    path: PathBuf,
    storage: TraceBytes,
    dictionary: Arc<Dictionary>,
    ending: Option<Ending>,
    ended: Ended,
    /// The events chunks, in order.
    spans: Vec<Chunk>,
    checkpoints: Vec<Chunk>,
    summaries: Vec<Chunk>,
    nonce: u64,
    /// The events after the last chunk, from the ring.
    tail: Vec<Event>,
    positions: Range<u64>,
    end_time: u64,
    lost_events: u64,
    damage: Mutex<BTreeSet<Damage>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Exit,
    Abrupt,
    Running,
}

/// Something that a trace file should have and does not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    Header,
    /// The chunk at this byte fails its checksum.
    Chunk {
        offset: u64,
    },
    /// This many chunks are missing before the one at this byte.
    MissingChunks {
        offset: u64,
        count: u64,
    },
    CutOff,
    /// The last events are in a ring in the shared memory of the machine that ran the program.
    MissingTail,
}

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header => write!(formatter, "the file's header is damaged"),
            Self::Chunk { offset } => write!(formatter, "the chunk at byte {offset} is damaged"),
            Self::MissingChunks { offset, count } => {
                write!(formatter, "{count} chunk(s) before byte {offset} are damaged or missing")
            }
            Self::CutOff => write!(formatter, "the file is cut off: its last events are missing"),
            Self::MissingTail => write!(
                formatter,
                "up to the last second of events is missing: it was in the memory of the machine \
                 that ran the program, where `gpumemtrace report` merges it in"
            ),
        }
    }
}

impl Trace {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn dictionary(&self) -> &Arc<Dictionary> {
        &self.dictionary
    }

    pub fn ended(&self) -> Ended {
        self.ended
    }

    /// The exit status or signal, where it is known.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// The positions of the events that the file has. They start above 0 if the size cap has
    /// dropped older ones.
    pub fn positions(&self) -> Range<u64> {
        self.positions.clone()
    }

    /// The time before the first event that the file has.
    pub fn start_time(&self) -> u64 {
        let oldest = self.checkpoints.first().filter(|_| self.positions.start > 0);
        oldest.map_or(0, |chunk| chunk.header.end_time)
    }

    pub fn checkpoint_positions(&self) -> impl Iterator<Item = u64> {
        self.checkpoints.iter().map(|chunk| chunk.header.first_event)
    }

    /// The latest checkpoint that is intact and `wanted`, by its position and time.
    pub fn last_checkpoint(&self, wanted: impl Fn(u64, u64) -> bool) -> Option<Ledger> {
        let chunks = self.checkpoints.iter().rev();
        chunks
            .filter(|it| wanted(it.header.first_event, it.header.end_time))
            .find_map(|it| self.read_checkpoint(it))
    }

    pub fn checkpoint_at(&self, position: u64) -> Option<Ledger> {
        self.last_checkpoint(|found, _| found == position)
    }

    /// The recorder's summaries that this release can read, the latest first.
    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        let payload = |chunk| {
            self.storage.payload(chunk).or_else(|| {
                self.note_damaged(chunk);
                None
            })
        };
        self.summaries.iter().rev().filter_map(payload).map_while(|bytes| Summary::decode(&bytes))
    }

    /// Whether `earlier` is the same recording, opened before.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.nonce == earlier.nonce && self.dictionary.process == earlier.dictionary.process
    }

    /// The time of the last event.
    pub fn end_time(&self) -> u64 {
        self.end_time
    }

    /// What is known to be wrong with the file. A full replay can add to it.
    pub fn damage(&self) -> Vec<Damage> {
        self.damage.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    fn note_damaged(&self, chunk: &Chunk) {
        let damage = Damage::Chunk { offset: chunk.offset };
        self.damage.lock().unwrap_or_else(PoisonError::into_inner).insert(damage);
    }

    /// Fills `events` from the first intact run that ends after `position`, and returns the
    /// position of that run's first event.
    fn read_from(&self, position: u64, events: &mut Vec<Event>) -> Option<u64> {
        let end_of = |span: &Chunk| span.header.first_event + u64::from(span.header.event_count);
        for span in &self.spans[self.spans.partition_point(|span| end_of(span) <= position)..] {
            events.clear();
            let payload = self.storage.payload(span);
            match payload.and_then(|bytes| decode_events(&bytes, span.header.event_count, events)) {
                Some(()) => return Some(span.header.first_event),
                None => self.note_damaged(span),
            }
        }
        events.clone_from(&self.tail);
        (position < self.positions.end && !events.is_empty())
            .then(|| self.positions.end - events.len() as u64)
    }

    fn read_checkpoint(&self, chunk: &Chunk) -> Option<Ledger> {
        let ledger = self.storage.payload(chunk).and_then(|bytes| from_message_pack(&bytes));
        let ledger = ledger.filter(|ledger: &Ledger| ledger.position() == chunk.header.first_event);
        if ledger.is_none() {
            self.note_damaged(chunk);
        }
        ledger
    }
}

/// A sum that a damaged trace cannot overflow.
pub fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// The [`total`] for each key.
pub fn totals<K: Ord>(sizes: impl IntoIterator<Item = (K, u64)>) -> BTreeMap<K, u64> {
    let mut sums = BTreeMap::<K, u64>::new();
    for (key, size) in sizes {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(size);
    }
    sums
}

/// The same, the largest first.
pub fn ranked<K: Ord>(sizes: impl IntoIterator<Item = (K, u64)>) -> Vec<(K, u64)> {
    let mut sums = Vec::from_iter(totals(sizes));
    sums.sort_by_key(|it| std::cmp::Reverse(it.1));
    sums
}
