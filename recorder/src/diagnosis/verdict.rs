//! Why a request did not fit: the arithmetic, and the cause that it points to.
//!
//! Each cause has a number of bytes that the request could have had without it. A cause is to
//! blame if those cover what was missing and are a real part of the memory. If none is, the
//! program needed more than there is.

use super::{Leak, explain, growth};
use crate::model::{
    Card, DeviceMemory, Failure, Fragmentation, Model, Moment, Owner, Purpose, Site, Snapshot,
};
use crate::total;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{AllocFlags, MemoryKind};
use std::cmp::Reverse;

const MOST_CULPRITS: usize = 10;
/// The driver can refuse a request that is a little smaller than what it calls free.
const DRIVER_SLACK: u64 = 64 << 20;
/// A context takes no more than this.
const LARGEST_CONTEXT: u64 = 768 << 20;
/// No supported card is smaller than this.
const SMALLEST_CARD: u64 = 3 << 30;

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
}

impl Cause {
    pub fn label(self) -> &'static str {
        match self {
            Self::Leak => "a leak",
            Self::Peak => "a true peak",
            Self::Fragmentation => "fragmentation",
            Self::IdleCache => "another allocator's idle cache",
            Self::GraphPool => "a CUDA graph's pool",
            Self::OtherProcess => "other processes",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Culprit {
    pub site: Site,
    /// For fragmentation, the free space that its blocks pin.
    pub pinned_bytes: Option<u64>,
}

/// The figures that a verdict rests on.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Room {
    /// What the process could still get from the driver, as far as is known.
    pub available_bytes: u64,
    /// The card had room, so the process has a limit of its own, of at least this much.
    pub cap_bytes: Option<u64>,
    /// The request less what was available.
    pub shortfall_bytes: u64,
    pub in_use_bytes: u64,
    /// Free space in the cache of the allocator that was asked.
    pub cached_free_bytes: u64,
    /// The largest piece of that on the request's stream.
    pub largest_hole_bytes: u64,
    pub pending_free_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub cause: Cause,
    /// Other causes that took a real part of the memory, with their bytes.
    pub contributing: Vec<(Cause, u64)>,
    /// The lines to look at, the most important first.
    pub culprits: Vec<Culprit>,
    pub room: Room,
    pub card: Card,
    /// Who asked for what, as a sentence without its full stop.
    pub request: String,
    /// Why it did not fit, in a few sentences, the main one first.
    pub reasons: Vec<String>,
    pub advice: Vec<String>,
}

/// What is known at a failure.
pub(super) struct Scene<'a> {
    pub model: &'a Model,
    pub failure: &'a Failure,
    pub memory: &'a DeviceMemory,
    pub fragmentation: Fragmentation,
    pub room: Room,
    /// Everyone who holds memory in use, largest first.
    pub holders: Vec<Site>,
    pub leaked: Vec<Site>,
    /// Idle memory in allocators other than the one that was asked.
    pub foreign_idle: u64,
    /// Memory that other processes hold, or seem to.
    pub others: u64,
    earlier_peak: u64,
    leaks: &'a [Leak],
}

impl Verdict {
    pub(crate) fn new(model: &Model, index: usize) -> Self {
        let failure = &model.failures()[index];
        let state = model.cursor(Moment::Position(failure.position)).into_state();
        let snapshot = model.snapshot_of(&state);
        let device = failure.event.device;
        let memory = snapshot.device(device).expect("a device with a failure counts as used");
        let most_held = state.gauges.device(device).map_or(0, |gauge| gauge.most_held);
        let scene = Scene::new(
            model,
            failure,
            growth::at_failure(model, index),
            memory,
            most_held,
            state.ledger().peak().bytes,
        );
        let (cause, contributing) = scene.weigh();
        let mut culprits = scene.culprits(cause, &snapshot);
        culprits.truncate(MOST_CULPRITS);
        let mut verdict = Self {
            cause,
            contributing,
            culprits,
            room: scene.room.clone(),
            card: memory.card.clone(),
            request: explain::request(&scene),
            reasons: Vec::new(),
            advice: Vec::new(),
        };
        (verdict.reasons, verdict.advice) = explain::verdict(&scene, &verdict);
        verdict
    }
}

/// The part of the remainder that the process's own context can account for.
fn unmeasured_context(card: &Card) -> u64 {
    let remainder = card.remainder().filter(|_| !card.has_measured_context());
    remainder.map_or(0, |bytes| (bytes.max(0) as u64).min(LARGEST_CONTEXT))
}

impl<'a> Scene<'a> {
    fn new(
        model: &'a Model,
        failure: &'a Failure,
        leaks: &'a [Leak],
        memory: &'a DeviceMemory,
        most_held: u64,
        earlier_peak: u64,
    ) -> Self {
        let (card, requested) = (&memory.card, failure.requested_bytes);
        let fragmentation = memory.fragmentation();
        let is_stream_ordered = failure.kind() == Some(MemoryKind::StreamOrdered);
        let idle = total([card.torch_cache, card.driver_pool, card.pool]);
        let cached_free_bytes = match failure.by_torch() {
            _ if is_stream_ordered => card.driver_pool,
            true => card.torch_cache,
            false if failure.kind() == Some(MemoryKind::Device) => card.pool,
            false => 0,
        };
        let usable = memory.segments.iter().filter(|segment| match failure.by_torch() {
            true => segment.owner == Owner::Torch && segment.stream == failure.event.stream,
            false => segment.owner == Owner::Pool,
        });
        let holes = usable.flat_map(|segment| segment.holes()).map(|hole| hole.size);

        let is_capped = failure.by_torch()
            && failure.driver_bytes.is_none()
            && match card.free {
                Some(free) => free >= requested.saturating_add(DRIVER_SLACK),
                // A recording would show the driver's refusal, had there been one.
                None => !is_stream_ordered && model.process().imported_from.is_none(),
            };
        let cap_bytes = is_capped.then(|| most_held.max(card.reserved()));
        let available_bytes = match (cap_bytes, card.free, card.total) {
            (Some(cap), ..) => cap - card.reserved(),
            (None, Some(free), _) => free,
            (None, None, total) => {
                total.unwrap_or(0).saturating_sub(card.own()).min(requested.saturating_sub(1))
            }
        };
        let room = Room {
            available_bytes,
            cap_bytes,
            shortfall_bytes: requested.saturating_sub(available_bytes).max(1),
            in_use_bytes: card.in_use(),
            cached_free_bytes,
            largest_hole_bytes: holes.max().unwrap_or(0),
            pending_free_bytes: fragmentation.pending_free_bytes,
        };
        let is_leaked = |block: &&Block| leaks.iter().any(|leak| leak.holds(block));
        let is_complete = model.ledger().totals().lost_events == 0;
        let others = match (&card.others, card.remainder()) {
            _ if is_capped => 0,
            (Some(_), _) => card.other_processes(),
            // Without NVML, only what is far more than a context and its code must be another's.
            (None, Some(remainder)) if is_complete => {
                remainder.max(0) as u64 - unmeasured_context(card)
            }
            (None, _) => 0,
        };
        Self {
            holders: model.sites().group(memory.blocks()),
            leaked: model.sites().group(memory.blocks().filter(is_leaked)),
            foreign_idle: idle.saturating_sub(cached_free_bytes),
            model,
            failure,
            memory,
            fragmentation,
            room,
            others,
            earlier_peak,
            leaks,
        }
    }

    pub fn leak_of(&self, site: &Site) -> Option<&Leak> {
        self.leaks.iter().find(|leak| leak.site.origin == site.origin)
    }

    pub fn is_for_host(&self) -> bool {
        self.failure.kind().is_some_and(|kind| kind.is_pinned() || kind == MemoryKind::Managed)
    }

    /// The memory that a cause is measured against. One large, fixed allocation is left out: what
    /// is at stake is the rest.
    fn at_stake(&self) -> u64 {
        let asker = self.model.sites().origin(self.failure.event.stack, self.failure.by_torch());
        let is_fixed = |site: &&Site| {
            let purpose =
                site.origin.library.is_none().then(|| self.model.sites().purpose(site.stack));
            site.origin != asker && !matches!(purpose, Some(Purpose::Forward | Purpose::Backward))
        };
        let fixed = self.holders.first().filter(is_fixed).map_or(0, |site| site.bytes);
        self.memory.card.reserved().saturating_sub(fixed)
    }

    fn weigh(&self) -> (Cause, Vec<(Cause, u64)>) {
        if self.is_for_host() {
            let leaks = self.leaks.iter().any(|it| Some(it.memory) == self.failure.kind());
            return (if leaks { Cause::Leak } else { Cause::Unknown }, Vec::new());
        }
        let (card, room) = (&self.memory.card, &self.room);
        if card.total.is_some_and(|total| self.failure.requested_bytes > total) {
            return (Cause::Peak, Vec::new());
        }
        let leaked = total(self.leaked.iter().map(|site| site.bytes));
        let mut factors = vec![
            (Cause::Leak, leaked),
            (Cause::Fragmentation, room.cached_free_bytes.saturating_add(room.pending_free_bytes)),
            (Cause::IdleCache, self.foreign_idle),
            (Cause::GraphPool, card.graph_pool),
            (Cause::OtherProcess, self.others),
        ];
        let at_stake = self.at_stake();
        factors.retain(|&(cause, bytes)| {
            let least = match cause {
                Cause::OtherProcess => card.total.unwrap_or(0) / 10,
                _ => at_stake / 10,
            };
            bytes > 0 && bytes >= least
        });
        // A leak would have used up whatever the others gave back.
        let is_big_leak = |cause| cause == Cause::Leak && leaked >= card.reserved() / 4;
        factors.sort_by_key(|&(cause, bytes)| Reverse((is_big_leak(cause), bytes)));

        let needed = room.shortfall_bytes.saturating_add(self.rest_of_pass());
        let suffices = |&&(cause, bytes): &&(Cause, u64)| {
            bytes >= if cause == Cause::Fragmentation { needed } else { room.shortfall_bytes }
        };
        let alone = factors.iter().find(suffices);
        let together = total(factors.iter().map(|&(_, bytes)| bytes)) >= needed;
        let cause = match alone.or(factors.first().filter(|_| together)) {
            Some(&(cause, _)) => cause,
            None if self.evidence_is_thin() => Cause::Unknown,
            None => Cause::Peak,
        };
        factors.retain(|&(other, bytes)| other != cause && bytes >= card.reserved() / 20);
        (cause, factors)
    }

    /// A pass that has already outgrown every earlier one would go on to ask for more, so holes
    /// that only just cover the request would not have saved it.
    fn rest_of_pass(&self) -> u64 {
        let (failure, in_use) = (self.failure, self.room.in_use_bytes);
        let purpose = failure.by_torch().then(|| self.model.sites().purpose(failure.event.stack));
        let is_new_height = in_use.saturating_add(failure.requested_bytes) > self.earlier_peak;
        match purpose {
            Some(Purpose::Other) | None => 0,
            Some(_) => u64::from(is_new_height) * (self.at_stake() / 4),
        }
    }

    /// Whether what the trace shows falls far short of filling the card.
    fn evidence_is_thin(&self) -> bool {
        let card = &self.memory.card;
        let shown = [card.own(), unmeasured_context(card), card.other_processes()];
        let needed = total(shown).saturating_add(self.failure.requested_bytes);
        let had_room = card.free.is_some_and(|free| {
            free >= self.failure.requested_bytes.saturating_add(DRIVER_SLACK).max(card.own())
        });
        match card.total {
            _ if self.room.cap_bytes.is_some() => false,
            Some(total) => needed < total - total / 3 || (had_room && needed < total),
            None => card.free.is_some_and(|free| needed.saturating_add(free) < SMALLEST_CARD),
        }
    }

    fn culprits(&self, cause: Cause, snapshot: &Snapshot) -> Vec<Culprit> {
        let (sites, card) = (self.model.sites(), &self.memory.card);
        let segments = |owner| self.memory.segments.iter().filter(move |it| it.owner == owner);
        let as_sites = |owner| {
            let idle = segments(owner).filter(|segment| segment.free_bytes() > 0);
            Site::merge(
                idle.map(|segment| sites.site(segment.stack, true, segment.free_bytes(), 1)),
            )
        };
        let found = match cause {
            _ if self.is_for_host() => sites.group(&snapshot.apart),
            Cause::Leak => self.leaked.clone(),
            Cause::Fragmentation if self.room.pending_free_bytes > self.room.cached_free_bytes => {
                let is_pending = |block: &&Block| block.flags.contains(AllocFlags::PENDING_FREE);
                sites.group(self.memory.blocks().filter(is_pending))
            }
            Cause::Fragmentation if !self.fragmentation.pins.is_empty() => return self.pinners(),
            Cause::Fragmentation | Cause::IdleCache if card.driver_pool > card.torch_cache => {
                self.fillers(MemoryKind::StreamOrdered)
            }
            Cause::Fragmentation | Cause::IdleCache => as_sites(Owner::Torch),
            Cause::GraphPool if segments(Owner::Graph).count() == 0 => {
                self.fillers(MemoryKind::Graph)
            }
            Cause::GraphPool => as_sites(Owner::Graph),
            Cause::Unknown if self.failure.requested_bytes == 0 => Vec::new(),
            Cause::OtherProcess => return Vec::new(),
            Cause::Peak | Cause::Unknown => self.holders_and_asker(),
        };
        found.into_iter().map(|site| Culprit { site, pinned_bytes: None }).collect()
    }

    /// A driver's pool is as large as it has ever had to be, so the peak shows who filled it.
    fn fillers(&self, kind: MemoryKind) -> Vec<Site> {
        let at_peak = self.model.ledger().blocks_at_peak();
        self.model.sites().group(at_peak.filter(|block| block.kind == kind))
    }

    /// A request that is larger than what any line holds is the first thing to look at.
    fn holders_and_asker(&self) -> Vec<Site> {
        let (failure, mut sites) = (self.failure, self.holders.clone());
        if sites.first().is_none_or(|largest| largest.bytes < failure.requested_bytes) {
            let (stack, bytes) = (failure.event.stack, failure.requested_bytes);
            sites.insert(0, self.model.sites().site(stack, failure.by_torch(), bytes, 0));
        }
        sites
    }

    fn pinners(&self) -> Vec<Culprit> {
        let sites = self.fragmentation.pinning_sites(self.model.sites()).into_iter();
        sites.map(|(site, pinned)| Culprit { site, pinned_bytes: Some(pinned) }).collect()
    }
}
