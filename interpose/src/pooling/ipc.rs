//! Sharing a pooled block with another process.
//!
//! The driver's handle names a whole allocation, so its reader would get the start of our page. For a block inside
//! one we give out a token instead: the page's handle without its zero bytes, and the block's offset. Our library
//! unpacks it, pool or no pool. The driver alone refuses it.

use super::{PoolCall, calls};
use crate::abi::{INVALID_VALUE, IpcHandle, NOT_SUPPORTED, SUCCESS, Status};
use crate::arguments::Arg;
use crate::layers::{Beneath, DriverRequest, LayerStack, ReroutingLayer};
use gpumemtrace_pool::{ALIGNMENT, MAX_SHARED};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const MAGIC: [u8; 8] = *b"\xff\xff\xff\xffgmt1";
/// The magic, a bit for each byte of the handle that is not zero, the offset in units of 512 B, and a serial.
const HEADER_BYTES: usize = 8 + 8 + 2 + 4;

static OPENED_TOKEN: AtomicBool = AtomicBool::new(false);

fn pack(IpcHandle(real): IpcHandle, offset: u64, serial: u64) -> Option<IpcHandle> {
    let present = real.iter().rev().fold(0u64, |bits, &byte| bits << 1 | u64::from(byte != 0));
    let offset = u16::try_from(offset / ALIGNMENT).ok()?;
    let mut token =
        [&MAGIC[..], &present.to_le_bytes(), &offset.to_le_bytes(), &(serial as u32).to_le_bytes()]
            .concat();
    token.extend(real.iter().filter(|&&byte| byte != 0));
    token.resize(token.len().max(real.len()), 0);
    token.try_into().ok().map(IpcHandle)
}

fn unpack(IpcHandle(token): IpcHandle) -> Option<(IpcHandle, u64)> {
    let (present, rest) = token.strip_prefix(&MAGIC)?.split_first_chunk()?;
    let (present, offset) =
        (u64::from_le_bytes(*present), u16::from_le_bytes(*rest.first_chunk()?));
    let mut bytes = token[HEADER_BYTES..].iter().copied();
    let real = std::array::from_fn(|index| {
        (present >> index & 1 == 1).then(|| bytes.next()).flatten().unwrap_or(0)
    });
    Some((IpcHandle(real), u64::from(offset) * ALIGNMENT))
}

pub fn export(call: &mut PoolCall, out: Arg<IpcHandle>, address: u64) -> Status {
    let pooling = call.pooling;
    let block = match pooling.arenas.lookup(address) {
        None => return call.forward(),
        Some((_, None)) => return INVALID_VALUE,
        Some((_, Some(block))) => block,
    };
    let refuse = |why: &str, setting: &str| {
        pooling.session.notice(&format!("cannot export a block of {} B to another process, as {why}: set GPUMEMTRACE_POOL={setting}", block.size));
        NOT_SUPPORTED
    };
    if !block.whole && block.size > MAX_SHARED {
        return refuse("it is virtual memory", "on");
    }
    let status = call.forward();
    if status != SUCCESS {
        return status;
    }
    // A whole block is not used again, so that the next at its address gets another handle.
    let serial = pooling.marks.update(block, |mark| mark.spoilt = true).serial;
    if block.whole {
        return SUCCESS;
    }
    let token = calls::allocation_start(block.address)
        .and_then(|page| pack(out.get(), block.address - page, serial));
    out.set(token.unwrap_or_default());
    if token.is_none() {
        return refuse("this driver's handles have no room for its offset", "off");
    }
    pooling.share_all(
        "a block that shares its page was exported; only a process that also has gpumemtrace preloaded can open it \
         (otherwise set GPUMEMTRACE_POOL=off). More exports may follow",
    );
    SUCCESS
}

/// The reader of a token may have the pool off, so these calls always take this way.
pub const TOKEN_READER: LayerStack = &[&TokenReader];

struct TokenReader;

impl ReroutingLayer for TokenReader {
    fn serve(&'static self, request: &DriverRequest, beneath: &mut Beneath) -> Status {
        let served = match *request {
            DriverRequest::OpenShared { out, handle, flags } => open(out, handle, flags),
            DriverRequest::CloseShared { address } => close(address),
            _ => None,
        };
        served.unwrap_or_else(|| beneath.pass(request))
    }
}

fn open(out: Arg<u64>, handle: IpcHandle, flags: u32) -> Option<Status> {
    let (page_handle, offset) = unpack(handle)?;
    OPENED_TOKEN.store(true, Relaxed);
    let opened = calls::open_shared(page_handle, flags).map(|page| out.set(page + offset));
    Some(opened.err().unwrap_or(SUCCESS))
}

fn close(address: u64) -> Option<Status> {
    let page = OPENED_TOKEN.load(Relaxed).then(|| calls::allocation_start(address))??;
    (page != address).then(|| calls::close_shared(page))
}
