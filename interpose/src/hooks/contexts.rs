//! The creation and end of contexts. Retains and releases in between are not events.

use crate::abi::{Api, Handle, SUCCESS, Status};
use crate::arguments::Arg;
use crate::call::{Call, with_call};
use crate::layers::DriverRequest;
use crate::session::LiveContext;
use crate::threads::lock;
use crate::{allocators, driver, measuring};
use gpumemtrace_capture::{Op, OverheadCause, SyncScope};
use std::cell::LazyCell;

/// Starts the session if `cuInit` succeeded.
pub fn after_init(status: Status) -> Status {
    if status == SUCCESS {
        with_call(Api::NONE, &|| status, |_| allocators::start());
    }
    status
}

pub fn create(call: &mut Call, out: Arg<Handle>, device: i32) -> Status {
    run_creation(call, out, device as u8, false)
}

pub fn retain_primary(call: &mut Call, out: Arg<Handle>, device: i32) -> Status {
    let (contexts, device) = (&call.session.contexts, device as u8);
    let _changing = lock(&contexts.primary_change);
    let known = contexts.primary(device);
    if !driver::primary_context_is_active(device).unwrap_or(known.is_some()) {
        return run_creation(call, out, device, true);
    }
    call.run_untimed();
    if call.succeeded() {
        if known.is_none() {
            call.session.define_device(device);
            contexts.adopt_as_primary(out.get(), device);
        }
        contexts.add_references(out.get(), 1);
    }
    call.status
}

fn run_creation(call: &mut Call, out: Arg<Handle>, device: u8, primary: bool) -> Status {
    let contexts = &call.session.contexts;
    call.session.define_device(device);
    call.set_context(LiveContext { device, ..LiveContext::default() });
    let bytes = measuring::measure_context_creation(call, device);
    if call.succeeded() {
        call.set_context(contexts.begin(out.get(), device, primary));
        contexts.add_references(out.get(), 1);
    }
    call.record(Op::ContextCreate { primary });
    call.note_overhead(OverheadCause::Context, bytes);
    if call.succeeded() {
        call.sample_now();
    }
    call.status
}

pub fn destroy(call: &mut Call, handle: Handle) -> Status {
    run_ending(call, call.session.contexts.by_handle(handle), || true)
}

pub fn attach(call: &mut Call, out: Arg<Handle>) -> Status {
    call.run_untimed();
    if call.succeeded() {
        call.session.contexts.add_references(out.get(), 1);
    }
    call.status
}

pub fn detach(call: &mut Call, handle: Handle) -> Status {
    let contexts = &call.session.contexts;
    run_ending(call, contexts.by_handle(handle), || contexts.add_references(handle, -1) == 0)
}

pub fn release_primary(call: &mut Call, device: i32) -> Status {
    let (contexts, device) = (&call.session.contexts, device as u8);
    let _changing = lock(&contexts.primary_change);
    let (handle, context) = contexts.primary(device).unzip();
    run_ending(call, context, || {
        let remaining = contexts.add_references(handle.unwrap_or(0), -1);
        !driver::primary_context_is_active(device).unwrap_or(remaining > 0)
    })
}

pub fn reset_primary(call: &mut Call, device: i32) -> Status {
    let contexts = &call.session.contexts;
    let _changing = lock(&contexts.primary_change);
    run_ending(call, contexts.primary(device as u8).map(|(_, context)| context), || true)
}

/// Runs a call that may end `context`; `ended` says afterwards whether it did.
fn run_ending(
    call: &mut Call,
    context: Option<LiveContext>,
    ended: impl FnOnce() -> bool,
) -> Status {
    let ended = LazyCell::new(|| context.filter(|_| ended()));
    call.session.sampler.note_memory_change();
    call.run_as(&DriverRequest::EndContext { ended: &|| *ended });
    call.session.sampler.note_memory_change();
    call.set_context(context.unwrap_or_default());
    if !call.succeeded() {
        call.record(Op::ContextDestroy);
    } else if let Some(context) = *ended {
        call.session.contexts.end(context);
        crate::uses::watcher().inspect(|watcher| watcher.forget_kernel_handles());
        call.record(Op::ContextDestroy);
    }
    call.status
}

pub fn set_limit(call: &mut Call, limit: u32, value: u64) -> Status {
    measuring::run_and_record(
        call,
        OverheadCause::Limit,
        Op::SetLimit { limit: limit as u8, value },
    );
    call.status
}

pub fn synchronize(call: &mut Call, handle: Handle) -> Status {
    if let Some(context) = (handle != 0).then(|| call.session.contexts.by_handle(handle)).flatten()
    {
        call.set_context(context);
    }
    call.run_and_record(Op::Sync { scope: SyncScope::Context })
}
