//! Leaks by behaviour: memory that grows, is freed late, or is still held at exit.

mod bursts;
mod rise;
pub(super) mod workload;

use crate::index::activity::{Activity, Level, Track, is_the_programs};
use crate::model::steps::{Loop, purpose_of};
use crate::model::{Model, Moment, Purpose, Site, Sites};
use crate::total;
use crate::trace::Ended;
use bursts::{frees_in_bursts, is_freed_late};
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{Event, MemoryKind, StackId};
use rise::{Rise, USUAL_STEPS};
use std::cmp::Reverse;
use std::ops::Range;

/// A list of losses grows too, and harms nobody.
const LEAST_TENSOR_GROWTH: u64 = 1 << 20;
const MOST_LOOPS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LeakKind {
    Growing,
    LateFreed,
    /// Still held at exit, without having grown: weights, workspaces, or a forgotten free.
    Unfreed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub position: u64,
    pub time: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Leak {
    pub kind: LeakKind,
    /// What it holds. For memory that is freed late, the largest burst.
    pub site: Site,
    pub memory: MemoryKind,
    pub device: u8,
    /// The iterations that it grew over, or that lie between two bursts. 0 for `Unfreed`.
    pub steps: u64,
    pub bytes_per_step: u64,
    /// 0 if the trace has no clock.
    pub bytes_per_second: u64,
    /// What the site held over time, in up to 64 samples. Empty for `Unfreed`.
    pub series: Vec<Sample>,
    pub bursts: u64,
    /// The stack of the largest burst's frees.
    pub freed_by: StackId,
    stacks: Vec<StackId>,
}

/// When a leak will have filled the card, counted from the end of the trace.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Outlook {
    pub steps: u64,
    pub seconds: Option<u64>,
}

impl Leak {
    pub(crate) fn holds(&self, block: &Block) -> bool {
        self.stacks.contains(&block.stack)
    }

    pub fn is_on_device(&self) -> bool {
        self.memory.is_device() || self.memory == MemoryKind::Tensor
    }

    fn of(kind: LeakKind, site: Site, memory: MemoryKind, device: u8) -> Self {
        Self {
            kind,
            stacks: vec![site.stack],
            site,
            memory,
            device,
            steps: 0,
            bytes_per_step: 0,
            bytes_per_second: 0,
            series: Vec::new(),
            bursts: 0,
            freed_by: StackId::NONE,
        }
    }

    fn of_track(kind: LeakKind, track: &Track, level: Level, sites: &Sites) -> Self {
        let site = sites.site(track.stack(), track.is_tensor(), level.bytes, level.blocks);
        let samples = track.points.iter().map(|point| Sample {
            position: point.position,
            time: point.time,
            bytes: point.high,
        });
        Self { series: samples.collect(), ..Self::of(kind, site, track.kind, track.device) }
    }

    fn absorb(&mut self, other: Leak) {
        for sample in &mut self.series {
            let reached = other.series.partition_point(|it| it.position <= sample.position);
            let bytes = reached.checked_sub(1).map_or(0, |index| other.series[index].bytes);
            sample.bytes = sample.bytes.saturating_add(bytes);
        }
        self.bytes_per_step = self.bytes_per_step.saturating_add(other.bytes_per_step);
        self.bytes_per_second = self.bytes_per_second.saturating_add(other.bytes_per_second);
        self.stacks.extend(other.stacks);
        self.site.absorb(other.site);
    }

    fn is_same(&self, other: &Leak) -> bool {
        self.kind == other.kind && self.site.origin == other.site.origin
    }
}

/// What was growing or freed late when the failure with this index happened.
pub(crate) fn at_failure(model: &Model, index: usize) -> &[Leak] {
    struct AtFailure(Vec<Leak>);
    let failure = &model.failures()[index];
    &model
        .derived(index, || {
            AtFailure(examine(&failure.activity, model.sites(), Some(&failure.event)))
        })
        .0
}

/// The same at the end of the run. What follows a fatal failure is only the clean-up.
pub(crate) fn at_end(model: &Model) -> &[Leak] {
    struct AtEnd(Vec<Leak>);
    match model.failures().last() {
        Some(last) if !last.was_survived() => at_failure(model, model.failures().len() - 1),
        _ => &model.derived(0, || AtEnd(examine(&model.index.activity, model.sites(), None))).0,
    }
}

fn examine(activity: &Activity, sites: &Sites, failure: Option<&Event>) -> Vec<Leak> {
    let mut loops = Loops { activity, sites, known: Vec::new() };
    let rises = |track| Rise::of(track, activity, failure.is_some());
    let mut stacks: Vec<Vec<Rise>> = activity.tracks.iter().map(rises).collect();
    stacks.sort_by_key(|rises| Reverse(rises.first().map(|rise| rise.bytes)));

    let mut leaks = Vec::new();
    for rises in stacks {
        leaks.extend(rises.iter().find_map(|rise| {
            let around = loops.around(rise.span(), rise.track)?;
            rise.is_leak(around, activity, sites, failure).then(|| growing(rise, around, sites))
        }));
    }
    if is_optimizer_state(&leaks, activity, sites) {
        leaks.clear();
    }
    // A failure is a reason to convict early only if the growth had a part in it.
    if total(leaks.iter().map(|leak| leak.site.bytes)) < activity.peak_bytes / 10 {
        leaks.retain(|leak| failure.is_none() || leak.steps > USUAL_STEPS);
    }
    for track in activity.tracks.iter().filter(|track| frees_in_bursts(track, activity)) {
        let Some(around) = loops.around(track.first_clock()..track.last_clock + 1, track) else {
            continue;
        };
        let grows = leaks.iter().any(|leak| leak.site.stack == track.stack());
        if !grows && is_freed_late(track, around, sites) {
            leaks.push(freed_late(track, around, sites));
        }
    }

    let mut merged: Vec<Leak> = Vec::new();
    for leak in leaks {
        match merged.iter_mut().find(|known| known.is_same(&leak)) {
            Some(known) => known.absorb(leak),
            None => merged.push(leak),
        }
    }
    let least = LEAST_TENSOR_GROWTH.min(activity.peak_bytes / 4);
    merged.retain(|leak| leak.memory != MemoryKind::Tensor || leak.site.bytes >= least);
    merged.sort_by_key(|leak| (leak.kind, Reverse(leak.site.bytes)));
    merged
}

/// An optimizer gains state when weights are unfrozen, up to a few times their size.
fn is_optimizer_state(growing: &[Leak], activity: &Activity, sites: &Sites) -> bool {
    let is_optimizers = |leak: &Leak| {
        leak.memory == MemoryKind::Tensor && sites.purpose(leak.site.stack) == Purpose::Optimizer
    };
    let weights = activity.tracks.iter().filter(|it| purpose_of(it, sites) == Purpose::Model);
    !growing.is_empty()
        && growing.iter().all(is_optimizers)
        && total(growing.iter().map(|leak| leak.site.bytes)) / 3
            <= total(weights.map(|track| track.latest.bytes.max(track.level.bytes)))
}

/// Many stacks can leak together, as those of a retained graph do. They share one search.
struct Loops<'a> {
    activity: &'a Activity,
    sites: &'a Sites,
    known: Vec<Loop<'a>>,
}

impl<'a> Loops<'a> {
    fn around(&mut self, span: Range<u64>, track: &Track) -> Option<&Loop<'a>> {
        if let Some(index) = self.known.iter().position(|known| known.covers(&span)) {
            return self.known.get(index);
        }
        if self.known.len() == MOST_LOOPS {
            return None;
        }
        self.known.push(Loop::find(self.activity, self.sites, span, Some(track))?);
        self.known.last()
    }
}

fn growing(rise: &Rise, around: &Loop, sites: &Sites) -> Leak {
    let span = rise.span();
    let before = |clock| around.marker.allocations_before(clock);
    let steps = (before(span.end) - before(span.start)).round().max(1.0);
    let seconds = rise.to.time.saturating_sub(rise.from.time) as f64 / 1e9;
    let until_last = before(rise.track.last_clock + 1) - before(span.start + 1) + 1.0;
    Leak {
        steps: until_last.round().max(steps) as u64,
        bytes_per_step: (rise.bytes as f64 / steps) as u64,
        bytes_per_second: if seconds > 0.0 { (rise.bytes as f64 / seconds) as u64 } else { 0 },
        ..Leak::of_track(LeakKind::Growing, rise.track, rise.level(), sites)
    }
}

fn freed_late(track: &Track, around: &Loop, sites: &Sites) -> Leak {
    let burst = track.largest_burst;
    let prompt_frees = track.frees - track.blocks_in_bursts - track.open_burst_blocks();
    let piled = track.allocations.saturating_sub(prompt_frees).max(burst.freed.blocks);
    let blocks_per_step = piled as f64 / around.steps;
    let steps = (burst.freed.blocks as f64 / blocks_per_step).round().max(1.0) as u64;
    Leak {
        steps,
        bytes_per_step: burst.freed.bytes / steps,
        bursts: track.bursts,
        freed_by: burst.stack,
        ..Leak::of_track(LeakKind::LateFreed, track, burst.freed, sites)
    }
}

/// What grows, then what is freed late, then what is unfreed at exit; the largest first.
pub(crate) fn leaks(model: &Model) -> Vec<Leak> {
    let at_failures = (0..model.failures().len())
        .rev()
        .filter(|&index| !model.failures()[index].recovered)
        .flat_map(|index| at_failure(model, index));
    let mut leaks: Vec<Leak> = Vec::new();
    for leak in at_end(model).iter().chain(at_failures) {
        match leaks.iter_mut().find(|known| known.is_same(leak)) {
            Some(known) if known.site.bytes < leak.site.bytes => *known = leak.clone(),
            Some(_) => {}
            None => leaks.push(leak.clone()),
        }
    }
    if model.trace().ended() == Ended::Exit && model.process().imported_from.is_none() {
        let is_unfreed = |block: &&Block| {
            is_the_programs(block)
                && !model.ledger().may_have_lost_free(block)
                && !leaks.iter().any(|leak| leak.holds(block))
        };
        let mut blocks: Vec<&Block> = model.ledger().blocks().filter(is_unfreed).collect();
        let class = |block: &Block| (block.is_in_use(), block.kind.is_pinned());
        blocks.sort_unstable_by_key(|block| (class(block), block.stack, block.serial));
        for blocks in blocks.chunk_by(|a, b| class(a) == class(b)) {
            for site in model.sites().group(blocks.iter().copied()) {
                let example = blocks[blocks.partition_point(|block| block.stack < site.stack)];
                leaks.push(Leak::of(LeakKind::Unfreed, site, example.kind, example.device));
            }
        }
    }
    leaks.sort_by_key(|leak| (leak.kind, Reverse(leak.site.bytes)));
    leaks
}

/// When what grows on a device will have filled it. `None` if nothing grows there, if the
/// device's size is unknown, or if it is full already.
pub(crate) fn outlook(model: &Model, device: u8) -> Option<Outlook> {
    let growing = || {
        let on_device = at_end(model).iter().filter(|it| it.is_on_device() && it.device == device);
        on_device.filter(|leak| leak.kind == LeakKind::Growing)
    };
    growing().next().filter(|_| model.fatal_failure().is_none())?;
    let peak = model.snapshot(Moment::Position(model.ledger().peak().position));
    let card = &peak.device(device)?.card;
    let free = card.free.or(card.total?.checked_sub(card.own()))?;
    let room = free.saturating_add(card.torch_cache);
    Some(Outlook {
        steps: room.checked_div(total(growing().map(|leak| leak.bytes_per_step)))?,
        seconds: room.checked_div(total(growing().map(|leak| leak.bytes_per_second))),
    })
}
