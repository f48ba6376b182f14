//! `GPUMEMTRACE_CONTENTS=on`: reads pieces of the large blocks, and records statistics of them.
//!
//! It reads when the program has just waited for the GPU or run out of memory, on a stream of its
//! own. It waits for no kernel, and a free waits for it.

use crate::abi::{Handle, OUT_OF_MEMORY, SUCCESS};
use crate::driver::{self, call_driver, if_ok};
use crate::layers::calls::relaxed;
use crate::session::Session;
use crate::settings;
use crate::threads::lock;
use crate::trace::LiveTrace;
use gpumemtrace_capture::gpu::{BlockContents, GpuNote, NarrowerType};
use gpumemtrace_capture::{AllocFlags, Definition, Event, MemoryKind, Op, Side, Space};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const SMALLEST_BLOCK: u64 = 4 << 20;
/// PyTorch leaves up to this much unused at the end of a tensor's block.
const UNUSED_END: u64 = 1 << 20;
const PIECES: u64 = 64;
const PIECE_WORDS: usize = 512;
const MOST_BLOCKS: usize = 192;
const MOST_READINGS: u32 = 48;
/// Reading takes this many nanoseconds, and this part of the run beyond them.
const FREE_NANOSECONDS: u64 = 1_000_000_000;
const PART_OF_RUN: u64 = 50;

static IS_ON: AtomicBool = AtomicBool::new(false);
static BOOK: Mutex<ContentsBook> = Mutex::new(ContentsBook {
    blocks: BTreeMap::new(),
    most_bytes: 0,
    waits: 0,
    spacing: 0,
    readings: 0,
    nanoseconds: 0,
});

struct ContentsBook {
    /// By their space and address, the events that allocated them.
    blocks: BTreeMap<(Space, u64), (Event, u64)>,
    /// The most that they held at a reading.
    most_bytes: u64,
    /// The program's waits since the last reading, and how many the next one needs.
    waits: u64,
    spacing: u64,
    readings: u32,
    nanoseconds: u64,
}

pub fn start(session: &Session) {
    let is_wanted = settings::choice("GPUMEMTRACE_CONTENTS", &[("off", false), ("on", true)]);
    let spills = is_wanted && settings::size_or_off("GPUMEMTRACE_SPILL").is_some();
    if spills {
        session.notice(
            "GPUMEMTRACE_CONTENTS=on does nothing beside spilling, which moves live blocks",
        );
    }
    IS_ON.store(is_wanted && !spills, Relaxed);
}

/// Hears of a release before it is made, and of any other call after it.
#[inline(always)]
pub fn hear(session: &Session, event: impl FnOnce() -> Event) {
    if IS_ON.load(Relaxed) {
        follow(session, event());
    }
}

#[cold]
#[inline(never)]
fn follow(session: &Session, event: Event) {
    let book = &mut *lock(&BOOK);
    match (event.op, event.status.into()) {
        (Op::Alloc { kind, flags, address, size }, SUCCESS) => {
            use MemoryKind::{Device, Pitched, StreamOrdered, Tensor};
            let is_readable = matches!(kind, Device | Pitched | StreamOrdered | Tensor);
            if is_readable && size >= SMALLEST_BLOCK && !flags.contains(AllocFlags::SEGMENT) {
                book.blocks.insert((kind.space(), address), (event, size));
            }
        }
        (Op::Free { space, address }, _) => _ = book.blocks.remove(&(space, address)),
        (Op::Unmap { address, size }, _) => {
            book.blocks
                .retain(|&(_, at), it| at + it.1 <= address || at >= address.saturating_add(size));
        }
        (Op::Alloc { .. }, OUT_OF_MEMORY) => book.wait(session),
        (Op::Sync { .. } | Op::Copy { destination: Side::Host, .. }, SUCCESS) => book.wait(session),
        _ => {}
    }
}

impl ContentsBook {
    /// Readings grow rarer, until more memory is in use than at any of them.
    fn wait(&mut self, session: &Session) {
        let Some(trace) = session.trace else { return };
        let (bytes, began) = (self.blocks.values().map(|it| it.1).sum::<u64>(), trace.now());
        let has_grown = bytes > self.most_bytes + self.most_bytes / 4;
        self.waits += 1;
        if (has_grown || self.waits >= self.spacing)
            && bytes > 0
            && self.readings < MOST_READINGS
            && self.nanoseconds <= FREE_NANOSECONDS + began / PART_OF_RUN
            && session.captures.unless_open(|| relaxed(|| self.read_all(trace))).is_some()
        {
            self.spacing = if has_grown { 1 } else { 2 * self.waits };
            (self.waits, self.most_bytes) = (0, bytes.max(self.most_bytes));
            self.readings += 1;
            self.nanoseconds += trace.now().saturating_sub(began);
        }
    }

    fn read_all(&self, trace: &LiveTrace) -> Option<()> {
        const NON_BLOCKING: u32 = 1;
        let (device, mut stream) = (driver::current_device()?, 0);
        if_ok(
            call_driver!(c"cuStreamCreate"(&mut stream => *mut Handle, NON_BLOCKING => u32)),
            (),
        )?;
        let mut blocks = Vec::from_iter(self.blocks.iter().filter(|it| it.1.0.device == device));
        blocks.sort_by_key(|(_, (born, size))| (std::cmp::Reverse(*size), born.time));
        let (mut words, mut seen) = (vec![0u64; PIECES as usize * PIECE_WORDS], BTreeMap::new());
        let time = trace.now();
        for (&(_, address), &(born, size)) in blocks.into_iter().take(MOST_BLOCKS) {
            if read_pieces(address, size - UNUSED_END, stream, &mut words).is_none() {
                continue;
            }
            let mut hasher = DefaultHasher::new();
            (size, &words).hash(&mut hasher);
            let first = *seen.entry(hasher.finish()).or_insert(address);
            // A mask leaves the sign of what it clears, in floats of either width.
            let zero_words = halves(&words).filter(|&it| it & 0x7fff_7fff == 0).count() as u32;
            let count = 2 * words.len() as u32;
            // Pieces that are nearly blank say nothing of the rest.
            let is_varied = words.windows(2).filter(|it| it[0] != it[1]).count() >= PIECE_WORDS;
            trace.define(&Definition::Gpu(GpuNote::Contents(BlockContents {
                time,
                address,
                born: born.time,
                words: count,
                zero_words,
                narrower: narrower(&words).filter(|_| zero_words < count),
                twin: Some(first).filter(|&it| it != address && is_varied),
            })));
        }
        call_driver!(c"cuStreamDestroy_v2"(stream => Handle)).map(drop)
    }
}

/// Blocks of one size are read at the same places, which are uneven so as to match no row length.
fn read_pieces(address: u64, size: u64, stream: Handle, words: &mut [u64]) -> Option<()> {
    let spare = size / PIECES / 8 - PIECE_WORDS as u64;
    for (index, piece) in (0u64..).zip(words.chunks_mut(PIECE_WORDS)) {
        let word = index * (size / PIECES / 8) + index.wrapping_mul(0x9e37_79b9_7f4a_7c15) % spare;
        // A copy to pageable memory is over when the call returns.
        let status = call_driver!(c"cuMemcpyDtoHAsync_v2"(
            piece.as_mut_ptr() => *mut u64, address + 8 * word => u64, 8 * PIECE_WORDS => usize, stream => Handle
        ));
        if_ok(status, ())?;
    }
    if_ok(call_driver!(c"cuStreamSynchronize"(stream => Handle)), ())
}

fn halves(words: &[u64]) -> impl Iterator<Item = u32> {
    words.iter().flat_map(|&word| [word as u32, (word >> 32) as u32])
}

/// A block has no type here, so each test is one that other data would hardly pass.
fn narrower(words: &[u64]) -> Option<NarrowerType> {
    let masks = [1.0, f32::NEG_INFINITY, f32::MIN].map(f32::to_bits);
    let is_single = |&it: &u64| f64::from(f64::from_bits(it) as f32).to_bits() == it;
    let is_plain_float = |it: u32| it == 0 || f32::from_bits(it).is_normal() || it << 1 == 0;
    if words.iter().all(|&it| it <= 1) {
        Some(NarrowerType::Int64AsBool)
    } else if masks.iter().any(|&mask| halves(words).all(|it| it == 0 || it == mask)) {
        Some(NarrowerType::Float32AsBool)
    } else if words.iter().all(|&it| i32::try_from(it as i64).is_ok()) {
        Some(NarrowerType::Int64AsInt32)
    } else if words.iter().all(is_single) {
        Some(NarrowerType::Float64AsFloat32)
    } else {
        let is_half = |it: u32| it & 0xffff == 0 && is_plain_float(it);
        halves(words).all(is_half).then_some(NarrowerType::Float32AsBfloat16)
    }
}
