//! Warnings ahead, at moments throughout stored and made-up runs.

use gpumemtrace_capture::format::{
    CHUNK_HEADER_BYTES, ChunkHeader, ChunkKind, Ending, FileHeader, from_message_pack,
    split_definitions,
};
use gpumemtrace_capture::{Definition, Event, OUT_OF_MEMORY, Op};
use gpumemtrace_model::{Model, Progress};
use gpumemtrace_trace::{Replay, Trace, TraceBuilder};
use std::path::{Path, PathBuf};

fn stored() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/verdicts/jobs")
}

fn definitions(file: &[u8]) -> Vec<Definition> {
    let (mut rest, mut found) =
        (&file[FileHeader::decode(file).unwrap().log_start() as usize..], Vec::new());
    while let Some(header) = ChunkHeader::decode(rest) {
        let (stored, after) = rest[CHUNK_HEADER_BYTES..].split_at(header.stored_bytes as usize);
        if header.kind == ChunkKind::DEFINITIONS {
            let payload = header.unpack(stored).unwrap();
            found.extend(split_definitions(&payload).filter_map(from_message_pack::<Definition>));
        }
        rest = after;
    }
    found
}

/// At which of its moments a job gets a warning, if it takes a thousand times as long as it did,
/// on a card with a fifth to spare.
fn warned_moments(path: &Path, moments: usize) -> Vec<usize> {
    let trace = Trace::open(path).unwrap();
    let mut replay = Replay::new(&trace, &mut ());
    let all = std::iter::from_fn(|| replay.step(&mut ()).map(|(event, _)| *event));
    let mut events = Vec::from_iter(all.take_while(|event| event.status != OUT_OF_MEMORY));
    let card = replay.ledger().totals().device.peak_bytes / 5 * 6 + (526 << 20);
    for event in &mut events {
        event.time *= 1000;
        if let Op::DeviceSample { free, total, .. } = &mut event.op {
            (*free, *total) = (card.saturating_sub(*total - *free), card);
        }
    }
    let definitions = definitions(&std::fs::read(path).unwrap());
    let is_warned = |moment: &usize| {
        let mut builder = TraceBuilder::default();
        definitions.iter().for_each(|it| builder.define(it));
        events[..events.len() * moment / moments].iter().for_each(|it: &Event| builder.push(it));
        // Like a running job, and unlike one that has exited, a killed one had more to do.
        let trace =
            Trace::from_bytes(path, builder.finish(Some(Ending::Signalled(9))).unwrap()).unwrap();
        let model = Model::build(trace, &Progress::default()).unwrap();
        !crate::diagnose(&model).warnings().is_empty()
    };
    (1..=moments).filter(is_warned).collect()
}

/// `MOMENTS=100` asks at that many moments, and of the jobs that ran out of memory as well.
#[test]
fn no_healthy_job_gets_one_midway_even_on_a_tight_card() {
    let wanted = std::env::var("MOMENTS").ok().map(|it| it.parse().unwrap());
    let (moments, suffix) = wanted.map_or((5, "-fits.gmt"), |moments| (moments, ".gmt"));
    let is_healthy = |name: &str| name.starts_with("healthy.") && name.ends_with(suffix);
    let all = stored().read_dir().unwrap().map(|it| it.unwrap().path());
    let jobs =
        Vec::from_iter(all.filter(|it| is_healthy(it.file_name().unwrap().to_str().unwrap())));
    let warned = jobs.iter().map(|job| (job, warned_moments(job, moments)));
    let warned = Vec::from_iter(warned.filter(|(_, moments)| !moments.is_empty()));
    assert!(jobs.len() > 10 && warned.is_empty(), "of {}: {warned:?}", jobs.len());
}

#[test]
fn a_leak_gets_one_from_midway_on() {
    for job in ["cleared_but_for_a_few", "module_that_logs_its_auxiliary_loss"] {
        let warned = warned_moments(&stored().join(format!("leaky.{job}-fits.gmt")), 4);
        assert!(warned.ends_with(&[2, 3, 4]), "{job}: {warned:?}");
    }
}
