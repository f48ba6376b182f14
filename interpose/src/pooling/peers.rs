//! Peer access. The driver extends it to whole allocations by itself, but not to mapped pages.

use super::{PoolCall, calls};
use crate::abi::{Handle, SUCCESS, Status};
use gpumemtrace_pool::PAGE;

/// The current context gains or loses access to the memory of `owner`.
pub fn change(call: &mut PoolCall, owner: Handle, allowed: bool) -> Status {
    let (pooling, status) = (call.pooling, call.forward());
    let changed = (status == SUCCESS).then(|| pooling.peers.change(owner, allowed));
    let Some((device, access)) = changed.flatten() else { return status };
    let arenas = pooling
        .arenas
        .live()
        .filter(|arena| arena.owner.handle() == owner && arena.owner.device != device);
    let mut failures = arenas.filter_map(|arena| {
        arena.pool.with_upstream(|_, pages| {
            let pages: Vec<u64> = pages.collect();
            let runs = pages.chunk_by(|page, next| page + PAGE == *next);
            runs.map(|run| calls::set_access(run[0]..run[run.len() - 1] + PAGE, device, access))
                .find(|&status| status != SUCCESS)
        })
    });
    failures.next().filter(|_| access != 0).unwrap_or(SUCCESS)
}
