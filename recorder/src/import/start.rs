//! What was live before a snapshot's history begins, worked back from its final state.

use super::snapshot::{Action, Snapshot, Span};
use gpumemtrace_capture::StackId;
use std::collections::BTreeMap;

/// Spans by their address.
pub(super) type Spans = BTreeMap<u64, Span>;

#[derive(Default)]
pub(super) struct State {
    pub segments: Spans,
    /// The mapped ranges of expandable segments.
    pub mapped: Spans,
    pub tensors: Spans,
}

impl State {
    pub fn at_end_of(snapshot: &Snapshot) -> Self {
        let keyed = |span: &Span| (span.address, *span);
        let (mapped, segments) =
            snapshot.segments.iter().map(keyed).partition(|(_, span)| span.is_expandable);
        Self { segments, mapped, tensors: snapshot.tensors.iter().map(keyed).collect() }
    }
}

/// Undoes the history, from its last entry to its first.
pub(super) fn work_back(snapshot: &Snapshot) -> State {
    let mut state = State::at_end_of(snapshot);
    for entry in snapshot.history.iter().rev() {
        let address = entry.span.address;
        // A free's stack is not that of the allocation.
        let earlier = Span { stack: StackId::NONE, ..entry.span };
        match entry.action {
            Action::Alloc => _ = state.tensors.remove(&address),
            Action::Free => _ = state.tensors.insert(address, earlier),
            Action::FreeRequested => {
                state.tensors.entry(address).or_insert(earlier).is_pending_free = false;
            }
            Action::SegmentAlloc => _ = state.segments.remove(&address),
            Action::SegmentFree => _ = state.segments.insert(address, earlier),
            Action::Map => cut_out(&mut state.mapped, &entry.span),
            Action::Unmap => {
                cut_out(&mut state.mapped, &entry.span);
                state.mapped.insert(address, earlier);
            }
            Action::OutOfMemory { .. } | Action::PhaseBegin(_) | Action::PhaseEnd(_) => {}
        }
    }
    state
}

/// The highest of `spans` that shares an address with `range`.
pub(super) fn overlapping(spans: &Spans, range: &Span) -> Option<Span> {
    let (_, last) = spans.range(..range.end()).next_back()?;
    (last.end() > range.address).then_some(*last)
}

fn cut_out(spans: &mut Spans, range: &Span) {
    while let Some(span) = overlapping(spans, range) {
        spans.remove(&span.address);
        if span.address < range.address {
            spans.insert(span.address, Span { size: range.address - span.address, ..span });
        }
        if span.end() > range.end() {
            let (address, size) = (range.end(), span.end() - range.end());
            spans.insert(address, Span { address, size, ..span });
        }
    }
}
