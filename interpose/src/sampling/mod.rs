//! The driver's own memory figures, and the host's.
//!
//! A background thread asks NVML. What needs a CUDA context is asked inside a hook, on a thread
//! whose context is current, and never while a stream capture is open.

mod background;
mod card;
mod host;
mod measure;
mod nvml;

pub use background::start;
pub use measure::{measure, measure_context_creation};

use crate::abi::Handle;
use crate::call::Call;
use crate::driver;
use crate::session::lock;
use card::{Card, OwnPids, Reading};
use gpumemtrace_capture::definition::Device;
use gpumemtrace_capture::{ContextId, Op};
use nvml::Nvml;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, OnceLock};

#[derive(Default)]
pub struct Sampler {
    /// Set once NVML is initialised, or known to be absent.
    nvml: OnceLock<Option<Nvml>>,
    cards: Mutex<Cards>,
    /// Asks the next hook to take the samples that need a context.
    due: AtomicBool,
    pauses: AtomicU32,
    in_background_sample: AtomicBool,
    /// Measurements under way, and a count of the calls that overlapped one.
    measuring: AtomicU32,
    disturbances: AtomicU32,
}

#[derive(Default)]
struct Cards {
    list: Vec<Card>,
    own: OwnPids,
}

impl Sampler {
    pub fn add_device(&self, device: &Device) {
        let card = Card { ordinal: device.ordinal, uuid: device.uuid.clone(), ..Card::default() };
        lock(&self.cards).list.push(card);
    }

    pub fn add_memory_pool(&self, device: u8, pool: Handle) {
        self.with_card(device, |card, _| {
            if !card.memory_pools.contains(&pool) {
                card.memory_pools.push(pool);
            }
        });
    }

    pub fn remove_memory_pool(&self, pool: Handle) {
        for card in &mut lock(&self.cards).list {
            card.memory_pools.retain(|&known| known != pool);
        }
    }

    pub fn add_graph_memory(&self, device: u8) {
        self.with_card(device, |card, _| card.has_graph_memory = true);
    }

    pub fn sample_soon(&self) {
        self.due.store(true, Relaxed);
    }

    fn with_card<T>(
        &self,
        device: u8,
        work: impl FnOnce(&mut Card, &mut OwnPids) -> T,
    ) -> Option<T> {
        let Cards { list, own } = &mut *lock(&self.cards);
        let card = list.iter_mut().find(|card| card.ordinal == device)?;
        if card.gpu.is_none() {
            card.gpu = self.nvml.get().copied().flatten().and_then(|nvml| nvml.gpu(&card.uuid));
        }
        Some(work(card, own))
    }

    /// NVML's view of a device. No lock is held meanwhile, as it can be slow.
    fn read(&self, device: u8) -> Option<Reading> {
        Reading::of(self.with_card(device, |card, _| card.gpu)??)
    }

    /// Tells measurements under way that this thread takes or frees device memory.
    #[inline]
    pub fn note_memory_change(&self) {
        if self.measuring.load(Relaxed) > 0 {
            self.disturbances.fetch_add(1, SeqCst);
        }
    }
}

#[inline]
pub fn sample_if_due(call: &mut Call) {
    let due = &call.session.sampler.due;
    if due.load(Relaxed) && can_query(call) && due.swap(false, Relaxed) {
        sample(call, false);
    }
}

/// Samples the call's device, whether or not anything has changed.
pub fn sample_now(call: &mut Call) {
    sample(call, true);
}

fn can_query(call: &mut Call) -> bool {
    !call.session.captures.any() && call.context().id != ContextId::NONE
}

#[cold]
fn sample(call: &mut Call, forced: bool) {
    let (sampler, device) = (&call.session.sampler, call.context().device);
    let Some(trace) = call.session.trace else { return };
    let can_query = can_query(call) && driver::current_device() == Some(device);
    let from_nvml = forced.then(|| sampler.read(device)).flatten();
    sampler.with_card(device, |card, own| {
        let from_driver = || {
            let (free, total) =
                (can_query && (forced || card.gpu.is_none())).then(driver::memory_info)??;
            Some(Reading { free, total, processes: None })
        };
        if let Some(reading) =
            from_nvml.or_else(from_driver).filter(|new| forced || *new != card.last)
        {
            card.record(reading, own, trace);
        }
        let has_pools = card.has_graph_memory || !card.memory_pools.is_empty();
        if can_query && (has_pools || card.last_pool_sample.is_some()) {
            let reserved =
                card.memory_pools.iter().filter_map(|&pool| driver::memory_pool_reserved(pool));
            let graph =
                card.has_graph_memory.then(|| driver::graph_memory_reserved(device)).flatten();
            let sample =
                Op::DriverPoolSample { stream_ordered: reserved.sum(), graph: graph.unwrap_or(0) };
            if card.last_pool_sample.replace(sample) != Some(sample) || forced {
                trace.note(device, sample);
            }
        }
    });
}
