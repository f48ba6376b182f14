//! What a remedy may go by, to say whether it applies and how it is spelled.

use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::{Block, Ledger};
use gpumemtrace_model::facts::program::{ModuleTree, Setup, Weight};
use gpumemtrace_model::facts::{Batch, Precision, Window, Work, is_forward};
use gpumemtrace_model::looks::Keeper;
use gpumemtrace_model::{Failure, Model, Moment, TensorKind};
use gpumemtrace_predict::scenario::{Life, Scenario};
use gpumemtrace_predict::{
    RepeatedLayer, ScenarioOutline, StepReplay, model_being_loaded, tree_of,
};
use gpumemtrace_trace::frameworks::lies_in;
use gpumemtrace_trace::frameworks::torch_training::{ModelLibrary, TrainingLoop};
use gpumemtrace_trace::symbols::{Frame, Role, blame};
use gpumemtrace_trace::total;
use rustc_hash::FxHashMap;
use serde_json::Value;

/// A job at its failure, or else at its peak.
pub(super) struct Situation<'a> {
    pub model: &'a Model,
    pub replay: StepReplay,
    pub outline: ScenarioOutline,
    pub has_failed: bool,
    /// It failed while it made or moved a model's weights.
    pub is_loading: bool,
    pub batch: Option<Batch>,
    pub precision: Option<Precision>,
    pub training_loop: TrainingLoop,
    pub library: ModelLibrary,
    /// One within the model that takes the most, or that is being loaded.
    pub stack: StackId,
    /// That model, if a look saw it.
    pub tree: Option<&'a ModuleTree>,
    pub ledger: Ledger,
    /// The live tensors, by address.
    pub tensors: FxHashMap<u64, Block>,
    /// The tick of the scenario at which the most is in use.
    pub peak_tick: f64,
    frames: Vec<Frame>,
}

impl<'a> Situation<'a> {
    /// `None` if it cannot be replayed.
    pub fn new(model: &'a Model, failure: Option<&Failure>) -> Option<Self> {
        let (facts, replay) = (model.facts(), StepReplay::new(model, failure)?);
        let (window, outline) = (facts.around(replay.position()), replay.outline());
        let loader = failure.map(|it| it.event.stack).filter(|&it| facts.work(it) == Work::Model);
        let stack = loader.or(outline.fullest_pass.map(|it| it.0)).unwrap_or(StackId::NONE);
        let frames = model.symbols().python_stack(stack);
        let files = Vec::from_iter(frames.iter().filter_map(|it| it.file.as_deref()));
        let ledger = model.cursor(Moment::Position(replay.position())).into_state().ledger;
        let tensors = ledger.blocks().filter(|it| it.is_tensor());
        let tensors: FxHashMap<_, _> = tensors.map(|it| (it.address, *it)).collect();
        let tree = match loader {
            Some(_) => model_being_loaded(facts.program(), &tensors),
            None => tree_of(model, stack),
        };
        let library = match ModelLibrary::of(&files) {
            ModelLibrary::Other if loader.is_some() && tree.is_some_and(is_from_transformers) => {
                ModelLibrary::Transformers
            }
            library => library,
        };
        Some(Self {
            model,
            peak_tick: replay.scenario().peak().1,
            replay,
            outline,
            has_failed: failure.is_some(),
            is_loading: loader.is_some(),
            batch: window.batch(),
            precision: window.precision(),
            training_loop: TrainingLoop::of(&files),
            library,
            stack,
            tree,
            ledger,
            tensors,
            frames,
        })
    }

    pub fn scenario(&self) -> &Scenario {
        self.replay.scenario()
    }

    pub fn window(&self) -> Window<'a> {
        self.model.facts().around(self.replay.position())
    }

    pub fn program(&self) -> &'a Setup {
        self.model.facts().program()
    }

    pub fn world_size(&self) -> u32 {
        self.model.process().world_size.unwrap_or(1)
    }

    /// The path and the class of the repeated layer.
    pub fn named_layer(&self) -> Option<(&str, &str)> {
        match &self.outline.layer {
            Some(RepeatedLayer::Named { path, class }) => Some((path, class)),
            _ => None,
        }
    }

    /// Those of its [stack](Self::stack).
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.frames.iter().filter_map(|it| it.file.as_deref())
    }

    pub fn runs_in(&self, part_of_path: &str) -> bool {
        self.files().any(|file| lies_in(file, part_of_path))
    }

    /// Whether a function of the user's with this name is in its [stack](Self::stack).
    pub fn runs_own(&self, function: &str) -> bool {
        let is_it = |it: &Frame| it.role == Role::User && it.function.as_deref() == Some(function);
        self.frames.iter().any(is_it)
    }

    /// How the program reaches the model.
    pub fn model_name(&self) -> String {
        self.tree.map_or("model".into(), |it| self.name_of(it))
    }

    /// The user's line that calls or loads the model.
    pub fn call_line(&self) -> Option<String> {
        let outside = self.frames.iter().rposition(is_forward).map_or(0, |at| at + 1);
        blame(&self.frames[outside..])?.location()
    }

    /// How the program reaches a model. A look that did not go far may have found it in a library's
    /// variable, so that of the look which saw its weights last comes first.
    pub fn name_of(&self, tree: &ModuleTree) -> String {
        let blocks = Vec::from_iter(self.blocks_of(&tree.weights).take(1).copied());
        let keepers = self.model.facts().keepers(&blocks, self.replay.position());
        let keepers = keepers.iter().flat_map(|it| std::iter::once(it).chain(&it.also));
        let is_librarys = |it: &Keeper| {
            it.how
                .first()
                .and_then(|it| it.file.as_deref())
                .is_some_and(|it| it.contains("-packages/"))
        };
        let mut paths = keepers
            .filter(|it| !is_librarys(it))
            .filter_map(|it| it.path.split_once(".parameters()"));
        paths.next().map_or(&*tree.path, |it| it.0).to_owned()
    }

    /// Whether all its weights are. One that a look saw before it moved has addresses that other
    /// tensors now have.
    pub fn is_on_card(&self, tree: &ModuleTree) -> bool {
        let is_weight = |it: &&Block| self.window().kind(it) == TensorKind::Weights;
        self.blocks_of(&tree.weights).filter(is_weight).count() == tree.weights.len()
    }

    /// Whether the model has a module of such a class.
    pub fn has_module(&self, test: impl Fn(&str) -> bool) -> bool {
        self.tree.is_some_and(|tree| tree.modules.iter().any(|it| test(&it.class)))
    }

    pub fn setting(&self, name: &str) -> Option<&'a Value> {
        self.tree?.settings.get(name)
    }

    /// The major and minor number of a package's version.
    pub fn release(&self, package: &str) -> Option<(u32, u32)> {
        let mut numbers = self.program().versions.get(package)?.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    }

    /// Whether the model gives a score for each word.
    pub fn predicts_words(&self) -> bool {
        const HEADS: [&str; 4] = ["CausalLM", "LMHead", "MaskedLM", "ConditionalGeneration"];
        self.has_module(|class| HEADS.iter().any(|head| class.contains(head)))
    }

    /// Whether the package is known to be older than this release.
    pub fn is_older(&self, package: &str, release: (u32, u32)) -> bool {
        self.release(package).is_some_and(|it| it < release)
    }

    /// Whether a backward pass follows the pass that takes the most.
    pub fn is_training(&self) -> bool {
        self.outline.fullest_pass.is_some_and(|it| it.1)
    }

    /// Whether a call keeps its results for a backward pass that does not come.
    pub fn keeps_unused_graph(&self) -> bool {
        let may_build_graph =
            !self.model.facts().has_recorded_passes() || self.window().builds_graph(0);
        self.outline.unconsumed.is_some() && may_build_graph
    }

    /// Whether nothing shows that the program trains anywhere.
    pub fn only_infers(&self) -> bool {
        let learns = |it: &Life| {
            matches!(it.work, Work::Backward | Work::Optimizer)
                && self.scenario().stack_facts(it).was_seen()
        };
        self.program().optimizers.is_empty()
            && self.training_loop == TrainingLoop::Own
            && !self.outline.trains
            && !self.scenario().lives.iter().any(learns)
    }

    /// Whether a pass takes statistics over its batch.
    pub fn has_batch_norm(&self) -> bool {
        if let Some(tree) = self.tree {
            return tree.has_batch_norm();
        }
        self.is_training() && self.scenario().lives.iter().any(|it| self.uses(it, "batch_norm"))
    }

    /// Whether an operator with this in its name made it.
    pub fn uses(&self, life: &Life, operator: &str) -> bool {
        self.scenario().stack_facts(life).operators.iter().any(|it| it.contains(operator))
    }

    /// Whether most of the weights on the card have 16 bits or fewer.
    pub fn has_half_weights(&self) -> bool {
        let looks = self.model.facts().looks();
        let seen = self.tensors.values().filter_map(|it| Some((it.size, looks.tensor(it)?)));
        let weights = seen.filter(|it| it.1.role == Some(TensorKind::Weights));
        let (full, half): (Vec<_>, Vec<_>) = weights.partition(|it| it.1.dtype == "float32");
        let [full, half] = [full, half].map(|some| total(some.iter().map(|it| it.0)));
        half > full || (full == 0 && self.precision == Some(Precision::Reduced))
    }

    /// The blocks of those of these weights that are on the card.
    pub fn blocks_of(&self, weights: &[Weight]) -> impl Iterator<Item = &Block> {
        weights.iter().filter_map(|it| self.tensors.get(&it.address))
    }

    /// The line that made a tensor, if that is the user's own and no library's.
    pub fn users_line(&self, life: &Life) -> Option<String> {
        let frames = self.model.symbols().python_stack(self.scenario().stack_facts(life).stack);
        // PyTorch's own operators can be written in Python.
        let is_operator = |it: &Frame| {
            it.role != Role::User && it.file.as_deref().is_none_or(|it| lies_in(it, "/torch/"))
        };
        frames.iter().find(|it| !is_operator(it)).filter(|it| it.role == Role::User)?.location()
    }

    /// Whether any module of a model may have made a tensor, at any time.
    pub fn has_run(&self, tree: &ModuleTree) -> bool {
        let dictionary = self.model.trace().dictionary();
        let mut stacks =
            dictionary.stack_ids().filter(|&it| dictionary.module_calls(it).next().is_some());
        stacks.any(|it| tree_of(self.model, it).is_none_or(|it| it.path == tree.path))
    }

    /// Whether a model keeps results for a backward pass.
    pub fn builds_graph_in(&self, tree: &ModuleTree) -> bool {
        let mut saved = self.scenario().lives.iter().filter(|it| it.is_saved);
        saved.any(|it| {
            let found = tree_of(self.model, self.scenario().stack_facts(it).stack);
            found.is_some_and(|it| it.path == tree.path)
        })
    }

    /// The outermost module that is a model of Transformers, in words.
    pub fn transformers_model(&self) -> String {
        let is_model = |class: &str| class.ends_with("Model") || class.contains("For");
        let modules = self.model.facts().modules_of(self.stack);
        match modules.iter().position(|it| is_model(&it.path.class)) {
            Some(0) if self.tree.is_some() => format!("`{}`", self.model_name()),
            Some(at) => format!("the {}", modules[at].path.class),
            None => "the Transformers model".into(),
        }
    }
}

fn is_from_transformers(tree: &ModuleTree) -> bool {
    tree.settings.contains_key("model_type")
}
