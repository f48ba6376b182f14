//! The trace file: a header, the ring, then a log of chunks. docs/trace-format.md specifies it.

mod chunk;
mod events;
mod header;
mod varint;

pub use chunk::{CHUNK_HEADER_BYTES, CHUNK_MAGIC, ChunkHeader, ChunkKind};
pub use events::{EventEncoder, MAX_CHUNK_EVENTS, decode_events};
pub use header::{Ending, FORMAT_VERSION, FileHeader, HEADER_BYTES, HeaderError, MAGIC};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The smallest size cap that leaves room for a ring and a log.
pub const MIN_SIZE_CAP: u64 = 256 << 10;

/// Far deeper than anything that we write.
const MAX_NESTING: usize = 16;

/// With field names, so that later releases can add fields.
pub(crate) fn to_message_pack(value: &impl Serialize) -> Vec<u8> {
    // Our types always serialise, and a vector takes any write.
    rmp_serde::to_vec_named(value).unwrap_or_default()
}

/// `None` if the bytes are not a `T` that this release knows.
pub fn from_message_pack<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
    deserializer.set_max_depth(MAX_NESTING);
    T::deserialize(&mut deserializer).ok()
}

/// Adds one definition to the payload of a definitions chunk.
pub(crate) fn append_definition(payload: &mut Vec<u8>, definition: &[u8]) {
    varint::put(payload, definition.len() as u64);
    payload.extend_from_slice(definition);
}

/// The definitions in a chunk's payload, as MessagePack.
pub fn split_definitions(mut payload: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || varint::take_bytes(&mut payload))
}
