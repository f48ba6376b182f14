//! A smaller batch, with gradients accumulated to make up for it.

use super::{Ladder, Offer, ladder};
use crate::remedies::{Proposal, Results, Situation};
use gpumemtrace_capture::{PassFlags, PassKind, StackId};
use gpumemtrace_model::facts::Pass;
use gpumemtrace_model::facts::program::ModuleTree;
use gpumemtrace_model::{TensorKind, Work};
use gpumemtrace_predict::scenario::{INSTANT, Life, NEVER, Scenario};
use gpumemtrace_predict::{Alteration, Turn};
use gpumemtrace_trace::frameworks::torch_training::{ModelLibrary, TrainingLoop};
use gpumemtrace_trace::frameworks::transformers::counts_accumulated_labels;
use rustc_hash::FxHashSet;
use serde_json::json;
use std::rc::Rc;

/// Where the batch is not known, it is taken to be at least this.
const LARGEST_DIVISOR: u64 = 8;
const MOST_ACCUMULATED: u64 = 1 << 12;
/// An evaluation's batch is far above the training's from this many times as large.
const FAR_ABOVE: u64 = 4;

struct SmallerBatch {
    /// Of the recorded batch.
    share: f64,
    /// Only the passes that no backward pass follows change.
    is_evaluation: bool,
    /// That of the training, if the evaluation's is far above it.
    training_batch: Option<u64>,
    unbatched: Rc<Unbatched>,
}

/// What is of all the batches together.
struct Unbatched {
    stacks: FxHashSet<StackId>,
    serials: FxHashSet<u64>,
}

pub(super) fn offer(job: &Situation) -> Ladder {
    let is_evaluation = !job.is_training();
    let batch = job.batch.map(|it| it.size);
    let training_batch = training_batch(job).filter(|&it| Some(it * FAR_ABOVE) <= batch);
    let halvings = |from: u64| (1..=from.ilog2()).map(move |times| from >> times);
    let (of, sizes): (u64, Vec<u64>) = match batch {
        _ if !job.outline.has_passes || job.is_loading || is_one_graph(job) => (1, Vec::new()),
        // With guidance, the denoiser's batch is twice the images.
        Some(batch) if is_pipeline(job) && !job.runs_in("/autoencoders/") => {
            (batch / 2, halvings((batch / 2).max(1)).collect())
        }
        Some(batch) if is_evaluation => {
            let is_small = |it: &u64| training_batch.is_none_or(|training| *it < training);
            (batch, training_batch.into_iter().chain(halvings(batch).filter(is_small)).collect())
        }
        // Only a divisor keeps the effective batch.
        Some(batch) => {
            let divisors = (2..=batch.min(MOST_ACCUMULATED)).filter(|&it| batch.is_multiple_of(it));
            (batch, divisors.map(|it| batch / it).collect())
        }
        None => (LARGEST_DIVISOR, halvings(LARGEST_DIVISOR).collect()),
    };
    let shares = sizes.into_iter().map(|size| size as f64 / of as f64);
    let prepared = library_option(job).is_none().then(|| prepared_data(job.scenario()));
    let whole = prepared.into_iter().flatten().chain(job.after_the_loop());
    let unbatched = Rc::new(Unbatched {
        stacks: if is_evaluation { job.gathering_stacks() } else { FxHashSet::default() },
        serials: whole.map(|it| it.serial).collect(),
    });
    let form =
        |share| SmallerBatch { share, is_evaluation, training_batch, unbatched: unbatched.clone() };
    ladder(shares.map(form))
}

fn is_pipeline(job: &Situation) -> bool {
    job.runs_in("/diffusers/pipelines/")
}

/// Batches of graphs differ in their sizes, or come with a vector that gives each node's graph.
fn is_one_graph(job: &Situation) -> bool {
    if job.library != ModelLibrary::Geometric {
        return false;
    }
    let Some(call) = job.window().main_call() else { return true };
    let nodes = call.inputs.first().and_then(|it| it.shape.first());
    let has_vector = call.inputs.iter().skip(1).any(|it| nodes.is_some_and(|&n| it.shape == [n]));
    let differs = |it: &Pass| it.subject == call.subject && it.inputs != call.inputs;
    !has_vector && !job.model.facts().passes().iter().any(differs)
}

/// That of the last training before an evaluation.
fn training_batch(job: &Situation) -> Option<u64> {
    let facts = job.model.facts();
    job.window().main_call().filter(|it| !it.used_grad && facts.has_recorded_passes())?;
    let is_training = |it: &&Pass| {
        (it.kind, it.used_grad, it.flags.contains(PassFlags::TRAINING))
            == (PassKind::Forward, true, true)
            && it.positions.end < job.replay.position()
    };
    // An epoch's last batch can be a remainder.
    let last = facts.passes().iter().rev().filter(is_training).take(2);
    last.filter_map(|it| Some(facts.around(it.positions.end).batch()?.size)).max()
}

/// Whether the loss is that of sentence-transformers which takes the batch's other examples for negatives.
fn has_in_batch_negatives(job: &Situation) -> bool {
    job.runs_in("/losses/multiple_negatives_ranking.py")
}

impl Offer for SmallerBatch {
    fn propose(&self, job: &Situation) -> Proposal {
        let (share, times) = (self.share, (1.0 / self.share).round() as u64);
        let counts_images = !is_pipeline(job) || job.runs_in("/autoencoders/");
        let recorded = job.batch.map(|it| it.size).filter(|_| counts_images);
        let batch = recorded.map(|batch| (batch as f64 * share).round() as u64);
        let option =
            library_option(job).unwrap_or(match self.is_evaluation && !job.only_infers() {
                true => "the evaluation's batch size",
                false => "the batch size",
            });
        let (title, mut instruction) = match batch.zip(recorded) {
            Some((batch, recorded)) if self.is_evaluation => (
                format!("batch of {batch} in place of {recorded}"),
                format!("Lower {option} from {recorded} to {batch}"),
            ),
            Some((batch, recorded)) => (
                format!("batch of {batch}, accumulated {}", self::times(times)),
                format!("Lower {option} from {recorded} to {batch}"),
            ),
            None => {
                (format!("{} the batch", fraction(times)), format!("Divide {option} by {times}"))
            }
        };
        let mut results = Results::Rounding;
        if has_in_batch_negatives(job) && !self.is_evaluation {
            let size = batch.map_or(format!("batch_size // {times}"), |it| it.to_string());
            instruction = format!(
                "Keep the batch, whose other examples are the negatives, and use \
                 CachedMultipleNegativesRankingLoss(model, mini_batch_size={size})"
            );
        } else if !self.is_evaluation {
            instruction += &accumulation(job, times);
        } else if let Some(line) =
            job.call_line().filter(|_| job.training_loop == TrainingLoop::Own)
        {
            instruction += &format!(" at {line}");
            if !option.contains("_size") {
                instruction += &format!(", in {} as many calls", self::times(times));
            }
        }
        if decodes_frames(job) {
            instruction += ". Frames of different chunks then do not see each other";
            results = Results::Changed;
        }
        // A training step's batch goes through all its models.
        let mut models = job.program().models.iter().filter(|_| !self.is_evaluation);
        if job.has_batch_norm() || models.any(ModuleTree::has_batch_norm) {
            instruction += ". BatchNorm then takes its statistics from the smaller batch";
            results = Results::Changed;
        }
        let waste = self.training_batch.zip(recorded).map(|(training, evaluation)| {
            format!("The evaluation's batch is {evaluation}, and the training's only {training}.")
        });
        Proposal {
            details: json!({ "share": share, "batch": batch, "accumulates": !self.is_evaluation }),
            waste,
            ..Proposal::new("smaller_batch", results, title, instruction + ".")
        }
    }
}

/// What sets the batch, where a library makes the batches.
fn library_option(job: &Situation) -> Option<&'static str> {
    let is_evaluation = !job.is_training();
    Some(match (job.training_loop, job.library) {
        (TrainingLoop::Trainer { .. }, _) if !is_evaluation => "per_device_train_batch_size",
        (TrainingLoop::Trainer { .. }, _) if !generates(job) => "per_device_eval_batch_size",
        _ if job.runs_in("/transformers/pipelines/") => "the pipeline's batch_size",
        _ if generates(job) => "the prompts in each call of generate()",
        _ if decodes_frames(job) => "the pipeline's decode_chunk_size",
        _ if is_pipeline(job) => "the images in each call of the pipeline",
        (TrainingLoop::Lightning, _) => "the DataLoader's batch_size",
        _ if is_evaluation && job.runs_in("/sentence_transformers/cross_encoder/") => {
            "the batch_size of predict()"
        }
        (_, ModelLibrary::SentenceTransformers) if is_evaluation => "the batch_size of encode()",
        _ => return None,
    })
}

/// The data that the program has ready when it calls the model. It may well cut the smaller batches
/// from that, so a "yes" must not count on its shrinking. After a pass with no backward pass, data
/// cannot be told from that pass's results.
fn prepared_data(scenario: &Scenario) -> impl Iterator<Item = &Life> {
    let ends = scenario.passes.iter().map(|it| Some(it.backward?.1));
    let gaps = std::iter::once(Some(0.0)).chain(ends).zip(&scenario.passes);
    let begun = gaps.filter(|(_, pass)| pass.start <= scenario.failure.unwrap_or(NEVER));
    let made = begun.filter_map(|(since, pass)| Some(scenario.born_between(since?, pass.start)));
    made.flat_map(|it| &scenario.lives[it]).filter(|it| it.work == Work::Other)
}

fn decodes_frames(job: &Situation) -> bool {
    is_pipeline(job) && job.runs_in("/autoencoder_kl_temporal_decoder.py")
}

fn generates(job: &Situation) -> bool {
    job.runs_in("/transformers/generation/") && !job.runs_in("/trainer_seq2seq.py")
}

/// What makes the plain Trainer divide a loss that it would take to be divided already.
fn trainer_division(job: &Situation) -> &'static str {
    let called = job.model.facts().modules_of(job.stack).iter().map(|it| &*it.path.class);
    let seen = job.tree.into_iter().flat_map(|it| &it.modules).map(|it| &*it.class);
    let is_plain = job.training_loop == TrainingLoop::Trainer { arguments: "TrainingArguments" };
    if !is_plain || job.is_older("transformers", (4, 46)) {
        ""
    } else if job.runs_own("compute_loss") {
        ". Unless your compute_loss uses num_items_in_batch, set \
         trainer.model_accepts_loss_kwargs = False, or the gradients are multiplied too"
    } else if counts_accumulated_labels(&Vec::from_iter(called.chain(seen))) {
        ""
    } else {
        ". Set trainer.model_accepts_loss_kwargs = False, or the gradients are multiplied too"
    }
}

/// How to keep the effective batch, and the size of the gradients.
fn accumulation(job: &Situation, times: u64) -> String {
    match job.training_loop {
        TrainingLoop::Trainer { .. } => {
            format!(
                ", and multiply gradient_accumulation_steps by {times}{}",
                trainer_division(job)
            )
        }
        TrainingLoop::Lightning => {
            format!(", and multiply the Trainer's accumulate_grad_batches by {times}")
        }
        TrainingLoop::Own => format!(
            ", run {times} times as many batches for each optimizer.step() and zero_grad(), and \
             divide each mean loss by {times} before backward()"
        ),
    }
}

impl Alteration for SmallerBatch {
    fn turn(&self) -> Turn {
        Turn::Batch
    }

    fn apply(&self, scenario: &mut Scenario) {
        let trained = scenario.passes.iter().filter_map(|it| Some(it.start..=it.backward?.1));
        let trained = Vec::from_iter(trained.filter(|_| self.is_evaluation));
        scenario.scale_where(self.share, |life, stack| {
            life.scales
                && !self.unbatched.stacks.contains(&stack.plain)
                && !self.unbatched.serials.contains(&life.serial)
                && !trained.iter().any(|ticks| ticks.contains(&life.born))
        });
        if !self.is_evaluation {
            accumulate(scenario);
        }
    }
}

/// Every pass takes this share of its batch, and the gradients add up.
pub(super) fn shrink(scenario: &mut Scenario, share: f64) {
    scenario.lives.iter_mut().filter(|it| it.scales).for_each(|it| it.scale(share));
    accumulate(scenario);
}

fn times(count: u64) -> String {
    if count == 2 { "twice".into() } else { format!("{count} times") }
}

fn fraction(divisor: u64) -> String {
    match divisor {
        2 => "half".into(),
        4 => "a quarter of".into(),
        _ => format!("1/{divisor} of"),
    }
}

/// With accumulation the gradients are there during the forward pass too, and each new one is added to them.
fn accumulate(scenario: &mut Scenario) {
    let mut added = Vec::new();
    let mut freed: Vec<f64> = scenario.having(TensorKind::Gradients).map(|it| it.died).collect();
    freed.sort_by(f64::total_cmp);
    for pass in scenario.passes.clone() {
        let Some((first, last)) = pass.backward else { continue };
        let earlier = freed[..freed.partition_point(|&tick| tick < first)].last();
        let since = earlier.map_or(pass.start, |&tick| pass.start.max(tick + INSTANT));
        let lives = scenario.born_between(first, last + INSTANT);
        for life in scenario.lives[lives].iter().filter(|it| it.kind == TensorKind::Gradients) {
            added.push((life.born, life.twin(since, life.died)));
        }
    }
    for life in scenario.lives.iter_mut().filter(|it| it.kind == TensorKind::Gradients) {
        if added.binary_search_by(|it| it.0.total_cmp(&life.born)).is_ok() {
            (life.died, life.kind) = (life.born + 1.5, TensorKind::Temporaries);
        }
    }
    scenario.add(added.into_iter().map(|it| it.1));
}
