//! Every account of one moment adds up to the same memory, in every stored trace.

use gpumemtrace_capture::ledger::Block;
use gpumemtrace_model::{Anatomy, Grouping, Model, Moment, Progress, TensorKind};
use gpumemtrace_trace::Trace;
use std::path::{Path, PathBuf};

fn traces(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| traces(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(path).filter(|it| it.extension() == Some("gmt".as_ref()))),
    }
}

fn assert_adds_up(model: &Model, anatomy: &Anatomy, blocks: &[Block], name: &str) {
    let in_use: u64 = blocks.iter().map(|block| block.size).sum();
    for kind in TensorKind::ALL {
        let rows = anatomy.parts.iter().filter(|part| part.category == kind);
        assert_eq!(rows.map(|it| it.bytes).sum::<u64>(), anatomy.categories[&kind], "{name}");
    }
    assert_eq!(anatomy.parts.iter().map(|part| part.blocks).sum::<usize>(), blocks.len(), "{name}");
    let by_site = model.sites().group(blocks).iter().map(|site| site.bytes).sum();
    let by_module = model.parts(blocks, Grouping::Module).into_values().sum();
    assert_eq!([anatomy.bytes(), by_site, by_module], [in_use; 3], "{name}");
}

#[test]
fn the_tables_of_the_peak_and_of_a_failure_add_up() {
    let paths = traces(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures"));
    assert!(paths.len() > 100);
    for path in paths {
        let model = Model::build(Trace::open(&path).unwrap(), &Progress::default()).unwrap();
        let name = path.display().to_string();
        let at_peak = model.ledger().blocks_at_peak().filter(|it| it.is_in_use());
        let blocks = Vec::from_iter(at_peak.copied());
        assert_adds_up(&model, model.anatomy_at_peak(), &blocks, &name);
        let tensors = blocks.iter().filter(|it| it.is_tensor()).map(|it| it.size).sum::<u64>();
        assert_eq!(model.peak_by_work().into_values().sum::<u64>(), tensors, "{name}");

        let Some(failure) = model.fatal_failure().map(|it| &model.failures()[it]) else { continue };
        let snapshot = model.snapshot(Moment::Position(failure.position));
        let memory = snapshot.device(failure.event.device).unwrap();
        let blocks = Vec::from_iter(memory.blocks().copied());
        let anatomy = model.anatomy(&blocks, failure.position);
        assert_adds_up(&model, &anatomy, &blocks, &name);
        assert_eq!(anatomy.bytes(), memory.card.in_use(), "{name}");
    }
}

#[test]
fn inferred_steps_are_those_that_the_job_counted() {
    // Two batches to a step; a loop and one step more; a metric that is called after the optimizer.
    let counted = [
        ("anatomy/cnn", 6),
        ("traces/distributed", 11),
        ("verdicts/cases/metric_keeps_graphs-fits", 30),
    ];
    for (name, steps) in counted {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../fixtures/{name}.gmt"));
        let model = Model::build(Trace::open(&path).unwrap(), &Progress::default()).unwrap();
        assert_eq!(model.facts().steps().unwrap().count, steps, "{name}");
    }
}
