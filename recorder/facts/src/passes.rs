//! The passes of a run: those that were recorded, or else those that its stacks show.

use crate::{Facts, Pass, Work};
use gpumemtrace_capture::index::passes::Passes;
use gpumemtrace_capture::ledger::{Block, Fate, Observer};
use gpumemtrace_capture::{ElementType, Event, NameId, Op, PassFlags, PassKind, StackId, ThreadId};
use gpumemtrace_index::cursor::{Cursor, Moment};
use std::ops::Range;

/// A longer replay would keep a report waiting. Steps then go by the loops in the index.
const MOST_INFERRED_EVENTS: u64 = 1 << 20;
const MOST_PASSES: usize = 1 << 18;

impl Facts {
    /// If not, they are inferred. They then have no modes and no inputs, and an optimizer's step that
    /// allocates nothing is missing.
    pub fn has_recorded_passes(&self) -> bool {
        self.index.passes.counts().total() > 0
    }

    /// In order of their start. Of a long run, only [some](Passes::list); none if it also is old.
    pub fn passes(&self) -> &[Pass] {
        if self.has_recorded_passes() {
            return self.index.passes.list();
        }
        self.inferred_passes.get_or_init(|| {
            let all = self.trace.positions();
            let mut tensors = self.index.holdings.holders().iter().filter(|it| it.is_tensor());
            let is_whole_and_short = all.start == 0 && all.end <= MOST_INFERRED_EVENTS;
            if is_whole_and_short && tensors.any(|it| self.work(it.key.stack) != Work::Other) {
                self.passes_in(all)
            } else {
                Vec::new()
            }
        })
    }

    /// All that begin at some positions, by replay. Their counts start there.
    pub(crate) fn passes_in(&self, positions: Range<u64>) -> Vec<Pass> {
        self.replay(self.cursor(Moment::Position(positions.start)), positions.end, |_, _| {})
    }

    /// The passes from a cursor on. `visit` hears of each event's position, and of its tensors.
    pub(crate) fn replay(
        &self,
        mut cursor: Cursor,
        end: u64,
        mut visit: impl FnMut(u64, &TensorChanges),
    ) -> Vec<Pass> {
        let (mut passes, mut ended) = (Passes::default(), Vec::new());
        let mut finder = (!self.has_recorded_passes()).then(PassFinder::default);
        let mut changes = TensorChanges::default();
        while let position = cursor.ledger().position()
            && position < end
            && ended.len() < MOST_PASSES
            && let Some((event, ledger)) = cursor.step(&mut changes)
        {
            if let Some(finder) = &mut finder {
                let thread = ThreadId::NONE;
                let mut emit = |op| passes.event(&Event { op, thread, ..*event }, ledger);
                finder.observe(self, event, &changes, &mut emit);
                emit(event.op);
            } else {
                passes.event(event, ledger);
            }
            ended.extend(passes.take_ended());
            visit(position, &changes);
            changes.born.clear();
            changes.died.clear();
        }
        passes.finish(cursor.ledger());
        ended.extend(passes.take_ended());
        ended.sort_by_key(|pass| pass.before.total());
        ended
    }
}

#[derive(Default)]
pub(crate) struct TensorChanges {
    pub born: Vec<Block>,
    pub died: Vec<Block>,
}

impl Observer for TensorChanges {
    fn born(&mut self, block: &Block) {
        self.born.extend(block.is_tensor().then_some(block));
    }

    fn died(&mut self, block: &Block, _: Fate) {
        self.died.extend(block.is_tensor().then_some(block));
    }
}

/// Makes up the events that begin and end passes. A pass lasts while tensors come and go in one kind
/// of work, for one line of the program, and until its first stack recurs.
#[derive(Default)]
struct PassFinder {
    open: Option<InferredPass>,
    /// The first stack of the call of `generate` that is under way, and whether a token has followed.
    generate: Option<(StackId, bool)>,
}

#[derive(Clone, Copy)]
struct InferredPass {
    work: Work,
    thread: ThreadId,
    subject: u64,
    caller: u64,
    first: StackId,
}

impl PassFinder {
    fn observe(
        &mut self,
        facts: &Facts,
        event: &Event,
        changes: &TensorChanges,
        emit: &mut impl FnMut(Op),
    ) {
        let is_refusal = event.status != 0 && matches!(event.op, Op::Alloc { .. });
        // What a snapshot starts with comes in no order.
        let allocates = changes.born.iter().any(|it| it.born > 0) || is_refusal;
        // A snapshot can give a free the stack of its allocation.
        if !allocates && changes.died.first().is_none_or(|it| it.stack == event.stack) {
            return;
        }
        let (work, thread) = (facts.work(event.stack), event.thread);
        let is_bystander = work == Work::Other && self.open.is_some_and(|it| it.thread != thread);
        let goes_on = self.open.is_some_and(|it| it.work == work);
        let ends_nothing = !allocates && self.open.is_none();
        if is_bystander || ends_nothing || (goes_on && (!allocates || work == Work::Backward)) {
            return;
        }
        let (stack, first) = (facts.stack(event.stack), event.stack);
        let begin = |kind, depth, subject| {
            let (flags, autocast, class) = (PassFlags::default(), ElementType::NONE, NameId::NONE);
            Op::PassBegin { kind, depth, flags, autocast, subject, class }
        };
        if allocates && !stack.generates && self.generate.take().is_some() {
            self.open = None;
            emit(Op::PassEnd { depth: 0 });
        } else if allocates && stack.generates && self.generate.is_none_or(|it| it == (first, true))
        {
            let first = if work == Work::Forward { StackId::NONE } else { first };
            (self.open, self.generate) = (None, Some((first, false)));
            emit(begin(PassKind::Generate, 0, 0));
        }
        let (depth, caller) = (u8::from(self.generate.is_some()), stack.caller());
        let module = stack.levels.first().map(|it| it.object).filter(|&it| it != 0);
        let (kind, subject) = match (work, &mut self.generate) {
            (Work::Backward, _) if allocates => (PassKind::Backward, 0),
            (Work::Forward, Some((_, has_token))) if allocates => {
                *has_token = true;
                (PassKind::Token, 0)
            }
            (Work::Forward, None) if allocates => (PassKind::Forward, module.unwrap_or(0)),
            (Work::Optimizer, _) if allocates => {
                (PassKind::OptimizerStep, facts.symbols.users_place(first).unwrap_or(0))
            }
            _ => return self.open.take().into_iter().for_each(|_| emit(Op::PassEnd { depth })),
        };
        let is_same = |it: InferredPass| {
            (it.work, it.subject) == (work, subject)
                && (work == Work::Optimizer || (it.caller == caller && it.first != first))
        };
        if !self.open.is_some_and(is_same) {
            self.open = Some(InferredPass { work, thread, subject, caller, first });
            emit(begin(kind, depth, subject));
        }
    }
}
