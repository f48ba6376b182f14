//! Whether an allocation goes to the card, is refused for now, or spills.

use super::pages::{OwnedPages, piece_sizes};
use super::{CacheKind, Spilling};
use crate::abi::{Handle, OUT_OF_MEMORY, PINNED_ALLOCATION, PoolProperties, SUCCESS, Status};
use crate::driver::{self, call_driver, if_ok};
use crate::layers::{Beneath, Caller, DriverRequest, calls, coarse_clock};
use crate::session::LiveContext;
use crate::threads::lock;
use gpumemtrace_capture::ContextId;
use gpumemtrace_capture::ledger::spill_reserve;
use gpumemtrace_pool::{ALIGNMENT, MAX_SHARED, PAGE};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

/// Other processes take memory too, so a reading of the free memory is trusted for this many nanoseconds.
const READING_LIFE: i64 = 100_000_000;
/// Smaller blocks that fit are left to the driver: they are many, and add up to little.
const SMALLEST_MOVABLE: u64 = 8 << 20;
/// These hand their buffers to other processes and to network cards.
const TRANSPORTS: &[&str] =
    &["libnccl", "libnvshmem", "libuct", "libucp", "libmpi", "libfabric", "libcufile"];

/// An allocation that could spill.
#[derive(Clone, Copy)]
pub struct SpillCandidate {
    pub device: u8,
    pub size: u64,
    pub context: LiveContext,
    /// The stream-ordered pool that it is asked of.
    pub pool: Option<Handle>,
    pub cache: Option<CacheKind>,
    /// It goes to the card whole, and is ours only so that it can make room later.
    pub fits: bool,
}

/// What can be handed out on a device without asking the driver.
#[derive(Default)]
struct Credit {
    bytes: AtomicI64,
    /// By the coarse clock.
    expiry: AtomicI64,
    /// The `source_of` the requests that it serves, or `CARD` if it serves all.
    source: AtomicU64,
}

const CARD: Handle = 0;
const CURRENT_POOL: Handle = 1;

#[inline]
fn source_of(request: &DriverRequest) -> Handle {
    let DriverRequest::AllocateInStream { pool, .. } = *request else { return CARD };
    pool.unwrap_or(CURRENT_POOL)
}

pub struct CardRoom {
    credits: [Credit; 256],
    /// The program's stream-ordered pools of plain device memory, with no cap and not for export.
    plain_pools: Mutex<Vec<(Handle, u8)>>,
}

impl Default for CardRoom {
    fn default() -> Self {
        Self { credits: std::array::from_fn(|_| Credit::default()), plain_pools: Mutex::default() }
    }
}

impl CardRoom {
    pub fn add_pool(&self, pool: Handle, properties: PoolProperties) {
        let PoolProperties { kind, handle_types, maximum, location, .. } = properties;
        if let (PINNED_ALLOCATION, 0, 0, Some(device)) =
            (kind, handle_types, maximum, location.device())
        {
            lock(&self.plain_pools).push((pool, device as u8));
        }
    }

    pub fn remove_pool(&self, pool: Handle) {
        lock(&self.plain_pools).retain(|&(known, _)| known != pool);
    }

    fn is_plain_pool(&self, pool: Handle, device: u8) -> bool {
        let mut default = 0;
        call_driver!(c"cuDeviceGetDefaultMemPool"(&mut default => *mut Handle, device.into() => i32));
        pool == default || lock(&self.plain_pools).contains(&(pool, device))
    }

    #[inline]
    fn spend(&self, device: u8, size: u64, source: Handle) -> bool {
        let credit = &self.credits[usize::from(device)];
        let cost = size.min(1 << 48) as i64 + ALIGNMENT as i64;
        credit.bytes.fetch_sub(cost, Relaxed) >= cost
            && [CARD, source].contains(&credit.source.load(Relaxed))
            && coarse_clock() < credit.expiry.load(Relaxed)
    }

    /// Only half, since the driver rounds requests up and takes memory of its own.
    fn grant(&self, device: u8, spare: i128, source: Handle) {
        let credit = &self.credits[usize::from(device)];
        credit.source.store(source, Relaxed);
        credit.bytes.store((spare.max(0) / 2) as i64, Relaxed);
        credit.expiry.store(coarse_clock() + READING_LIFE, Relaxed);
    }
}

impl Spilling {
    #[inline]
    pub(super) fn admit(&'static self, request: &DriverRequest, beneath: &mut Beneath) -> Status {
        let Some(candidate) =
            beneath.caller.as_deref_mut().and_then(|caller| candidate(request, caller))
        else {
            return beneath.pass(request);
        };
        let seems_to_fit = self.room.spend(candidate.device, candidate.size, source_of(request))
            || self.fits(request, candidate, beneath);
        if seems_to_fit && candidate.size >= PAGE && self.adopt(request, candidate, beneath) {
            return SUCCESS;
        }
        match seems_to_fit.then(|| beneath.pass(request)) {
            Some(status) if status != OUT_OF_MEMORY => status,
            refusal => self
                .overflow(request, candidate, beneath)
                .or(refusal)
                .unwrap_or_else(|| beneath.pass(request)),
        }
    }

    /// Serves a request that fits with pieces of ours, since the driver's own memory can never move.
    fn adopt(
        &self,
        request: &DriverRequest,
        mut candidate: SpillCandidate,
        beneath: &mut Beneath,
    ) -> bool {
        // A pool is there to make allocations cheap, and the driver judges those in a capture.
        let is_pooled =
            !beneath.layers.is_empty() || matches!(request, DriverRequest::AllocateInStream { .. });
        let may_adopt = self.adopts.load(Relaxed) && !is_pooled && !self.session.captures.any();
        let Some(caller) = beneath.caller.as_deref_mut().filter(|_| may_adopt) else {
            return false;
        };
        // Where a transport is at work, the program may hand it any block.
        if caller.is_from(TRANSPORTS) {
            self.adopts.store(false, Relaxed);
            return false;
        } else if candidate.size < SMALLEST_MOVABLE {
            return false;
        }
        (candidate.cache, candidate.fits) = (self.caches.asker(caller), true);
        // Other programs may give their handles to calls that we do not see.
        (candidate.cache.is_some() || !matches!(request, DriverRequest::CreatePhysical { .. }))
            && !calls::current_context_is_green()
            && self.can_stand_in(request, candidate)
            && self.place(request, candidate, caller).is_ok()
    }

    fn place(
        &self,
        request: &DriverRequest,
        candidate: SpillCandidate,
        caller: &mut dyn Caller,
    ) -> Result<(), String> {
        match *request {
            DriverRequest::CreatePhysical { out, properties, .. } => self
                .place_physical(candidate, properties.get(), caller)
                .map(|handle| out.set(handle)),
            DriverRequest::AllocatePitched { out, pitch, height, .. } => {
                self.place_block(candidate, caller).map(|address| {
                    out.set(address);
                    pitch.set(candidate.size / height);
                })
            }
            DriverRequest::Allocate { out, .. } | DriverRequest::AllocateInStream { out, .. } => {
                self.place_block(candidate, caller).map(|address| out.set(address))
            }
            _ => Ok(()),
        }
    }

    /// The pages for `size` bytes. Unless the candidate fits, at most `on_card` of them are the card's.
    pub(super) fn new_pages(
        &self,
        SpillCandidate { device, fits, .. }: SpillCandidate,
        size: u64,
        on_card: u64,
    ) -> Result<Vec<OwnedPages>, String> {
        let from_card = |bytes| piece_sizes(bytes).map(|size| OwnedPages::on_card(device, size));
        if fits {
            return from_card(size).collect::<Option<_>>().ok_or_else(String::new);
        }
        // An impossible request is refused before it has filled the card.
        let mut on_host = self.stock.take(device, piece_sizes(size - on_card), size - on_card)?;
        let rest = match from_card(on_card).collect() {
            Some(pages) => Ok(pages),
            None => self.stock.take(device, piece_sizes(on_card), on_card),
        };
        let mut pages = rest.inspect_err(|_| self.stock.put_back(on_host.drain(..)))?;
        pages.append(&mut on_host);
        Ok(pages)
    }

    /// The card's free memory beyond the reserve. `None` where the driver cannot be asked.
    pub(super) fn spare_on_card(&self, device: u8, reserve_divisor: u64) -> Option<i64> {
        let context = self.context_on(device)?;
        let (free, total) = self
            .session
            .captures
            .unless_open(|| calls::in_context(context, driver::memory_info))???;
        Some(free as i64 - (spill_reserve(total) / reserve_divisor) as i64)
    }

    /// Whether the reserve would be left, counting idle memory that would serve or be given back.
    #[cold]
    fn fits(
        &self,
        request: &DriverRequest,
        SpillCandidate { device, size, .. }: SpillCandidate,
        beneath: &Beneath,
    ) -> bool {
        // Small blocks are used the most and gain the least, so they may take half the reserve.
        let is_small = size <= MAX_SHARED;
        let Some(spare) = self.spare_on_card(device, if is_small { 2 } else { 1 }) else {
            return true;
        };
        let in_layers: u64 = beneath.layers.iter().map(|layer| layer.idle_bytes(device)).sum();
        let in_pool = self.session.captures.unless_open(|| idle_in_pool(pool_of(request, device)?));
        let in_pool = i128::from(in_pool.flatten().unwrap_or(0));
        let left = i128::from(spare) + i128::from(in_layers)
            - i128::from(if is_small { size } else { size.div_ceil(PAGE).saturating_mul(PAGE) });
        let left_to_large =
            if is_small { left - i128::from(spill_reserve(u64::MAX) / 2) } else { left };
        // After a peak the pool holds nearly all the room, which serves only its own requests.
        if in_pool > left_to_large {
            self.room.grant(device, left_to_large + in_pool, source_of(request));
        } else {
            self.room.grant(device, left_to_large, CARD);
        }
        left + in_pool >= 0
    }

    /// `None` leaves the answer to the driver.
    #[cold]
    fn overflow(
        &'static self,
        request: &DriverRequest,
        mut candidate: SpillCandidate,
        beneath: &mut Beneath,
    ) -> Option<Status> {
        let device = candidate.device;
        candidate.pool = pool_of(request, device);
        let caller = beneath.caller.as_deref_mut()?;
        candidate.cache = self.caches.asker(caller).filter(|_| candidate.pool.is_none());
        if caller.is_from(TRANSPORTS) || !self.can_stand_in(request, candidate) {
            return None;
        }
        let before = self.spare_on_card(device, 1);
        beneath.layers.iter().for_each(|layer| layer.release_idle());
        self.release_deferred(false);
        if let Some(pool) = candidate.pool.or_else(|| driver::current_memory_pool(device)) {
            self.session
                .captures
                .unless_open(|| call_driver!(c"cuMemPoolTrimTo"(pool => Handle, 0 => u64)));
        }
        if self.spare_on_card(device, 1) > before && self.fits(request, candidate, beneath) {
            let status = beneath.pass(request);
            if status != OUT_OF_MEMORY {
                return Some(status);
            }
        }
        let movable = if self.moves_ahead { lock(&self.book).bytes } else { 0 };
        // During a capture a cache cannot be emptied, and does not ask again.
        if !self.session.captures.any()
            && candidate.cache.is_some_and(|cache| self.caches.should_ask_again(cache, movable))
        {
            return Some(OUT_OF_MEMORY);
        }
        let caller = beneath.caller.as_deref_mut()?;
        let mut spill = || self.place(request, candidate, caller);
        let spilled = spill()
            .or_else(|reason| if self.release_deferred(true) { spill() } else { Err(reason) });
        spilled.inspect_err(|reason| self.announce_refusal(candidate, reason)).ok()?;
        lock(&self.book).note_overflow(device);
        self.wake_keeper();
        Some(SUCCESS)
    }

    /// Whether spilled memory would do all that this request asks for, and the driver would take the call.
    fn can_stand_in(&self, request: &DriverRequest, candidate: SpillCandidate) -> bool {
        match *request {
            DriverRequest::CreatePhysical { properties, size, flags, .. } => {
                let wanted = properties.get();
                let is_private = (wanted.handle_types, wanted.rdma) == (0, 0);
                size.is_multiple_of(PAGE)
                    && (wanted.kind, wanted.usage, flags) == (PINNED_ALLOCATION, 0, 0)
                    // PyTorch makes every page fit for sharing, and shares hardly any. It learns from its
                    // first request which kind of sharing the driver refuses.
                    && (is_private || (candidate.cache.is_some() && !calls::refuses(&wanted)))
            }
            DriverRequest::AllocateInStream { stream, .. } => {
                let mut context = 0;
                call_driver!(c"cuStreamGetCtx"(stream => Handle, &mut context => *mut Handle));
                driver::current_context() == Some(context)
                    && !self.session.is_capturing(stream)
                    && candidate
                        .pool
                        .is_some_and(|pool| self.room.is_plain_pool(pool, candidate.device))
            }
            _ => calls::context_is_sound(),
        }
    }
}

#[inline]
fn candidate(request: &DriverRequest, caller: &mut dyn Caller) -> Option<SpillCandidate> {
    use DriverRequest::*;
    let context = caller.context();
    let own_device = || (context.id != ContextId::NONE).then_some(context.device);
    let (out, size, device) = match *request {
        Allocate { out, size, .. } | AllocateInStream { out, size, .. } => {
            (out, size, own_device()?)
        }
        AllocatePitched { out, pitch, width, height, element: 4 | 8 | 16 } if !pitch.is_null() => {
            (out, width.checked_next_multiple_of(ALIGNMENT)?.checked_mul(height)?, own_device()?)
        }
        CreatePhysical { out, size, properties, .. } => {
            (out, size, properties.get().location.device()? as u8)
        }
        _ => return None,
    };
    (!out.is_null() && size > 0).then_some(SpillCandidate {
        device,
        size,
        context,
        pool: None,
        cache: None,
        fits: false,
    })
}

fn pool_of(request: &DriverRequest, device: u8) -> Option<Handle> {
    let DriverRequest::AllocateInStream { pool, .. } = *request else { return None };
    pool.or_else(|| driver::current_memory_pool(device))
}

fn idle_in_pool(pool: Handle) -> Option<u64> {
    const USED_NOW: u32 = 7;
    let mut used = 0;
    let status = call_driver!(c"cuMemPoolGetAttribute"(pool => Handle, USED_NOW => u32, &mut used => *mut u64));
    Some(driver::memory_pool_reserved(pool)?.saturating_sub(if_ok(status, used)?))
}
