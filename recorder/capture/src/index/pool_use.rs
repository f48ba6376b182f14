//! How our pool did, by its own counters.

use crate::{Event, MemoryKind, Op};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// For one kind of memory on one device.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct PoolUse {
    pub device: u8,
    pub memory: &'static str,
    pub allocations: u64,
    /// Allocations that needed no driver call.
    pub hits: u64,
    pub driver_calls: u64,
    /// The allocations and frees, less the pool's own calls. Negative if it made more than it saved.
    pub driver_calls_avoided: i64,
    pub held_bytes: u64,
    pub peak_held_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolUses(BTreeMap<(u8, MemoryKind), Event>);

impl PoolUses {
    pub fn event(&mut self, event: &Event) {
        if let Op::PoolSample { kind, .. } = event.op {
            self.0.insert((event.device, kind), *event);
        }
    }

    pub fn latest(&self) -> impl Iterator<Item = PoolUse> {
        self.0.values().filter_map(PoolUse::of)
    }
}

impl PoolUse {
    fn of(sample: &Event) -> Option<Self> {
        let Op::PoolSample { kind, allocations, frees, misses, driver_calls, held, peak_held } =
            sample.op
        else {
            return None;
        };
        let memory = match kind {
            MemoryKind::Pinned => "pinned",
            MemoryKind::Managed => "managed",
            _ => "device",
        };
        Some(Self {
            device: sample.device,
            memory,
            allocations,
            hits: allocations.saturating_sub(misses),
            driver_calls,
            driver_calls_avoided: allocations.wrapping_add(frees).wrapping_sub(driver_calls) as i64,
            held_bytes: held,
            peak_held_bytes: peak_held,
        })
    }
}
