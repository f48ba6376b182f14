//! Giving memory back: in the background, when the driver runs out, and when a context ends.

use super::arena::Arena;
use super::{PoolCall, Pooling, calls};
use crate::abi::{SUCCESS, Status};
use crate::session::{self, LiveContext};
use crate::threads::{self, Guard, lock};
use gpumemtrace_capture::{ContextId, Op};
use gpumemtrace_pool::PoolCounters;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

const SHORTEST_TICK: Duration = Duration::from_millis(10);
const LONGEST_TICK: Duration = Duration::from_millis(250);
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(2);

/// Keeps the pool from calling the driver while a context may be ending.
pub fn end_context(call: &mut PoolCall, ended: &dyn Fn() -> Option<LiveContext>) -> Status {
    let pooling = call.pooling;
    let _upkeep = lock(&pooling.upkeep);
    let status = call.forward_once();
    if let Some(context) = (status == SUCCESS).then(ended).flatten() {
        pooling.context_ended(context);
    }
    status
}

impl Pooling {
    pub(super) fn start_upkeep(&'static self) {
        if let Err(error) =
            threads::spawn("gpumemtrace-pool", || calls::relaxed(|| self.run_upkeep()))
        {
            self.session.notice(&format!(
                "the pool will keep idle memory until the driver runs out: {error}"
            ));
        }
    }

    fn run_upkeep(&self) {
        let (started, mut recorded) = (Instant::now(), Vec::new());
        let idle = u64::try_from(self.options.idle.as_millis()).unwrap_or(u64::MAX);
        loop {
            sleep((self.options.idle / 4).clamp(SHORTEST_TICK, LONGEST_TICK));
            threads::exit_if_only_ours_run();
            let _upkeep = lock(&self.upkeep);
            // Without a session, nothing tells us of contexts that end.
            if self.exiting.load(SeqCst) || session::current().is_none() {
                return;
            }
            for Arena { pool, .. } in self.arenas.live() {
                self.session.captures.unless_open(|| {
                    let may_free = pool.releasable() > 0
                        && pool.with_upstream(|source, _| source.fences.device_keeps_up());
                    pool.release_aged(
                        started.elapsed().as_millis() as u64,
                        if may_free { idle } else { u64::MAX },
                    );
                });
            }
            recorded = self.record_counters(&recorded);
        }
    }

    /// Gives back all idle memory.
    #[cold]
    pub(super) fn release_all(&self) {
        let _upkeep = lock(&self.upkeep);
        if session::current().is_some() {
            self.arenas.live().for_each(|arena| _ = arena.pool.release_all());
            self.record_counters(&[]);
        }
    }

    /// The driver has freed the context's allocations, and with them our slabs.
    fn context_ended(&self, context: LiveContext) {
        let handle = self.session.contexts.handle_of(context).unwrap_or(0);
        for Arena { owner, pool } in self.arenas.live() {
            pool.with_upstream(|source, _| source.fences.forget(handle));
            if owner.id() == context.id {
                pool.forget();
                owner.set(ContextId::NONE, 0);
            }
        }
        self.peers.forget(handle);
        self.marks.retain(|address| self.arenas.lookup(address).is_some());
    }

    /// The background must be out of the driver before its destructors run.
    pub(super) fn stop_upkeep(&self) {
        self.exiting.store(true, SeqCst);
        // A signal handler that exits may have interrupted this thread inside the pool.
        let Some(_guard) = Guard::enter() else { return };
        let since = Instant::now();
        while since.elapsed() < LONGEST_WAIT_AT_EXIT {
            if let Ok(_upkeep) = self.upkeep.try_lock() {
                self.record_counters(&[]);
                return;
            }
            sleep(Duration::from_millis(1));
        }
    }

    /// Records each device's counters for each kind of memory, but for those in `known`, and returns them all.
    fn record_counters(&self, known: &[(u8, Op)]) -> Vec<(u8, Op)> {
        let Some(trace) = self.session.trace else { return Vec::new() };
        let mut groups: BTreeMap<_, Vec<PoolCounters>> = BTreeMap::new();
        for Arena { owner, pool } in self.arenas.all() {
            groups.entry((owner.device, owner.memory.kind())).or_default().push(pool.counters());
        }
        let sample = |((device, kind), group): (_, Vec<PoolCounters>)| {
            let sum = |field: fn(&PoolCounters) -> u64| group.iter().map(field).sum();
            let op = Op::PoolSample {
                kind,
                allocations: sum(|counters| counters.allocations),
                frees: sum(|counters| counters.frees),
                misses: sum(|counters| counters.misses),
                driver_calls: sum(|counters| counters.driver_calls),
                held: sum(|counters| counters.held_bytes),
                peak_held: sum(|counters| counters.peak_held_bytes),
            };
            (device, op)
        };
        let samples: Vec<_> = groups.into_iter().map(sample).collect();
        samples
            .iter()
            .filter(|sample| !known.contains(sample))
            .for_each(|&(device, op)| trace.note(device, op));
        samples
    }
}
