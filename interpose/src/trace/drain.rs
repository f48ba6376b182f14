//! The recorder thread: moves records from the ring into the file's chunks.

use super::LiveTrace;
use super::file::TraceFile;
use crate::{threads, warn};
use gpumemtrace_capture::Definition;
use gpumemtrace_capture::format::Ending;
use gpumemtrace_capture::record::RingRecord;
use gpumemtrace_capture::ring::{CallOutcome, Ring, Slot};
use gpumemtrace_capture::writer::Writer;
use gpumemtrace_stacks::prefetch;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::park_timeout;
use std::time::{Duration, Instant};

const IDLE: Duration = Duration::from_millis(200);
/// The wait for a hook that has claimed its slot and not yet filled it.
const BRIEFLY: Duration = Duration::from_micros(200);
/// How long records may stay in the ring alone. Longer makes larger chunks, which compress better.
const IN_FILE_RING_DELAY: Duration = Duration::from_secs(10);
const LOCAL_RING_DELAY: Duration = Duration::from_millis(750);
/// A free can wait for the GPU for any time, and must not hold up other threads' events.
const PATIENCE_WITH_PENDING: Duration = Duration::from_millis(10);
/// Only a flood of events leaves so much to summarise, and the reader can do the rest.
const SUMMARISING_AT_EXIT: Duration = Duration::from_millis(750);

const READ_AHEAD: u64 = 12;

/// How many slots make a chunk: a power of two.
pub fn chunk_slots(ring: &Ring) -> u64 {
    ring.capacity() / 4
}

struct Drain {
    ring: Ring<'static>,
    writer: Writer<TraceFile>,
    /// Records before this are with the writer, and those before `sealed` in its chunks.
    read: u64,
    sealed: u64,
    blocked: Option<(u64, Instant)>,
    payload: Vec<u64>,
    path: String,
    warned: bool,
    /// Shared with the thread that helps with the summary, while there is one.
    helpers: Arc<()>,
}

pub fn run(trace: &LiveTrace, file: TraceFile) {
    let delay = if file.ring_is_local() { LOCAL_RING_DELAY } else { IN_FILE_RING_DELAY };
    let (ring, area, path) = (trace.ring, file.log_area(), file.path().display().to_string());
    file.populate_ring();
    let writer = Writer::new(file, area);
    let mut drain = Drain {
        ring,
        writer,
        read: 0,
        sealed: 0,
        blocked: None,
        payload: vec![],
        path,
        warned: false,
        helpers: Arc::default(),
    };
    let mut last_seal = Instant::now();
    let ending = loop {
        if let Some(ending) = Ending::unpack(ring.ending().load(SeqCst)) {
            break ending;
        }
        trace.clock.calibrate();
        let waiting = ring.head() - drain.sealed;
        let due = waiting >= chunk_slots(&ring) || (waiting > 0 && last_seal.elapsed() >= delay);
        if !drain.write() || !due {
            if !drain.writer.summariser().take_in_one() {
                park_timeout(IDLE);
            }
        } else if drain.read_chunk(ring.head(), false) {
            drain.seal();
            drain.get_help();
            last_seal = Instant::now();
        } else {
            park_timeout(BRIEFLY);
        }
    };
    drain.close(ending);
    trace.finished.store(true, SeqCst);
}

impl Drain {
    /// Reads a chunk's worth, or up to `end`. False if it has to wait for a hook, which it does
    /// not when `closing`.
    fn read_chunk(&mut self, end: u64, closing: bool) -> bool {
        let end = end.min(self.sealed + chunk_slots(&self.ring));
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
        let result = self.writer.write();
        match &result {
            Ok(()) => self.ring.set_tail(self.sealed),
            Err(error) if !std::mem::replace(&mut self.warned, true) => {
                warn(format_args!("cannot write {}: {error}; later events may be lost", self.path));
                let notice = format!("the trace could not be written for a time: {error}");
                self.writer.add_definition(&Definition::Notice(notice));
            }
            Err(_) => {}
        }
        result.is_ok()
    }

    /// If anything here fails, the ring stays, and with it what the chunks lack.
    fn close(mut self, ending: Ending) {
        let end = self.ring.head();
        while self.write() && self.sealed < end {
            self.read_chunk(end, true);
            self.seal();
        }
        if self.ring.tail() >= end {
            self.writer.seal_summary(Instant::now() + SUMMARISING_AT_EXIT);
            self.writer.seal_end(Some(ending), self.ring.lost().load(Relaxed));
            if self.write() {
                self.writer.into_store().drop_ring();
            }
        }
    }
}
