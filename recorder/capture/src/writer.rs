//! Turns records into chunks, and keeps the log under its size cap.
//!
//! At the cap the log starts again at its beginning. A *keyframe*, which is every definition so far
//! and a checkpoint, lets a reader start in the middle, and the latest one is never overwritten.

use crate::format::{self, CHUNK_HEADER_BYTES, ChunkHeader, ChunkKind, Ending, EventEncoder};
use crate::ledger::Ledger;
use crate::raw::RawEvent;
use crate::record::TIME_UNIT;
use crate::{Definition, Event};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;

/// Seeking replays at most this many events, or 16 per live block if that is more.
const CHECKPOINT_EVENTS: u64 = 1 << 18;
const CHECKPOINT_EVENTS_PER_BLOCK: u64 = 16;

/// Where the log's bytes go.
pub trait Store {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&mut self, len: u64) -> io::Result<()>;
}

impl Store for Vec<u8> {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let range = offset as usize..offset as usize + bytes.len();
        self.resize(self.len().max(range.end), 0);
        self[range].copy_from_slice(bytes);
        Ok(())
    }

    fn truncate(&mut self, len: u64) -> io::Result<()> {
        Vec::truncate(self, len as usize);
        Ok(())
    }
}

/// A chunk that is ready to be written.
struct Sealed {
    header: ChunkHeader,
    stored: Vec<u8>,
    starts_keyframe: bool,
}

pub struct Writer<S> {
    store: S,
    /// The part of the file that the log may fill.
    area: Range<u64>,
    offset: u64,
    /// Bytes written, with those skipped at each wrap: a position that never goes back.
    advanced: u64,
    /// In those terms, where the latest whole keyframe starts, and one that is being written.
    keyframe: u64,
    next_keyframe: Option<u64>,
    ledger: Ledger,
    events: EventEncoder,
    definitions: Vec<u8>,
    definitions_sealed: usize,
    last_checkpoint: u64,
    ring_end: u64,
    sequence: u64,
    queue: VecDeque<Sealed>,
}

impl<S: Store> Writer<S> {
    pub fn new(store: S, area: Range<u64>) -> Self {
        Self {
            store,
            offset: area.start,
            area,
            advanced: 0,
            keyframe: 0,
            next_keyframe: None,
            ledger: Ledger::default(),
            events: EventEncoder::default(),
            definitions: Vec::new(),
            definitions_sealed: 0,
            last_checkpoint: 0,
            ring_end: 0,
            sequence: 0,
            queue: VecDeque::new(),
        }
    }

    pub fn into_store(self) -> S {
        self.store
    }

    /// Events that await the next [`Self::seal`], which is due by [`format::MAX_CHUNK_EVENTS`].
    pub fn unsealed_events(&self) -> u32 {
        self.events.count()
    }

    pub fn add_definition(&mut self, definition: &Definition) {
        self.add_encoded_definition(&format::to_message_pack(definition));
    }

    pub fn add_encoded_definition(&mut self, definition: &[u8]) {
        format::append_definition(&mut self.definitions, definition);
    }

    #[inline]
    pub fn add_event(&mut self, mut event: RawEvent) {
        // Threads read the clock before they take their place in the ring.
        event.time = (event.time / TIME_UNIT * TIME_UNIT).max(self.ledger.time());
        self.events.push(&event);
        self.ledger.apply(&Event::from(&event), &mut ());
    }

    /// Makes chunks of all that was added, which came from the ring before `ring_end`.
    pub fn seal(&mut self, ring_end: u64) {
        if self.definitions_sealed < self.definitions.len() {
            self.seal_definitions(self.definitions_sealed, false);
        }
        self.ring_end = ring_end;
        let event_count = self.events.count();
        let first_event = self.ledger.position() - u64::from(event_count);
        let header = ChunkHeader { first_event, event_count, ..self.header(ChunkKind::EVENTS) };
        let payload = self.events.finish();
        self.enqueue(header, &payload, false);

        let capacity = self.area.end - self.area.start;
        let keyframe_due = self.advanced >= capacity / 2
            && self.advanced - self.keyframe >= capacity / 4
            && !self.queue.iter().any(|chunk| chunk.starts_keyframe);
        let interval = CHECKPOINT_EVENTS_PER_BLOCK * self.ledger.blocks().len() as u64;
        let since_checkpoint = self.ledger.position() - self.last_checkpoint;
        if keyframe_due {
            self.seal_definitions(0, true);
        }
        if keyframe_due || since_checkpoint >= interval.max(CHECKPOINT_EVENTS) {
            self.last_checkpoint = self.ledger.position();
            let payload = format::to_message_pack(&self.ledger);
            self.enqueue(self.header(ChunkKind::CHECKPOINT), &payload, false);
        }
    }

    /// Closes the log, after the last [`Self::seal`]. An import may not know its ending.
    pub fn seal_end(&mut self, ending: Option<Ending>, lost_events: u64) {
        let words = [ending.map_or(0, Ending::pack), lost_events];
        let payload = words.map(u64::to_le_bytes);
        self.enqueue(self.header(ChunkKind::END), payload.as_flattened(), false);
    }

    /// Writes the sealed chunks. After an error they stay queued, and the call can be repeated.
    pub fn write(&mut self) -> io::Result<()> {
        let capacity = self.area.end - self.area.start;
        while let Some(chunk) = self.queue.front_mut() {
            let len = (CHUNK_HEADER_BYTES + chunk.stored.len()) as u64;
            let wraps = len > self.area.end - self.offset;
            let start = self.advanced + if wraps { self.area.end - self.offset } else { 0 };
            if start + len - self.keyframe > capacity {
                return Err(io::Error::other(
                    "the live blocks and their stacks outgrew the size cap",
                ));
            }
            if wraps {
                // Whatever lies beyond is older than the chunks that are about to go.
                self.store.truncate(self.offset)?;
                (self.offset, self.advanced) = (self.area.start, start);
            }
            chunk.header.may_wrap = self.keyframe > 0;
            self.store
                .write_at(self.offset, &[&chunk.header.encode()[..], &chunk.stored].concat())?;

            if chunk.starts_keyframe {
                self.next_keyframe = Some(start);
            } else if chunk.header.kind == ChunkKind::CHECKPOINT {
                self.keyframe = self.next_keyframe.take().unwrap_or(self.keyframe);
            }
            self.offset += len;
            self.advanced += len;
            self.queue.pop_front();
        }
        Ok(())
    }

    fn header(&self, kind: ChunkKind) -> ChunkHeader {
        let (first_event, end_time) = (self.ledger.position(), self.ledger.time());
        ChunkHeader { kind, first_event, end_time, ring_end: self.ring_end, ..Default::default() }
    }

    fn seal_definitions(&mut self, from: usize, starts_keyframe: bool) {
        let definitions = std::mem::take(&mut self.definitions);
        self.enqueue(self.header(ChunkKind::DEFINITIONS), &definitions[from..], starts_keyframe);
        self.definitions_sealed = definitions.len();
        self.definitions = definitions;
    }

    /// Only a checkpoint of some 20 million live blocks can be too large, and is left out.
    fn enqueue(&mut self, mut header: ChunkHeader, payload: &[u8], starts_keyframe: bool) {
        if let Some(stored) = header.pack(payload) {
            header.sequence = self.sequence;
            self.sequence += 1;
            self.queue.push_back(Sealed { header, stored, starts_keyframe });
        }
    }
}
