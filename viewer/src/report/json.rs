//! The report as JSON.

use gpumemtrace_capture::Direction;
use gpumemtrace_capture::format::Ending;
use gpumemtrace_recorder::model::{Job, Model, Site};
use gpumemtrace_recorder::symbols::Frame;
use serde_json::{Map, Value, json};

pub fn json(job: &Job) -> Value {
    let models = || job.processes.iter();
    let ooms = models().flat_map(|model| (0..model.failures().len()).map(|it| failure(model, it)));
    let leaks = models().flat_map(Model::leaks).map(|found| {
        let mut leak = site(&found.site);
        leak["kind"] = json!(found.kind);
        leak
    });
    json!({
        "schema": 1,
        "processes": Value::from_iter(models().map(process)),
        "top_sites": Value::from_iter(job.top_sites().iter().map(site)),
        "ooms": Value::from_iter(ooms),
        "leaks": Value::from_iter(leaks),
        "findings": [],
    })
}

fn process(model: &Model) -> Value {
    let (trace, process, totals) = (model.trace(), model.process(), model.ledger().totals());
    let transfers = Direction::ALL.map(|way| (way.key().to_owned(), json!(totals.transfers(way))));
    let (exit_status, signal) = match trace.ending() {
        Some(Ending::Exited(status)) => (Some(status), None),
        Some(Ending::Signalled(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    json!({
        "pid": process.pid,
        "program": process.program,
        "host": process.host,
        "rank": process.rank,
        "path": trace.path().to_string_lossy(),
        "ended": trace.ended(),
        "exit_status": exit_status,
        "signal": signal,
        "events": totals.calls,
        "lost_events": totals.lost_events,
        "dropped_events": trace.positions().start,
        "memory": {
            "device": totals.device,
            "managed": totals.managed,
            "pinned": totals.pinned,
            "tensor": totals.tensor,
        },
        "transfers": Map::from_iter(transfers),
        "pool": model.pool_use(),
        "damage": Value::from_iter(trace.damage().iter().map(ToString::to_string)),
        "coverage_gaps": trace.dictionary().coverage_gaps,
        "notices": trace.dictionary().notices,
    })
}

fn failure(model: &Model, index: usize) -> Value {
    let (failure, verdict) = (&model.failures()[index], model.verdict(index));
    json!({
        "pid": model.process().pid,
        "requested_bytes": failure.requested_bytes,
        "recovered": failure.recovered,
        "stack": stack(&model.symbols().stack(failure.event.stack)),
        "culprits": Value::from_iter(verdict.culprits.iter().map(|it| site(&it.site))),
        "cause": verdict.cause,
    })
}

fn site(site: &Site) -> Value {
    json!({ "bytes": site.bytes, "blocks": site.blocks, "stack": stack(&site.frames()) })
}

fn stack(frames: &[Frame]) -> Value {
    Value::from_iter(frames.iter().map(|frame| {
        json!({
            "function": frame.function.as_deref(),
            "file": frame.file.as_deref(),
            "line": frame.line,
            "module": frame.module.as_deref(),
        })
    }))
}
