//! A map from stacks.

use crate::StackId;
use rustc_hash::FxHashMap;

const PAGE: usize = 16;

/// A program comes to its stacks in about the order of their numbers, step after step. So neighbours
/// are kept together, where a hash table would miss the processor's cache for each.
#[derive(Clone, Debug)]
pub struct StackMap<V>(FxHashMap<u32, Box<[Option<V>; PAGE]>>);

impl<V> Default for StackMap<V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<V> StackMap<V> {
    #[inline]
    pub fn get(&self, stack: StackId) -> Option<&V> {
        self.0.get(&(stack.0 / PAGE as u32))?[stack.0 as usize % PAGE].as_ref()
    }

    #[inline]
    pub fn slot(&mut self, stack: StackId) -> &mut Option<V> {
        let page = self.0.entry(stack.0 / PAGE as u32).or_default();
        &mut page[stack.0 as usize % PAGE]
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (StackId, &V)> {
        self.0.iter().flat_map(|(&page, values)| {
            let stacks = (0..PAGE as u32).map(move |index| StackId(page * PAGE as u32 + index));
            stacks.zip(&**values).filter_map(|(stack, value)| Some((stack, value.as_ref()?)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_any_numbers_and_none_of_their_neighbours() {
        let (mut map, numbers) = (StackMap::default(), [0, 15, 16, 1 << 20, u32::MAX]);
        numbers.into_iter().for_each(|number| *map.slot(StackId(number)) = Some(number));
        let mut found = Vec::from_iter(map.iter().map(|(stack, &value)| (stack.0, value)));
        found.sort_unstable();
        assert_eq!(found, numbers.map(|number| (number, number)));
        assert_eq!([14, 15, 32].map(|number| map.get(StackId(number))), [None, Some(&15), None]);
    }
}
