//! Waste: a checkpoint that is read onto the card, beside the model that it is copied into.

use super::{Ladder, Offer, ladder};
use crate::remedies::outside::READERS;
use crate::remedies::{Proposal, Results, Situation};
use gpumemtrace_capture::Bytes;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_model::facts::program::Weight;
use gpumemtrace_predict::scenario::{Life, Scenario};
use gpumemtrace_predict::{Alteration, Turn};
use gpumemtrace_trace::total;
use rustc_hash::FxHashSet;

struct LoadedCheckpoint {
    serials: FxHashSet<u64>,
    option: &'static str,
    line: String,
    bytes: u64,
    /// Of the rest of what was read, which has to stay on the card.
    used_bytes: u64,
    /// Most of it is like a model's weights. Other files hold data, which is used where it is read to.
    is_of_model: bool,
}

/// Those with the shape of a weight, or its size where no look saw them.
fn bytes_like_weights(job: &Situation, read: &[&Life]) -> u64 {
    let shapes: FxHashSet<&[u64]> = job.program().weights().map(|it| &*it.shape).collect();
    let size = |it: &Weight| job.tensors.get(&it.address).map_or(it.bytes(), |block| block.size);
    let sizes: FxHashSet<u64> = job.program().weights().map(size).collect();
    let blocks = job.live_blocks(read.iter().copied());
    let alike = blocks.iter().filter(|it| match job.model.facts().looks().tensor(it) {
        Some(seen) => shapes.contains(seen.shape),
        None => sizes.contains(&it.size),
    });
    total(alike.map(|it| it.size))
}

/// The serials of those that seem to be used once a pass has begun, and so not only for loading.
fn used_by_passes(job: &Situation, read: &[&Life]) -> FxHashSet<u64> {
    let passes = job.model.facts().passes();
    let is_used = |block: &&Block| {
        let next = passes.get(passes.partition_point(|it| it.positions.start <= block.serial));
        let uses = job.ledger.uses_of(block);
        next.zip(uses).is_some_and(|(pass, uses)| uses.last > pass.positions.start)
    };
    job.live_blocks(read.iter().copied()).iter().filter(is_used).map(|it| it.serial).collect()
}

pub(super) fn offer(job: &Situation) -> Ladder {
    let size_of_all = |lives: &[&Life]| total(lives.iter().map(|it| it.size));
    ladder(READERS.into_iter().find_map(|(reader, option)| {
        let read = job.read_from_files(reader);
        let line = job.line_of(read.first()?)?;
        let is_of_model = bytes_like_weights(job, &read) > size_of_all(&read) / 2;
        // Until the program has built its model, nothing shows what the file has.
        (is_of_model || job.is_loading).then_some(())?;
        let used = used_by_passes(job, &read);
        let (kept, unused): (Vec<&Life>, Vec<&Life>) =
            read.iter().partition(|it| used.contains(&it.serial));
        let serials = unused.iter().map(|it| it.serial).collect();
        let (bytes, used_bytes) = (size_of_all(&unused), size_of_all(&kept));
        (bytes > used_bytes).then_some(LoadedCheckpoint {
            serials,
            option,
            line,
            bytes,
            used_bytes,
            is_of_model,
        })
    }))
}

impl Offer for LoadedCheckpoint {
    fn propose(&self, _: &Situation) -> Proposal {
        let Self { option, line, .. } = self;
        let (title, lead) = match self.is_of_model {
            true => ("read the checkpoint onto the host", "Read the checkpoint"),
            false => (
                "read onto the host, if it is a checkpoint",
                "If the file is a checkpoint for load_state_dict, read it",
            ),
        };
        let mut instruction = format!("{lead} onto the host: at {line}, pass {option}.");
        if self.used_bytes > 0 {
            let used = Bytes(self.used_bytes);
            instruction += &format!(" Then move the {used} of it that may be in use to the card.");
        }
        let bytes = Bytes(self.bytes);
        let waste =
            format!("{line} reads {bytes} of a checkpoint onto the card, beside the model.");
        Proposal {
            waste: self.is_of_model.then_some(waste),
            is_conditional: !self.is_of_model,
            ..Proposal::new("load_on_host", Results::Same, title, instruction)
        }
    }
}

impl Alteration for LoadedCheckpoint {
    fn turn(&self) -> Turn {
        Turn::AsRecorded
    }

    fn apply(&self, scenario: &mut Scenario) {
        scenario.lives.retain(|it| !self.serials.contains(&it.serial));
    }
}
