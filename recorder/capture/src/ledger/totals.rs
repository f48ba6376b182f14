//! Counts and sums over the whole run.

use super::Block;
use crate::{Direction, MemoryKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryTotals {
    pub allocations: u64,
    pub frees: u64,
    pub peak_bytes: u64,
    pub live_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TransferTotals {
    pub count: u64,
    pub bytes: u64,
}

/// Tensors lie inside device memory: never add the two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The program's calls, failed ones included.
    pub calls: u64,
    pub failed_calls: u64,
    pub lost_events: u64,
    pub device: MemoryTotals,
    pub managed: MemoryTotals,
    pub pinned: MemoryTotals,
    pub tensor: MemoryTotals,
    transfers: [TransferTotals; 4],
    /// Handles that PyTorch has created and not yet mapped. For a request that cannot fit, it
    /// fills the card with them and lets them go again, which is not the program's peak.
    pub(super) tentative_bytes: u64,
    /// The tensors' peak when one last went. A later one may yet turn out to be a segment.
    settled_tensor_peak: u64,
}

impl Totals {
    pub fn transfers(&self, direction: Direction) -> TransferTotals {
        self.transfers[direction as usize]
    }

    pub(super) fn add_copy(&mut self, direction: Direction, bytes: u64) {
        let totals = &mut self.transfers[direction as usize];
        totals.count = totals.count.saturating_add(1);
        totals.bytes = totals.bytes.saturating_add(bytes);
    }

    /// Device memory that the program holds, less what is tentative.
    pub fn device_bytes(&self) -> u64 {
        self.device.live_bytes.saturating_sub(self.tentative_bytes)
    }

    pub(super) fn add(&mut self, block: &Block) {
        self.for_each_class(block, |totals| {
            totals.allocations = totals.allocations.saturating_add(1);
            totals.live_bytes = totals.live_bytes.saturating_add(block.size);
        });
        self.raise_peaks();
    }

    /// For a tensor that turned out to be a segment.
    pub(super) fn withdraw_tensor(&mut self, block: &Block) {
        self.tensor.allocations = self.tensor.allocations.saturating_sub(1);
        self.tensor.live_bytes = self.tensor.live_bytes.saturating_sub(block.size);
        self.tensor.peak_bytes = self.settled_tensor_peak.max(self.tensor.live_bytes);
    }

    /// For a tensor that falls asleep.
    pub(super) fn set_aside_tensor(&mut self, block: &Block) {
        self.settled_tensor_peak = self.tensor.peak_bytes;
        self.tensor.live_bytes = self.tensor.live_bytes.saturating_sub(block.size);
    }

    pub(super) fn bring_back_tensor(&mut self, block: &Block) {
        self.tensor.live_bytes = self.tensor.live_bytes.saturating_add(block.size);
        self.raise_peaks();
    }

    pub(super) fn remove(&mut self, block: &Block) {
        if block.is_tensor() {
            self.settled_tensor_peak = self.tensor.peak_bytes;
        }
        self.for_each_class(block, |totals| {
            totals.frees = totals.frees.saturating_add(1);
            totals.live_bytes = totals.live_bytes.saturating_sub(block.size);
        });
    }

    pub(super) fn raise_peaks(&mut self) {
        self.device.peak_bytes = self.device.peak_bytes.max(self.device_bytes());
        for totals in [&mut self.managed, &mut self.pinned, &mut self.tensor] {
            totals.peak_bytes = totals.peak_bytes.max(totals.live_bytes);
        }
    }

    fn for_each_class(&mut self, block: &Block, change: impl Fn(&mut MemoryTotals)) {
        if block.is_tensor() {
            change(&mut self.tensor);
        }
        if block.kind.is_device() {
            change(&mut self.device);
        } else if block.kind.is_pinned() {
            change(&mut self.pinned);
        } else if block.kind == MemoryKind::Managed && !block.is_managed_tensor() {
            change(&mut self.managed);
        }
    }
}
