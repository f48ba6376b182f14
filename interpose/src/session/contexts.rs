//! The live contexts and the devices in use. The driver reuses a context's handle, so each
//! lifetime gets a number of its own.

use super::{Session, ThreadState};
use crate::abi::Handle;
use crate::driver;
use crate::threads::lock;
use gpumemtrace_capture::{ContextId, Definition};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct LiveContext {
    pub id: ContextId,
    pub device: u8,
}

struct KnownContext {
    handle: Handle,
    context: LiveContext,
    primary: bool,
    /// A primary context keeps its handle and its references through a reset.
    alive: bool,
    references: u32,
}

pub struct Contexts {
    known: Mutex<Vec<KnownContext>>,
    last_id: AtomicU32,
    /// Changes with `known`, which makes each thread look again.
    generation: AtomicU64,
    defined_devices: [AtomicBool; 256],
    device_count: AtomicU32,
    /// Held while a primary context is retained or ended, so that only one thread sees it change.
    pub primary_change: Mutex<()>,
}

impl Default for Contexts {
    fn default() -> Self {
        let (known, last_id, generation, device_count, primary_change) = Default::default();
        let defined_devices = [const { AtomicBool::new(false) }; 256];
        Self { known, last_id, generation, defined_devices, device_count, primary_change }
    }
}

/// A thread's memory of its current context.
#[derive(Default)]
pub(super) struct CurrentContext {
    handle: Handle,
    generation: u64,
    pub context: LiveContext,
}

impl Contexts {
    pub fn spans_several_devices(&self) -> bool {
        self.device_count.load(Relaxed) > 1
    }

    pub fn by_handle(&self, handle: Handle) -> Option<LiveContext> {
        self.find(|known| known.handle == handle && known.alive).map(|(_, context)| context)
    }

    pub fn primary(&self, device: u8) -> Option<(Handle, LiveContext)> {
        self.find(|known| known.primary && known.context.device == device && known.alive)
    }

    pub fn handle_of(&self, context: LiveContext) -> Option<Handle> {
        self.find(|known| known.context == context).map(|(handle, _)| handle)
    }

    /// The other live contexts that we saw created, and so will see end.
    pub fn handles_besides(&self, handle: Handle) -> Vec<Handle> {
        let is_other = |known: &&KnownContext| {
            known.alive && (known.primary || known.references > 0) && known.handle != handle
        };
        lock(&self.known).iter().filter(is_other).map(|known| known.handle).collect()
    }

    fn find(&self, wanted: impl Fn(&KnownContext) -> bool) -> Option<(Handle, LiveContext)> {
        let known = lock(&self.known);
        known.iter().find(|known| wanted(known)).map(|known| (known.handle, known.context))
    }

    /// Starts a new lifetime of `handle`.
    pub fn begin(&self, handle: Handle, device: u8, primary: bool) -> LiveContext {
        let context = LiveContext { id: ContextId(self.last_id.fetch_add(1, Relaxed) + 1), device };
        let mut known = lock(&self.known);
        let earlier = known.iter().position(|known| known.handle == handle);
        let references = earlier.map_or(0, |index| known.swap_remove(index).references);
        known.push(KnownContext { handle, context, primary, alive: true, references });
        self.generation.fetch_add(1, Release);
        context
    }

    /// Notes a primary context that was active before we saw it retained.
    pub fn adopt_as_primary(&self, handle: Handle, device: u8) {
        let mut known = lock(&self.known);
        if let Some(seen) = known.iter_mut().find(|known| known.handle == handle && known.alive) {
            seen.primary = true;
        } else {
            drop(known);
            self.begin(handle, device, true);
        }
    }

    /// Changes the count of references that we have seen, and returns it.
    pub fn add_references(&self, handle: Handle, change: i32) -> u32 {
        let mut known = lock(&self.known);
        known.iter_mut().find(|known| known.handle == handle).map_or(0, |known| {
            known.references = known.references.saturating_add_signed(change);
            known.references
        })
    }

    pub fn end(&self, context: LiveContext) {
        let mut known = lock(&self.known);
        known
            .iter_mut()
            .filter(|known| known.context == context)
            .for_each(|known| known.alive = false);
        known.retain(|known| known.alive || known.primary);
        self.generation.fetch_add(1, Release);
    }
}

impl Session {
    /// The thread's current context, or [`ContextId::NONE`] on device 0.
    #[inline]
    pub fn current_context(&self, thread: &mut ThreadState) -> LiveContext {
        let handle = driver::current_context().unwrap_or(0);
        let generation = self.contexts.generation.load(Acquire);
        let cached = &mut thread.context;
        if (cached.handle, cached.generation) != (handle, generation) {
            *cached = CurrentContext { handle, generation, context: self.identify(handle) };
        }
        cached.context
    }

    /// Green contexts, and any that were made through the driver's private tables, are first seen
    /// when they are current.
    #[cold]
    fn identify(&self, handle: Handle) -> LiveContext {
        let adopt = || {
            let device = driver::current_device()?;
            let primary = self.contexts.find(|known| known.handle == handle).is_some();
            if primary && driver::primary_context_is_active(device) == Some(false) {
                return Some(LiveContext { id: ContextId::NONE, device });
            }
            self.define_device(device);
            Some(self.contexts.begin(handle, device, primary))
        };
        (handle != 0)
            .then(|| self.contexts.by_handle(handle).or_else(adopt))
            .flatten()
            .unwrap_or_default()
    }

    /// Tells the trace and the sampler of a device, the first time that it is used.
    #[inline]
    pub fn define_device(&self, ordinal: u8) {
        let defined = &self.contexts.defined_devices[usize::from(ordinal)];
        if !defined.load(Relaxed) && !defined.swap(true, Relaxed) {
            self.introduce_device(ordinal);
        }
    }

    #[cold]
    fn introduce_device(&self, ordinal: u8) {
        let device = driver::describe_device(ordinal);
        let exists = !device.name.is_empty() || !device.uuid.is_empty();
        self.contexts.device_count.fetch_add(exists.into(), Relaxed);
        if let Some(trace) = self.trace.filter(|_| exists) {
            self.sampler.add_device(&device);
            trace.define(&Definition::Device(device));
        }
    }
}
