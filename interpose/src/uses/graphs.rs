//! A graph's replay uses what its capture pointed to.

use super::kernels::KnownKernel;
use super::{UseMode, UseWatcher};
use crate::abi::Handle;
use crate::threads::lock;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
struct CapturedWork {
    addresses: BTreeSet<u64>,
    /// How often each kernel is in it, by the kernel's own address.
    kernels: BTreeMap<usize, (&'static KnownKernel, u64)>,
}

#[derive(Default)]
struct GraphBook {
    /// Captures that overlap share theirs, which can only add uses.
    open: CapturedWork,
    /// By the handle of a graph or an executable graph, with the last period that recorded it.
    known: BTreeMap<Handle, (Arc<CapturedWork>, u64)>,
}

#[derive(Default)]
pub struct GraphUses {
    book: Mutex<GraphBook>,
    /// The program has built or changed a node itself, so a capture no longer tells what a graph does.
    was_edited: AtomicBool,
}

impl GraphUses {
    pub fn capture(&self, addresses: Vec<u64>, kernel: Option<&'static KnownKernel>) {
        let open = &mut lock(&self.book).open;
        open.addresses.extend(addresses);
        if let Some(kernel) = kernel {
            open.kernels.entry(std::ptr::from_ref(kernel).addr()).or_insert((kernel, 0)).1 += 1;
        }
    }

    pub fn edit(&self) {
        self.was_edited.store(true, Relaxed);
    }
}

impl UseWatcher {
    pub fn end_capture(&self, graph: Handle) {
        let GraphBook { open, known } = &mut *lock(&self.graphs.book);
        let kernels = std::mem::take(&mut open.kernels);
        let addresses = if self.session.captures.any() {
            open.addresses.clone()
        } else {
            std::mem::take(&mut open.addresses)
        };
        known.insert(graph, (Arc::new(CapturedWork { addresses, kernels }), 0));
    }

    /// `to` is an instance or a clone of `from`, or has been updated from it.
    pub fn copy_graph(&self, to: Handle, from: Handle) {
        let known = &mut lock(&self.graphs.book).known;
        match known.get(&from).map(|(work, _)| work.clone()) {
            Some(work) => known.insert(to, (work, 0)),
            None => known.remove(&to),
        };
    }

    pub fn forget_graph(&self, graph: Handle) {
        lock(&self.graphs.book).known.remove(&graph);
    }

    pub fn edit_graph(&self) {
        self.graphs.edit();
    }

    pub fn replay(&self, graph: Handle) {
        let period = self.period.load(Relaxed);
        let found = lock(&self.graphs.book)
            .known
            .get_mut(&graph)
            .map(|(work, recorded)| (work.clone(), std::mem::replace(recorded, period) != period));
        let Some((work, is_first)) = found else { return self.launched_unseen() };
        work.kernels.values().for_each(|&(kernel, times)| kernel.count(times));
        if is_first || self.mode == UseMode::All {
            work.addresses.iter().for_each(|&address| self.note_use(address));
        }
        if self.graphs.was_edited.load(Relaxed) {
            self.is_blind.store(true, Relaxed);
        }
        self.advance(work.kernels.values().map(|&(_, times)| times).sum());
    }
}
