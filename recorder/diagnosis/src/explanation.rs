//! Why one request did not fit.

use super::circumstances::Circumstances;
use super::growth::Growth;
use super::{Evidence, IdleHolder, NeighbourFault, Remedy, Room, remedies};
use crate::SpillShortfall;
use crate::spill_overlap::size_to_stream_with;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{AllocFlags, MemoryKind};
use gpumemtrace_model::facts::{Batch, Step};
use gpumemtrace_model::looks::Keeper;
use gpumemtrace_model::{
    Anatomy, Card, ForwardLine, Model, Moment, Owner, Site, SpillCost, StepSize,
};

const MOST_CULPRITS: usize = 10;
/// Waste is the cause from one part in this many of the need, or if it is all that is too much.
const WASTE_DIVISOR: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Leak,
    Peak,
    Fragmentation,
    IdleCache,
    GraphPool,
    OtherProcess,
    Unknown,
    Stale,
    BadSize,
    /// A peak, of which the job does not need a real part.
    Waste,
}

#[derive(Clone, Debug)]
pub struct Culprit {
    pub site: Site,
    /// For fragmentation, the free space that its blocks pin.
    pub pinned_bytes: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Explanation {
    /// The failure's index among those of its process.
    pub index: usize,
    /// For a request of the backward pass, the line that it is the backward of.
    pub forward_line: Option<ForwardLine>,
    /// How far the program had come, and the batch that it was working on.
    pub progress: Option<Step>,
    pub batch: Option<Batch>,
    pub spill: Option<SpillCost>,
    pub spill_shortfall: Option<SpillShortfall>,
    /// The bound of spilling with which streaming the weights would hide the episode's copies.
    pub streaming_size: Option<u64>,
    pub cause: Cause,
    /// Other causes that took a real part of the memory, with their bytes.
    pub contributing: Vec<(Cause, u64)>,
    pub evidence: Evidence,
    /// The lines to look at, the most important first.
    pub culprits: Vec<Culprit>,
    /// For each culprit, what keeps its blocks.
    pub keepers: Vec<Vec<Keeper>>,
    /// How the step that failed compares with the others, if it stands out.
    pub step: Option<StepSize>,
    /// What was leaking, whether or not that is the cause; the largest first.
    pub leaked: Vec<Site>,
    /// The best first.
    pub remedies: Vec<Remedy>,
    /// What was in use on the device.
    pub anatomy: Anatomy,
    pub room: Room,
    pub card: Card,
}

impl Explanation {
    /// Of the failure with this index. This seeks to it, and may replay the steps before it.
    pub(crate) fn new(model: &Model, growth: &Growth, index: usize) -> Self {
        let failure = &model.failures()[index];
        let position = failure.position;
        // A replay and a snapshot each take room for every block, so they take turns.
        let window = model.facts().around(position);
        let state = model.cursor(Moment::Position(position)).into_state();
        let snapshot = model.snapshot_of(&state);
        let examination = growth.at_failure(model, index);
        let at = Circumstances::new(model, index, &examination, &state, &snapshot);
        let (cause, contributing) = at.weigh();
        let evidence = Evidence::new(&at, cause);
        let mut culprits = culprits(&at, &evidence);
        culprits.truncate(MOST_CULPRITS);
        let remedies = remedies::for_failure(&at, &evidence, culprits.first());
        let cause =
            if cause == Cause::Peak && is_mostly_waste(&remedies) { Cause::Waste } else { cause };
        let are_in_use = !matches!(cause, Cause::IdleCache | Cause::GraphPool);
        let by_site = model.keepers_by_site(at.memory.blocks().filter(|_| are_in_use), position);
        let keepers = culprits.iter().map(|culprit| by_site.of(&culprit.site)).collect();
        let has_step = !matches!(cause, Cause::Leak | Cause::BadSize);
        let Circumstances { room, leaked, memory, anatomy, .. } = at;
        let card = memory.card.clone();
        drop(snapshot);
        let step = has_step.then(|| model.step_size(position + 1)).flatten().cloned();
        Self {
            index,
            progress: model.facts().step_at(position),
            batch: window.batch(),
            forward_line: window.forward_line(failure.event.stack, failure.requested_bytes),
            spill: failure.spill().map(|episode| model.spill_cost(episode)),
            spill_shortfall: SpillShortfall::of(model, index, &remedies),
            streaming_size: failure.spill().and_then(|it| size_to_stream_with(model, it, &anatomy)),
            cause,
            contributing,
            evidence,
            culprits,
            keepers,
            step,
            leaked,
            remedies,
            anatomy,
            room,
            card,
        }
    }
}

fn is_mostly_waste(remedies: &[Remedy]) -> bool {
    let is_all_waste = |it: &&Remedy| it.fix.waste().count() == it.fix.parts().len();
    remedies.iter().filter(is_all_waste).any(|it| {
        let need = it.pricing().map_or(u64::MAX, |it| it.need_bytes);
        it.fits == Some(true) || it.saves_bytes >= Some(need / WASTE_DIVISOR)
    })
}

fn culprits(at: &Circumstances, evidence: &Evidence) -> Vec<Culprit> {
    let (sites, memory) = (at.model.sites(), at.memory);
    // A driver's pool is as large as it has ever had to be, so the peak shows who filled it.
    let fillers =
        |kind| sites.group(at.model.ledger().blocks_at_peak().filter(|block| block.kind == kind));
    let found = match *evidence {
        Evidence::NegativeSize(_) => {
            vec![sites.site(at.failure.event.stack, at.failure.is_for_tensor(), 0, 0)]
        }
        _ if at.is_for_host() => sites.group(&at.snapshot.apart),
        Evidence::Stale(_) => at.stale.iter().map(|it| it.site.clone()).collect(),
        Evidence::Leak(_) => at.leaked.clone(),
        Evidence::Holes { .. } if at.room.pending_free_bytes > at.room.cached_free_bytes => {
            let is_pending = |block: &&Block| block.flags.contains(AllocFlags::PENDING_FREE);
            sites.group(memory.blocks().filter(is_pending))
        }
        Evidence::Holes { .. } if !at.fragmentation.pins.is_empty() => {
            let pinning = at.fragmentation.pinning_sites(sites).into_iter();
            return pinning.map(|(site, it)| Culprit { site, pinned_bytes: Some(it) }).collect();
        }
        Evidence::Holes { holder, .. } | Evidence::Idle { holder, .. } => match holder {
            IdleHolder::DriverPool => fillers(MemoryKind::StreamOrdered),
            IdleHolder::OurPool => memory.idle_sites(sites, |it| it.owner == Owner::Pool),
            IdleHolder::Allocator(allocator) => {
                memory.idle_sites(sites, |it| it.owner == Owner::Torch && it.allocator == allocator)
            }
        },
        Evidence::PrivatePool { segments: 0, .. } => fillers(MemoryKind::Graph),
        Evidence::PrivatePool { .. } => memory.idle_sites(sites, |it| it.owner == Owner::Graph),
        Evidence::OtherProcesses { neighbour: None, .. } => Vec::new(),
        Evidence::OtherProcesses { neighbour: Some((index, fault)), .. } => match fault {
            NeighbourFault::Imports => at.neighbours[index].imports.clone(),
            NeighbourFault::IdleCache => at.neighbours[index].idle.clone(),
            NeighbourFault::InUse => at.neighbours[index].holders.clone(),
        },
        Evidence::Unexplained(_) if at.failure.requested_bytes == 0 => Vec::new(),
        Evidence::LargerThanCard | Evidence::Peak { .. } | Evidence::Unexplained(_) => {
            // A request that is larger than what any line holds is the first thing to look at.
            let largest = at.holders.first().map(|site| site.bytes);
            let asker = (largest < Some(at.failure.requested_bytes)).then(|| at.asker());
            asker.into_iter().chain(at.holders.iter().cloned()).collect()
        }
    };
    found.into_iter().map(|site| Culprit { site, pinned_bytes: None }).collect()
}
