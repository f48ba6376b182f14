//! The events of a trace.
//!
//! To extend the format, add an operation with a new tag, or a field at the end of one. Tags and
//! field orders that are released never change.

use crate::kinds::*;
use crate::raw::{Field, FieldCursor, RawEvent, Shape, Storage};
use crate::{ContextId, NameId, StackId, ThreadId};

/// The driver's code for "out of memory". PyTorch's failures carry it too.
pub const OUT_OF_MEMORY: u16 = 2;
/// The stream of an event that ran on the per-thread default stream. The legacy default is 0.
pub const PER_THREAD_STREAM: u64 = 2;

/// One call of the program, or one measurement.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Event {
    /// Nanoseconds since the trace began, to the microsecond: when the call returned, or, for one
    /// that releases memory, when it began.
    pub time: u64,
    /// Host time spent in the call, in nanoseconds, to 100 ns. 0 where it was not measured.
    pub duration: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    /// The entry point, named by [`Dictionary::api`](crate::Dictionary::api).
    pub api: u16,
    /// The driver's result. If it is not 0, `op` is what was attempted.
    pub status: u16,
    /// The device's ordinal in this process.
    pub device: u8,
    pub context: ContextId,
    pub stream: u64,
    pub op: Op,
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident = $tag:literal $({
        $($(#[$field_doc:meta])* $field:ident: $type:ty as $storage:ident,)*
    })?,)*) => {
        /// What an event says.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub enum Op {
            /// From a newer release.
            #[default]
            Unknown,
            $($(#[$doc])* $name $({ $($(#[$field_doc])* $field: $type,)* })?,)*
        }

        impl Op {
            #[inline(always)]
            fn store(self, raw: &mut RawEvent) {
                let mut cursor = FieldCursor::default();
                raw.shape.tag = match self {
                    Self::Unknown => u8::MAX,
                    $(Self::$name $({ $($field,)* })? => {
                        $($(cursor.put(raw, Storage::$storage, $field.to_word());)*)?
                        $tag
                    })*
                };
            }

            #[inline(always)]
            fn load(raw: &RawEvent) -> Option<Self> {
                let mut cursor = FieldCursor::default();
                Some(match raw.shape.tag {
                    $($tag => Self::$name $({
                        $($field: Field::from_word(cursor.take(raw, Storage::$storage))?,)*
                    })?,)*
                    _ => return None,
                })
            }
        }
    };
}

operations! {
    Alloc = 1 {
        kind: MemoryKind as Trait,
        flags: AllocFlags as WideTrait,
        address: u64 as Address,
        size: u64 as Number,
    },
    /// For a virtual-memory handle or an import, this drops one reference.
    Free = 2 {
        space: Space as Trait,
        address: u64 as Address,
    },
    /// Maps a virtual-memory handle, which then lives until it is unmapped.
    Map = 3 {
        address: u64 as Address,
        size: u64 as Number,
        handle: u64 as Number,
    },
    Unmap = 4 {
        address: u64 as Address,
        size: u64 as Number,
    },
    RetainHandle = 5 {
        handle: u64 as Number,
    },
    Copy = 6 {
        source: Side as Trait,
        destination: Side as Trait,
        flags: CopyFlags as Trait,
        /// These differ from the event's device only where the call or the driver named another.
        source_device: u8 as Trait,
        destination_device: u8 as Trait,
        from: u64 as Address,
        to: u64 as Address,
        bytes: u64 as Number,
        /// For a 2D or 3D copy, the pitch of its device side; otherwise 0.
        pitch: u64 as Number,
    },
    Prefetch = 7 {
        address: u64 as Address,
        size: u64 as Number,
        /// A device ordinal, or -1 for the host.
        target: i64 as Number,
    },
    Advise = 8 {
        /// The driver's `CUmem_advise`.
        advice: u8 as Trait,
        address: u64 as Address,
        size: u64 as Number,
        target: i64 as Number,
    },
    Sync = 9 {
        scope: SyncScope as Trait,
    },
    ContextCreate = 10 {
        primary: bool as Trait,
    },
    /// The event's context ended, by destruction, reset or last release, with the memory in it.
    ContextDestroy = 11,
    ModuleLoad = 12,
    ModuleUnload = 13,
    StreamCreate = 14 {
        non_blocking: bool as Trait,
    },
    StreamDestroy = 15,
    CaptureBegin = 16,
    CaptureEnd = 17,
    /// A launch of a kernel or graph. Only those that fail are recorded.
    Launch = 18,
    SetLimit = 19 {
        /// The driver's `CUlimit`.
        limit: u8 as Trait,
        value: u64 as Number,
    },
    /// A call that only its `api` describes, such as a graph's instantiation or a pool's trim.
    Other = 20,
    /// Kernels or graphs were launched since the last such event, the latest on its stream. It
    /// comes before the next call that [can wait for them](Op::can_wait_for_kernels).
    Launched = 31 {
        count: u64 as Number,
    },
    /// The program let go of a tensor that another stream still uses. Its `Free` comes later.
    FreeRequested = 32 {
        address: u64 as Address,
    },
    /// A named stretch of the program begins.
    PhaseBegin = 33 {
        name: NameId as Number,
        key: u64 as Number,
    },
    /// Ends the latest phase with this key that is still open.
    PhaseEnd = 34 {
        key: u64 as Number,
    },
    /// A named moment.
    Mark = 35 {
        name: NameId as Number,
    },
    /// The call before this made an object, for which the driver took `bytes`. It takes memory in
    /// lumps, so most objects show none. `Overhead` has the same bytes.
    ObjectCreate = 40 {
        kind: DriverObject as Trait,
        handle: u64 as Address,
        bytes: i64 as Number,
    },
    /// More of a module's code was loaded.
    ObjectGrow = 41 {
        kind: DriverObject as Trait,
        handle: u64 as Address,
        bytes: i64 as Number,
    },
    /// `bytes` is negative where the driver gave memory back. The handle may be used again.
    ObjectDestroy = 42 {
        kind: DriverObject as Trait,
        handle: u64 as Address,
        bytes: i64 as Number,
    },
    /// The block that holds `address` was offered to other processes. `key` is a hash of its IPC handle.
    Export = 43 {
        address: u64 as Address,
        key: u64 as Number,
    },
    /// The imported block at `address` is the one that another process exported with this key.
    Import = 44 {
        address: u64 as Address,
        key: u64 as Number,
    },
    /// The most that an allocator may hold on the event's device. It comes before its refusal.
    AllocatorLimit = 56 {
        allocator: u8 as Trait,
        bytes: u64 as Number,
    },
    /// The card had no room for the block that this thread is allocating, so `bytes` of it are in
    /// host memory. Its `Alloc` follows, as if it were on the card.
    Spill = 45 {
        space: Space as Trait,
        address: u64 as Address,
        bytes: u64 as Number,
    },
    /// A block that had spilled was moved to the card.
    SpillReturn = 46 {
        space: Space as Trait,
        address: u64 as Address,
    },
    /// Pieces of a live block have moved, and `bytes` of it are now in host memory.
    SpillMove = 60 {
        space: Space as Trait,
        address: u64 as Address,
        bytes: u64 as Number,
    },
    /// The bytes that one exchange moved each way, and how long the device stood still for it.
    SpillTraffic = 61 {
        to_card: u64 as Number,
        to_host: u64 as Number,
        nanoseconds: u64 as Number,
    },
    /// A request could not spill. With it, `wanted` bytes would have been on the host.
    SpillRefusal = 62 {
        /// `GPUMEMTRACE_SPILL`.
        limit: u64 as Number,
        wanted: u64 as Number,
    },
    /// A launch or a fill pointed here. Unless every use is recorded, this is said once in a period.
    Use = 47 {
        address: u64 as Address,
    },
    /// The blocks here can be reached in ways that the trace does not show.
    Reachable = 48 {
        space: Space as Trait,
        address: u64 as Address,
        size: u64 as Number,
    },
    /// A period of launches ends.
    Watched = 49 {
        /// Some of its uses could not be seen.
        is_blind: bool as Trait,
        has_every_use: bool as Trait,
        /// The launches so far that pointed into device memory.
        launches: u64 as Number,
    },
    /// How often a kernel has been launched so far.
    KernelCount = 81 {
        kernel: u32 as Number,
        launches: u64 as Number,
    },
    /// Device memory that the driver took, or gave back, measured around one call.
    Overhead = 64 {
        cause: OverheadCause as Trait,
        bytes: i64 as Number,
    },
    /// The driver's figures for the whole card.
    DeviceSample = 65 {
        /// Whether the card's processes follow, as `ProcessSample`s that replace the last list.
        lists_processes: bool as Trait,
        free: u64 as Number,
        total: u64 as Number,
    },
    ProcessSample = 66 {
        whose: Whose as Trait,
        pid: u32 as Number,
        bytes: u64 as Number,
    },
    /// What the driver holds for stream-ordered and graph allocations, in use or not.
    DriverPoolSample = 67 {
        stream_ordered: u64 as Number,
        graph: u64 as Number,
    },
    /// Host memory. A figure that is unknown or unlimited is 0.
    HostSample = 68 {
        resident: u64 as Number,
        cgroup_used: u64 as Number,
        cgroup_limit: u64 as Number,
        machine_available: u64 as Number,
        machine_total: u64 as Number,
        /// The part of `cgroup_used` that is cached files, which give way.
        cgroup_cache: u64 as Number,
    },
    /// Who holds the memory of the `HostSample` that follows: that of the cgroup if it has a limit,
    /// or else of the machine.
    HostShares = 70 {
        /// The processes that this one started, and theirs.
        workers: u16 as WideTrait,
        /// How many processes of its cgroup the kernel has killed for lack of memory. It wraps.
        kills: u16 as WideTrait,
        /// Anonymous memory: this process's, what its workers add to that, and every process's.
        own: u64 as Number,
        /// 0 unless it was measured.
        of_workers: u64 as Number,
        of_all: u64 as Number,
        shared: u64 as Number,
        /// Of the file system /dev/shm.
        shm_used: u64 as Number,
        shm_size: u64 as Number,
    },
    /// From CUPTI's counters, which report late.
    Paging = 72 {
        kind: Paging as Trait,
        address: u64 as Address,
        /// 0 for a fault.
        bytes: u64 as Number,
        /// When it happened.
        at: u64 as Number,
    },
    /// Events are missing here.
    Gap = 69 {
        lost: u64 as Number,
    },
    /// Our pool's counters so far, for one kind of memory on the event's device.
    PoolSample = 80 {
        kind: MemoryKind as Trait,
        allocations: u64 as Number,
        frees: u64 as Number,
        /// Allocations that needed the driver.
        misses: u64 as Number,
        /// Calls that took, moved or returned memory.
        driver_calls: u64 as Number,
        held: u64 as Number,
        peak_held: u64 as Number,
    },
    /// This thread is now in a pass. The event's stack is the Python code that called it.
    PassBegin = 96 {
        kind: PassKind as Trait,
        /// How many of this thread's passes lie around it. Any others that are open end here.
        depth: u8 as Trait,
        flags: PassFlags as Trait,
        /// What autocast casts to. `NONE` if it is off.
        autocast: ElementType as Trait,
        /// Python's `id()` of the module or the optimizer, and its class. A backward pass has none.
        subject: u64 as Number,
        class: NameId as Number,
    },
    /// Ends all of this thread's passes but the outermost `depth`.
    PassEnd = 97 {
        depth: u8 as Trait,
    },
    /// A tensor that was given to the pass that this thread has just begun.
    PassInput = 98 {
        element: ElementType as Trait,
        /// How many of the sizes count. Beyond five, the last is the product of the rest.
        dimensions: u8 as Trait,
        /// The length of the list or tuple that it was given in, or 0.
        list_length: u16 as WideTrait,
        /// Its keyword or key, if it has one that is known to be harmless.
        name: NameId as Number,
        size_0: u64 as Number,
        size_1: u64 as Number,
        size_2: u64 as Number,
        size_3: u64 as Number,
        size_4: u64 as Number,
    },
    /// What this thread's call of `generate` was asked for. 0 is unknown.
    Generation = 99 {
        /// The prompts, before beams or several answers multiply them.
        batch: u64 as Number,
        beams: u64 as Number,
        answers: u64 as Number,
        /// The tokens that a sequence starts with, and the most that it may get on top.
        prompt_length: u64 as Number,
        most_new_tokens: u64 as Number,
    },
    /// This thread's allocations are made so from here on, until its next `Mode` or `PassBegin`.
    Mode = 100 {
        flags: PassFlags as Trait,
        autocast: ElementType as Trait,
    },
    /// The event's stack lies in a compiled graph, between the uses of the weights whose storage
    /// begins at these addresses. They are the same if its own kernel takes one, and 0 for none.
    AmongWeights = 101 {
        before: u64 as Address,
        after: u64 as Address,
    },
    /// A call gave the GPU work while it was being timed. Each has a number of its own.
    GpuCall = 120 {
        /// It is the first launch of its kernel.
        is_first: bool as Trait,
        call: u32 as Number,
    },
    /// More of the pointers among the arguments of this thread's last `GpuCall`. 0 is none.
    GpuArguments = 121 {
        first: u64 as Address,
        second: u64 as Address,
        third: u64 as Address,
        fourth: u64 as Address,
    },
    /// What the GPU did for a `GpuCall`, or for call 0 if that is not known. CUPTI reports it late,
    /// and numbers the event's stream its own way.
    GpuRan = 122 {
        work: GpuWork as Trait,
        is_in_graph: bool as Trait,
        uses_shared_memory: bool as Trait,
        call: u32 as Number,
        /// A kernel's, mangled.
        name: NameId as Number,
        start: u64 as Address,
        nanoseconds: u64 as Number,
        /// A kernel's threads, or else bytes.
        amount: u64 as Number,
    },
}

impl Op {
    /// Whether the call's time may include that of kernels launched before it.
    #[inline]
    pub fn can_wait_for_kernels(&self) -> bool {
        matches!(
            self,
            Self::Copy { .. } | Self::Sync { .. } | Self::Free { space: Space::Linear, .. }
        )
    }

    /// Whether this is a call of the program, not something that we measured or noted.
    pub fn is_call(&self) -> bool {
        !matches!(
            self,
            Self::Unknown
                | Self::Launched { .. }
                | Self::PhaseBegin { .. }
                | Self::PhaseEnd { .. }
                | Self::Mark { .. }
                | Self::ObjectCreate { .. }
                | Self::ObjectGrow { .. }
                | Self::ObjectDestroy { .. }
                | Self::Export { .. }
                | Self::Import { .. }
                | Self::AllocatorLimit { .. }
                | Self::Spill { .. }
                | Self::SpillReturn { .. }
                | Self::SpillMove { .. }
                | Self::SpillTraffic { .. }
                | Self::SpillRefusal { .. }
                | Self::Use { .. }
                | Self::Reachable { .. }
                | Self::Watched { .. }
                | Self::KernelCount { .. }
                | Self::Overhead { .. }
                | Self::DeviceSample { .. }
                | Self::ProcessSample { .. }
                | Self::DriverPoolSample { .. }
                | Self::HostSample { .. }
                | Self::HostShares { .. }
                | Self::Paging { .. }
                | Self::Gap { .. }
                | Self::PoolSample { .. }
                | Self::PassBegin { .. }
                | Self::PassEnd { .. }
                | Self::PassInput { .. }
                | Self::Generation { .. }
                | Self::Mode { .. }
                | Self::AmongWeights { .. }
                | Self::GpuCall { .. }
                | Self::GpuArguments { .. }
                | Self::GpuRan { .. }
                | Self::Alloc { kind: MemoryKind::PoolSlab, .. }
                | Self::Free { space: Space::PoolSlab, .. }
        )
    }
}

impl From<&Event> for RawEvent {
    #[inline(always)]
    fn from(event: &Event) -> Self {
        let Event { time, duration, thread, stack, api, status, device, context, stream, op } =
            *event;
        let shape =
            Shape { device, api, status, thread, stack, context, stream, ..Shape::default() };
        let mut raw = Self { shape, time, duration, ..Self::default() };
        op.store(&mut raw);
        raw
    }
}

impl From<&RawEvent> for Event {
    #[inline(always)]
    fn from(raw: &RawEvent) -> Self {
        let Shape { device, api, status, thread, stack, context, stream, .. } = raw.shape;
        let (time, duration, op) = (raw.time, raw.duration, Op::load(raw).unwrap_or_default());
        Self { time, duration, thread, stack, api, status, device, context, stream, op }
    }
}
