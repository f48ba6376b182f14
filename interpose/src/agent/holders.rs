//! The one pass over Python's whole heap, which would take the agent seconds.

use super::interpreter::{CPython, Locked};
use crate::loader::Address;
use std::collections::BTreeSet;
use std::ffi::c_int;

/// 16 bytes each, and a tenth of a second to sort a million.
const MOST_REFERENCES: usize = 8_000_000;

/// Appends to the list `found` the objects of the list `heap` from which references lead to one
/// in the list `targets`. It goes no further back than a class, or an object in the list `stops`.
/// Returns 0 if the heap is too large.
///
/// # Safety
/// The four are lists, and this thread holds the interpreter's lock.
pub unsafe extern "C" fn find_holders(
    heap: Address,
    targets: Address,
    stops: Address,
    found: Address,
) -> c_int {
    let Some(python) = CPython::running().and_then(CPython::locked) else { return 0 };
    // SAFETY: the lists keep their objects alive, and no Python code runs until we return.
    unsafe {
        let Some(references) = references_in(python, &python.items(heap)) else { return 0 };
        let stops: BTreeSet<Address> = python.items(stops).into_iter().collect();
        let mut waiting = python.items(targets);
        let mut seen: BTreeSet<Address> = waiting.iter().copied().collect();
        while let Some(object) = waiting.pop() {
            python.append(found, object);
            if !stops.contains(&object) && !python.is_class(object) {
                let first = references.partition_point(|&(held, _)| held < object);
                let own = references[first..].iter().take_while(|&&(held, _)| held == object);
                waiting
                    .extend(own.map(|&(_, holder)| holder).filter(|&holder| seen.insert(holder)));
            }
        }
    }
    1
}

/// Pairs of an object and one that refers to it, in order.
///
/// # Safety
/// The objects are alive, and tracked by the cycle collector.
unsafe fn references_in(python: Locked, heap: &[Address]) -> Option<Vec<(Address, Address)>> {
    let mut references = Vec::new();
    for &holder in heap {
        let mut note = |held| {
            // SAFETY: the holder keeps it alive.
            if unsafe { python.can_hold(held) && !python.is_class(held) } {
                references.push((held, holder));
            }
            references.len() < MOST_REFERENCES
        };
        // SAFETY: the caller vouches for it.
        unsafe { python.visit_referents(holder, &mut note) }.then_some(())?;
    }
    references.sort_unstable();
    Some(references)
}
