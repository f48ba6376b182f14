//! A short cut for the stacks of a hot loop.
//!
//! A walk's result depends only on where it starts and on the words that it reads. So a stack that
//! comes again and again is known by comparing those words, with no rule to follow.

use super::arch::Registers;
use super::cursor::Cursor;
use super::rule::{Kind, Rule};
use super::thread_stack::ThreadStack;

const SLOTS: usize = 8;
/// Remembering costs a second walk, so only one walk in this many is remembered. Hot stacks soon
/// get their turn, and a prime keeps a loop's period from hiding any.
const WALKS_A_SAMPLE: usize = 127;
const MOST_WORDS: usize = 512;

#[derive(Default)]
struct Slot {
    path: u32,
    /// Addresses on the thread's stack, with their values.
    words: Vec<(usize, usize)>,
}

#[derive(Default)]
pub struct Repeats {
    /// The program counter and stack pointer at which each slot's walk started; 0 if it is empty.
    starts: [(usize, usize); SLOTS],
    slots: [Slot; SLOTS],
    walks: usize,
}

impl Repeats {
    pub fn clear(&mut self) {
        self.starts = Default::default();
    }

    #[inline]
    pub fn recall(&self, start: &Registers) -> Option<u32> {
        let is_unchanged = |&(address, value): &(usize, usize)| {
            // SAFETY: it lies in this thread's stack, above the same stack pointer as before.
            unsafe { std::ptr::with_exposed_provenance::<usize>(address).read_unaligned() == value }
        };
        self.starts.iter().zip(&self.slots).find_map(|(&known, slot)| {
            (known == (start.pc, start.sp) && slot.words.iter().all(is_unchanged))
                .then_some(slot.path)
        })
    }

    /// Counts a walk, and says whether it is to be remembered.
    #[inline]
    pub fn count_walk(&mut self) -> bool {
        self.walks += 1;
        self.walks.is_multiple_of(WALKS_A_SAMPLE)
    }

    #[cold]
    pub fn remember(
        &mut self,
        start: &Registers,
        stack: ThreadStack,
        path: u32,
        rule_at: impl Fn(usize) -> Rule,
    ) {
        let index = self.walks / WALKS_A_SAMPLE % SLOTS;
        let slot = &mut self.slots[index];
        (self.starts[index], slot.path) = ((0, 0), path);
        slot.words.clear();
        let (mut cursor, mut next) = (Cursor::new(start, stack), Some(start.pc));
        while let Some(address) = next.filter(|&address| address != 0) {
            let rule = rule_at(address);
            let is_plain = matches!(rule.kind, Kind::FromSp | Kind::FromFp | Kind::Outermost);
            if !is_plain || !stack.contains(start.sp) || slot.words.len() > MOST_WORDS {
                return;
            }
            next = cursor.step_and_log(rule, &mut slot.words);
        }
        self.starts[index] = (start.pc, start.sp);
    }
}
