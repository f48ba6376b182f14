//! What to change, as data.

mod by_cause;

pub(super) use by_cause::for_failure;

use super::{IdleHolder, Leak, NeighbourFault, OpaquePool, Unexplained};
use crate::model::{Neighbour, Origin, Tally};
use gpumemtrace_capture::AllocatorId;
use std::sync::Arc;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Remedy {
    pub fix: Fix,
    /// `None` where the trace does not tell.
    pub saves_bytes: Option<u64>,
    pub fits: Option<bool>,
}

/// A change to the program or its settings. An [`Origin`] is the line at which to make it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fix {
    StopLeak(Box<Leak>),
    CheckSize(Arc<Origin>),
    ShrinkRequest(Arc<Origin>),
    ShortenGeneration(Arc<Origin>),
    /// The program trains elsewhere, and no backward pass has followed this line.
    NoGrad(Arc<Origin>),
    ShrinkPass {
        line: Arc<Origin>,
        /// Whether a backward pass was seen in the run.
        trains: bool,
    },
    ShrinkState,
    LookAtDriverMemory(Tally),
    HoldLess(Arc<Origin>),
    ShrinkOpaquePool(OpaquePool),
    /// What the framework's own file advises.
    ByFramework(&'static str),
    SynchroniseStreams,
    /// These variables made the request fit in a replay.
    ReplayedSettings(String),
    ExpandableSegments,
    NoSettingFits,
    Simulate,
    PadShapes,
    AllocateEarlier(Arc<Origin>),
    ReleaseIdle(IdleHolder),
    /// Live blocks lie in most of that allocator's segments.
    UnpinIdle(AllocatorId),
    ReuseStreams,
    ShareGraphPool,
    FewerCompiledGraphs,
    TrimGraphMemory,
    ChangeNeighbour(Box<Neighbour>, NeighbourFault),
    FindOtherProcesses,
    RaiseCap {
        allocator: AllocatorId,
        card_free_bytes: u64,
    },
    Investigate(Unexplained),
}
