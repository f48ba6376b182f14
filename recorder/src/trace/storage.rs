//! A trace's bytes, and the search for its chunks.

use gpumemtrace_capture::format::{CHUNK_HEADER_BYTES, CHUNK_MAGIC, ChunkHeader};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const SEARCH_WINDOW: u64 = 1 << 16;

pub(super) enum Storage {
    File(File),
    Memory(Vec<u8>),
}

/// A chunk whose header is intact. Its payload is checked when it is read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    pub header: ChunkHeader,
    pub offset: u64,
}

impl Storage {
    pub fn len(&self) -> io::Result<u64> {
        match self {
            Self::File(file) => Ok(file.metadata()?.len()),
            Self::Memory(bytes) => Ok(bytes.len() as u64),
        }
    }

    /// Up to `len` bytes: fewer if the storage ends first.
    pub fn read(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len()?.saturating_sub(offset)) as usize];
        match self {
            Self::File(file) => {
                let mut filled = 0;
                while filled < bytes.len() {
                    match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                        0 => bytes.truncate(filled),
                        count => filled += count,
                    }
                }
            }
            Self::Memory(all) if !bytes.is_empty() => {
                let range = offset as usize..offset as usize + bytes.len();
                bytes.copy_from_slice(&all[range]);
            }
            Self::Memory(_) => {}
        }
        Ok(bytes)
    }

    /// `None` if the payload is damaged, cut off or unreadable.
    pub fn payload(&self, chunk: &Chunk) -> Option<Vec<u8>> {
        let start = chunk.offset + CHUNK_HEADER_BYTES as u64;
        chunk.header.unpack(&self.read(start, chunk.header.stored_bytes.into()).ok()?)
    }

    /// Every chunk from `offset` on, in the order in which they were written. Where a header is
    /// not intact, the search goes on at the next magic number.
    pub fn find_chunks(&self, mut offset: u64) -> io::Result<Vec<Chunk>> {
        let end = self.len()?;
        let mut chunks = Vec::new();
        while offset < end {
            if let Some(header) =
                ChunkHeader::decode(&self.read(offset, CHUNK_HEADER_BYTES as u64)?)
            {
                chunks.push(Chunk { header, offset });
                offset += CHUNK_HEADER_BYTES as u64 + u64::from(header.stored_bytes);
                continue;
            }
            let window = self.read(offset, SEARCH_WINDOW + CHUNK_HEADER_BYTES as u64)?;
            let found = memchr::memmem::find_iter(&window, &CHUNK_MAGIC)
                .find(|&at| at > 0 && ChunkHeader::decode(&window[at..]).is_some());
            offset += found.map_or(SEARCH_WINDOW, |at| at as u64);
        }
        chunks.sort_by_key(|chunk| chunk.header.sequence);
        chunks.dedup_by_key(|chunk| chunk.header.sequence);
        Ok(chunks)
    }
}
