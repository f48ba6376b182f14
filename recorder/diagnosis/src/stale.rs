//! Memory of which no use was seen while the program worked on. It is stale only with proof that
//! it is not needed. docs/stale.md has the rule.

use super::proof::{self, LaterUses};
use gpumemtrace_capture::ledger::{Block, Ledger};
use gpumemtrace_capture::{AllocFlags, StackId};
use gpumemtrace_model::looks::{Keeper, LinkKind};
use gpumemtrace_model::{Model, Moment, Origin, Site, TensorKind, Work};
use gpumemtrace_trace::frameworks::{self, BufferUse};
use gpumemtrace_trace::total;
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::cmp::Reverse;
use std::sync::Arc;

/// A stretch is long if it has this many launches, one part in this many of all, and this many steps.
const FEWEST_LAUNCHES: u64 = 32;
const RUN_DIVISOR: u64 = 4;
const FEWEST_STEPS: u64 = 3;
/// A block is only resting until it has been idle for this many times its longest pause.
const PAUSES: u64 = 2;
/// A site is worth naming from this size, and from one part in this many of the memory in use.
const SMALLEST_BYTES: u64 = 1 << 20;
const MEMORY_DIVISOR: u64 = 100;
/// With more than one part in this many of a site in use, its other blocks wait their turn.
const SITE_DIVISOR: u64 = 10;
/// With more than one part in this many of what is new from the middle of a stretch, the program
/// is still loading, or in the middle of a pass.
const BUILDING_DIVISOR: u64 = 8;
const MOST_SITES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Disuse {
    /// It is not needed.
    Stale,
    /// What a failed attempt left, which its exception keeps.
    Abandoned,
    /// Nothing shows whether it is needed.
    Idle,
    /// It has come back into use after as long a pause.
    Occasional,
    /// A cache, or the rest of a set of which some blocks are in use.
    Waiting,
}

#[derive(Clone, Debug)]
pub struct UnusedMemory {
    /// With only the blocks that are unused.
    pub site: Site,
    /// Of the site's other blocks.
    pub other_bytes: u64,
    pub device: u8,
    pub disuse: Disuse,
    /// The time of the last use that was seen of any of them.
    pub last_use: Option<u64>,
    /// Since then, or since the last was allocated.
    pub idle_time: u64,
    pub idle_launches: u64,
    pub keepers: Vec<Keeper>,
    /// In order.
    serials: Vec<u64>,
}

impl UnusedMemory {
    pub fn is_stale(&self) -> bool {
        self.disuse <= Disuse::Abandoned
    }

    pub fn holds(&self, block: &Block) -> bool {
        self.serials.binary_search(&block.serial).is_ok()
    }

    /// At the failure that ended the run, or else when the program last worked. The stale come
    /// first, and the largest first of a kind. What leaks is left to the leaks.
    pub(crate) fn of_run(model: &Model, leaks: &[super::Leak]) -> Vec<Self> {
        let periods = model.ledger().uses().periods();
        let last = periods.last().map_or(0, |period| period.launches);
        // The period that the exit ends comes after the frees on the way out.
        let working = periods.iter().rfind(|period| period.launches < last);
        let failure = model.fatal_failure().filter(|&it| !model.failures()[it].was_survived());
        let position = match (failure, working) {
            (Some(index), _) => model.failures()[index].position,
            (None, Some(period)) => period.position + 1,
            (None, None) => return Vec::new(),
        };
        if periods.is_empty() && model.failures().iter().map(|it| it.attempts()).sum::<u64>() < 2 {
            return Vec::new();
        }
        let mut found = Self::at(model, model.cursor(Moment::Position(position)).ledger(), failure);
        let leaks = leaks.iter().filter(|leak| leak.kind != super::LeakKind::Unfreed);
        found.retain(|it| {
            it.disuse == Disuse::Abandoned
                || leaks.clone().all(|leak| leak.site.origin != it.site.origin)
        });
        found
    }

    /// `ledger` is that before the failure with this index, if there is one.
    pub(super) fn at(model: &Model, ledger: &Ledger, failure: Option<usize>) -> Vec<Self> {
        let search = DisuseSearch { model, ledger, failure, later: OnceCell::new() };
        if ledger.uses().periods().is_empty() && search.earlier_refusal().is_none() {
            return Vec::new();
        }
        let mut sites: FxHashMap<(Arc<Origin>, u8, Option<StackId>), Vec<Block>> =
            FxHashMap::default();
        for block in ledger.blocks().filter(|block| block.is_in_use()) {
            // Without debug information, all of a native program's lines can be one site.
            let path = (!block.is_tensor()).then_some(block.stack);
            let key = (model.sites().origin_of(block), block.device, path);
            sites.entry(key).or_default().push(*block);
        }
        let mut sites = Vec::from_iter(sites.into_values());
        sites.sort_by_cached_key(|blocks| {
            (Reverse(bytes(blocks)), blocks.iter().map(|it| it.serial).min())
        });
        sites.truncate(MOST_SITES);
        let least = (ledger.bytes_in_use() / MEMORY_DIVISOR).max(SMALLEST_BYTES);
        let judged = sites
            .iter()
            .filter_map(|blocks| search.abandoned(blocks).or_else(|| search.judge(blocks)));
        let mut found: Vec<Self> = judged.filter(|it| it.site.bytes >= least).collect();
        found.sort_by_key(|it| (!it.is_stale(), Reverse(it.site.bytes)));
        found
    }
}

/// Whether uses were watched well enough that stale memory would have shown.
pub(crate) fn could_be_found(model: &Model) -> bool {
    let uses = model.ledger().uses();
    let all = uses.launches_by(u64::MAX);
    let is_watched = match uses.blind_until() {
        0 => all > 0,
        blind => all.saturating_sub(uses.launches_by(blind)) >= long_stretch(all),
    };
    is_watched || model.ledger().peak().bytes < SMALLEST_BYTES
}

fn long_stretch(all_launches: u64) -> u64 {
    FEWEST_LAUNCHES.max(all_launches / RUN_DIVISOR)
}

fn bytes(blocks: &[Block]) -> u64 {
    total(blocks.iter().map(|block| block.size))
}

struct DisuseSearch<'a> {
    model: &'a Model,
    ledger: &'a Ledger,
    failure: Option<usize>,
    later: OnceCell<LaterUses>,
}

impl DisuseSearch<'_> {
    /// The position after which the block cannot have been used.
    fn last_activity(&self, block: &Block) -> u64 {
        let last = self.ledger.uses_of(block).map_or(block.serial, |history| history.last);
        last.max(self.ledger.uses().blind_until())
    }

    fn launches_since(&self, position: u64) -> u64 {
        let uses = self.ledger.uses();
        uses.launches_by(u64::MAX).saturating_sub(uses.launches_by(position))
    }

    fn later(&self) -> &LaterUses {
        self.later.get_or_init(|| LaterUses::after(self.model, self.ledger.position()))
    }

    fn longest_pause(&self, block: &Block) -> u64 {
        let uses = self.ledger.uses();
        let length = |(from, to)| uses.launches_by(to).saturating_sub(uses.launches_by(from));
        let history = self.ledger.uses_of(block);
        history.map_or(0, |it| length(it.longest_pause).max(length((block.serial, it.first))))
    }

    /// A library's own memory is the library's to keep, even where PyTorch allocates it.
    fn is_workspace(&self, block: &Block) -> bool {
        if block.is_tensor() || block.flags.contains(AllocFlags::TORCH) {
            return matches!(
                self.model.facts().stack(block.stack).buffer,
                Some(BufferUse::Workspace(_))
            );
        }
        let module = self.model.symbols().calling_module(block.stack);
        module.is_some_and(|path| frameworks::of_library(&path).is_some())
    }

    fn judge(&self, site: &[Block]) -> Option<UnusedMemory> {
        let model = self.model;
        let long = long_stretch(self.ledger.uses().launches_by(u64::MAX));
        let is_idle = |block: &&Block| {
            self.launches_since(self.last_activity(block)) >= long
                && !self.ledger.is_reachable(block)
        };
        let mut idle: Vec<Block> = site.iter().filter(is_idle).copied().collect();
        let mut workspaces = FxHashMap::default();
        idle.retain(|it| {
            !*workspaces.entry((it.stack, it.is_tensor())).or_insert_with(|| self.is_workspace(it))
        });
        let is_most = |blocks: &[Block]| bytes(site) - bytes(blocks) <= bytes(site) / SITE_DIVISOR;
        // A stray word in a kernel's arguments passes for a use, so a few blocks do not date the rest.
        let mut older = idle.clone();
        older.retain(|it| self.steps_since(self.last_activity(it)) >= Some(FEWEST_STEPS));
        let idle = if is_most(&older) { older } else { idle };
        let since = idle.iter().map(|block| self.last_activity(block)).max()?;
        let largest = idle.iter().max_by_key(|block| block.size)?;
        let kind = model.facts().around(self.ledger.position()).kind(largest);
        let steps = self.steps_since(since);
        if !self.worked_on(since, steps, largest, kind) {
            return None;
        }
        let is_resting = |block: &&Block| {
            self.launches_since(since) <= PAUSES * self.longest_pause(block)
                || self.later().include(model, self.ledger, block)
        };
        let resting = total(idle.iter().filter(is_resting).map(|block| block.size));
        let is_over = self.failure.is_none() && self.later().end_the_run;
        let disuse = if kind == TensorKind::AttentionCache || !is_most(&idle) {
            Disuse::Waiting
        } else if resting > bytes(&idle) / SITE_DIVISOR {
            Disuse::Occasional
        } else if (is_over || steps >= Some(FEWEST_STEPS))
            && resting == 0
            && proof::is_unneeded(model, self.ledger, &idle, is_over)
        {
            Disuse::Stale
        } else {
            Disuse::Idle
        };
        self.describe(site, &idle, disuse, since)
    }

    /// `None` if the program has no steps.
    fn steps_since(&self, position: u64) -> Option<u64> {
        let facts = self.model.facts();
        let step = |position| facts.steps().and(facts.step_at(position)).map(|it| it.number);
        Some(step(self.ledger.position())?.saturating_sub(step(position).unwrap_or(1)))
    }

    /// Whether the program has been through all its work since then, and not just a part of it.
    fn worked_on(&self, since: u64, steps: Option<u64>, block: &Block, kind: TensorKind) -> bool {
        let facts = self.model.facts();
        let newer = || self.ledger.blocks().filter(|it| it.is_in_use() && it.serial > since);
        let stretch = self.launches_since(since);
        let is_from_middle = |it: &&Block| {
            (stretch / 4..=stretch - stretch / 4).contains(&self.launches_since(it.serial))
        };
        let middle = total(newer().filter(is_from_middle).map(|it| it.size));
        let is_building = middle > total(newer().map(|it| it.size)) / BUILDING_DIVISOR
            && middle >= SMALLEST_BYTES;
        let has_steps = steps >= Some(FEWEST_STEPS) && !(is_building && self.failure.is_some());
        let is_of_pass = matches!(facts.work(block.stack), Work::Forward | Work::Backward);
        // A job that dies in its first step has shown its work once it has made gradients.
        let has_trained = || {
            let window = facts.around(self.ledger.position());
            newer()
                .any(|it| matches!(window.kind(it), TensorKind::Gradients | TensorKind::Optimizer))
        };
        match kind {
            _ if !block.is_tensor() => !is_building,
            TensorKind::Gradients | TensorKind::Optimizer => false,
            _ if is_of_pass || kind == TensorKind::Weights => has_steps,
            _ if steps.is_none() && !is_building => true,
            _ => has_steps || (self.failure.is_some() && has_trained()),
        }
    }

    /// The position of the last refusal that reached the program before this failure. Attempts from
    /// one line count as one failure.
    fn earlier_refusal(&self) -> Option<u64> {
        let (earlier, [failure, ..]) = self.model.failures().split_at(self.failure?) else {
            return None;
        };
        let earlier = earlier.iter().rfind(|it| !it.was_retried_by_allocator());
        (failure.attempts() > 1).then_some(failure).or(earlier).map(|it| it.position)
    }

    fn abandoned(&self, site: &[Block]) -> Option<UnusedMemory> {
        let failure = &self.model.failures()[self.failure?];
        let refusal = self.earlier_refusal()?;
        if !proof::saw_earlier_error(self.model, failure) {
            return None;
        }
        let mut older: Vec<Block> =
            site.iter().filter(|it| self.last_activity(it) < refusal).copied().collect();
        let keepers = self.model.facts().keepers(&older, self.ledger.position());
        let is_handled =
            |it: &&Keeper| it.link(LinkKind::Handled).or(it.link(LinkKind::Traceback)).is_some();
        let mut left = total(keepers.iter().filter(is_handled).map(|it| it.bytes));
        // The looks do not say which blocks, and a failed attempt came before the retry.
        older.sort_unstable_by_key(|block| block.serial);

        older.retain(|block| {
            let is_kept = left > 0;
            left = left.saturating_sub(block.size);
            is_kept
        });
        let since = older.iter().map(|block| self.last_activity(block)).max()?;
        self.describe(site, &older, Disuse::Abandoned, since)
    }

    fn describe(
        &self,
        site: &[Block],
        blocks: &[Block],
        disuse: Disuse,
        since: u64,
    ) -> Option<UnusedMemory> {
        let last_use =
            blocks.iter().filter_map(|block| Some(self.ledger.uses_of(block)?.last_time)).max();
        let last_time = blocks.iter().map(|block| block.born).chain(last_use).max()?;
        let mut serials = Vec::from_iter(blocks.iter().map(|block| block.serial));
        serials.sort_unstable();
        Some(UnusedMemory {
            site: self.model.sites().group(blocks).into_iter().next()?,
            other_bytes: bytes(site) - bytes(blocks),
            device: blocks.first()?.device,
            disuse,
            last_use,
            idle_time: self.ledger.time().saturating_sub(last_time),
            idle_launches: self.launches_since(since),
            keepers: self.model.facts().keepers(blocks, self.ledger.position()),
            serials,
        })
    }
}
