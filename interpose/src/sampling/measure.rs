//! Measuring the device memory that the driver takes inside one call.

use super::{Sampler, can_query};
use crate::call::Call;
use crate::driver;
use std::sync::atomic::Ordering::SeqCst;

/// Runs the call, and returns the bytes that it took. That is 0 if it cannot be told from what
/// other threads did meanwhile: such memory is left to the report's unexplained remainder.
#[cold]
pub fn measure(call: &mut Call) -> i64 {
    let sampler = &call.session.sampler;
    if call.session.trace.is_none() || !can_query(call) {
        call.run();
        return 0;
    }
    let device = call.context().device;
    let own_pid = sampler.with_card(device, |card, own| own.certain().filter(|_| card.is_shared()));
    let used = || match own_pid.flatten() {
        Some(pid) => sampler.read(device)?.bytes_of(pid),
        None => driver::memory_info().map(|(free, total)| total.saturating_sub(free)),
    };
    let growth = sampler.undisturbed(|| {
        let before = used();
        call.run();
        let after = (!call.session.captures.any()).then(used)??;
        Some(after as i64 - before? as i64)
    });
    growth.flatten().unwrap_or(0)
}

/// Runs a call that creates a context on `device`, and returns the bytes that it took. Before
/// there is a context only NVML can say, so without it this is 0.
pub fn measure_context_creation(call: &mut Call, device: u8) -> i64 {
    let sampler = &call.session.sampler;
    let Some(trace) = call.session.trace else {
        call.run();
        return 0;
    };
    sampler.wait_for_nvml();
    let before = sampler.read(device);
    if let Some(before) = before.clone() {
        sampler.with_card(device, |card, own| card.record(before, own, trace));
    }
    sampler.note_memory_change();
    call.run();
    sampler.note_memory_change();
    sampler.sample_soon();
    let cost = || {
        let (before, after) = (before?, call.succeeded().then(|| sampler.read(device))??);
        sampler.with_card(device, |_, own| own.context_cost(&before, &after))
    };
    cost().unwrap_or(0)
}

impl Sampler {
    fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        // Measurements that overlap disturb each other.
        let alone = self.measuring.fetch_add(1, SeqCst) == 0;
        let disturbances = self.disturbances.fetch_add((!alone).into(), SeqCst);
        let result = work();
        let quiet = self.disturbances.load(SeqCst) == disturbances;
        self.measuring.fetch_sub(1, SeqCst);
        quiet.then_some(result)
    }
}
