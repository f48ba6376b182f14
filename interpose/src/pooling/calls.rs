//! The driver functions that the pool calls. Unlike the questions in `driver`, these take memory and wait.

use crate::abi::{Handle, IpcHandle, NOT_FOUND, SUCCESS, Status};
use crate::driver::{self, call_driver, if_ok};
use gpumemtrace_pool::PAGE;
use std::ffi::CStr;
use std::ops::Range;

const ON_DEVICE: i32 = 1;

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct PageProperties {
    kind: i32,
    handle_types: i32,
    location: [i32; 2],
    windows_only: u64,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

impl PageProperties {
    /// `None` if the device cannot map pages of our size.
    pub fn of(device: u8) -> Option<Self> {
        const PINNED: i32 = 1;
        const RDMA_WITH_VIRTUAL_MEMORY: i32 = 110;
        let mut rdma = 0;
        call_driver!(c"cuDeviceGetAttribute"(
            &mut rdma => *mut i32, RDMA_WITH_VIRTUAL_MEMORY => i32, device.into() => i32
        ));
        let (location, rdma) = ([ON_DEVICE, device.into()], (rdma != 0).into());
        let properties = Self {
            kind: PINNED,
            handle_types: 0,
            location,
            windows_only: 0,
            compression: 0,
            rdma,
            reserved: [0; 6],
        };
        let mut granularity = 0;
        let status = call_driver!(c"cuMemGetAllocationGranularity"(
            &mut granularity => *mut u64, &properties => *const PageProperties, 0 => i32
        ));
        if_ok(status, properties).filter(|_| PAGE.is_multiple_of(granularity))
    }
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

pub fn create_page(properties: &PageProperties) -> Option<Handle> {
    let mut page = 0;
    let status = call_driver!(c"cuMemCreate"(&mut page => *mut Handle, PAGE => u64, properties => *const PageProperties, 0 => u64));
    if_ok(status, page)
}

pub fn destroy_page(page: Handle) {
    call_driver!(c"cuMemRelease"(page => Handle));
}

pub fn map(address: u64, page: Handle) -> Option<()> {
    if_ok(
        call_driver!(c"cuMemMap"(address => u64, PAGE => u64, 0 => u64, page => Handle, 0 => u64)),
        (),
    )
}

pub fn unmap(address: u64) {
    call_driver!(c"cuMemUnmap"(address => u64, PAGE => u64));
}

pub fn set_access(addresses: Range<u64>, device: u8, allowed: bool) -> Status {
    const READ_WRITE: i32 = 3;
    let access = [ON_DEVICE, device.into(), if allowed { READ_WRITE } else { 0 }];
    status(call_driver!(c"cuMemSetAccess"(
        addresses.start => u64, addresses.end - addresses.start => u64, &access => *const [i32; 3], 1 => usize
    )))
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
    let mut devices = 0;
    call_driver!(c"cuDeviceGetCount"(&mut devices => *mut i32));
    unset(UNSET_READ_MOSTLY, HOST)
        && unset(UNSET_PREFERRED_LOCATION, HOST)
        && (HOST..devices).all(|device| unset(UNSET_ACCESSED_BY, device))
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
