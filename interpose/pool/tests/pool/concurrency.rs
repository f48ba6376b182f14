//! Many threads on the lock-free path, while another empties their lanes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Barrier, Mutex};
use std::thread;

use gpumemtrace_pool::{Backing, Disposal};

use crate::Random;
use crate::device::Device;

#[test]
fn no_block_has_two_owners() {
    // More threads than lanes, so that some share one.
    const THREADS: u64 = 40;
    const ROUNDS: u64 = 1500;
    for backing in [Backing::Whole, Backing::Virtual] {
        let (device, pool) = Device::with_pool(u64::MAX, backing);
        let owned = Mutex::new(BTreeMap::new());
        // Blocks change threads through here.
        let exchange = [const { AtomicU64::new(0) }; 16];
        let free = |address, disposal| {
            owned.lock().unwrap().remove(&address).unwrap();
            assert!(pool.free(address, |_| disposal));
        };
        let work = |seed| {
            let mut random = Random(seed);
            for _ in 0..ROUNDS {
                let size = random.size(if seed % 2 == 0 { 3 } else { 14 });
                let address = pool.allocate(size).unwrap();
                let mut blocks = owned.lock().unwrap();
                assert!(
                    blocks
                        .range(..address + size)
                        .next_back()
                        .is_none_or(|(_, &end)| end <= address)
                );
                blocks.insert(address, address + size);
                drop(blocks);
                match exchange[random.below(16) as usize].swap(address, Relaxed) {
                    0 => {}
                    other => free(
                        other,
                        if random.below(4) == 0 { Disposal::Defer } else { Disposal::Reuse },
                    ),
                }
            }
        };
        let finished = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !finished.load(Relaxed) {
                    pool.release_all();
                    thread::yield_now();
                }
            });
            let workers: Vec<_> =
                (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
            let failures = workers.into_iter().filter_map(|worker| worker.join().err()).count();
            finished.store(true, Relaxed);
            assert_eq!(failures, 0);
        });
        exchange.iter().for_each(|slot| free(slot.load(Relaxed), Disposal::Reuse));
        pool.release_all();
        assert_eq!(device.state().used, 0);
        assert_eq!(
            (pool.counters().allocations, pool.counters().frees),
            (THREADS * ROUNDS, THREADS * ROUNDS)
        );
    }
}

#[test]
fn of_racing_frees_exactly_one_succeeds() {
    let (_, pool) = Device::with_pool(u64::MAX, Backing::Virtual);
    let mut random = Random(1);
    let blocks: Vec<_> = (0..4000).map(|_| pool.allocate(random.size(13)).unwrap()).collect();
    let start = Barrier::new(4);
    let race = || {
        start.wait();
        blocks.iter().filter(|&&address| pool.free(address, |_| Disposal::Reuse)).count()
    };
    let freed: usize = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(race)).map(|t| t.join().unwrap()).iter().sum()
    });
    assert_eq!(freed, blocks.len());
}

#[test]
fn small_blocks_are_reused_while_the_heap_is_locked() {
    let (_, pool) = Device::with_pool(u64::MAX, Backing::Whole);
    let cycle = || {
        [300, 60_000, 900_000]
            .map(|size| pool.free(pool.allocate(size).unwrap(), |_| Disposal::Reuse))
    };
    cycle();
    // Taking the lock again on this thread would never return.
    assert_eq!(pool.with_upstream(|_, _| cycle()), [true; 3]);
}
