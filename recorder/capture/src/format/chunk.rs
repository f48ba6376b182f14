//! The frame around each chunk: its place in the trace, its checksums and its compression.

pub const CHUNK_MAGIC: [u8; 4] = *b"\x89GMC";
pub const CHUNK_HEADER_BYTES: usize = 64;
/// The most that a payload unpacks to.
const MAX_RAW_BYTES: u32 = 1 << 30;
/// LZ4 cannot do better, so a header that claims more is refused before anything is allocated.
const MAX_COMPRESSION: u64 = 255;

/// A reader passes over kinds that it does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChunkKind(pub u8);

impl ChunkKind {
    pub const DEFINITIONS: Self = Self(1);
    pub const EVENTS: Self = Self(2);
    /// The ledger as it stands before event `first_event`.
    pub const CHECKPOINT: Self = Self(3);
    /// The last chunk of a finished trace: a packed ending and the count of lost events.
    pub const END: Self = Self(4);
    /// What the pass over the events had gathered at an earlier checkpoint, or at the next.
    pub const SUMMARY: Self = Self(5);
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChunkHeader {
    pub kind: ChunkKind,
    /// Whether the log had a keyframe, so that its oldest chunks could be overwritten.
    pub may_wrap: bool,
    /// Counts up from 0 with no holes.
    pub sequence: u64,
    pub first_event: u64,
    pub event_count: u32,
    /// The time of the last event so far.
    pub end_time: u64,
    /// With this chunk, the log has everything before this position of the ring.
    pub ring_end: u64,
    pub stored_bytes: u32,
    pub raw_bytes: u32,
    pub checksum: u32,
}

impl ChunkHeader {
    /// Compresses `payload`, and notes its sizes and checksum here. `None` if it is too large.
    pub fn pack(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        self.raw_bytes = u32::try_from(payload.len()).ok().filter(|&len| len <= MAX_RAW_BYTES)?;
        let stored = lz4_flex::block::compress(payload);
        self.stored_bytes = stored.len() as u32;
        self.checksum = crc32fast::hash(&stored);
        Some(stored)
    }

    /// `None` if `stored` is damaged.
    pub fn unpack(&self, stored: &[u8]) -> Option<Vec<u8>> {
        (crc32fast::hash(stored) == self.checksum).then_some(())?;
        lz4_flex::block::decompress(stored, self.raw_bytes as usize).ok()
    }

    pub fn encode(&self) -> [u8; CHUNK_HEADER_BYTES] {
        let mut bytes = [0; CHUNK_HEADER_BYTES];
        bytes[..4].copy_from_slice(&CHUNK_MAGIC);
        (bytes[4], bytes[5]) = (self.kind.0, self.may_wrap.into());
        let long = [self.sequence, self.first_event, self.end_time, self.ring_end];
        for (place, field) in bytes[8..40].chunks_exact_mut(8).zip(long) {
            place.copy_from_slice(&field.to_le_bytes());
        }
        let short = [self.event_count, self.stored_bytes, self.raw_bytes, self.checksum];
        for (place, field) in bytes[40..56].chunks_exact_mut(4).zip(short) {
            place.copy_from_slice(&field.to_le_bytes());
        }
        let checksum = crc32fast::hash(&bytes[..60]);
        bytes[60..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// `None` unless `bytes` start with an intact header whose sizes are within the limits.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let long = |at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let short = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        if !bytes.starts_with(&CHUNK_MAGIC) || short(60)? != crc32fast::hash(&bytes[..60]) {
            return None;
        }
        let header = Self {
            kind: ChunkKind(bytes[4]),
            may_wrap: bytes[5] & 1 == 1,
            sequence: long(8)?,
            first_event: long(16)?,
            end_time: long(24)?,
            ring_end: long(32)?,
            event_count: short(40)?,
            stored_bytes: short(44)?,
            raw_bytes: short(48)?,
            checksum: short(52)?,
        };
        let sound = header.raw_bytes <= MAX_RAW_BYTES
            && u64::from(header.raw_bytes) <= u64::from(header.stored_bytes) * MAX_COMPRESSION
            && header.event_count <= super::MAX_CHUNK_EVENTS
            && long_fields_are_plausible(&header);
        sound.then_some(header)
    }
}

/// Leaves readers room to add to these without overflow.
fn long_fields_are_plausible(header: &ChunkHeader) -> bool {
    [header.sequence, header.first_event, header.ring_end].iter().all(|&field| field < 1 << 62)
}
