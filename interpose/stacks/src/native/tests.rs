//! Checks the unwinder against the C library's `backtrace`, on this test's own stacks.

use super::*;
use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

fn unwinder() -> Unwinder {
    let mut unwinder = Unwinder::default();
    unwinder.reset();
    unwinder
}

/// Compares the two walks from the caller outwards, and returns the depth and the path.
#[inline(never)]
fn check(unwinder: &mut Unwinder, sites: &ReturnSites) -> (usize, u32) {
    let mut start = Registers::default();
    start.load();
    let mut ours = Vec::new();
    unwinder.walk(&start, sites, |frame| {
        ours.push(frame.site);
        ControlFlow::Continue(())
    });
    let mut theirs = vec![std::ptr::null_mut(); 512];
    // SAFETY: the buffer has that many entries.
    let count = unsafe { libc::backtrace(theirs.as_mut_ptr(), 512) } as usize;
    assert_eq!(ours.len(), count);
    let mut is_interrupted = false;
    for (site, address) in ours.iter().zip(theirs).skip(1) {
        assert!(std::ptr::eq(*site, sites.at(address.addr() + usize::from(is_interrupted))));
        is_interrupted = site.rule.kind == rule::Kind::Signal;
    }
    (count, unwinder.path(&start, sites))
}

/// Each bit of `route` picks the shape of one frame.
#[inline(never)]
fn descend<T>(route: u32, leaf: &mut dyn FnMut() -> T) -> T {
    #[repr(align(128))]
    struct Aligned([u8; 300]);
    #[inline(never)]
    fn aligned<T>(route: u32, leaf: &mut dyn FnMut() -> T) -> T {
        let local = Aligned([0; 300]);
        (descend(route, leaf), black_box(&local.0)).0
    }
    match route {
        1 => black_box(leaf()),
        _ if route & 1 == 0 => black_box(descend(route / 2, leaf)),
        _ => black_box(aligned(route / 2, leaf)),
    }
}

#[test]
fn walks_match_backtrace_and_each_stack_keeps_one_path() {
    let (mut unwinder, sites) = (unwinder(), ReturnSites::default());
    let routes = (0..2 * 199).map(|turn| 1 + turn % 199);
    let mut paths: Vec<_> =
        routes.map(|route| descend(route, &mut || check(&mut unwinder, &sites).1)).collect();
    let again = paths.split_off(199);
    assert_eq!(paths, again);
    paths.sort();
    paths.dedup();
    assert_eq!(paths.len(), 199);
}

#[test]
fn a_walk_crosses_a_signal_frame_on_an_alternate_stack() {
    static DEPTH: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: libc::c_int) {
        DEPTH.store(check(&mut unwinder(), &ReturnSites::default()).0, SeqCst);
    }
    let mut memory = vec![0u8; 256 << 10];
    let stack =
        libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags: 0, ss_size: 256 << 10 };
    // SAFETY: the signal is raised on this thread, and the old stack is back before `memory` goes.
    unsafe {
        let (mut action, mut old): (libc::sigaction, libc::stack_t) = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, libc::SA_ONSTACK);
        libc::sigaltstack(&stack, &mut old);
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        descend(1 << 20, &mut || libc::raise(libc::SIGUSR1));
        libc::sigaltstack(&old, std::ptr::null_mut());
    }
    assert!(DEPTH.load(SeqCst) > 20);
}

#[test]
fn old_and_new_loader_interfaces_agree_and_exports_are_found_both_ways() {
    let function = libc::qsort as *const () as usize;
    for address in [function, unwinder as *const () as usize] {
        let (new, old) = (loader::locate(address).unwrap(), loader::iterate(address).unwrap());
        assert_eq!((new.bias, new.path(), new.extent()), (old.bias, old.path(), old.extent()));
        assert!(std::path::Path::new(&new.path()).is_file());
    }
    assert!(loader::iterate(4096).is_none() && !is_loaded(4096));
    let image = loader::locate(function).unwrap();
    assert_eq!(Exports::new(&image).unwrap().address_of("qsort"), Some(function));
    assert_eq!(ReturnSites::default().at(function + 1).name.as_deref(), Some("qsort"));
}
