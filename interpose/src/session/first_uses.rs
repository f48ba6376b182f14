//! Which kernels and modules have been used before.

use crate::abi::Handle;
use gpumemtrace_capture::{ContextId, OverheadCause};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32};

const TABLE_BITS: u32 = 14;
const PROBES: usize = 8;
const RECENT_SETS: usize = 128;

/// The kernels and modules that have been used. Only a first use can take memory, so only that is
/// measured. Once the table is crowded, new ones go unmeasured.
pub struct FirstUses {
    /// Some of them again, two to a set, in few enough bytes to stay in the cache.
    recent: [[AtomicU16; 2]; RECENT_SETS],
    all: Box<[AtomicU32]>,
}

impl Default for FirstUses {
    fn default() -> Self {
        let all = (0..(1 << TABLE_BITS) + PROBES).map(|_| AtomicU32::new(0)).collect();
        Self { recent: std::array::from_fn(|_| Default::default()), all }
    }
}

impl FirstUses {
    #[inline(always)]
    pub fn is_recent(&self, key: Handle, context: ContextId, cause: OverheadCause) -> bool {
        let (set, tag) = self.recent_set(hash(key, context, cause));
        set.iter().any(|slot| slot.load(Relaxed) == tag)
    }

    #[inline(always)]
    fn recent_set(&self, hash: u64) -> (&[AtomicU16; 2], u16) {
        (&self.recent[(hash >> 57) as usize % RECENT_SETS], (hash >> 41) as u16 | 1)
    }

    #[inline]
    pub fn is_first(&self, key: Handle, context: ContextId, cause: OverheadCause) -> bool {
        !self.is_recent(key, context, cause) && self.insert(hash(key, context, cause))
    }

    fn insert(&self, hash: u64) -> bool {
        let ([newer, older], tag) = self.recent_set(hash);
        older.store(newer.swap(tag, Relaxed), Relaxed);
        let (start, tag) = ((hash >> (64 - TABLE_BITS)) as usize, (hash >> 18) as u32 | 1);
        for slot in &self.all[start..start + PROBES] {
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
        self.all.iter().for_each(|slot| slot.store(0, Relaxed));
        self.recent.as_flattened().iter().for_each(|slot| slot.store(0, Relaxed));
    }
}

#[inline(always)]
fn hash(key: Handle, context: ContextId, cause: OverheadCause) -> u64 {
    let scope = u64::from(context.0) << 3 | cause as u64;
    (key ^ scope.rotate_right(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
