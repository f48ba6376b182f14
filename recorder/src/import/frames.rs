//! A snapshot's lists of frames, as stacks of the trace.

use crate::pickle::Node;
use crate::trace::TraceBuilder;
use gpumemtrace_capture::definition::Frame;
use gpumemtrace_capture::{FrameId, MAX_STACK_DEPTH, NameId, StackId};
use rustc_hash::FxHashMap;

const MAX_NAME_BYTES: usize = 2048;
const NATIVE_EXTENSIONS: [&str; 14] =
    ["c", "cc", "cpp", "cxx", "cu", "h", "hh", "hpp", "cuh", "inc", "tcc", "S", "rs", "so"];

/// Snapshots share their frames and lists, so each is converted once.
pub(super) struct Stacks<'b> {
    builder: &'b mut TraceBuilder,
    stacks: FxHashMap<u32, StackId>,
    frames: FxHashMap<u32, FrameId>,
}

impl<'b> Stacks<'b> {
    pub fn new(builder: &'b mut TraceBuilder) -> Self {
        Self { builder, stacks: FxHashMap::default(), frames: FxHashMap::default() }
    }

    pub fn stack(&mut self, list: Node) -> StackId {
        let Some(identity) = list.identity() else { return StackId::NONE };
        if let Some(&stack) = self.stacks.get(&identity) {
            return stack;
        }
        let frames = list.items().take(MAX_STACK_DEPTH).filter_map(|frame| self.frame(frame));
        let frames: Vec<FrameId> = frames.collect();
        let stack = self.builder.stack(&frames);
        self.stacks.insert(identity, stack);
        stack
    }

    pub fn name(&mut self, node: Node) -> NameId {
        self.builder.name(shortened(node))
    }

    fn frame(&mut self, node: Node) -> Option<FrameId> {
        let identity = node.identity()?;
        if let Some(&frame) = self.frames.get(&identity) {
            return Some(frame);
        }
        let line = node.get("line").number().and_then(|line| line.try_into().ok()).unwrap_or(0);
        let file = node.get("filename");
        let kind = if is_python(shortened(file), line) { Frame::Python } else { Frame::Source };
        let frame = kind(self.name(node.get("name")), self.name(file), line);
        let frame = self.builder.frame(frame);
        self.frames.insert(identity, frame);
        Some(frame)
    }
}

pub(super) fn shortened(node: Node<'_>) -> &str {
    let text = node.text().unwrap_or_default();
    let end = (0..=MAX_NAME_BYTES).rfind(|&end| text.is_char_boundary(end.min(text.len())));
    &text[..end.unwrap_or(0).min(text.len())]
}

/// With `stacks="all"`, C++ frames are mixed in, and only their file tells them apart.
fn is_python(file: &str, line: u32) -> bool {
    let extension = file.rsplit_once('.').map_or("", |(_, extension)| extension);
    let is_native = matches!(file, "" | "??") || NATIVE_EXTENSIONS.contains(&extension);
    extension == "py" || (line > 0 && !is_native)
}
