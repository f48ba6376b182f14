//! One hooked call, from the program to the real function and back.

use crate::abi::{Api, Handle, OUT_OF_MEMORY, SUCCESS, Status};
use crate::agent;
use crate::layers::{Beneath, Caller, DriverRequest, LayerStack};
use crate::session::{LiveContext, Session, ThreadState};
use crate::threads::Guard;
use crate::trace::LiveTrace;
use crate::{contents, driver, earlier, lifecycle, uses};
use gpumemtrace_capture::ring::CallOutcome;
use gpumemtrace_capture::{ContextId, Definition, Event, Op, OverheadCause, StackId};
use gpumemtrace_stacks::{Define, Stacks, ThreadStacks};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How many requests for memory have been refused.
pub static REFUSALS: AtomicU64 = AtomicU64::new(0);

pub struct Call<'a> {
    pub session: &'static Session,
    pub thread: &'a mut ThreadState,
    api: Api,
    forward: Forward<'a>,
    /// The real function's result, once it has run.
    pub status: Status,
    pub stream: Handle,
    /// Whether our pool served the call.
    pub pooled: bool,
    context: Option<LiveContext>,
    stack: Option<StackId>,
    /// When the real function returned, and how long it took, if it was timed.
    returned: Option<u64>,
    duration: u64,
}

/// Sends a call through the layers to the real function. A handler may give a request in place of its row's.
type Forward<'a> = &'a dyn Fn(Option<&mut dyn Caller>, Option<&DriverRequest>) -> Status;

/// Runs `handler`, which sends `request` through `layers` to `real` by way of the [`Call`].
/// Whatever goes wrong on our side, the call is made, and the program gets its result and its `errno`.
pub fn dispatch(
    api: Api,
    (layers, request): (LayerStack, &DriverRequest),
    real: &dyn Fn() -> Status,
    handler: &dyn Fn(&mut Call) -> Status,
) -> Status {
    // SAFETY: it returns this thread's `errno`, which lives as long as the thread.
    let errno = unsafe { Cell::from_mut(&mut *libc::__errno_location()) };
    let program_errno = Cell::new(errno.get());
    let real = || {
        errno.set(program_errno.get());
        let status = real();
        program_errno.set(errno.get());
        status
    };
    let forwarded = Cell::new(None);
    let forward: Forward = &|caller, handlers_request| {
        let status =
            Beneath { layers, real: &real, caller }.pass(handlers_request.unwrap_or(request));
        forwarded.set(Some(status));
        status
    };
    let handled = enter(api, forward, |call| {
        let status = handler(call);
        call.sample_if_due();
        status
    });
    let status = handled.or(forwarded.get()).unwrap_or_else(|| forward(None, None));
    errno.set(program_errno.get());
    status
}

/// Runs `work` with a [`Call`]. `None` if nothing is being traced, if this thread is inside a hook
/// already, as when the driver calls its own exports, or if `work` panicked.
#[inline(always)]
pub fn with_call<T>(
    api: Api,
    forward: &dyn Fn() -> Status,
    work: impl FnOnce(&mut Call) -> T,
) -> Option<T> {
    enter(api, &|_, _| forward(), work)
}

#[inline(always)]
fn enter<T>(api: Api, forward: Forward, work: impl FnOnce(&mut Call) -> T) -> Option<T> {
    let mut guard = Guard::enter()?;
    let result = catch_unwind(AssertUnwindSafe(|| {
        let session = lifecycle::current_or_start()?;
        Some(work(&mut Call {
            session,
            thread: guard.thread_state(session),
            api,
            forward,
            status: SUCCESS,
            stream: 0,
            pooled: false,
            context: None,
            stack: None,
            returned: None,
            duration: 0,
        }))
    }));
    result.unwrap_or_else(|_| {
        lifecycle::abandon();
        None
    })
}

impl Call<'_> {
    /// Says which stream the call is on.
    pub fn on(&mut self, stream: Handle) -> &mut Self {
        self.stream = stream;
        self
    }

    /// The stream as a trace numbers it, whichever way the call named a default stream.
    pub fn recorded_stream(&self) -> Handle {
        self.api.stream(self.stream)
    }

    /// Whether work on the call's stream goes into a graph.
    pub fn is_captured(&self) -> bool {
        self.session.is_capturing(self.recorded_stream())
    }

    /// The context that the call acts on: the thread's current one, unless one was set.
    pub fn context(&mut self) -> LiveContext {
        *self.context.get_or_insert_with(|| self.session.current_context(self.thread))
    }

    pub fn set_context(&mut self, context: LiveContext) {
        self.context = Some(context);
    }

    /// For a call that names its device, and needs no context there.
    pub fn set_device(&mut self, device: u8) {
        self.session.define_device(device);
        self.context = Some(LiveContext { device, ..self.context() });
    }

    /// Whether the caller, past the CUDA runtime, is in a library whose name has such a prefix.
    pub fn is_from(&mut self, libraries: &[&str]) -> bool {
        self.session.stacks.called_from(&mut self.thread.stacks, libraries)
    }

    /// Runs the real function without reading the clock.
    pub fn run_untimed(&mut self) -> Status {
        self.status = (self.forward)(Some(self), None);
        self.status
    }

    /// Runs the real function, and notes the time that it took.
    #[inline]
    pub fn run(&mut self) -> Status {
        self.run_timed(None)
    }

    /// The same, where only the handler can tell the layers what the call means.
    pub fn run_as(&mut self, request: &DriverRequest) -> Status {
        self.run_timed(Some(request))
    }

    #[inline]
    fn run_timed(&mut self, request: Option<&DriverRequest>) -> Status {
        let (forward, trace) = (self.forward, self.session.trace);
        let start = trace.map(|trace| trace.now());
        self.status = forward(Some(self), request);
        if let Some((trace, start)) = trace.zip(start) {
            let end = trace.now();
            (self.returned, self.duration) = (Some(end), end.saturating_sub(start));
        }
        self.status
    }

    pub fn succeeded(&self) -> bool {
        self.status == SUCCESS
    }

    pub fn run_and_record(&mut self, op: Op) -> Status {
        self.run();
        self.record(op)
    }

    /// Runs and records a call that releases memory. Its event takes its place first: otherwise
    /// another thread could be seen to get the same address before it was free.
    pub fn run_release(&mut self, op: Op) -> Status {
        let Some(trace) = self.session.trace else { return self.run_untimed() };
        agent::recorded(&op, 0);
        earlier::note(&op);
        let event = self.event(op);
        contents::hear(self.session, || event);
        let pending = trace.begin(&event);
        self.session.sampler.note_memory_change();
        self.run_untimed();
        self.session.sampler.note_memory_change();
        let outcome = CallOutcome {
            status: self.status as u16,
            duration: trace.now().saturating_sub(event.time),
        };
        // The recorder takes a call that keeps it waiting for a success.
        if pending.is_some_and(|pending| !trace.complete(pending, outcome)) && !self.succeeded() {
            self.record(op);
        }
        self.status
    }

    /// Records the call, and returns its status. Of several events, the first gets the duration.
    pub fn record(&mut self, op: Op) -> Status {
        if let Some(trace) = self.session.trace {
            earlier::note(&op);
            if self.status == OUT_OF_MEMORY {
                REFUSALS.fetch_add(1, Relaxed);
                self.sample_now();
                uses::watcher().inspect(|watcher| watcher.end_period());
            }
            let duration = std::mem::take(&mut self.duration);
            let event = Event { status: self.status as u16, duration, ..self.event(op) };
            trace.write(&event);
            contents::hear(self.session, || event);
            agent::recorded(&op, self.status as u16);
        }
        self.status
    }

    /// Records a framework's block, which needs no context. Nearly every event of a PyTorch job
    /// comes this way, with cold caches, so it is one straight run of code.
    #[inline(always)]
    pub fn record_block(&mut self, device: u8, op: Op) {
        let Some(trace) = self.session.trace else { return };
        let time = trace.prepare();
        self.session.define_device(device);
        let (stacks, allocates) = (&self.session.stacks, matches!(op, Op::Alloc { .. }));
        let define = |entry: &Definition| define(trace, entry);
        self.stack.get_or_insert_with(|| {
            stacks.capture_often(&mut self.thread.stacks, (time, allocates), &define)
        });
        let (stack, thread) = (self.stack_of(&op), self.thread.id(trace));
        trace.write(&Event { time, thread, stack, device, op, ..Event::default() });
        contents::hear(self.session, || Event { time, device, op, ..Event::default() });
        agent::recorded(&op, 0);
    }

    /// Notes what a measurement found, and returns the call's status.
    #[inline]
    pub fn note_overhead(&mut self, cause: OverheadCause, bytes: i64) -> Status {
        if bytes != 0 {
            self.note_growth(Op::Overhead { cause, bytes });
        }
        self.status
    }

    #[cold]
    fn note_growth(&mut self, op: Op) {
        if let Some(trace) = self.session.trace {
            trace.write(&self.event(op));
            self.session.sampler.sample_soon();
        }
    }

    /// Records a fact about a call that succeeded, beside the call's own event.
    pub fn note(&mut self, op: Op) -> Status {
        if let Some(trace) = self.session.trace.filter(|_| self.succeeded()) {
            trace.write(&self.event(op));
        }
        self.status
    }

    /// Whether the driver may be asked for its memory figures.
    pub fn can_query_memory(&mut self) -> bool {
        !self.session.captures.any() && self.context().id != ContextId::NONE
    }

    #[inline]
    fn sample_if_due(&mut self) {
        let sampler = &self.session.sampler;
        if sampler.is_due() && self.can_query_memory() && sampler.take_due() {
            self.sample(false);
        }
    }

    /// Samples the call's device, whether or not anything has changed.
    pub fn sample_now(&mut self) {
        self.sample(true);
    }

    #[cold]
    fn sample(&mut self, forced: bool) {
        let Some(trace) = self.session.trace else { return };
        let device = self.context().device;
        let can_query = self.can_query_memory() && driver::current_device() == Some(device);
        self.session.sampler.sample(trace, device, can_query, forced);
    }

    /// An allocating call's stack.
    pub fn stack(&mut self) -> StackId {
        self.capture_once(Stacks::capture_with_modules)
    }

    /// Only an allocation needs to know its module. A pass that begins or ends here is recorded first.
    #[inline(always)]
    fn stack_of(&mut self, op: &Op) -> StackId {
        let allocates = matches!(op, Op::Alloc { .. });
        let stack = self.capture_once(if allocates {
            Stacks::capture_with_modules
        } else {
            Stacks::capture
        });
        if let Some(trace) = self.session.trace {
            let (passes, mut recorder) = self.thread.passes(trace, &self.session.stacks);
            passes.before(&mut recorder, stack, op);
        }
        stack
    }

    #[inline(always)]
    fn capture_once(
        &mut self,
        capture: fn(&Stacks, &mut ThreadStacks, Define) -> StackId,
    ) -> StackId {
        let Some(trace) = self.session.trace else { return StackId::NONE };
        *self.stack.get_or_insert_with(|| {
            capture(&self.session.stacks, &mut self.thread.stacks, &|entry| define(trace, entry))
        })
    }

    #[inline]
    fn event(&mut self, op: Op) -> Event {
        let LiveContext { id: context, device } = self.context();
        let Some(trace) = self.session.trace else { return Event::default() };
        let stack = self.stack_of(&op);
        Event {
            thread: self.thread.id(trace),
            time: self.returned.unwrap_or_else(|| trace.now()),
            api: self.api.number,
            stream: self.recorded_stream(),
            stack,
            device,
            context,
            op,
            ..Event::default()
        }
    }
}

fn define(trace: &LiveTrace, definition: &Definition) -> bool {
    agent::defined(definition);
    trace.define(definition)
}

impl Caller for Call<'_> {
    fn context(&mut self) -> LiveContext {
        Call::context(self)
    }

    fn is_from(&mut self, libraries: &[&str]) -> bool {
        Call::is_from(self, libraries)
    }

    fn note_pooled(&mut self) {
        self.pooled = true;
    }

    fn note_on(&mut self, device: u8, op: Op) {
        if let Some(trace) = self.session.trace {
            trace.write(&Event { device, ..self.event(op) });
        }
    }
}
