//! Memory by call path, from the outermost call down or from the allocating line up.

use super::Sites;
use super::site::by_stack;
use crate::symbols::{Folded, Frame, FrameKind, fold};
use gpumemtrace_capture::StackId;
use gpumemtrace_capture::ledger::Block;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TreeShape {
    /// The roots are the innermost frames.
    pub bottom_up: bool,
    /// Shows the frames of frameworks and libraries too. This reads their binaries.
    pub unfolded: bool,
}

/// Node 0 is the root, and holds everything.
#[derive(Clone, Debug)]
pub struct CallTree {
    pub nodes: Vec<CallNode>,
}

#[derive(Clone, Debug, Default)]
pub struct CallNode {
    /// `None` for the root, and for memory with no stack.
    pub frame: Option<Frame>,
    pub bytes: u64,
    pub blocks: u64,
    /// The largest stack that passes through it.
    pub stack: StackId,
    /// Indices of nodes, largest first.
    pub children: Vec<usize>,
}

impl Sites {
    pub fn call_tree<'a>(
        &self,
        blocks: impl IntoIterator<Item = &'a Block>,
        shape: TreeShape,
    ) -> CallTree {
        let mut stacks = Vec::from_iter(by_stack(blocks));
        stacks.sort_unstable_by_key(|&(key, (bytes, _))| (std::cmp::Reverse(bytes), key));
        let mut nodes = vec![CallNode::default()];
        let mut edges: FxHashMap<(usize, Option<Frame>), usize> = FxHashMap::default();
        for ((stack, _), (bytes, blocks)) in stacks {
            let mut path = vec![0];
            for frame in self.path(stack, shape) {
                let parent = path[path.len() - 1];
                path.push(*edges.entry((parent, frame.clone())).or_insert_with(|| {
                    let child = nodes.len();
                    nodes.push(CallNode { frame, stack, ..CallNode::default() });
                    nodes[parent].children.push(child);
                    child
                }));
            }
            for index in path {
                nodes[index].bytes = nodes[index].bytes.saturating_add(bytes);
                nodes[index].blocks += blocks;
            }
        }
        for index in 0..nodes.len() {
            let mut children = std::mem::take(&mut nodes[index].children);
            children.sort_by_key(|&child| std::cmp::Reverse(nodes[child].bytes));
            nodes[index].children = children;
        }
        CallTree { nodes }
    }

    fn path(&self, stack: StackId, shape: TreeShape) -> Vec<Option<Frame>> {
        // A line that waits for the backward pass is the same line as when it works itself.
        let plain = |frame: &Frame| {
            let kind =
                if frame.kind == FrameKind::Waiting { FrameKind::Python } else { frame.kind };
            Some(Frame { kind, ..super::site::plain(frame) })
        };
        let mut path: Vec<_> = if shape.unfolded {
            self.symbols().stack(stack).iter().map(plain).collect()
        } else {
            let frames = self.symbols().own_stack(stack);
            let blamed = crate::symbols::blame(&frames);
            let kept = fold(&frames).into_iter().filter_map(|line| match line {
                Folded::Frame(frame) => Some(frame),
                Folded::Hidden(_) => None,
            });
            // From the bottom, the user's own line is what groups best.
            kept.skip_while(|&frame| shape.bottom_up && Some(frame) != blamed).map(plain).collect()
        };
        if !shape.bottom_up {
            path.reverse();
        }
        if path.is_empty() { vec![None] } else { path }
    }
}
