//! What the memory in use at one moment is: by category, module and operator.

mod modules;
mod names;

pub use modules::ModuleShare;

use super::site::by_stack;
use super::{Model, Site, in_parallel};
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{StackId, StackMap};
use gpumemtrace_facts::looks::{Keeper, LinkKind};
use gpumemtrace_facts::{ForwardLine, ModulePath, TensorKind, Window, Work};
use gpumemtrace_trace::frameworks::BufferUse;
use gpumemtrace_trace::symbols::{Frame, Role, model_line};
use gpumemtrace_trace::{ranked, total, totals};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

const MOST_TENSORS: usize = 10;
const BLOCKS_FOR_A_THREAD: usize = 1 << 16;

/// Each list has the largest first.
#[derive(Clone, Debug)]
pub struct Anatomy {
    /// Every category is there, and together they are all the memory in use.
    pub categories: BTreeMap<TensorKind, u64>,
    /// The same memory, by category and place.
    pub parts: Vec<Portion>,
    /// What forward passes made. No byte is counted twice.
    pub modules: Vec<(Place, u64)>,
    pub operators: Vec<(String, u64)>,
    pub largest: Vec<Block>,
    /// What keeps tensors that are neither the model's state nor this step's work.
    pub leftovers: Vec<Keeper>,
    /// What keeps most of the attention cache.
    pub cache_keeper: Option<Keeper>,
    /// The weights by their paths, if the model's state is most of the memory.
    pub weights: Vec<(String, u64)>,
}

/// The blocks of one category from one place.
#[derive(Clone, Debug)]
pub struct Portion {
    pub category: TensorKind,
    pub place: Place,
    pub bytes: u64,
    /// The allocator's rounding has none.
    pub blocks: usize,
    pub largest: Option<Block>,
    /// The user's line that led to most of it.
    pub site: Site,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// Weights, gradients and optimizer state are not split.
    Whole,
    Module(ModuleShare),
    /// The innermost line of the model, a package or the user, and the module that it is part of.
    Line(Frame, Option<ModulePath>),
    /// An autograd node, and the line of the forward pass that it is for.
    Node(String, Option<ForwardLine>),
    /// A library's own memory.
    Library(Arc<str>),
    /// A library's buffers for a communicator, which is known by the line that set it up.
    Communicator(Arc<str>, Option<Frame>),
    /// A framework's buffers, by what they are for.
    Buffer(&'static str),
    Unknown,
}

/// Each has its largest block first.
type Groups<'a> = BTreeMap<(TensorKind, Place), Vec<&'a Block>>;

impl Anatomy {
    pub fn bytes(&self) -> u64 {
        total(self.categories.values().copied())
    }

    /// The categories that have any bytes, by the labels that [`Model::layers`] gives.
    pub fn by_label(&self) -> BTreeMap<String, u64> {
        let present = self.categories.iter().filter(|it| *it.1 > 0);
        present.map(|(category, &bytes)| (category.label().to_owned(), bytes)).collect()
    }

    /// Whether it says more than the sites do.
    pub fn is_telling(&self) -> bool {
        self.bytes().saturating_sub(self.categories[&TensorKind::Other]) > self.bytes() / 4
    }
}

impl Model {
    /// Of `blocks`, which are in use after `position` events.
    pub fn anatomy<'a>(
        &self,
        blocks: impl IntoIterator<Item = &'a Block>,
        position: u64,
    ) -> Anatomy {
        self.anatomy_with_blocks(blocks, position).0
    }

    /// The same, with the blocks of each of its parts.
    pub(crate) fn anatomy_with_blocks<'a>(
        &self,
        blocks: impl IntoIterator<Item = &'a Block>,
        position: u64,
    ) -> (Anatomy, Vec<Vec<&'a Block>>) {
        let window = self.facts().around(position);
        let mut sorted = Vec::from_iter(blocks.into_iter().map(|it| (TensorKind::Other, it)));
        let parts = Vec::from_iter(sorted.chunks(BLOCKS_FOR_A_THREAD));
        let kinds =
            in_parallel(&parts, |part| Vec::from_iter(part.iter().map(|it| window.kind(it.1))));
        sorted.iter_mut().zip(kinds.into_iter().flatten()).for_each(|(it, kind)| it.0 = kind);
        sorted.sort_unstable_by_key(|(_, block)| (Reverse(block.size), block.serial));
        let blocks = || sorted.iter().map(|it| it.1);
        let of_passes =
            sorted.iter().filter(|it| !it.0.is_state() && it.1.is_tensor()).map(|it| it.1);
        let stacks: Vec<_> =
            by_stack(of_passes).into_iter().map(|(key, sum)| (key.0, sum.0)).collect();
        let shares = modules::assign(self, &stacks);

        let communicators = self.communicators(&sorted);
        // A place is slow to find and to compare, so blocks go by the number of their group.
        let (mut homes, mut numbers) = (BTreeMap::<_, StackMap<usize>>::new(), BTreeMap::new());
        let mut members: Vec<Vec<&Block>> = Vec::new();
        for &(category, block) in &sorted {
            let mut number_of = |place| {
                let next = numbers.len();
                *numbers.entry((category, place)).or_insert(next)
            };
            let number = match communicators.get(&block.serial) {
                Some(place) => number_of(place.clone()),
                None if category.is_state() => number_of(Place::Whole),
                None => {
                    let homes = homes.entry((block.is_tensor(), category)).or_default();
                    *homes.slot(block.stack).get_or_insert_with(|| {
                        number_of(self.place(block, shares.get(&block.stack), window))
                    })
                }
            };
            members.resize_with(numbers.len(), Vec::new);
            members[number].push(block);
        }
        let group = |(key, number): (_, usize)| (key, std::mem::take(&mut members[number]));
        let mut groups: Groups = numbers.into_iter().map(group).collect();
        self.open_up_largest_line(&mut groups);
        let portion = |((category, place), blocks): ((TensorKind, Place), Vec<&'a Block>)| {
            let spare = |block| if category.is_state() { window.unsplit_bytes(block) } else { 0 };
            let bytes = total(blocks.iter().map(|block| block.size - spare(block)));
            let site = self.sites.group(blocks.iter().copied()).swap_remove(0);
            let largest = blocks.first().map(|it| **it);
            (Portion { category, place, bytes, site, blocks: blocks.len(), largest }, blocks)
        };
        let mut parts = Vec::from_iter(groups.into_iter().map(portion));
        let counted = total(parts.iter().map(|it| it.0.bytes));
        let bytes = total(blocks().map(|it| it.size)).saturating_sub(counted);
        if let Some((state, _)) = parts.first().filter(|_| bytes > 0) {
            let (category, place) = (TensorKind::Other, Place::Buffer("the allocator's rounding"));
            let site = state.site.clone();
            parts
                .push((Portion { category, place, bytes, blocks: 0, largest: None, site }, vec![]));
        }
        parts.sort_by_key(|(part, _)| Reverse(part.bytes));
        let (parts, members): (Vec<Portion>, Vec<_>) = parts.into_iter().unzip();

        let in_model = parts.iter().filter(|it| {
            matches!(it.place, Place::Module(_) | Place::Line(_, Some(_)))
                || (matches!(it.place, Place::Line(..))
                    && self.facts().work(it.site.stack) == Work::Forward)
        });
        let operator =
            |block: &Block| Some((self.facts().operator(block.stack)?.name.clone(), block.size));
        let having = |category| sorted.iter().filter(move |it| it.0 == category).map(|it| *it.1);
        let cache = Vec::from_iter(having(TensorKind::AttentionCache));
        let path = |block: Block| {
            self.facts().looks().tensor(&block).map(|it| (it.keeper.to_owned(), block.size))
        };
        let (state, rest): (Vec<&Portion>, Vec<_>) =
            parts.iter().partition(|it| it.place == Place::Whole);
        let bytes = |parts: Vec<&Portion>| total(parts.iter().map(|it| it.bytes));
        let is_mostly_state = bytes(state) > bytes(rest);
        let empty = TensorKind::ALL.map(|category| (category, 0));
        let tensors = || blocks().filter(|it| it.is_tensor());
        let weights = having(TensorKind::Weights).filter(|_| is_mostly_state);
        let anatomy = Anatomy {
            categories: totals(parts.iter().map(|it| (it.category, it.bytes)).chain(empty)),
            modules: ranked(in_model.map(|part| (part.place.clone(), part.bytes))),
            operators: ranked(tensors().filter_map(operator)),
            largest: tensors().take(MOST_TENSORS).copied().collect(),
            cache_keeper: self.facts().keepers(&cache, position).into_iter().next(),
            weights: ranked(weights.filter_map(path)),
            leftovers: self.leftovers(parts.iter().zip(&members), window, position),
            parts,
        };
        (anatomy, members)
    }

    /// By serial. What a library's own thread allocates is for the latest line that called it.
    fn communicators(&self, blocks: &[(TensorKind, &Block)]) -> FxHashMap<u64, Place> {
        let buffers = blocks.iter().filter(|it| it.0 == TensorKind::Communication);
        let mut buffers = Vec::from_iter(buffers.map(|it| it.1).filter(|it| !it.is_tensor()));
        buffers.sort_unstable_by_key(|block| block.serial);
        let mut latest = None;
        let place = |block: &Block| {
            let line = self.sites.origin_of(block).line.clone().filter(|it| it.role == Role::User);
            latest = line.or(latest.take());
            let library = self.sites.library_name(block.stack);
            (block.serial, Place::Communicator(library, latest.clone()))
        };
        buffers.into_iter().map(place).collect()
    }

    fn leftovers<'a>(
        &self,
        parts: impl Iterator<Item = (&'a Portion, &'a Vec<&'a Block>)>,
        window: Window,
        position: u64,
    ) -> Vec<Keeper> {
        if self.facts().looks().records().next().is_none() {
            return Vec::new();
        }
        let of_program = parts.filter(|it| {
            !matches!(it.0.place, Place::Whole | Place::Library(_) | Place::Buffer(_))
        });
        let starts = self.facts().turn_starts_until(position, 2);
        let first_pass = window.passes().first().map(|it| it.positions.start);
        let since = starts.last().copied().or(first_pass).filter(|&it| it <= position);
        // A batch can be fetched a step ahead.
        let ahead = starts.iter().rev().nth(1).copied().unwrap_or(0);
        let is_batch = |block: &Block| {
            since.is_some() && block.serial >= ahead && window.kind(block) == TensorKind::Inputs
        };
        let blocks = of_program.flat_map(|(_, blocks)| blocks).copied();
        let tensors = blocks.filter(|block| block.is_tensor() && !is_batch(block));
        let since = since.unwrap_or(position);
        let (old, new): (Vec<Block>, Vec<Block>) = tensors.partition(|block| block.serial < since);
        // An attempt that failed, or garbage, can be of this very step.
        let signs = [LinkKind::Handled, LinkKind::Traceback, LinkKind::Cycle];
        let is_abandoned = |keeper: &Keeper| keeper.how.iter().any(|it| signs.contains(&it.kind));
        let mut keepers = self.facts().keepers(&old, position);
        for keeper in self.facts().keepers(&new, position).into_iter().filter(is_abandoned) {
            match keepers.iter_mut().find(|known| known.path == keeper.path) {
                Some(known) => known.bytes = known.bytes.saturating_add(keeper.bytes),
                None => keepers.push(keeper),
            }
        }
        keepers.retain(|keeper| keeper.link(LinkKind::Nothing).is_none());
        keepers.sort_by_key(|keeper| Reverse(keeper.bytes));
        keepers
    }

    pub fn anatomy_at_peak(&self) -> &Anatomy {
        let blocks = || self.ledger().blocks_at_peak().filter(|block| block.is_in_use());
        self.anatomy_at_peak.get_or_init(|| self.anatomy(blocks(), self.ledger().peak().position))
    }

    /// Splits a line that has most of what is not the model's state, at the first Python frame
    /// inside it at which its stacks part.
    fn open_up_largest_line(&self, groups: &mut Groups) {
        let bytes = |members: &[&Block]| total(members.iter().map(|it| it.size));
        let others =
            groups.iter().filter(|(key, _)| !matches!(key.1, Place::Whole | Place::Library(_)));
        let half = total(others.clone().map(|(_, members)| bytes(members))) / 2;
        let Some((key @ (kind, Place::Line(line, None)), members)) =
            others.into_iter().find(|it| bytes(it.1) > half)
        else {
            return;
        };
        let inside = |stack| {
            let frames = Vec::from_iter(self.symbols().python_frames(stack));
            let depth = frames.iter().position(|frame| *frame == line).unwrap_or(0);
            (stack, frames.into_iter().take(depth).rev().collect::<Vec<_>>())
        };
        let stacks = by_stack(members.iter().copied()).into_iter().map(|((stack, _), _)| stack);
        let paths: FxHashMap<StackId, Vec<&Frame>> =
            stacks.map(inside).filter(|(_, path)| !path.is_empty()).collect();
        let longest = paths.values().max_by_key(|path| path.len()).cloned().unwrap_or_default();
        let parts_at = |depth: &usize| {
            paths.values().any(|it| it.get(*depth).is_some_and(|it| *it != longest[*depth]))
        };
        let Some(depth) = (0..longest.len()).find(parts_at) else { return };
        let (key, kind, line) = (key.clone(), *kind, line.clone());
        for member in groups.remove(&key).unwrap_or_default() {
            let frame = paths.get(&member.stack).and_then(|path| path.get(depth));
            let frame = frame.map_or(&line, |it| it).clone();
            groups.entry((kind, Place::Line(frame, None))).or_default().push(member);
        }
    }

    fn place(&self, block: &Block, share: Option<&ModuleShare>, window: Window) -> Place {
        let library = (!block.is_tensor()).then(|| self.sites.library(block.stack)).flatten();
        let node = self.facts().operator(block.stack).filter(|it| it.is_autograd_node);
        let line = || model_line(&self.symbols().own_stack(block.stack)).map(super::site::plain);
        match (self.facts().stack(block.stack).buffer, library, node, share) {
            (_, Some(library), ..) if window.kind(block) != TensorKind::Other => {
                Place::Library(library)
            }
            (Some(BufferUse::Workspace(library)), ..) => Place::Library(library.into()),
            (Some(BufferUse::Communication(name) | BufferUse::Gathered(name)), ..) => {
                Place::Buffer(name)
            }
            (.., Some(node), _) => {
                Place::Node(node.name.clone(), window.forward_line(block.stack, block.size))
            }
            (.., Some(share)) if !share.is_own_code => Place::Module(share.clone()),
            _ => line()
                .map_or(Place::Unknown, |line| Place::Line(line, share.map(|it| it.path.clone()))),
        }
    }
}
