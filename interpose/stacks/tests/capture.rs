//! The crate's interface. This test's own frames count as the library's, so the C library's remain.

use gpumemtrace_capture::{Definition, NameId, StackId};
use gpumemtrace_stacks::{StackMode, Stacks, ThreadStacks};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_refused_stack_is_tried_again_and_a_known_one_allocates_nothing() {
    let (stacks, mut thread) = (Stacks::new(StackMode::All), ThreadStacks::default());
    let [refused, first, again] = [false, true, false].map(|accepts| {
        let before = ALLOCATIONS.get();
        (stacks.capture(&mut thread, &|_| accepts), ALLOCATIONS.get() - before)
    });
    assert_eq!((refused.0, first.0), (StackId::NONE, StackId(1)));
    assert_eq!(again, (StackId(1), 0));
}

#[test]
fn the_caller_is_known_in_every_mode_and_only_native_modes_record_it() {
    for mode in [StackMode::All, StackMode::Native, StackMode::Python, StackMode::None] {
        let (stacks, mut thread) = (Stacks::new(mode), ThreadStacks::default());
        assert!(stacks.called_from(&mut thread, &["libnccl", "libc", "libpthread"]));
        assert!(!stacks.called_from(&mut thread, &["libnccl"]));
        let is_recorded = stacks.capture(&mut thread, &|_| true) != StackId::NONE;
        assert_eq!(is_recorded, matches!(mode, StackMode::All | StackMode::Native));
    }
}

#[test]
fn names_are_interned_and_kept_small() {
    let stacks = Stacks::new(StackMode::None);
    let define = |it: &Definition| matches!(it, Definition::Name(_, text) if text.len() < 16_000);
    let ids = ["a", &"€".repeat(9000), "a"].map(|text| stacks.name(text, &define));
    assert_eq!(ids, [NameId(1), NameId(2), NameId(1)]);
}

#[test]
fn a_new_trace_does_not_inherit_a_threads_numbers() {
    let mut thread = ThreadStacks::default();
    for stacks in &[Stacks::new(StackMode::All), Stacks::new(StackMode::All)] {
        let defined = Cell::new(false);
        stacks.capture(&mut thread, &|definition| {
            defined.set(matches!(definition, Definition::Stack(_)));
            true
        });
        assert!(defined.get());
    }
}
