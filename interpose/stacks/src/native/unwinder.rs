//! One thread's memory of the stacks it has walked.
//!
//! Looking a rule up for each frame is slow, because every look-up waits for the one before. So
//! walked stacks are kept as a tree whose unbranched runs lie in sequence. A walk follows a run,
//! only comparing return addresses, and consults a table where the stack leaves it.

use super::arch::Registers;
use super::cursor::StackCursor;
use super::loader;
use super::rule::{Kind, Rule};
use super::sites::{ReturnSite, ReturnSites};
use super::thread_stack::ThreadStack;
use gpumemtrace_capture::MAX_STACK_DEPTH;
use rustc_hash::FxHashMap;
use std::ops::ControlFlow;

/// Leaves room for this library's own frames, which are walked and not recorded.
const MOST_FRAMES: usize = MAX_STACK_DEPTH + 32;
/// The tree starts afresh at this size, 16 MiB.
const MOST_STEPS: usize = (1 << 20) - 2 * MOST_FRAMES;

#[derive(Clone, Copy)]
struct WalkStep {
    address: usize,
    rule: Rule,
}

/// Ends each run, so that a walk cannot stray into the next one.
const SEPARATOR: WalkStep = WalkStep { address: 0, rule: Rule::OUTERMOST };

pub struct NativeFrame {
    pub site: &'static ReturnSite,
    /// The part of the stack that the frame occupies.
    pub low: usize,
    pub high: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct Unwinder {
    /// `None` once the tree is full.
    generation: Option<u64>,
    stack: Option<ThreadStack>,
    sites: FxHashMap<usize, &'static ReturnSite>,
    steps: Vec<WalkStep>,
    /// From the step that was expected and the address that was found, to the step that fits.
    branches: FxHashMap<(usize, usize), u32>,
}

impl Unwinder {
    #[inline]
    pub fn stack(&self) -> ThreadStack {
        self.stack.unwrap_or_default()
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.generation.is_none() || self.generation != loader::generation()
    }

    /// Must be called before the first walk, and whenever the unwinder is stale.
    pub fn reset(&mut self) {
        self.stack.get_or_insert_with(ThreadStack::current);
        self.generation = loader::generation();
        self.sites.clear();
        self.steps.clear();
        self.branches.clear();
    }

    /// A number that stands for the whole native stack until the next reset.
    pub fn path(&mut self, start: &Registers, shared: &ReturnSites) -> u32 {
        let mut cursor = StackCursor::new(start, self.stack());
        let (mut address, mut index, mut depth) = (start.pc, 0, 0);
        loop {
            let step = match self.steps.get(index) {
                Some(step) if step.address == address => step,
                _ => match self.branches.get(&(index, address)) {
                    Some(&branch) => {
                        index = branch as usize;
                        &self.steps[index]
                    }
                    None => return self.grow(cursor, address, index, depth, shared),
                },
            };
            let Some(caller) = cursor.step(step.rule) else { return index as u32 };
            (address, index, depth) = (caller, index + 1, depth + 1);
        }
    }

    /// Adds the rest of the stack as a new run, and returns its last step.
    #[cold]
    fn grow(
        &mut self,
        mut cursor: StackCursor,
        mut address: usize,
        expected: usize,
        depth: usize,
        shared: &ReturnSites,
    ) -> u32 {
        self.branches.insert((expected, address), self.steps.len() as u32);
        for depth in depth.. {
            let is_last = address == 0 || depth + 1 >= MOST_FRAMES;
            let rule = if is_last { Rule::OUTERMOST } else { self.site(address, shared).rule };
            self.steps.push(WalkStep { address, rule });
            let Some(caller) = cursor.step(rule) else { break };
            address = caller;
        }
        self.steps.push(SEPARATOR);
        self.generation.take_if(|_| self.steps.len() > MOST_STEPS);
        self.steps.len() as u32 - 2
    }

    /// The addresses of the words that a walk reads, all in this thread's own stack. `None` if it
    /// leaves that. Where Python's frames take the place of the interpreter's, the words within a
    /// run of those do not count.
    pub fn words(
        &mut self,
        start: &Registers,
        shared: &ReturnSites,
        has_python: bool,
    ) -> Option<Vec<usize>> {
        let is_replaced =
            |site: &ReturnSite| has_python && site.module.is_some_and(|it| it.is_python);
        let (mut cursor, mut words) = (StackCursor::new(start, self.stack()), Vec::new());
        let mut site = self.stack().contains(start.sp).then(|| self.site(start.pc, shared))?;
        for _ in 0..MOST_FRAMES {
            if matches!(site.rule.kind, Kind::Signal | Kind::Leaf) {
                return None;
            }
            let before = words.len();
            let next = cursor.step_and_log(site.rule, &mut words).filter(|&address| address != 0);
            let Some(caller) = next.map(|address| self.site(address, shared)) else { break };
            if is_replaced(site) && is_replaced(caller) {
                words.truncate(before);
            }
            site = caller;
        }
        Some(words)
    }

    /// Visits the frames, innermost first.
    pub fn walk(
        &mut self,
        start: &Registers,
        shared: &ReturnSites,
        mut visit: impl FnMut(NativeFrame) -> ControlFlow<()>,
    ) {
        let mut cursor = StackCursor::new(start, self.stack());
        let mut next = Some(start.pc);
        for _ in 0..MOST_FRAMES {
            let Some(address) = next.filter(|&address| address != 0) else { return };
            let (site, low) = (self.site(address, shared), cursor.sp);
            next = cursor.step(site.rule);
            if visit(NativeFrame { site, low, high: cursor.sp }).is_break() {
                return;
            }
        }
    }

    #[inline]
    fn site(&mut self, address: usize, shared: &ReturnSites) -> &'static ReturnSite {
        let stack = self.stack();
        self.sites.entry(address).or_insert_with(|| stack.with_room(|| shared.at(address)))
    }
}
