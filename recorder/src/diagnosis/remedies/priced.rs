//! The remedies that a replay can price: which apply, how far to take each, and in what order.

use super::{Fix, Pricing, Remedy, Replayed};
use crate::model::looks::TensorRole;
use crate::model::{Category, Failure, Model, Purpose};
use crate::simulate::{Alteration, Price, Prognosis, Sight};
use gpumemtrace_capture::ledger::Block;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::sync::Arc;

/// A remedy that does not make the job fit is worth naming if it saves one part in this many.
const WORTHWHILE_DIVISOR: u64 = 40;
/// Where the batch is not known, it is taken to be at least this.
const LARGEST_DIVISOR: u64 = 8;
const RANKS: [u32; 3] = [2, 4, 8];
/// The tensors that are asked for their shapes.
const MOST_SAMPLED: usize = 4096;

/// A change, and how to say it.
#[derive(Clone)]
pub(super) struct Candidate {
    pub fix: Fix,
    pub alteration: Alteration,
}

impl Candidate {
    /// `fix` makes the program let go of these blocks.
    pub fn release<'a>(fix: Fix, blocks: impl Iterator<Item = &'a Block>) -> Self {
        let mut serials = Vec::from_iter(blocks.map(|block| block.serial));
        serials.sort_unstable();
        Self { fix, alteration: Alteration::Release(serials.into()) }
    }
}

impl From<Alteration> for Candidate {
    fn from(alteration: Alteration) -> Self {
        Self { fix: Fix::Alter(alteration.clone()), alteration }
    }
}

pub(super) struct Pricer<'a> {
    model: &'a Model,
    prognosis: Prognosis,
    pricing: Arc<Pricing>,
}

impl<'a> Pricer<'a> {
    /// `blocks` are those in use at the failure, or else at the peak.
    pub fn new(model: &'a Model, failure: Option<&Failure>, blocks: &[&Block]) -> Option<Self> {
        let prognosis = Prognosis::new(model, failure)?;
        let (batch, has_half_weights) = seen_by_looks(model, blocks);
        let mut prospects = prognosis.prospects();
        prospects.is_mixed_or_half |= has_half_weights == Some(true);
        let pricing = Arc::new(Pricing {
            sight: prognosis.sight(),
            need_bytes: prognosis.need_bytes(),
            need_with_state_bytes: prognosis.need_with_state_bytes(),
            room_bytes: prognosis.room_bytes(),
            unchanged: prognosis.projection(),
            batch,
            has_failed: failure.is_some(),
            knows_precision: has_half_weights.is_some(),
            prospects,
        });
        Some(Self { model, prognosis, pricing })
    }

    pub fn sight(&self) -> Sight {
        self.pricing.sight
    }

    pub fn remedy(&self, parts: &[Candidate]) -> Remedy {
        let price = self.prognosis.price(&alterations(parts));
        let fix = match parts {
            [one] => one.fix.clone(),
            _ => Fix::Together(parts.iter().map(|it| it.fix.clone()).collect()),
        };
        let (saves_bytes, fits) = (Some(price.saves_bytes), price.fits);
        Remedy {
            fix,
            saves_bytes,
            fits,
            replayed: Some(Replayed { price, pricing: self.pricing.clone() }),
        }
    }

    /// Each change that applies, the least invasive first, with its stronger forms after it.
    fn ladders(&self) -> Vec<Vec<Alteration>> {
        let (it, world) = (&self.pricing.prospects, self.model.process().world_size.unwrap_or(1));
        let only_if = |applies: bool, alteration| Vec::from_iter(applies.then_some(alteration));
        let shares: Vec<f64> = match self.pricing.batch {
            _ if !it.has_passes => Vec::new(),
            Some(batch) if self.pricing.has_failed => {
                (1..batch).rev().map(|it| it as f64 / batch as f64).collect()
            }
            Some(1) => Vec::new(),
            Some(batch) => vec![(batch / 2) as f64 / batch as f64],
            None => {
                (1..=LARGEST_DIVISOR.ilog2()).map(|halvings| 0.5f64.powi(halvings as i32)).collect()
            }
        };
        let ranks = if world > 1 { vec![world] } else { RANKS.to_vec() };
        let shards = ranks.into_iter().filter(|_| it.trains && !it.is_sharded);
        let can_expand =
            self.pricing.has_failed && self.prognosis.could_expand_segments(self.model);
        let cards = if world > 1 { 1 } else { 1 + idle_cards(self.model) };
        vec![
            only_if(it.unconsumed.is_some(), Alteration::NoGrad),
            only_if(can_expand && it.has_passes, Alteration::ExpandableSegments),
            only_if(it.trains, Alteration::FusedOptimizer),
            only_if(it.has_passes, Alteration::ChunkedLoss),
            only_if(it.trains && it.layer.is_some(), Alteration::Checkpointing),
            shares.into_iter().map(|share| Alteration::SmallerBatch { share }).collect(),
            Vec::from_iter(
                it.calls_per_backward.map(|calls| Alteration::BackwardEachCall { calls }),
            ),
            only_if(it.has_passes && !it.is_mixed_or_half, Alteration::MixedPrecision),
            only_if(it.has_two_moments, Alteration::LeanOptimizer),
            only_if(cards > 1, Alteration::Spread { cards }),
            shards.map(|ranks| Alteration::Shard { ranks }).collect(),
        ]
    }

    /// The mildest form of a change that fits beside `given`; or else that may; or else the strongest.
    fn mildest(&self, given: &[Candidate], ladder: &[Alteration]) -> Option<(Candidate, Remedy)> {
        let with =
            |alteration: &Alteration| self.remedy(&[given, &[alteration.clone().into()]].concat());
        let first = |is_enough: &dyn Fn(&Alteration) -> bool| {
            ladder.get(ladder.partition_point(|alteration| !is_enough(alteration)))
        };
        // Against a lower bound, a batch that is only a little smaller would just fail a little later.
        let is_timid =
            |it: &Alteration| matches!(it, Alteration::SmallerBatch { share } if *share > 0.5);
        let chosen = match ladder {
            [_, _, ..] if self.pricing.has_failed => {
                first(&|it| standing(&with(it)) == Standing::Fits)
                    .or_else(|| first(&|it| !is_timid(it) && with(it).fits != Some(false)))
                    .or(ladder.last())
            }
            _ => ladder.first(),
        }?;
        Some((chosen.clone().into(), with(chosen)))
    }

    /// The best first. `releases` are of what the program keeps and does not need.
    pub fn ranked(&self, releases: &[Candidate]) -> Vec<Remedy> {
        let ladders = self.ladders();
        let mut remedies: Vec<Remedy> =
            releases.iter().map(|it| self.remedy(std::slice::from_ref(it))).collect();
        remedies.extend(ladders.iter().filter_map(|ladder| Some(self.mildest(&[], ladder)?.1)));
        let least = self.pricing.need_bytes / WORTHWHILE_DIVISOR;
        remedies.retain(|it| {
            it.saves_bytes > Some(least) || (self.pricing.has_failed && it.fits == Some(true))
        });
        let suffices = |it: &Remedy| standing(it) == Standing::Fits && !needs_more_cards(&it.fix);
        if self.pricing.has_failed && !remedies.iter().any(suffices) {
            let at =
                remedies.iter().position(|it| needs_more_cards(&it.fix)).unwrap_or(remedies.len());
            remedies.splice(at..at, self.combination(releases, &ladders));
        }
        remedies.sort_by_key(|remedy| {
            let standing = standing(remedy);
            let is_doubtful = standing > Standing::Tight;
            (
                standing,
                is_doubtful.then(|| (needs_more_cards(&remedy.fix), Reverse(remedy.saves_bytes))),
            )
        });
        remedies
    }

    /// Changes that are enough together. One can matter only once another has moved the peak, so
    /// all are made, and then each is taken back if it can be, the most invasive first.
    fn combination(&self, releases: &[Candidate], ladders: &[Vec<Alteration>]) -> Option<Remedy> {
        let is_used = |it: &&Alteration| match it {
            Alteration::NoGrad => self.pricing.prospects.is_surely_unconsumed,
            it => !needs_more_cards(&Fix::Alter((*it).clone())),
        };
        let strongest = ladders.iter().filter_map(|ladder| ladder.last().filter(is_used));
        let mut parts: Vec<Candidate> =
            releases.iter().cloned().chain(strongest.cloned().map(Into::into)).collect();
        let goal = Some(standing(&self.remedy(&parts))).filter(|&it| it <= Standing::Tight)?;
        for index in (0..parts.len()).rev() {
            let part = parts.remove(index);
            if standing(&self.remedy(&parts)) > goal {
                let ladder = ladders.iter().find(|ladder| ladder.last() == Some(&part.alteration));
                let milder = ladder.and_then(|ladder| self.mildest(&parts, ladder));
                parts.insert(
                    index,
                    milder.filter(|it| standing(&it.1) <= goal).map_or(part, |it| it.0),
                );
            }
        }
        (parts.len() > 1).then(|| self.remedy(&parts))
    }
}

fn alterations(parts: &[Candidate]) -> Vec<Alteration> {
    parts.iter().map(|it| it.alteration.clone()).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Fits,
    Tight,
    Unknown,
    /// It holds only if the program is of a kind that the trace does not show.
    Conditional,
    TooLittle,
}

fn standing(remedy: &Remedy) -> Standing {
    let Some(Replayed { price: Price { is_tight, .. }, pricing }) = &remedy.replayed else {
        return Standing::Unknown;
    };
    match (&remedy.fix, remedy.fits) {
        (_, Some(false)) => Standing::TooLittle,
        (Fix::Alter(Alteration::NoGrad), _) if !pricing.prospects.is_surely_unconsumed => {
            Standing::Conditional
        }
        (_, None) => Standing::Unknown,
        _ if *is_tight => Standing::Tight,
        _ => Standing::Fits,
    }
}

fn needs_more_cards(fix: &Fix) -> bool {
    matches!(fix, Fix::Alter(Alteration::Shard { .. } | Alteration::Spread { .. }))
}

/// The other cards that the process has opened, and hardly uses.
fn idle_cards(model: &Model) -> u32 {
    let (main, devices) = (model.main_device(), &model.trace().dictionary().devices);
    let is_idle = |device: &&u8| model.most_held(**device) < model.most_held(main) / 4;
    devices.keys().filter(is_idle).count() as u32
}

/// The batch, and whether the weights are in half precision, where a look at the tensors tells.
///
/// The batch is the first dimension of most activations, or else that of the inputs if enough
/// activations share it: it is not first in every model.
fn seen_by_looks(model: &Model, blocks: &[&Block]) -> (Option<u64>, Option<bool>) {
    let (mut leading, mut activations) = (FxHashMap::<u64, u64>::default(), 0);
    let (mut of_inputs, mut of_results) = (FxHashSet::<u64>::default(), Vec::new());
    let (mut half, mut full) = (0u64, 0u64);
    let sampled = blocks.iter().step_by(blocks.len().div_ceil(MOST_SAMPLED).max(1));
    for (block, fact) in sampled.filter_map(|block| Some((block, model.looks().tensor(block)?))) {
        match (fact.role, fact.shape) {
            (Some(TensorRole::Parameter), _) => {
                let sum = if fact.dtype == "float32" { &mut full } else { &mut half };
                *sum = sum.saturating_add(block.size);
            }
            (None | Some(TensorRole::SavedForBackward), &[first, _, ref rest @ ..]) => {
                if model.sites().purpose(block.stack) == Purpose::Forward {
                    of_results.push(first);
                    if !rest.is_empty() {
                        *leading.entry(first).or_default() += 1;
                        activations += 1;
                    }
                } else if model.category_of_stack(block.stack, true) == Category::Inputs {
                    of_inputs.insert(first);
                }
            }
            _ => {}
        }
    }
    let batch = leading.into_iter().find(|&(_, count)| count * 3 > activations * 2 && count > 1);
    let is_shared =
        |first: &u64| of_results.iter().filter(|&it| it == first).count() * 3 >= of_results.len();
    let by_inputs = || of_inputs.iter().copied().find(|it| of_inputs.len() == 1 && is_shared(it));
    (
        batch.map(|it| it.0).or_else(by_inputs).filter(|&it| (1..=1 << 16).contains(&it)),
        (half > 0 || full > 0).then_some(half > full),
    )
}
