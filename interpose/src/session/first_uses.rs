//! Which kernels and modules have been used before.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const TABLE_BITS: u32 = 14;
const PROBES: usize = 8;

/// The kernels and modules that have been used. Only a first use can take memory, so only that is
/// measured. Once the table is crowded, new ones go unmeasured.
pub struct FirstUses(Box<[AtomicU32]>);

impl Default for FirstUses {
    fn default() -> Self {
        Self((0..(1 << TABLE_BITS) + PROBES).map(|_| AtomicU32::new(0)).collect())
    }
}

impl FirstUses {
    #[inline]
    pub fn is_first(&self, key: u64) -> bool {
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (start, tag) = ((hash >> (64 - TABLE_BITS)) as usize, (hash >> 18) as u32 | 1);
        for slot in &self.0[start..start + PROBES] {
            match slot.load(Relaxed) {
                0 if slot.compare_exchange(0, tag, Relaxed, Relaxed).is_ok() => return true,
                seen if seen == tag => break,
                _ => {}
            }
        }
        false
    }

    /// The driver gives an unloaded module's handles to the next.
    pub fn forget_all(&self) {
        self.0.iter().for_each(|slot| slot.store(0, Relaxed));
    }
}
