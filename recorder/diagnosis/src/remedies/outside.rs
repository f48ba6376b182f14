//! What a program makes between and after the calls of its model, which no batch size may change.

use super::Situation;
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_model::looks::Keeper;
use gpumemtrace_model::{TensorKind, Work};
use gpumemtrace_predict::scenario::{Life, ReplayedPass};
use gpumemtrace_trace::frameworks::lies_in;
use gpumemtrace_trace::symbols::blame;
use rustc_hash::{FxHashMap, FxHashSet};

/// One stack's tensors are being gathered if those of this many passes are there at once.
const FEWEST_GATHERED: usize = 3;
const GENERATE: &str = "/transformers/generation/";
/// The file that reads a checkpoint, and how to make it read onto the host.
pub(super) const READERS: [(&str, &str); 2] = [
    ("torch/serialization.py", "map_location=\"cpu\" to torch.load"),
    ("safetensors/torch.py", "device=\"cpu\" to load_file"),
];

impl Situation<'_> {
    /// The tensors of the program's own that are live at the peak.
    pub fn at_peak(&self) -> impl Iterator<Item = &Life> {
        let (scenario, tick) = (self.scenario(), self.peak_tick);
        scenario.lives.iter().filter(move |it| it.is_live_at(tick) && scenario.is_own_tensor(it))
    }

    /// The stacks of which each pass leaves a tensor behind. A smaller batch only leaves more of them.
    pub fn gathering_stacks(&self) -> FxHashSet<StackId> {
        let scenario = self.scenario();
        let mut passes: FxHashMap<StackId, (&Life, FxHashSet<usize>)> = FxHashMap::default();
        let is_result = |it: &&Life| {
            matches!(it.work, Work::Forward | Work::Other)
                && !it.is_state()
                && it.kind != TensorKind::AttentionCache
        };
        for life in self.at_peak().filter(is_result) {
            let entry = passes.entry(scenario.stack_facts(life).plain);
            let pass = scenario.passes.partition_point(|it| it.start <= life.born);
            entry.or_insert((life, FxHashSet::default())).1.insert(pass);
        }
        // What `generate` gathers is of one batch, since its passes are tokens.
        passes.retain(|_, (life, passes)| {
            passes.len() >= FEWEST_GATHERED && !self.is_made_in(life, GENERATE)
        });
        passes.into_keys().collect()
    }

    /// What follows a loop of passes, from lines that did not run within it: a concatenation, a
    /// metric, a matrix of similarities. It is of all the batches together.
    pub fn after_the_loop(&self) -> Vec<&Life> {
        let scenario = self.scenario();
        let [.., before, last] = &scenario.passes[..] else { return Vec::new() };
        let lines = |it: &Life| scenario.stack_facts(it).lines;
        let of = |pass: &ReplayedPass| &scenario.lives[scenario.born_between(pass.start, pass.end)];
        let looped: FxHashSet<u64> = of(before).iter().map(lines).collect();
        let is_after = |it: &&Life| it.work == Work::Other && !looped.contains(&lines(it));
        let is_loop = before.place == last.place && !self.runs_in(GENERATE);
        of(last).iter().filter(|it| is_loop && is_after(it)).collect()
    }

    /// What the program has read with one of the [`READERS`], unless that has become a model's weights.
    pub fn read_from_files(&self, reader: &str) -> Vec<&Life> {
        let (scenario, looks) = (self.scenario(), self.model.facts().looks());
        let mut stacks: FxHashMap<StackId, bool> = FxHashMap::default();
        let mut is_read = |it: &Life| {
            let ask = || self.is_made_in(it, reader) && !self.is_made_in(it, "/modeling_utils.py");
            *stacks.entry(scenario.stack_facts(it).plain).or_insert_with(ask)
        };
        let built = self.at_peak().filter(|it| it.work == Work::Model && it.is_recorded());
        let read = Vec::from_iter(built.filter(|it| is_read(it)));
        let is_weight = |it| looks.role(it) == Some(TensorKind::Weights);
        if self.live_blocks(read.iter().copied()).iter().any(is_weight) { Vec::new() } else { read }
    }

    /// The serials of what looks like the model's weights, and stays as it is when they change: those
    /// of other models, and what was read from a file. A pipeline's models all change together.
    pub fn beside_the_model(&self) -> FxHashSet<u64> {
        let read = READERS.iter().flat_map(|it| self.read_from_files(it.0));
        let mut serials: FxHashSet<u64> = read.map(|it| it.serial).collect();
        if let Some(main) = self.tree.filter(|_| !self.runs_in("/diffusers/pipelines/")) {
            let others = self.program().models.iter().filter(|it| self.is_on_card(it));
            serials.extend(others.flat_map(|it| self.blocks_of(&it.weights)).map(|it| it.serial));
            self.blocks_of(&main.weights).for_each(|it| _ = serials.remove(&it.serial));
        }
        serials
    }

    pub fn is_made_in(&self, life: &Life, part_of_path: &str) -> bool {
        let frames = self.model.symbols().python_stack(self.scenario().stack_facts(life).stack);
        frames.iter().filter_map(|it| it.file.as_deref()).any(|it| lies_in(it, part_of_path))
    }

    /// The innermost line of the user's that led to a tensor.
    pub fn line_of(&self, life: &Life) -> Option<String> {
        blame(&self.model.symbols().python_stack(self.scenario().stack_facts(life).stack))?
            .location()
    }

    /// The blocks of those of these tensors that were live at the failure, or the peak.
    pub fn live_blocks<'a>(&self, lives: impl IntoIterator<Item = &'a Life>) -> Vec<Block> {
        let serials: FxHashSet<u64> = lives.into_iter().map(|it| it.serial).collect();
        self.tensors.values().filter(|it| serials.contains(&it.serial)).copied().collect()
    }

    /// What keeps them, the largest first.
    pub fn keepers_of<'a>(&self, lives: impl IntoIterator<Item = &'a Life>) -> Vec<Keeper> {
        let mut blocks = self.live_blocks(lives);
        blocks.sort_unstable_by_key(|it| it.serial);
        self.model.facts().keepers(&blocks, self.replay.position())
    }
}
