//! Call sites: the stacks that blame the same line of the user's code, taken together.

use gpumemtrace_capture::index::holdings::Amount;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{StackId, StackMap, ThreadId};
use gpumemtrace_facts::{Facts, Work};
use gpumemtrace_trace::symbols::{Frame, FrameKind, Role, Symbols, backward_operator, blame};
use gpumemtrace_trace::text::shortened;
use gpumemtrace_trace::{PerStack, frameworks};
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

/// What the stacks of one site have in common. It can be compared between traces.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    /// The line to blame. `None` if no stack was recorded.
    pub line: Option<Frame>,
    /// The user's line that led there. It tells apart the callers of a helper that allocates.
    pub caller: Option<Frame>,
    /// The module that called CUDA, such as `NCCL` or `libext.so`. `None` for tensors.
    pub library: Option<Arc<str>>,
    /// The line started a backward pass, and waited for the thread that ran it.
    pub is_backward: bool,
    /// The memory was there before the recording began.
    pub is_earlier: bool,
}

impl Origin {
    /// Only the places, as in `util.py:14 via train.py:88`.
    pub fn places(&self) -> String {
        let caller = self.caller.as_ref().map(|it| format!(" via {}", place(it)));
        self.own_place() + &caller.unwrap_or_default()
    }

    /// The same for a sentence, as in `util.py:14 (called at train.py:88)`.
    pub fn brief(&self) -> String {
        self.own_place() + &self.call().map(|it| format!(" ({it})")).unwrap_or_default()
    }

    /// Such as `called at train.py:88`, or `called at line 88` within one file.
    pub fn call(&self) -> Option<String> {
        let (line, caller) = (self.line.as_ref()?, self.caller.as_ref()?);
        Some(match caller.line.filter(|_| line.line.is_some() && line.file == caller.file) {
            Some(number) => format!("called at line {number}"),
            None => format!("called at {}", place(caller)),
        })
    }

    fn own_place(&self) -> String {
        self.line.as_ref().map_or_else(|| self.no_line().to_owned(), place)
    }

    fn no_line(&self) -> &'static str {
        if self.is_earlier { "[before the recording]" } else { "[no stack]" }
    }
}

/// C++ templates make names of thousands of characters.
const LONGEST_NAME: usize = 72;

fn place(frame: &Frame) -> String {
    match (frame.line, &frame.function) {
        (None, Some(function)) => shortened(function, LONGEST_NAME).into_owned(),
        _ => frame.location().unwrap_or_else(|| frame.to_string()),
    }
}

/// A frame for a reader: `pad (util.py:14)`, or only the place for a script's top level.
pub fn frame_name(frame: &Frame) -> String {
    let function = frame.function.as_deref().filter(|&it| it != "<module>");
    let function = function.map(|it| shortened(it, LONGEST_NAME).into());
    Frame { function, kind: FrameKind::default(), ..frame.clone() }.to_string()
}

/// `pad (util.py:14) via train.py:88`, with the library in brackets where it adds something.
impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = match self.line.as_ref().map(|it| (it, it.location())) {
            Some((_, Some(place))) if self.is_backward => format!("the backward pass of {place}"),
            Some((line, _)) => frame_name(line),
            None => self.no_line().to_owned(),
        };
        if let Some(caller) = &self.caller {
            let place = caller.location().filter(|_| caller.line.is_some());
            text += &format!(" via {}", place.unwrap_or_else(|| frame_name(caller)));
        }
        let is_shared = |name: &&str| {
            name.contains(".so") || self.line.as_ref().and_then(Frame::module_name) != Some(name)
        };
        if let Some(library) = self.library.as_deref().filter(is_shared)
            && !text.contains(library)
        {
            text += &format!(" [{library}]");
        }
        formatter.pad(&text)
    }
}

/// Some memory, and the line that allocated it.
#[derive(Clone)]
pub struct Site {
    pub origin: Arc<Origin>,
    pub bytes: u64,
    pub blocks: u64,
    /// The stack that has the most of those bytes.
    pub stack: StackId,
    stack_bytes: u64,
    pub thread: ThreadId,
    symbols: Arc<Symbols>,
}

impl Site {
    /// The frames of its largest stack, innermost first. This may read binaries.
    pub fn frames(&self) -> Arc<[Frame]> {
        self.symbols.stack(self.stack)
    }

    /// Whether its largest stack is of that trace.
    pub(crate) fn is_of(&self, sites: &Sites) -> bool {
        Arc::ptr_eq(&self.symbols, &sites.symbols)
    }

    /// The part of its bytes that [`stack`](Self::stack) has.
    pub fn stack_bytes(&self) -> u64 {
        self.stack_bytes
    }

    /// Its origin, and what ran where that is not the user's line.
    pub fn title(&self) -> String {
        let waits = self.origin.line.as_ref().is_none_or(|line| line.kind != FrameKind::Python);
        let waits = waits && !self.origin.is_backward;
        let frames = if waits { self.frames() } else { Arc::default() };
        let thread = self.symbols.dictionary().threads.get(&self.thread);
        let is_waiting = frames.iter().any(|frame| frame.kind == FrameKind::Waiting);
        let mut title = self.origin.to_string();
        if let Some(operator) = backward_operator(&frames) {
            title += &format!(" in {operator}");
        }
        if let Some(thread) = thread.filter(|_| is_waiting) {
            title += &format!(" on {}", thread.name);
        }
        if self.stack == StackId::NONE && self.symbols.dictionary().is_snapshot_with_stacks() {
            title += " the backward pass, or what came before the history";
        }
        title
    }

    /// Their bytes and blocks together.
    pub fn sum<'a>(sites: impl IntoIterator<Item = &'a Site>) -> Amount {
        let amounts = sites.into_iter().map(|it| Amount { bytes: it.bytes, blocks: it.blocks });
        amounts.fold(Amount::default(), Amount::plus)
    }

    pub fn absorb(&mut self, other: Site) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.blocks = self.blocks.saturating_add(other.blocks);
        if (other.stack_bytes, self.stack) > (self.stack_bytes, other.stack) {
            (self.stack, self.stack_bytes) = (other.stack, other.stack_bytes);
            (self.symbols, self.thread) = (other.symbols, other.thread);
        }
    }

    /// Joins the sites that have the same origin, and puts the largest first.
    pub fn merge(sites: impl IntoIterator<Item = Site>) -> Vec<Site> {
        let mut merged: FxHashMap<Arc<Origin>, Site> = FxHashMap::default();
        for site in sites {
            match merged.get_mut(&site.origin) {
                Some(known) => known.absorb(site),
                None => _ = merged.insert(site.origin.clone(), site),
            }
        }
        let mut sites: Vec<Site> = merged.into_values().collect();
        sites.sort_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.origin.cmp(&b.origin)));
        sites
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes in {} blocks at {}", self.bytes, self.blocks, self.origin)
    }
}

/// Finds the sites of one trace's stacks, and remembers them.
pub struct Sites {
    facts: Arc<Facts>,
    symbols: Arc<Symbols>,
    /// Of what is no tensor, and of tensors.
    origins: [PerStack<Arc<Origin>>; 2],
    /// Equal origins are one object, so that their addresses can stand for them.
    distinct: Mutex<FxHashSet<Arc<Origin>>>,
}

impl Sites {
    pub(super) fn new(symbols: Arc<Symbols>, facts: Arc<Facts>) -> Self {
        let origins = std::array::from_fn(|_| PerStack::new(symbols.dictionary()));
        Self { facts, symbols, origins, distinct: Mutex::default() }
    }

    pub fn symbols(&self) -> &Symbols {
        &self.symbols
    }

    /// The origin of a stack that allocated a tensor, or else called CUDA.
    pub fn origin(&self, stack: StackId, is_tensor: bool) -> Arc<Origin> {
        let stack = self.symbols.dictionary().plain_stack(stack);
        let find = || {
            let frames = self.symbols.own_stack(stack);
            let line = blame(&frames);
            let library = if is_tensor { None } else { self.library(stack) };
            let caller = line.and_then(|line| caller_of(line, &frames));
            let is_backward = line.is_some_and(|it| it.kind == FrameKind::Waiting)
                && self.facts.work(stack) == Work::Backward;
            let (line, caller) = (line.map(plain), caller.map(plain));
            let is_earlier = self.symbols.dictionary().is_before_recording(stack);
            let origin = Origin { line, caller, library, is_backward, is_earlier };
            let mut distinct = self.distinct.lock().unwrap_or_else(PoisonError::into_inner);
            distinct.get(&origin).cloned().unwrap_or_else(|| {
                let origin = Arc::new(origin);
                distinct.insert(origin.clone());
                origin
            })
        };
        self.origins[usize::from(is_tensor)].get(stack, find).clone()
    }

    pub fn origin_of(&self, block: &Block) -> Arc<Origin> {
        self.origin(block.stack, block.is_tensor())
    }

    /// The module that called CUDA, under its everyday name if it has one. This reads no binary.
    pub fn library(&self, stack: StackId) -> Option<Arc<str>> {
        let path = self.symbols.calling_module(stack)?;
        let file = path.rsplit('/').next().filter(|file| !file.is_empty())?;
        let is_ffi = file.starts_with("libffi") || file.starts_with("_ctypes.");
        let known = frameworks::of_library(&path).map(|it| it.name);
        Some(known.unwrap_or(if is_ffi { "FFI calls" } else { file }).into())
    }

    pub(crate) fn library_name(&self, stack: StackId) -> Arc<str> {
        self.library(stack).unwrap_or_else(|| "direct allocations".into())
    }

    /// One stack as a site.
    pub fn site(&self, stack: StackId, is_tensor: bool, bytes: u64, blocks: u64) -> Site {
        let (origin, symbols) = (self.origin(stack, is_tensor), self.symbols.clone());
        Site { origin, bytes, blocks, stack, stack_bytes: bytes, thread: ThreadId::NONE, symbols }
    }

    /// The blocks by site, largest first.
    pub fn group<'a>(&self, blocks: impl IntoIterator<Item = &'a Block>) -> Vec<Site> {
        // One line is one part of its site, whichever layers ran it.
        let stacks = sums(blocks, |stack| self.symbols.dictionary().plain_stack(stack));
        let mut sites: FxHashMap<*const Origin, Site> = FxHashMap::default();
        for StackSum { stack, is_tensor, amount, thread } in stacks {
            let site = Site { thread, ..self.site(stack, is_tensor, amount.bytes, amount.blocks) };
            match sites.entry(Arc::as_ptr(&site.origin)) {
                Entry::Occupied(known) => known.into_mut().absorb(site),
                Entry::Vacant(place) => _ = place.insert(site),
            }
        }
        Site::merge(sites.into_values())
    }
}

/// Bytes and blocks for each stack, with tensors apart.
pub fn by_stack<'a>(
    blocks: impl IntoIterator<Item = &'a Block>,
) -> Vec<((StackId, bool), (u64, u64))> {
    let stacks = sums(blocks, |stack| stack).into_iter();
    stacks.map(|it| ((it.stack, it.is_tensor), (it.amount.bytes, it.amount.blocks))).collect()
}

struct StackSum {
    stack: StackId,
    is_tensor: bool,
    amount: Amount,
    /// Of the last block.
    thread: ThreadId,
}

/// In the order of first appearance.
fn sums<'a>(
    blocks: impl IntoIterator<Item = &'a Block>,
    stack_for: impl Fn(StackId) -> StackId,
) -> Vec<StackSum> {
    let (mut sums, mut places) = (Vec::new(), [(); 2].map(|()| StackMap::default()));
    for block in blocks {
        let (stack, is_tensor, thread) = (stack_for(block.stack), block.is_tensor(), block.thread);
        let place = *places[usize::from(is_tensor)].slot(stack).get_or_insert_with(|| {
            sums.push(StackSum { stack, is_tensor, amount: Amount::default(), thread });
            sums.len() - 1
        });
        let sum = &mut sums[place];
        (sum.amount, sum.thread) =
            (sum.amount.plus(Amount { bytes: block.size, blocks: 1 }), thread);
    }
    sums
}

/// The next line of the user's above `line`. For native code, a Python line says more.
fn caller_of<'a>(line: &Frame, frames: &'a [Cow<Frame>]) -> Option<&'a Frame> {
    let above = &frames[frames.iter().position(|frame| std::ptr::eq(&**frame, line))? + 1..];
    let python = blame(above).filter(|frame| frame.kind != FrameKind::Native);
    let is_other_line = |frame: &&Frame| {
        frame.role == Role::User && frame.function.is_some() && !frame.has_location_of(line)
            || frame.role == Role::User && frame.line.is_none() && frame.function != line.function
    };
    // Workers of `multiprocessing` and xdist start from a string, which nobody can look up.
    let is_findable = |frame: &&Frame| {
        frame.file.as_deref() != Some("<string>")
            || frame.file == line.file
            || line.kind == FrameKind::Native
    };
    let is_own = |frame: &&Frame| is_other_line(frame) && is_findable(frame);
    let mut all = above.iter().map(Cow::as_ref);
    match line.kind {
        FrameKind::Native => {
            let own_python = all.clone().filter(|it| it.kind != FrameKind::Native).find(is_own);
            own_python.or(python).or_else(|| all.find(is_own))
        }
        _ => all.find(is_own),
    }
}

/// The frame without its address, so that two calls on one line are equal.
pub(super) fn plain(frame: &Frame) -> Frame {
    Frame { offset: frame.offset.filter(|_| frame.function.is_none()), ..frame.clone() }
}
