//! Finds the out-of-memory failures, and which of them were retried with success.

use super::activity::Activity;
use crate::symbols::Symbols;
use gpumemtrace_capture::{AllocFlags, Event, MemoryKind, OUT_OF_MEMORY, Op};
use std::sync::Arc;

/// A longer list keeps the first few failures and the latest ones.
const MAX_FAILURES: usize = 64;
const FIRST_KEPT: usize = 8;
/// Handling an error, and even saving a checkpoint, takes fewer allocations than this.
const SURVIVAL_ALLOCATIONS: u64 = 200;

/// One request that did not fit, however many calls it took to find that out.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The failed call, or PyTorch's report of it.
    pub event: Event,
    /// How many events came before it.
    pub position: u64,
    /// 0 for a call that names no size, such as a launch.
    pub requested_bytes: u64,
    /// What PyTorch asked of the driver for it. `None` if it did not ask, as under a cap.
    pub driver_bytes: Option<u64>,
    /// The same request, or another from the same place, later succeeded.
    pub recovered: bool,
    /// The history of each stack up to that moment.
    pub(crate) activity: Arc<Activity>,
    stage: Stage,
    later_allocations: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The driver refused PyTorch, which now empties its cache and asks again.
    InsideTorch,
    /// The thread has allocated nothing since.
    Fresh,
    Past,
}

impl Failure {
    /// What was asked for. `None` for a call that is no allocation.
    pub fn kind(&self) -> Option<MemoryKind> {
        match self.event.op {
            Op::Alloc { kind, .. } => Some(kind),
            _ => None,
        }
    }

    /// Whether the program went on to allocate much more, with or without a retry.
    pub fn was_survived(&self) -> bool {
        self.recovered || self.later_allocations >= SURVIVAL_ALLOCATIONS
    }

    /// Whether PyTorch's allocator was asking.
    pub fn by_torch(&self) -> bool {
        matches!(self.event.op, Op::Alloc { kind, flags, .. }
            if kind == MemoryKind::Tensor || flags.contains(AllocFlags::TORCH))
    }
}

#[derive(Default)]
pub(crate) struct FailureLog {
    pub failures: Vec<Failure>,
    /// How many more there were.
    pub omitted: u64,
    /// Whether any failure could still be retried.
    watching: bool,
}

impl FailureLog {
    #[inline]
    pub fn event(
        &mut self,
        event: &Event,
        position: u64,
        symbols: &Symbols,
        activity: impl FnOnce() -> Arc<Activity>,
    ) {
        if event.status == OUT_OF_MEMORY {
            self.failed(event, position, activity());
        } else if self.watching && event.status == 0 && event.op.is_call() {
            self.succeeded(event, symbols);
        }
    }

    #[cold]
    fn failed(&mut self, event: &Event, position: u64, activity: Arc<Activity>) {
        self.watching = true;
        let (size, is_report, for_segment) = match event.op {
            Op::Alloc { kind, flags, size, .. } => {
                let holds_tensors = matches!(kind, MemoryKind::Device | MemoryKind::Physical);
                let for_segment = holds_tensors && flags.contains(AllocFlags::TORCH);
                (size, kind == MemoryKind::Tensor, for_segment)
            }
            _ => (0, false, false),
        };
        let mut failure = Failure {
            event: *event,
            position,
            requested_bytes: size,
            driver_bytes: for_segment.then_some(size),
            recovered: false,
            later_allocations: 0,
            activity,
            stage: if for_segment { Stage::InsideTorch } else { Stage::Fresh },
        };
        if matches!(event.op, Op::Alloc { flags, .. } if flags.contains(AllocFlags::CUPY)) {
            // CuPy asks the driver up to three times before it gives up.
            let is_attempt = |known: &mut Failure| {
                (known.stage, known.event.thread, known.kind(), known.requested_bytes)
                    == (Stage::Fresh, event.thread, Some(MemoryKind::Device), size)
            };
            while self.failures.pop_if(is_attempt).is_some() {
                failure.driver_bytes = Some(size);
            }
        }
        let is_open = |known: &&mut Failure| {
            known.stage == Stage::InsideTorch && known.event.thread == event.thread
        };
        match self.failures.iter_mut().rev().find(is_open) {
            Some(_) if for_segment => {}
            Some(open) if is_report => {
                failure.driver_bytes = open.driver_bytes;
                *open = failure;
            }
            _ => self.push(failure),
        }
    }

    fn push(&mut self, failure: Failure) {
        if self.failures.len() == MAX_FAILURES {
            let recovered = self.failures[FIRST_KEPT..].iter().position(|known| known.recovered);
            self.failures.remove(FIRST_KEPT + recovered.unwrap_or(0));
            self.omitted += 1;
        }
        self.failures.push(failure);
    }

    fn succeeded(&mut self, event: &Event, symbols: &Symbols) {
        let Op::Alloc { kind, flags, size, .. } = event.op else {
            // A launch that works is not recorded, so only other calls can be seen to recover.
            for failure in &mut self.failures {
                let failed = &failure.event;
                failure.recovered |= failed.op == event.op
                    && failed.api == event.api
                    && is_same_place(failed, event, symbols);
            }
            return;
        };
        let by_torch = flags.contains(AllocFlags::TORCH);
        for failure in self.failures.iter_mut().filter(|failure| !failure.recovered) {
            failure.later_allocations += u64::from(failure.stage != Stage::InsideTorch);
            let same_thread = failure.event.thread == event.thread;
            let same_kind = failure.kind() == Some(kind);
            if failure.stage == Stage::InsideTorch {
                // With its cache off PyTorch reports no tensors, so a whole segment counts too.
                let whole =
                    by_torch && kind == MemoryKind::Device && size == failure.requested_bytes;
                if same_thread && (kind == MemoryKind::Tensor || whole) {
                    (failure.recovered, failure.stage) = (true, Stage::Past);
                    if kind == MemoryKind::Tensor {
                        failure.requested_bytes = size;
                    }
                }
            } else if same_kind && failure.event.device == event.device {
                let at_once = same_thread && failure.stage == Stage::Fresh;
                // A block can be a little larger than the request that it serves.
                let same_size = size.checked_sub(failure.requested_bytes).is_some_and(|spare| {
                    spare == 0 || (kind == MemoryKind::Tensor && spare <= size / 16)
                });
                failure.recovered =
                    (at_once && same_size) || is_same_place(&failure.event, event, symbols);
                if same_thread {
                    failure.stage = Stage::Past;
                }
            }
        }
        self.watching = self.failures.iter().any(|failure| !failure.recovered);
    }
}

fn is_same_place(failed: &Event, later: &Event, symbols: &Symbols) -> bool {
    symbols.place(failed.stack).is_some_and(|place| symbols.place(later.stack) == Some(place))
}
