//! A stretch that `--kernels` timed: the calls, the blocks that they pointed to, and what the GPU did.

use super::{Model, Moment};
use gpumemtrace_capture::gpu::{KernelCounters, TimedStretch};
use gpumemtrace_capture::ledger::{Block, Fate, Observer};
use gpumemtrace_capture::{Event, GpuWork, NameId, Op, Space, StackId, ThreadId};
use gpumemtrace_trace::frameworks::BufferUse;
use gpumemtrace_trace::frameworks::kernel_names::{self, KernelClass};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// Far beyond what is recorded. They keep the sums of a damaged trace from overflowing.
const MOST_ITEMS: usize = 1 << 20;
const LARGEST_FIGURE: u64 = 1 << 42;
/// The nanoseconds that a launch takes to return once its kernel has started.
const LONGEST_RETURN: u64 = 50_000;

#[derive(Default)]
pub struct GpuStretch {
    /// In the program's order.
    pub calls: Vec<WorkOrder>,
    pub waits: Vec<HostWait>,
    /// In order of their start.
    pub activities: Vec<GpuActivity>,
    /// By their serial, the blocks that calls pointed to.
    pub blocks: FxHashMap<u64, BlockLife>,
}

/// A call that gave the GPU work.
pub struct WorkOrder {
    pub position: u64,
    /// When it returned.
    pub time: u64,
    pub stack: StackId,
    /// It is a kernel's first launch, or was held up for the counters.
    pub is_first: bool,
    /// In the order of its arguments.
    pub blocks: Vec<BlockUse>,
    pub counters: Option<KernelCounters>,
}

#[derive(Clone, Copy)]
pub struct BlockUse {
    pub serial: u64,
    /// From the lowest pointer to the block's end.
    pub bytes: u64,
    pub pointers: u32,
}

pub struct BlockLife {
    /// Indices of calls.
    pub users: Vec<usize>,
    pub is_freed: bool,
}

/// A call that may have waited for the GPU.
pub struct HostWait {
    pub position: u64,
    pub times: Range<u64>,
    pub stack: StackId,
}

pub struct GpuActivity {
    pub work: GpuWork,
    pub device: u8,
    pub stream: u64,
    pub start: u64,
    pub duration: u64,
    /// A kernel's threads, or else bytes. 0 if unknown.
    pub amount: u64,
    pub name: Arc<WorkName>,
    /// The index of its call.
    pub call: Option<usize>,
    pub is_in_graph: bool,
    pub uses_shared_memory: bool,
}

pub struct WorkName {
    pub symbol: String,
    pub short: String,
    pub class: KernelClass,
}

impl WorkName {
    fn new(work: GpuWork, symbol: Option<&str>) -> Arc<Self> {
        let symbol = match work {
            GpuWork::Kernel => symbol.unwrap_or("a kernel"),
            GpuWork::CopyToGpu => "copy to the GPU",
            GpuWork::CopyToHost => "copy to the host",
            GpuWork::CopyOnGpu => "copy on the GPU",
            GpuWork::CopyToPeer => "copy to another GPU",
            GpuWork::Fill => "fill",
        };
        let (short, class) = (kernel_names::short_name(symbol), kernel_names::class(symbol));
        Arc::new(Self { symbol: symbol.to_owned(), short, class })
    }
}

impl GpuActivity {
    pub fn end(&self) -> u64 {
        self.start + self.duration
    }
}

impl GpuStretch {
    /// An idle GPU starts a kernel as its launch returns. If a tenth of them seem to start well
    /// before that, its clock is behind the host's.
    fn align_clocks(&mut self) {
        let lead = |it: &GpuActivity| {
            let call = self.call_of(it).filter(|call| !call.is_first && it.work == GpuWork::Kernel);
            call.map(|call| call.time.saturating_sub(it.start).min(LARGEST_FIGURE))
        };
        let mut leads = Vec::from_iter(self.activities.iter().filter_map(lead));
        leads.sort_unstable();
        let behind =
            leads.get(leads.len().saturating_sub(3) * 9 / 10).filter(|&&it| it > LONGEST_RETURN);
        if let Some(behind) = behind {
            self.activities.iter_mut().for_each(|it| it.start += behind);
        }
    }

    pub fn call_of(&self, activity: &GpuActivity) -> Option<&WorkOrder> {
        self.calls.get(activity.call?)
    }

    pub fn stack_of(&self, activity: &GpuActivity) -> StackId {
        self.call_of(activity).map_or(StackId::NONE, |call| call.stack)
    }
}

/// Follows the blocks that a kernel can point to.
#[derive(Default)]
struct StretchReader {
    stretch: GpuStretch,
    live: BTreeMap<u64, Block>,
    by_number: FxHashMap<u32, usize>,
    latest: FxHashMap<ThreadId, usize>,
    /// The number of each activity's call.
    numbers: Vec<u32>,
    names: FxHashMap<(GpuWork, NameId), Arc<WorkName>>,
}

impl Observer for StretchReader {
    fn born(&mut self, block: &Block) {
        let has_address = matches!(block.space(), Space::Linear | Space::Tensor);
        if has_address && (block.is_in_use() || block.is_managed_in_use()) {
            self.live.insert(block.address, *block);
        }
    }

    fn died(&mut self, block: &Block, _: Fate) {
        self.became_segment(block);
        self.stretch.blocks.entry(block.serial).and_modify(|it| it.is_freed = true);
    }

    fn became_segment(&mut self, block: &Block) {
        if self.live.get(&block.address).is_some_and(|it| it.serial == block.serial) {
            self.live.remove(&block.address);
        }
    }
}

impl StretchReader {
    fn event(&mut self, model: &Model, event: &Event, position: u64) {
        let (dictionary, stretch) = (model.dictionary(), &mut self.stretch);
        let (time, stack) = (event.time, event.stack);
        match event.op {
            Op::GpuCall { is_first, call } => {
                self.by_number.insert(call, stretch.calls.len());
                self.latest.insert(event.thread, stretch.calls.len());
                let (blocks, counters) = (Vec::new(), dictionary.gpu.counters.get(&call).copied());
                stretch.calls.push(WorkOrder { position, time, stack, is_first, blocks, counters });
            }
            Op::GpuArguments { first, second, third, fourth } => {
                [first, second, third, fourth]
                    .into_iter()
                    .for_each(|it| _ = self.point(model, event, it));
            }
            Op::GpuRan {
                work,
                is_in_graph,
                uses_shared_memory,
                call,
                name,
                start,
                nanoseconds,
                amount,
            } => {
                let named = || WorkName::new(work, dictionary.name(name));
                self.numbers.push(call);
                stretch.activities.push(GpuActivity {
                    work,
                    device: event.device,
                    stream: event.stream,
                    start: start.min(u64::MAX / 4),
                    duration: nanoseconds.min(LARGEST_FIGURE),
                    amount: amount.min(LARGEST_FIGURE),
                    name: self.names.entry((work, name)).or_insert_with(named).clone(),
                    call: None,
                    is_in_graph,
                    uses_shared_memory,
                });
            }
            Op::Sync { .. } | Op::Copy { .. } | Op::Free { space: Space::Linear, .. } => {
                // A release has the time at which it began.
                let start = match event.op {
                    Op::Free { .. } => time,
                    _ => time.saturating_sub(event.duration),
                };
                let times = start..start.saturating_add(event.duration);
                stretch.waits.push(HostWait { position, times, stack });
            }
            _ => {}
        }
        if let Op::Copy { from, to, .. } = event.op {
            [to, from].into_iter().for_each(|it| _ = self.point(model, event, it));
        }
    }

    /// The thread's latest call has this pointer.
    fn point(&mut self, model: &Model, event: &Event, address: u64) -> Option<()> {
        let index = *self.latest.get(&event.thread)?;
        let (_, block) =
            self.live.range(..=address).next_back().filter(|it| address < it.1.end())?;
        if let Some(BufferUse::Workspace(_)) = model.facts().stack(block.stack).buffer {
            return None;
        }
        let (serial, bytes) = (block.serial, (block.end() - address).min(LARGEST_FIGURE));
        let call = &mut self.stretch.calls[index];
        // The call before a copy's event is another, if that copy got no number.
        if matches!(event.op, Op::Copy { .. }) && call.stack != event.stack {
            return None;
        }
        if let Some(known) = call.blocks.iter_mut().find(|it| it.serial == serial) {
            (known.bytes, known.pointers) =
                (known.bytes.max(bytes), known.pointers.saturating_add(1));
        } else if call.blocks.len() < 1 << 12 {
            call.blocks.push(BlockUse { serial, bytes, pointers: 1 });
            let life = self.stretch.blocks.entry(serial);
            life.or_insert(BlockLife { users: Vec::new(), is_freed: false }).users.push(index);
        }
        Some(())
    }

    fn finish(self, model: &Model) -> GpuStretch {
        let Self { mut stretch, by_number, numbers, .. } = self;
        for (activity, number) in stretch.activities.iter_mut().zip(numbers) {
            activity.call = by_number.get(&number).copied();
        }
        stretch.align_clocks();
        // A launch that was counted was not timed, but its counters have its time.
        let counted = stretch.calls.iter().enumerate().filter_map(|(index, call)| {
            let (counters, dictionary) = (call.counters?, model.dictionary());
            let kernel = dictionary.kernels().find(|it| Some(it.id) == counters.kernel)?;
            let duration = (counters.nanoseconds as u64).min(LARGEST_FIGURE);
            Some(GpuActivity {
                work: GpuWork::Kernel,
                device: model.main_device(),
                stream: 0,
                start: call.time.saturating_sub(duration).min(u64::MAX / 4),
                duration,
                amount: 0,
                name: WorkName::new(GpuWork::Kernel, Some(&kernel.name)),
                call: Some(index),
                is_in_graph: false,
                uses_shared_memory: (kernel.static_shared_bytes, kernel.dynamic_shared_bytes)
                    != (0, 0),
            })
        });
        stretch.activities.extend(counted);
        stretch.activities.sort_by_key(|it| it.start);
        stretch
    }
}

impl Model {
    /// Replays each in turn. One that the size cap has dropped is empty.
    pub fn gpu_stretches(&self) -> impl Iterator<Item = GpuStretch> {
        self.dictionary().gpu.samples.values().map(|it| self.gpu_stretch(it))
    }

    fn gpu_stretch(&self, stretch: &TimedStretch) -> GpuStretch {
        // Events have their times to the microsecond.
        let mut cursor = self.cursor(Moment::Time(stretch.began.saturating_sub(1000)));
        let mut reader = StretchReader::default();
        cursor.ledger().blocks().for_each(|block| reader.born(block));
        while let Some((event, ledger)) = cursor.step(&mut reader)
            && stretch.ended.is_none_or(|end| event.time <= end)
            && reader.stretch.calls.len().max(reader.numbers.len()) < MOST_ITEMS
        {
            reader.event(self, event, ledger.position());
        }
        reader.finish(self)
    }
}
