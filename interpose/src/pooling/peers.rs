//! Peer access. The driver extends it to whole allocations by itself, but not to mapped pages.

use super::{PoolCall, calls};
use crate::abi::{Handle, SUCCESS, Status};
use crate::driver;
use crate::threads::lock;
use gpumemtrace_pool::PAGE;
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

    pub fn forget(&self, context: Handle) {
        lock(&self.list).retain(|peer| peer.context != context && peer.owner != context);
    }
}

/// The current context gains or loses access to the memory of `owner`.
pub fn change(call: &mut PoolCall, owner: Handle, allowed: bool) -> Status {
    let (pooling, status) = (call.pooling, call.forward());
    let (SUCCESS, Some(context), Some(device)) =
        (status, driver::current_context(), driver::current_device())
    else {
        return status;
    };
    let peer = Peer { context, device, owner };
    let mut list = lock(&pooling.peers.list);
    list.retain(|known| *known != peer);
    list.extend(allowed.then_some(peer));
    pooling.peers.any.store(true, Release);
    drop(list);

    // Another context on the same device may still have access.
    let allowed = pooling.peers.of(owner).iter().any(|peer| peer.device == device);
    let arenas = pooling
        .arenas
        .live()
        .filter(|arena| arena.owner.handle() == owner && arena.owner.device != device);
    let mut failures = arenas.filter_map(|arena| {
        arena.pool.with_upstream(|_, pages| {
            let pages: Vec<u64> = pages.collect();
            let runs = pages.chunk_by(|page, next| page + PAGE == *next);
            runs.map(|run| calls::set_access(run[0]..run[run.len() - 1] + PAGE, device, allowed))
                .find(|&status| status != SUCCESS)
        })
    });
    failures.next().filter(|_| allowed).unwrap_or(SUCCESS)
}
