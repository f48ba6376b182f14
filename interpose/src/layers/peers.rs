//! Which contexts may use which others' memory.

use crate::abi::{AccessGrant, Handle};
use crate::driver;
use crate::threads::lock;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A context on `device` that may use the memory of `owner`.
#[derive(Clone, Copy, PartialEq)]
pub struct Peer {
    pub context: Handle,
    pub device: u8,
    owner: Handle,
}

#[derive(Default)]
pub struct Peers {
    list: Mutex<Vec<Peer>>,
    /// Spares most programs the lock.
    any: AtomicBool,
}

impl Peers {
    #[inline]
    pub fn of(&self, owner: Handle) -> Vec<Peer> {
        if !self.any.load(Acquire) {
            return Vec::new();
        }
        lock(&self.list).iter().filter(|peer| peer.owner == owner).copied().collect()
    }

    /// The current context has gained or lost access to the memory of `owner`. Returns its device, and the
    /// access that is left there: another context on the same device may still have it.
    pub fn change(&self, owner: Handle, allowed: bool) -> Option<(u8, u32)> {
        let peer =
            Peer { context: driver::current_context()?, device: driver::current_device()?, owner };
        let mut list = lock(&self.list);
        list.retain(|known| *known != peer);
        list.extend(allowed.then_some(peer));
        self.any.store(true, Release);
        let is_left = list.iter().any(|known| (known.owner, known.device) == (owner, peer.device));
        Some((peer.device, if is_left { AccessGrant::READ_WRITE } else { 0 }))
    }

    pub fn forget(&self, context: Handle) {
        lock(&self.list).retain(|peer| peer.context != context && peer.owner != context);
    }
}
