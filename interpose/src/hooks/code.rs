//! Modules and launches. They are of interest only for the memory that they take or fail to get.

use crate::abi::{Handle, OUT_OF_MEMORY, Status};
use crate::arguments::Arg;
use crate::call::Call;
use crate::{measuring, uses};
use gpumemtrace_capture::{DriverObject, Op, OverheadCause};

pub fn load(call: &mut Call, out: Arg<Handle>) -> Status {
    let bytes = measuring::run_and_record(call, OverheadCause::Code, Op::ModuleLoad);
    let handle = if call.succeeded() { out.get() } else { 0 };
    call.note(Op::ObjectCreate { kind: DriverObject::Module, handle, bytes })
}

pub fn unload(call: &mut Call, handle: Handle) -> Status {
    let bytes = measuring::run_and_record(call, OverheadCause::Code, Op::ModuleUnload);
    call.session.first_uses.forget_all();
    uses::watcher().inspect(|watcher| watcher.forget_kernel_handles());
    call.note(Op::ObjectDestroy { kind: DriverObject::Module, handle, bytes })
}

/// A call that may load a module's code: all of it, or the kernel whose name is at `name`.
pub fn touch_module(call: &mut Call, handle: Handle, name: u64) -> Status {
    match touch(call, handle ^ name.rotate_left(32)) {
        0 => call.status,
        bytes => call.note(Op::ObjectGrow { kind: DriverObject::Module, handle, bytes }),
    }
}

/// A call that may load a kernel's code.
pub fn touch_kernel(call: &mut Call, kernel: Handle) -> Status {
    touch(call, kernel);
    call.status
}

fn touch(call: &mut Call, key: u64) -> i64 {
    let bytes = run_measuring_first(call, OverheadCause::Code, key);
    if call.status == OUT_OF_MEMORY {
        call.record(Op::ModuleLoad);
    }
    call.note_overhead(OverheadCause::Code, bytes);
    bytes
}

/// One of the old launches, whose arguments were given in earlier calls.
pub fn launch_unseen(call: &mut Call, kernel: Option<Handle>) -> Status {
    uses::after(launch(call, kernel), |watcher| watcher.launched_unseen())
}

/// `kernel` is `None` for a graph, whose memory nodes the driver's pool figure covers.
pub fn launch(call: &mut Call, kernel: Option<Handle>) -> Status {
    let bytes = match kernel {
        Some(kernel) => run_measuring_first(call, OverheadCause::Launch, kernel),
        None => {
            call.run_untimed();
            0
        }
    };
    if !call.succeeded() {
        call.record(Op::Launch);
    } else if let Some(trace) = call.session.trace {
        trace.count_launch(call.recorded_stream());
    }
    call.note_overhead(OverheadCause::Launch, bytes)
}

#[inline]
fn run_measuring_first(call: &mut Call, cause: OverheadCause, key: u64) -> i64 {
    let session = call.session;
    if session.trace.is_some() && !session.captures.any() {
        // Asking the driver would cost more than the rest of the hook. A thread that moves to
        // another context nearly always allocates or copies there first.
        if session.first_uses.is_first(key, call.thread.last_context().id, cause) {
            return measuring::measure(call);
        }
    }
    call.run_untimed();
    0
}
