//! The recorder thread: moves records from the ring into the file's chunks.

use super::LiveTrace;
use super::file::{Disturbance, TraceFile};
use super::ring::RingMemory;
use super::share::DiskShare;
use crate::{threads, warn};
use gpumemtrace_capture::Definition;
use gpumemtrace_capture::format::Ending;
use gpumemtrace_capture::record::RingRecord;
use gpumemtrace_capture::ring::{CallOutcome, Ring, Slot};
use gpumemtrace_capture::writer::Writer;
use gpumemtrace_stacks::prefetch;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::park_timeout;
use std::time::{Duration, Instant};

const IDLE: Duration = Duration::from_millis(200);
/// The wait for a hook that has claimed its slot and not yet filled it.
const BRIEFLY: Duration = Duration::from_micros(200);
/// How long records may stay in the ring alone, which is what is lost if the machine or container
/// goes with the process. Longer makes larger chunks, which compress better.
const LONGEST_DELAY: Duration = Duration::from_millis(750);
/// A free can wait for the GPU for any time, and must not hold up other threads' events.
const PATIENCE_WITH_PENDING: Duration = Duration::from_millis(10);
/// Only a flood of events leaves so much to summarise, and the reader can do the rest.
const SUMMARISING_AT_EXIT: Duration = Duration::from_millis(750);

const READ_AHEAD: u64 = 12;
/// Keeps a chunk under an eighth of a small log.
const LOG_BYTES_PER_SLOT: u64 = 512;

/// How many slots make a chunk: a power of two.
pub fn chunk_slots(ring: &Ring) -> u64 {
    ring.capacity() / 4
}

struct Drain {
    trace: &'static LiveTrace,
    ring: Ring<'static>,
    writer: Writer<TraceFile>,
    share: DiskShare,
    is_deleted: bool,
    /// Records before this are with the writer, and those before `sealed` in its chunks.
    read: u64,
    sealed: u64,
    blocked: Option<(u64, Instant)>,
    payload: Vec<u64>,
    warned: bool,
    /// Shared with the thread that helps with the summary, while there is one.
    helpers: Arc<()>,
}

pub fn run(trace: &'static LiveTrace, file: TraceFile, memory: RingMemory, max_size: u64) {
    let (ring, log_start) = (memory.ring, memory.header.log_start());
    let mut drain = Drain {
        trace,
        ring,
        writer: Writer::new(file, log_start..max_size),
        share: DiskShare::new(max_size - log_start),
        is_deleted: false,
        read: 0,
        sealed: 0,
        blocked: None,
        payload: vec![],
        warned: false,
        helpers: Arc::default(),
    };
    memory.populate();
    // It opens other jobs' traces, whose disks may hang.
    _ = threads::spawn("gpumemtrace-old", gpumemtrace_shared_ring::clear_up_after_kills);
    let mut next_seal = Instant::now();
    while !drain.is_deleted && Ending::unpack(ring.ending().load(SeqCst)).is_none() {
        trace.clock.calibrate();
        let waiting = ring.head() - drain.sealed;
        let due = waiting >= drain.chunk_slots()
            || (waiting > 0 && Instant::now() >= next_seal)
            || trace.awaited.load(SeqCst) > drain.sealed;
        if !drain.write() || !due {
            if !drain.writer.summariser().take_in_one() {
                park_timeout(IDLE);
                drain.leave_if_disturbed();
            }
        } else if drain.read_chunk(ring.head(), false) {
            drain.seal();
            drain.get_help();
            next_seal = Instant::now() + LONGEST_DELAY;
        } else {
            park_timeout(BRIEFLY);
        }
    }
    drain.close(memory);
    trace.finished.store(true, SeqCst);
}

impl Drain {
    fn chunk_slots(&self) -> u64 {
        chunk_slots(&self.ring).min(self.writer.capacity() / LOG_BYTES_PER_SLOT)
    }

    /// Reads a chunk's worth, or up to `end`. False if it has to wait for a hook, which it does
    /// not when `closing`.
    fn read_chunk(&mut self, end: u64, closing: bool) -> bool {
        let end = end.min(self.sealed + self.chunk_slots());
        while self.read < end {
            // It is still in the cache of the core that wrote it.
            prefetch(self.ring.slot_address(end.min(self.read + READ_AHEAD) - 1));
            match self.ring.read(self.read, &mut self.payload) {
                Slot::Record { outcome, slots } => {
                    match RingRecord::parse(&self.payload, outcome) {
                        Some(RingRecord::Event(event)) => self.writer.add_event(event),
                        Some(RingRecord::Definition(bytes)) => {
                            self.writer.add_encoded_definition(&bytes)
                        }
                        None => {}
                    }
                    self.read += slots;
                }
                _ if closing => self.read += 1,
                Slot::Pending if self.blocked_for() >= PATIENCE_WITH_PENDING => {
                    self.ring.complete(self.read, CallOutcome::default());
                }
                Slot::Pending | Slot::Unwritten => return false,
            }
        }
        true
    }

    fn blocked_for(&mut self) -> Duration {
        self.blocked.take_if(|(position, _)| *position != self.read);
        self.blocked.get_or_insert_with(|| (self.read, Instant::now())).1.elapsed()
    }

    fn seal(&mut self) {
        self.writer.seal(self.read);
        self.sealed = self.read;
    }

    /// In a flood of events the summary gets a thread of its own, which ends once it has caught up.
    fn get_help(&self) {
        let summariser = self.writer.summariser();
        if Arc::strong_count(&self.helpers) == 1 && summariser.is_falling_behind() {
            let (summariser, counted) = (summariser.clone(), self.helpers.clone());
            _ = threads::spawn("gpumemtrace-sum", move || {
                while summariser.take_in_one() {}
                drop(counted);
            });
        }
    }

    /// Writes the sealed chunks, and only then frees their slots.
    fn write(&mut self) -> bool {
        // The second try has a new file, or a new descriptor if the program has just closed ours.
        let result = self.writer.write().or_else(|_| {
            self.leave_if_disturbed();
            self.writer.write()
        });
        match &result {
            Ok(()) => self.ring.set_tail(self.sealed),
            Err(_) if self.is_deleted => return false,
            Err(error) => self.note_error(error),
        }
        self.keep_to_share();
        result.is_ok()
    }

    fn note_error(&mut self, error: &io::Error) {
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            self.share.note_refusal(self.writer.store().log_bytes());
        }
        if !std::mem::replace(&mut self.warned, true) {
            let path = self.writer.store().path().display();
            warn(format_args!("cannot write {path}: {error}; later events may be lost"));
            self.add_notice(format!("the trace could not be written for a time: {error}"));
        }
    }

    fn add_notice(&mut self, text: impl Into<String>) {
        self.writer.add_definition(&Definition::Notice(text.into()));
    }

    fn keep_to_share(&mut self) {
        let present = self.writer.capacity();
        let Some(capacity) = self.share.new_capacity(self.writer.store(), present) else { return };
        if !self.writer.resize(capacity) && capacity < present {
            self.add_notice("the disk ran short, so the trace gave up its older detail");
            self.seal();
            self.writer.shrink(capacity);
            if self.writer.write().is_ok() {
                self.ring.set_tail(self.sealed);
            }
        }
    }

    /// Goes on in a new file if somebody has changed ours. After a deletion recording stops: a new
    /// file could make the removal of its folder fail.
    fn leave_if_disturbed(&mut self) {
        let file = self.writer.store();
        let Some(disturbance) = file.disturbance().filter(|_| !self.is_deleted) else { return };
        let old = file.path().display().to_string();
        if disturbance == Disturbance::Deleted {
            warn(format_args!("{old} was deleted, so recording stops"));
            self.is_deleted = true;
            return;
        }
        let Ok(successor) = file.successor() else { return };
        warn(format_args!(
            "{old} was changed; recording goes on in {}",
            successor.path().display()
        ));
        self.trace.set_path(successor.path());
        std::mem::replace(file, successor).close();
        self.add_notice("the trace's first file was changed, so its older detail is gone");
        self.seal();
        self.writer.start_again();
    }

    /// If anything here fails, the ring stays, and with it what the chunks lack.
    fn close(mut self, memory: RingMemory) {
        let end = self.ring.head();
        while !self.is_deleted && self.write() && self.sealed < end {
            self.read_chunk(end, true);
            self.seal();
        }
        if !self.is_deleted && self.ring.tail() >= end {
            self.leave_if_disturbed();
            self.writer.seal_summary(Instant::now() + SUMMARISING_AT_EXIT);
            let ending = Ending::unpack(self.ring.ending().load(SeqCst));
            self.writer.seal_end(ending, self.ring.lost().load(Relaxed));
            if self.writer.write().is_ok() {
                return self.writer.into_store().drop_ring();
            }
        }
        if self.is_deleted {
            self.trace.stalled_at.store(self.ring.tail(), Relaxed);
            memory.release();
            self.writer.into_store().close();
        }
    }
}
