//! Traces that are cut, damaged, capped or from the future.

use gpumemtrace_capture::definition::RecordedFrame;
use gpumemtrace_capture::format::{
    CHUNK_HEADER_BYTES, ChunkHeader, ChunkKind, Ending, HEADER_BYTES,
};
use gpumemtrace_capture::ledger::{Block, Ledger};
use gpumemtrace_capture::*;
use gpumemtrace_model::{Job, Progress};
use gpumemtrace_trace::{Damage, Ended, Replay, Trace, TraceBuilder};
use std::path::Path;

const EARLY: u64 = 1 << 40;

/// An early block that stays, an early spike, and then short-lived blocks of scattered sizes.
fn build(mut builder: TraceBuilder, pairs: u64) -> Vec<u8> {
    let name = builder.name("load_weights");
    let frame = builder.frame(RecordedFrame::Python(name, name, 7));
    let stack = builder.stack(&[frame]);
    let alloc = |address, size| Op::Alloc {
        kind: MemoryKind::Device,
        flags: AllocFlags::NONE,
        address,
        size,
    };
    let free = |address| Op::Free { space: Space::Linear, address };
    let churn =
        (1..=pairs).flat_map(|pair| [alloc(pair << 20, 1 + pair * pair % 9973), free(pair << 20)]);
    let ops =
        [alloc(EARLY, 5000), alloc(2 * EARLY, 1 << 30), free(2 * EARLY)].into_iter().chain(churn);
    for (op, tick) in ops.zip(0..) {
        builder.push(&Event { op, stack, time: tick * 1000, ..Event::default() });
    }
    builder.finish(Some(Ending::Exited(0))).unwrap()
}

fn open(bytes: &[u8]) -> Trace {
    Trace::from_bytes(Path::new("test.gmt"), bytes.to_vec()).unwrap()
}

fn replay(trace: &Trace) -> Ledger {
    let mut replay = Replay::new(trace, &mut ());
    while replay.step(&mut ()).is_some() {}
    replay.into_ledger()
}

/// Each chunk's header and its bytes' range.
fn chunks(bytes: &[u8]) -> Vec<(ChunkHeader, std::ops::Range<usize>)> {
    let mut start = HEADER_BYTES as usize;
    std::iter::from_fn(|| {
        let header = ChunkHeader::decode(&bytes[start..])?;
        let end = start + CHUNK_HEADER_BYTES + header.stored_bytes as usize;
        Some((header, std::mem::replace(&mut start, end)..end))
    })
    .collect()
}

fn sorted(ledger: &Ledger) -> Vec<Block> {
    let mut blocks: Vec<Block> = ledger.blocks().copied().collect();
    blocks.sort_by_key(|block| block.serial);
    blocks
}

#[test]
fn a_trace_cut_at_any_byte_gives_its_whole_chunks_and_says_so() {
    let bytes = build(TraceBuilder::default(), 100);
    let chunks = chunks(&bytes);
    for len in 8..bytes.len() {
        let trace = open(&bytes[..len]);
        let whole = chunks.iter().filter(|(_, range)| range.end <= len);
        let expected: u64 = whole.map(|(header, _)| u64::from(header.event_count)).sum();
        assert_eq!(replay(&trace).totals().calls, expected, "cut at {len}");
        assert!(trace.damage().contains(&Damage::CutOff), "cut at {len}");
        assert_eq!(trace.ended(), Ended::Abrupt);
    }
    assert_eq!((open(&bytes).damage(), open(&bytes).ended()), (vec![], Ended::Exit));
}

#[test]
fn a_changed_byte_anywhere_is_noticed() {
    let bytes = build(TraceBuilder::default(), 100);
    for at in (12..28).chain(HEADER_BYTES as usize..bytes.len()) {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        let trace = open(&changed);
        replay(&trace);
        assert_ne!(trace.damage(), [], "byte {at}");
    }
}

#[test]
fn after_a_damaged_chunk_the_next_checkpoint_puts_the_ledger_right() {
    let bytes = build(TraceBuilder::default(), 140_000);
    let (header, range) =
        chunks(&bytes).into_iter().find(|(header, _)| header.kind == ChunkKind::EVENTS).unwrap();
    let whole = replay(&open(&bytes));
    for at in [range.start + 9, range.end - 9] {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        let trace = open(&changed);
        let gap = *Replay::new(&trace, &mut ()).peek(&mut ()).unwrap();
        assert_eq!(gap.op, Op::Gap { lost: header.event_count.into() });
        let ledger = replay(&trace);
        assert_eq!((ledger.totals(), sorted(&ledger)), (whole.totals(), sorted(&whole)));
        assert_eq!(trace.damage().len(), 1);
    }
    let trace = open(&bytes);
    let sought = Replay::at_time(&trace, 270_001 * 1000).into_ledger();
    assert_eq!((sought.position(), sought.blocks().len()), (270_002, 2));
}

#[test]
fn a_capped_trace_keeps_its_live_blocks_its_peak_and_a_timeline() {
    const CAP: u64 = 256 << 10;
    let bytes = build(TraceBuilder::with_size_cap(CAP), 150_000);
    let trace = open(&bytes);
    let ledger = replay(&trace);
    assert!(bytes.len() as u64 <= CAP && trace.positions().start > 100_000);
    assert_eq!((trace.damage(), ledger.totals().calls), (vec![], 300_003));
    let [early] = sorted(&ledger)[..] else { panic!("one block stays") };
    assert_eq!((early.address, trace.dictionary().stack(early.stack).len()), (EARLY, 1));
    assert_eq!((ledger.peak().bytes, ledger.blocks_at_peak().count()), ((1 << 30) + 5000, 2));
    assert_eq!(ledger.coarse_timeline().buckets()[0].0, ledger.peak().bytes);
}

#[test]
fn events_without_a_ledger_are_those_of_a_replay() {
    let (whole, capped) = (TraceBuilder::default(), TraceBuilder::with_size_cap(256 << 10));
    let [whole, capped] = [whole, capped].map(|builder| build(builder, 100_000));
    let mut runs = chunks(&whole).into_iter().filter(|it| it.0.kind == ChunkKind::EVENTS);
    let mut damaged = whole.clone();
    damaged[runs.nth(1).unwrap().1.end - 9] ^= 1;
    for trace in [whole, capped, damaged].map(|bytes| open(&bytes)) {
        let (mut replay, mut all) = (Replay::new(&trace, &mut ()), Vec::new());
        while let Some((event, ledger)) = replay.step(&mut ()) {
            let is_recorded = !matches!(event.op, Op::Gap { .. });
            all.extend(is_recorded.then_some((ledger.position() - 1, *event)));
        }
        assert!(trace.events(0..u64::MAX).eq(all.iter().copied()));
        for position in [0, 65_535, 65_536, 100_000, 199_990, 200_002] {
            let wanted = position..position + 20;
            let within = all.iter().copied().filter(|it| wanted.contains(&it.0));
            assert!(trace.events(wanted.clone()).eq(within), "{position}");
            let later = all.iter().find(|it| it.1.time > position * 1000).map(|it| it.0);
            assert_eq!(trace.position_after(position * 1000), later);
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let mut bytes = build(TraceBuilder::default(), 1);
    bytes[8] = 99;
    let error = Trace::from_bytes(Path::new("new.gmt"), bytes).err().unwrap().to_string();
    assert!(error.contains("version 99") && error.contains("upgrade"), "{error}");
}

/// Checksums stop plain noise, so this changes what is inside a chunk and seals it again.
/// `FUZZ_ROUNDS` makes it longer.
#[test]
fn well_sealed_nonsense_is_analysed_without_a_panic() {
    let demo = include_bytes!("../../fixtures/traces/format-1.gmt").to_vec();
    let originals = [demo, build(TraceBuilder::with_size_cap(128 << 10), 40_000)];
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(60, |rounds| rounds.parse().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    for seed in 1..=rounds {
        let mut state = 0x9e37_79b9_7f4a_7c15u64.wrapping_mul(seed);
        let mut random = |below: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % below
        };
        let bytes = &originals[usize::from(seed % 10 == 0)];
        let mut changed = bytes[..HEADER_BYTES as usize].to_vec();
        let all = chunks(bytes);
        for (mut header, range) in all.clone() {
            let mut payload = header.unpack(&bytes[range][CHUNK_HEADER_BYTES..]).unwrap();
            for _ in 0..random(6).min(payload.len()) {
                let at = random(payload.len());
                payload[at] = [0, 0x7f, 0xff, random(256) as u8][random(4)];
            }
            match random(12) {
                0 => header.first_event ^= 1 << random(62),
                1 => header.end_time ^= 1 << random(64),
                _ => {}
            }
            let stored = header.pack(&payload).unwrap();
            changed.extend(header.encode().iter().chain(&stored));
        }
        changed.extend(&bytes[all.last().unwrap().1.end..]);
        std::fs::write(&file, changed).unwrap();
        println!("seed {seed}");
        Job::open(&[file.path().to_owned()], &Progress::default()).unwrap();
    }
}
