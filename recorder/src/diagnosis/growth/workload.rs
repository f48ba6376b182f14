//! Tells blocks that get larger with the program's work from those that grow on their own.

use crate::index::activity::Track;
use crate::model::Sites;
use crate::model::steps::Loop;
use gpumemtrace_capture::StackId;
use std::ops::Range;

/// PyTorch gives a request above this size a block that is up to this much larger.
const UNSPLIT_REMAINDER: u64 = 1 << 20;

/// Blocks that get larger are no leak if the work does too: longer sequences, larger batches.
pub(super) fn follows_workload(resized: &Track, around: &Loop, sites: &Sites) -> bool {
    let Some(own) = Sizes::of(resized, &around.span) else { return false };
    // Attention grows with the square of the length, so a temporary may grow by only the root.
    let keeps_pace = |sizes: Sizes| sizes.rise() && sizes.factor() >= own.factor().sqrt() * 0.95;
    let temporary_grows = |track: &Track| {
        let mut later = track.points.iter().skip(track.points.len() / 2);
        later.any(|point| point.low.bytes == 0)
            && Sizes::of(track, &around.span).is_some_and(keeps_pace)
    };
    is_decoding(resized.stack(), sites)
        || around.members.iter().any(|(_, track)| temporary_grows(track))
}

/// Whether the stack is that of a language model which generates text, or of its attention cache.
pub(crate) fn is_decoding(stack: StackId, sites: &Sites) -> bool {
    sites.symbols().python_stack(stack).iter().any(|frame| {
        frame.function.as_deref() == Some("generate")
            || frame
                .file
                .as_deref()
                .is_some_and(crate::frameworks::transformers::keeps_attention_cache)
    })
}

/// The quartiles of the sizes of a stack's blocks, in each half of a span.
struct Sizes {
    early: [u64; 3],
    late: [u64; 3],
}

impl Sizes {
    fn of(track: &Track, span: &Range<u64>) -> Option<Self> {
        let inside = track.points.iter().filter(|point| span.contains(&point.clock));
        let mut sizes: Vec<u64> = inside.map(|point| point.largest_block).collect();
        let half = Some(sizes.len() / 2).filter(|&half| half > 0)?;
        let quartiles = |sizes: &mut [u64]| {
            sizes.sort_unstable();
            [1, 2, 3].map(|quarter| sizes[sizes.len() * quarter / 4])
        };
        let (early, late) = sizes.split_at_mut(half);
        Some(Self { early: quartiles(early), late: quartiles(late) })
    }

    fn factor(&self) -> f64 {
        self.late[1] as f64 / self.early[1].max(1) as f64
    }

    /// By more than ragged batches or the allocator's rounding explain.
    fn rise(&self) -> bool {
        let rounding = if self.early[1] > UNSPLIT_REMAINDER { UNSPLIT_REMAINDER } else { 0 };
        self.late[0] >= self.early[2] && self.late[1] > self.early[1].saturating_add(rounding)
    }
}
