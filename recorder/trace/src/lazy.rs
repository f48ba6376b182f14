//! Values that are worked out on first use.

use elsa::sync::FrozenMap;
use gpumemtrace_capture::{Dictionary, FrameId, StackId};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::sync::OnceLock;

/// Working out one value may ask for another.
pub struct LazyMap<K, V>(FrozenMap<K, Box<OnceLock<V>>>);

impl<K, V> Default for LazyMap<K, V> {
    fn default() -> Self {
        Self(FrozenMap::new())
    }
}

impl<K: Eq + Hash, V> LazyMap<K, V> {
    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> &V {
        self.0.get(&key).unwrap_or_else(|| self.0.insert(key, Box::default())).get_or_init(compute)
    }
}

/// The same for stacks, which are asked about once for each block. Those of a whole trace are numbered
/// from 1, and need no hash and no lock.
pub struct PerStack<V> {
    pages: Box<[OnceLock<Page<V>>]>,
    others: LazyMap<StackId, V>,
}

/// Neighbours are asked about together, and many a question is asked of no stack.
type Page<V> = Box<[OnceLock<V>]>;
const STACKS_IN_A_PAGE: usize = 64;

impl<V> PerStack<V> {
    pub fn new(dictionary: &Dictionary) -> Self {
        let pages = (0..=dictionary.stack_count() / STACKS_IN_A_PAGE).map(|_| OnceLock::new());
        Self { pages: pages.collect(), others: LazyMap::default() }
    }

    #[inline]
    pub fn get(&self, stack: StackId, compute: impl FnOnce() -> V) -> &V {
        let (number, blank) =
            (stack.0 as usize, || (0..STACKS_IN_A_PAGE).map(|_| OnceLock::new()).collect());
        match self.pages.get(number / STACKS_IN_A_PAGE) {
            Some(page) => page.get_or_init(blank)[number % STACKS_IN_A_PAGE].get_or_init(compute),
            None => self.others.get(stack, compute),
        }
    }
}

/// The same for frames, which are asked about once for each stack that has them.
pub struct PerFrame<V>(FxHashMap<FrameId, OnceLock<V>>);

impl<V> PerFrame<V> {
    pub fn new(dictionary: &Dictionary) -> Self {
        Self(dictionary.frame_ids().map(|id| (id, OnceLock::new())).collect())
    }

    /// `None` for a frame that a damaged trace has lost.
    #[inline]
    pub fn get(&self, frame: FrameId, compute: impl FnOnce() -> V) -> Option<&V> {
        Some(self.0.get(&frame)?.get_or_init(compute))
    }
}
