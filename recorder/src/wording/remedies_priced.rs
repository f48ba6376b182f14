//! A remedy with its price: its row of a table, its instruction, and what the price rests on.

use crate::diagnosis::{Fix, IdleHolder, Pricing, Remedy};
use crate::frameworks::torch_settings::with_expandable_segments;
use crate::frameworks::torch_training::{LoopOptions, loop_options};
use crate::model::Model;
use crate::simulate::{Alteration, RepeatedLayer, Sight};
use gpumemtrace_capture::{Bytes, StackId};

impl Sight {
    /// What a replay has of the step that matters, as a sentence.
    pub fn sentence(self) -> String {
        const SPILL: &str = "`gpumemtrace run --spill 32G` lets it go on, and shows the rest.";
        match self {
            Self::Whole => "A replay of the recorded steps around the peak.".into(),
            Self::LikeEarlierStep => {
                "A replay in which the failed step ends as an earlier one did, at its own sizes."
                    .into()
            }
            Self::FirstStep { layers: Some((seen, all)) } if seen < all => format!(
                "A lower bound: the run died in its first step of this kind, after {seen} of {all} layers, and the replay adds the others. {SPILL}"
            ),
            Self::FirstStep { .. } => {
                format!("A lower bound: the run died in its first step of this kind. {SPILL}")
            }
            Self::UpToRequest => {
                format!("A lower bound: the replay ends with the refused request. {SPILL}")
            }
        }
    }
}

impl Pricing {
    /// `It needs 91.4 GiB, and has room for 79.2 GiB`.
    pub fn need(&self) -> String {
        let least = if self.sight.is_lower_bound() { "at least " } else { "" };
        let room = self.room_bytes.map(|room| format!(", and has room for {}", Bytes(room)));
        let needs_holes = self.has_failed && Some(self.need_bytes) <= self.room_bytes;
        let more = match self.need_with_state_bytes {
            Some(bytes) if bytes / 5 > self.need_bytes / 4 => {
                format!(" (about {} with every gradient and Adam's state)", Bytes(bytes))
            }
            _ if needs_holes => " plus the holes between its blocks".into(),
            _ => String::new(),
        };
        format!("It needs {least}{}{more}{}", Bytes(self.need_bytes), room.unwrap_or_default())
    }

    /// The batch that a share of the recorded one is.
    pub fn batch_at(&self, share: f64) -> Option<u64> {
        self.batch.map(|batch| (batch as f64 * share).round() as u64)
    }

    /// Whether a backward pass follows the pass in which the most is in use.
    pub fn accumulates(&self) -> bool {
        self.prospects.fullest_pass.is_some_and(|(_, trains)| trains)
    }

    pub fn layer(&self) -> Option<&RepeatedLayer> {
        self.prospects.layer.as_ref()
    }

    fn layers(&self) -> String {
        match self.layer() {
            Some(RepeatedLayer::Named { path, class }) if path == class => format!("each {class}"),
            Some(RepeatedLayer::Named { path, .. }) => path.clone(),
            Some(RepeatedLayer::CalledAt(place)) => format!("the layers at {place}"),
            None => "each layer".into(),
        }
    }

    fn options(&self, model: &Model) -> &'static LoopOptions {
        let stack = self.prospects.fullest_pass.map_or(StackId::NONE, |it| it.0);
        let frames = model.symbols().python_stack(stack);
        let calls = frames.iter().filter_map(|it| it.function.as_deref().zip(it.file.as_deref()));
        loop_options(&calls.collect::<Vec<_>>())
    }

    /// The line that calls the model for a pass whose results no backward pass frees.
    fn unconsumed_line(&self, model: &Model) -> String {
        let frames =
            model.symbols().python_stack(self.prospects.unconsumed.unwrap_or(StackId::NONE));
        let outside =
            frames.iter().rposition(crate::model::purpose::is_forward).map_or(0, |at| at + 1);
        let line = crate::symbols::blame(&frames[outside..]).or(frames.last());
        line.and_then(|it| it.location()).unwrap_or_else(|| "the model".into())
    }
}

impl Fix {
    /// Its kind, as JSON names it.
    pub fn action(&self) -> &'static str {
        match self {
            Self::Together(_) => "combination",
            Self::Alter(Alteration::Release(_))
            | Self::StopLeak(_)
            | Self::ReleaseStale(_)
            | Self::ReleaseLeftover(_) => "release",
            Self::Alter(Alteration::NoGrad) => "no_grad",
            Self::Alter(Alteration::FusedOptimizer | Alteration::LeanOptimizer) => "optimizer",
            Self::Alter(Alteration::ChunkedLoss) => "chunked_loss",
            Self::Alter(Alteration::Checkpointing) => "checkpointing",
            Self::Alter(Alteration::SmallerBatch { .. })
            | Self::ShrinkPass(_)
            | Self::ShortenGeneration(_) => "smaller_batch",
            Self::Alter(Alteration::BackwardEachCall { .. }) => "earlier_backward",
            Self::Alter(Alteration::MixedPrecision) => "mixed_precision",
            Self::Alter(Alteration::Spread { .. }) => "spread",
            Self::Alter(Alteration::Shard { .. }) | Self::ShrinkState => "shard",
            Self::Alter(Alteration::ExpandableSegments)
            | Self::ReplayedSettings(_)
            | Self::ExpandableSegments
            | Self::UnpinIdle(_)
            | Self::ShrinkOpaquePool(_)
            | Self::RaiseCap { .. }
            | Self::ReleaseIdle(IdleHolder::OurPool) => "allocator",
            Self::ReleaseIdle(_)
            | Self::TrimGraphMemory
            | Self::ChangeNeighbour(_, crate::diagnosis::NeighbourFault::IdleCache) => {
                "empty_cache"
            }
            Self::ChangeNeighbour(..) | Self::FindOtherProcesses => "other_process",
            Self::NoSettingFits
            | Self::Simulate
            | Self::Investigate(_)
            | Self::LookAtDriverMemory(_) => "investigate",
            _ => "change_code",
        }
    }

    /// The fixes that it is made of: itself, unless it is a combination.
    pub fn parts(&self) -> &[Self] {
        if let Self::Together(parts) = self { parts } else { std::slice::from_ref(self) }
    }
}

fn fraction(share: f64) -> String {
    match (1.0 / share).round() as u64 {
        2 => "half".into(),
        4 => "a quarter of".into(),
        divisor => format!("1/{divisor} of"),
    }
}

impl Remedy {
    pub fn pricing(&self) -> Option<&Pricing> {
        self.replayed.as_ref().map(|it| &*it.pricing)
    }

    /// What to do, in a sentence or two.
    pub fn text(&self, model: &Model) -> String {
        self.instruction(&self.fix, model)
    }

    /// Its text, and for a change to the job its price.
    pub fn advice(&self, model: &Model) -> String {
        let (text, saves) = (self.text(model), Bytes(self.saves_bytes.unwrap_or(0)));
        match (&self.fix, self.fits) {
            (Fix::Alter(Alteration::ExpandableSegments), _) => text,
            (Fix::Alter(_) | Fix::Together(_), Some(true)) => {
                format!("{text} That saves {saves}, and the job then fits.")
            }
            (Fix::Alter(_) | Fix::Together(_), Some(false)) => {
                format!("{text} That saves {saves}, which is not enough.")
            }
            (Fix::Alter(_) | Fix::Together(_), None) => {
                format!("{text} That saves {saves}, which may be enough.")
            }
            _ => text,
        }
    }

    /// `yes`, `barely`, `no` or `maybe`.
    pub fn verdict(&self) -> &'static str {
        match self.fits {
            Some(true) if self.replayed.as_ref().is_some_and(|it| it.price.is_tight) => "barely",
            Some(true) => "yes",
            Some(false) => "no",
            None => "maybe",
        }
    }

    /// What its figures rest on.
    pub fn basis(&self) -> String {
        match (self.pricing(), &self.fix) {
            (Some(pricing), _) => pricing.sight.sentence(),
            (None, Fix::ReplayedSettings(_)) => {
                "A replay that ends with the refused request.".into()
            }
            _ if self.saves_bytes.is_some() => "What was held at the failure.".into(),
            _ => "Not priced: it follows from the cause.".into(),
        }
    }

    /// A few words for a row of a table. `None` if it has no price.
    pub fn title(&self, model: &Model) -> Option<String> {
        let pricing = self.pricing()?;
        let title = |fix: &Fix| match fix {
            Fix::Alter(Alteration::NoGrad) if pricing.prospects.is_surely_unconsumed => {
                format!("no_grad at {}", pricing.unconsumed_line(model))
            }
            Fix::Alter(Alteration::NoGrad) => "no_grad, if this is not training".into(),
            Fix::ReleaseStale(stale) => match stale.first().and_then(|it| it.keepers.first()) {
                Some(keeper) if stale.len() == 1 => format!("release `{}`", keeper.variable()),
                _ => "release the stale memory".into(),
            },
            Fix::ReleaseLeftover(keeper) => format!("release `{}`, if unused", keeper.variable()),
            Fix::Alter(Alteration::ExpandableSegments) => "expandable segments".into(),
            Fix::Alter(Alteration::FusedOptimizer) => "a fused optimizer".into(),
            Fix::Alter(Alteration::ChunkedLoss) => "compute the loss in chunks".into(),
            Fix::Alter(Alteration::Checkpointing) => format!("checkpoint {}", pricing.layers()),
            &Fix::Alter(Alteration::SmallerBatch { share }) => {
                match pricing.batch_at(share).zip(pricing.batch) {
                    Some((batch, recorded)) => format!("batch of {batch} in place of {recorded}"),
                    None => format!("{} the batch", fraction(share)),
                }
            }
            Fix::Alter(Alteration::BackwardEachCall { .. }) => "backward() after each call".into(),
            Fix::Alter(Alteration::MixedPrecision) => "mixed precision".into(),
            Fix::Alter(Alteration::LeanOptimizer) => "Adafactor".into(),
            Fix::Alter(Alteration::Spread { cards }) => {
                format!("spread the layers over {cards} GPUs")
            }
            Fix::Alter(Alteration::Shard { ranks }) => format!("shard over {ranks} GPUs"),
            Fix::StopLeak(leak) => format!("stop the leak at {}", leak.site.origin.brief()),
            _ => "release what is not used".into(),
        };
        Some(self.fix.parts().iter().map(title).collect::<Vec<_>>().join(" + "))
    }

    pub(super) fn altering(&self, alteration: &Alteration, model: &Model) -> String {
        let Some(pricing) = self.pricing() else { return String::new() };
        let options = pricing.options(model);
        match *alteration {
            Alteration::Release(_) => "Release what is not used.".into(),
            Alteration::NoGrad if pricing.prospects.is_surely_unconsumed => format!(
                "Run {} under torch.no_grad(): it keeps activations for a backward pass, and none has followed it.",
                pricing.unconsumed_line(model)
            ),
            Alteration::NoGrad => format!(
                "If no backward pass follows {}, run it under torch.no_grad().",
                pricing.unconsumed_line(model)
            ),
            Alteration::ExpandableSegments => {
                format!(
                    "In a replay of this run, the step fits with {}.",
                    with_expandable_segments(model.process())
                )
            }
            Alteration::FusedOptimizer => {
                format!("Spare the optimizer its temporaries: {}.", options.fused_optimizer)
            }
            Alteration::ChunkedLoss => {
                format!("Compute the loss in chunks: {}.", options.chunked_loss)
            }
            Alteration::Checkpointing => {
                let class = match pricing.layer() {
                    Some(RepeatedLayer::Named { path, class }) if path != class => {
                        format!(" ({class})")
                    }
                    _ => String::new(),
                };
                format!("Checkpoint {}{class}: {}.", pricing.layers(), options.checkpointing)
            }
            Alteration::SmallerBatch { share } => {
                let lower = match pricing.batch_at(share).zip(pricing.batch) {
                    Some((batch, recorded)) => {
                        format!("Lower {} from {recorded} to {batch}", options.batch)
                    }
                    None => format!("Divide {} by {}", options.batch, (1.0 / share).round()),
                };
                let times = (1.0 / share - 1e-9).ceil();
                let accumulate = format!(", and multiply {} by {times}", options.accumulation);
                format!("{lower}{}.", if pricing.accumulates() { &accumulate } else { "" })
            }
            Alteration::BackwardEachCall { calls } => format!(
                "One backward pass waits for {calls} calls of the same layers. Call backward() after each, since gradients add up; if each feeds the next, cut the sequence into pieces and detach the state between them."
            ),
            Alteration::MixedPrecision => {
                let lead =
                    if pricing.knows_precision { "Use" } else { "If the model is in float32, use" };
                format!("{lead} mixed precision: {}.", options.mixed_precision)
            }
            Alteration::LeanOptimizer => format!(
                "Take an optimizer with next to no state, and tune its learning rate anew: {}.",
                options.lean_optimizer
            ),
            Alteration::Spread { cards } => {
                format!(
                    "Spread the model over the {cards} GPUs that this process has: {}.",
                    options.spread
                )
            }
            Alteration::Shard { ranks } => format!(
                "Shard the weights, gradients and optimizer state over {ranks} GPUs: {}.",
                options.shard
            ),
        }
    }
}
