//! The driver functions that the layers call. Unlike the questions in `driver`, these take memory and wait.

use crate::abi::{
    AccessGrant, AllocationProperties, Handle, IpcHandle, MemoryLocation, NOT_FOUND, NOT_SUPPORTED,
    OUT_OF_MEMORY, SUCCESS, Status,
};
use crate::driver::{self, call_driver, if_ok};
use gpumemtrace_pool::{ALIGNMENT, PAGE};
use std::ffi::CStr;
use std::ops::Range;

pub fn device_attribute(attribute: i32, device: u8) -> Option<i32> {
    let mut value = 0;
    let status = call_driver!(c"cuDeviceGetAttribute"(&mut value => *mut i32, attribute => i32, device.into() => i32));
    if_ok(status, value)
}

/// Whether such memory can be mapped in pages of our size.
pub fn has_pages(properties: &AllocationProperties) -> bool {
    let mut granularity = 0;
    let status = call_driver!(c"cuMemGetAllocationGranularity"(
        &mut granularity => *mut u64, properties => *const AllocationProperties, 0 => i32
    ));
    status == Some(SUCCESS) && PAGE.is_multiple_of(granularity)
}

fn status(status: Option<Status>) -> Status {
    status.unwrap_or(NOT_FOUND)
}

/// Runs `work` with `context` current.
pub fn in_context<T>(context: Handle, work: impl FnOnce() -> T) -> Option<T> {
    if driver::current_context()? == context {
        return Some(work());
    }
    if_ok(call_driver!(c"cuCtxPushCurrent_v2"(context => Handle)), ())?;
    let result = work();
    call_driver!(c"cuCtxPopCurrent_v2"(&mut 0 => *mut Handle));
    Some(result)
}

/// Runs `work` in the mode in which an open stream capture tolerates allocations and frees.
pub fn relaxed<T>(work: impl FnOnce() -> T) -> T {
    const RELAXED: i32 = 2;
    let exchange =
        |mode: &mut i32| call_driver!(c"cuThreadExchangeStreamCaptureMode"(mode => *mut i32));
    let mut mode = RELAXED;
    exchange(&mut mode);
    let result = work();
    exchange(&mut mode);
    result
}

/// A green context shares its memory and its lifetime with another.
pub fn current_context_is_green() -> bool {
    let mut green = 0;
    call_driver!(c"cuStreamGetGreenCtx"(0 => Handle, &mut green => *mut Handle));
    green != 0
}

/// Whether the current context can still do work. Of the calls that report a sticky error, this is the cheapest.
#[inline]
pub fn context_is_sound() -> bool {
    let status =
        call_driver!(c"cuCtxGetStreamPriorityRange"(&mut 0 => *mut i32, &mut 0 => *mut i32));
    status.is_none_or(|status| status == SUCCESS)
}

pub fn synchronize() -> Status {
    status(call_driver!(c"cuCtxSynchronize"()))
}

/// Makes every blocking copy and fill in the current context wait for its end. New in CUDA 12.1.
pub fn make_context_synchronous() -> Status {
    const SYNC_MEMOPS: u32 = 0x80;
    let mut flags = 0;
    call_driver!(c"cuCtxGetFlags"(&mut flags => *mut u32));
    call_driver!(c"cuCtxSetFlags"(flags | SYNC_MEMOPS => u32)).unwrap_or(NOT_SUPPORTED)
}

pub fn allocate(size: u64) -> Option<u64> {
    let mut address = 0;
    if_ok(call_driver!(c"cuMemAlloc_v2"(&mut address => *mut u64, size => u64)), address)
}

pub fn allocate_managed(size: u64, flags: u32) -> Option<u64> {
    let mut address = 0;
    if_ok(
        call_driver!(c"cuMemAllocManaged"(&mut address => *mut u64, size => u64, flags => u32)),
        address,
    )
}

pub fn allocate_pinned(size: u64, flags: u32) -> Option<u64> {
    let mut address = 0;
    if_ok(
        call_driver!(c"cuMemHostAlloc"(&mut address => *mut u64, size => u64, flags => u32)),
        address,
    )
}

pub fn free(address: u64) -> Status {
    status(call_driver!(c"cuMemFree_v2"(address => u64)))
}

pub fn free_pinned(address: u64) -> Status {
    status(call_driver!(c"cuMemFreeHost"(address => u64)))
}

pub fn reserve(size: u64) -> Option<Range<u64>> {
    let mut start = 0;
    let status = call_driver!(c"cuMemAddressReserve"(&mut start => *mut u64, size => u64, PAGE => u64, 0 => u64, 0 => u64));
    if_ok(status, start..start + size)
}

pub fn unreserve(addresses: Range<u64>) {
    call_driver!(c"cuMemAddressFree"(addresses.start => u64, addresses.end - addresses.start => u64));
}

fn try_physical(size: u64, properties: &AllocationProperties) -> Result<Handle, Option<Status>> {
    let mut handle = 0;
    let status = call_driver!(c"cuMemCreate"(
        &mut handle => *mut Handle, size => u64, properties => *const AllocationProperties, 0 => u64
    ));
    if_ok(status, handle).ok_or(status)
}

pub fn create_physical(size: u64, properties: &AllocationProperties) -> Option<Handle> {
    try_physical(size, properties).ok()
}

/// Whether the driver makes no such memory, however much room it has.
pub fn refuses(properties: &AllocationProperties) -> bool {
    try_physical(PAGE, properties).map(release_physical).is_err_and(|it| it != Some(OUT_OF_MEMORY))
}

pub fn release_physical(handle: Handle) {
    call_driver!(c"cuMemRelease"(handle => Handle));
}

pub fn map(address: u64, size: u64, offset: u64, handle: Handle) -> Status {
    status(
        call_driver!(c"cuMemMap"(address => u64, size => u64, offset => u64, handle => Handle, 0 => u64)),
    )
}

pub fn unmap(address: u64, size: u64) -> Status {
    status(call_driver!(c"cuMemUnmap"(address => u64, size => u64)))
}

pub fn set_access(addresses: Range<u64>, device: u8, flags: u32) -> Status {
    let grant = AccessGrant { location: MemoryLocation::on_device(device), flags };
    status(call_driver!(c"cuMemSetAccess"(
        addresses.start => u64, addresses.end - addresses.start => u64, &grant => *const AccessGrant, 1 => usize
    )))
}

/// The flags that `set_access` last gave.
pub fn access(address: u64, device: u8) -> Option<u32> {
    let mut flags = 0;
    let status = call_driver!(c"cuMemGetAccess"(
        &mut flags => *mut u64, &MemoryLocation::on_device(device) => *const MemoryLocation, address => u64
    ));
    if_ok(status, flags as u32)
}

/// Has the driver free a block that is made for the purpose. Under an open capture only a real free waits, and only
/// the driver knows whether this thread may free at all.
pub fn free_decoy(context: Handle) -> Status {
    let status = in_context(context, || {
        let decoy = relaxed(|| allocate(ALIGNMENT))?;
        let status = free(decoy);
        if status != SUCCESS {
            relaxed(|| free(decoy));
        }
        Some(status)
    });
    status.flatten().unwrap_or(SUCCESS)
}

pub fn create_event() -> Option<Handle> {
    const NO_TIMING: u32 = 2;
    let mut event = 0;
    if_ok(call_driver!(c"cuEventCreate"(&mut event => *mut Handle, NO_TIMING => u32)), event)
}

/// Marks all the work in a context. The function is new in CUDA 12.5.
pub fn record_context(context: Handle, event: Handle) -> Status {
    status(call_driver!(c"cuCtxRecordEvent"(context => Handle, event => Handle)))
}

/// A new event behind all the work in a context.
pub fn mark_context(context: Handle) -> Option<Handle> {
    let event = in_context(context, create_event)??;
    let recorded = record_context(context, event) == SUCCESS;
    if !recorded {
        destroy_event(event);
    }
    recorded.then_some(event)
}

pub fn destroy_event(event: Handle) {
    call_driver!(c"cuEventDestroy_v2"(event => Handle));
}

pub fn event_status(event: Handle, wait: bool) -> Status {
    status(match wait {
        true => call_driver!(c"cuEventSynchronize"(event => Handle)),
        false => call_driver!(c"cuEventQuery"(event => Handle)),
    })
}

/// Takes back every kind of advice on a managed range.
pub fn clear_advice(address: u64, size: u64) -> bool {
    const UNSET_READ_MOSTLY: u32 = 2;
    const UNSET_PREFERRED_LOCATION: u32 = 4;
    const UNSET_ACCESSED_BY: u32 = 6;
    const HOST: i32 = -1;
    let unset = |advice, device| {
        call_driver!(c"cuMemAdvise"(address => u64, size => u64, advice => u32, device => i32))
            == Some(SUCCESS)
    };
    unset(UNSET_READ_MOSTLY, HOST)
        && unset(UNSET_PREFERRED_LOCATION, HOST)
        && (HOST..driver::device_count().into()).all(|device| unset(UNSET_ACCESSED_BY, device))
}

/// As sysfs spells it.
pub fn pci_address(device: u8) -> Option<String> {
    let mut text = [0u8; 32];
    let status = call_driver!(c"cuDeviceGetPCIBusId"(text.as_mut_ptr() => *mut u8, 31 => i32, device.into() => i32));
    if_ok(status, CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().to_ascii_lowercase())
}

pub fn open_shared(handle: IpcHandle, flags: u32) -> Result<u64, Status> {
    let mut address = 0;
    let opened = call_driver!(c"cuIpcOpenMemHandle_v2"(&mut address => *mut u64, handle => IpcHandle, flags => u32));
    if_ok(opened, address).ok_or(status(opened))
}

pub fn close_shared(address: u64) -> Status {
    status(call_driver!(c"cuIpcCloseMemHandle"(address => u64)))
}

/// The start of the driver's allocation that holds `address`.
pub fn allocation_start(address: u64) -> Option<u64> {
    driver::allocation_at(address).map(|(start, _)| start)
}
