//! The ledger against a plain model, and its rules for segments, handles and contexts.

use gpumemtrace_capture::ledger::{Block, Ledger, Totals};
use gpumemtrace_capture::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::BTreeMap;

fn alloc(kind: MemoryKind, address: u64, size: u64) -> Op {
    Op::Alloc { kind, flags: AllocFlags::NONE, address, size }
}

fn by_torch(kind: MemoryKind, address: u64, size: u64) -> Op {
    Op::Alloc { kind, flags: AllocFlags::TORCH, address, size }
}

fn free(space: Space, address: u64) -> Op {
    Op::Free { space, address }
}

fn apply(ledger: &mut Ledger, ops: impl IntoIterator<Item = Op>) {
    for op in ops {
        let time = ledger.position() << 22;
        ledger.apply(&Event { op, time, context: ContextId(1), ..Event::default() }, &mut ());
    }
}

fn after(ops: impl IntoIterator<Item = Op>) -> Ledger {
    let mut ledger = Ledger::default();
    apply(&mut ledger, ops);
    ledger
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn totals_and_peak_match_a_plain_model_through_a_checkpoint(
        steps in proptest::collection::vec((1..12u64, 1..1000u64), 1..300),
        checkpoint_at in 0..300usize,
    ) {
        let (mut ledger, mut live, mut at_peak) = (Ledger::default(), BTreeMap::new(), BTreeMap::new());
        for (index, (slot, size)) in steps.into_iter().enumerate() {
            let address = slot << 12;
            if live.remove(&address).is_some() {
                apply(&mut ledger, [free(Space::Linear, address)]);
            } else {
                live.insert(address, size);
                apply(&mut ledger, [alloc(MemoryKind::Device, address, size)]);
            }
            if live.values().sum::<u64>() > at_peak.values().sum() {
                at_peak = live.clone();
            }
            if index == checkpoint_at {
                ledger = format::from_message_pack(&rmp_serde::to_vec_named(&ledger).unwrap()).unwrap();
            }
        }
        let peak: u64 = at_peak.values().sum();
        prop_assert_eq!(ledger.bytes_in_use(), live.values().sum::<u64>());
        prop_assert_eq!((ledger.peak().bytes, ledger.totals().device.peak_bytes), (peak, peak));
        prop_assert_eq!(ledger.blocks_at_peak().map(|block| (block.address, block.size)).collect::<BTreeMap<_, _>>(), at_peak);
        prop_assert_eq!(ledger.coarse_timeline().buckets().iter().map(|bucket| bucket.0).max(), Some(peak));
    }
}

#[test]
fn a_segment_and_its_tensors_are_never_added() {
    let ledger = after([
        alloc(MemoryKind::Device, 0x1000, 100),
        alloc(MemoryKind::Device, 0x8000, 4096),
        alloc(MemoryKind::Tensor, 0x8200, 512),
        free(Space::Tensor, 0x8200),
    ]);
    assert_eq!((ledger.peak().bytes, ledger.bytes_in_use()), (612, 100));
    assert_eq!(ledger.totals().device.peak_bytes, 4196);
}

#[test]
fn physical_memory_lives_until_every_reference_and_mapping_is_gone() {
    let mut ledger = after([
        alloc(MemoryKind::Physical, 7, 4096),
        Op::Map { address: 0x10000, size: 4096, handle: 7 },
        Op::RetainHandle { handle: 7 },
        free(Space::Handle, 7),
        free(Space::Handle, 7),
    ]);
    assert_eq!(ledger.totals().device.live_bytes, 4096);
    apply(&mut ledger, [Op::Unmap { address: 0x10000, size: 8192 }]);
    assert_eq!((ledger.totals().device.live_bytes, ledger.totals().device.frees), (0, 1));
}

#[test]
fn the_spike_of_a_failed_expandable_request_is_no_peak() {
    let mapped = [
        by_torch(MemoryKind::Physical, 1, 2048),
        Op::Map { address: 0x10000, size: 2048, handle: 1 },
    ];
    let spike = (2..50).map(|handle| by_torch(MemoryKind::Physical, handle, 2048));
    let undone = (2..50).map(|handle| free(Space::Handle, handle));
    let ledger = after(
        mapped
            .into_iter()
            .chain([alloc(MemoryKind::Tensor, 0x10000, 512)])
            .chain(spike)
            .chain(undone),
    );
    assert_eq!((ledger.totals().device.peak_bytes, ledger.peak().bytes), (2048, 512));
}

#[test]
fn a_context_takes_its_plain_memory_with_it() {
    let ledger = after([
        alloc(MemoryKind::Device, 0x1000, 1024),
        alloc(MemoryKind::Tensor, 0x1000, 512),
        alloc(MemoryKind::Pinned, 0x2000, 1),
        alloc(MemoryKind::StreamOrdered, 0x3000, 20),
        alloc(MemoryKind::Physical, 1, 300),
        Op::ContextDestroy,
    ]);
    assert_eq!((ledger.blocks().len(), ledger.bytes_in_use()), (2, 320));
}

#[test]
fn a_host_address_is_known_by_the_block_around_it() {
    let mut ledger =
        after([alloc(MemoryKind::Registered, 0x1000, 16), alloc(MemoryKind::Managed, 0x2000, 16)]);
    let kinds = [0x100f, 0x1010, 0x2008].map(|address| ledger.host_memory(address));
    assert_eq!(kinds, [HostMemory::Pinned, HostMemory::Pageable, HostMemory::Managed]);
    apply(&mut ledger, [free(Space::Registered, 0x1000)]);
    assert_eq!(ledger.host_memory(0x1000), HostMemory::Pageable);
}

#[test]
fn a_block_from_before_a_gap_may_have_been_freed() {
    let ledger = after([
        alloc(MemoryKind::Device, 0x1000, 1),
        Op::Gap { lost: 3 },
        alloc(MemoryKind::Device, 0x2000, 1),
    ]);
    let doubtful =
        |address| ledger.may_have_lost_free(ledger.block(Space::Linear, address).unwrap());
    assert_eq!((doubtful(0x1000), doubtful(0x2000), ledger.totals().lost_events), (true, false, 3));
}

#[test]
fn an_address_that_the_driver_could_not_place_is_found_inside_its_block() {
    let ledger = after([alloc(MemoryKind::Device, 0x1000, 4096)]);
    let direction = ledger.direction((Side::Unknown, 0x9000), (Side::Unknown, 0x1800));
    assert_eq!(direction, Direction::HostToDevice);
}

const POOL: AllocatorId = AllocatorId::FIRST_DECLARED;

fn cut_by(allocator: AllocatorId, address: u64, size: u64) -> Op {
    Op::Alloc { kind: MemoryKind::Tensor, flags: AllocFlags::NONE.by(allocator), address, size }
}

fn through_checkpoint(ledger: &Ledger) -> Ledger {
    format::from_message_pack(&rmp_serde::to_vec_named(ledger).unwrap()).unwrap()
}

#[test]
fn a_block_that_another_allocator_cuts_from_is_a_segment_until_it_is_freed() {
    let mut ledger = through_checkpoint(&after([
        alloc(MemoryKind::Device, 0x1000, 8192),
        cut_by(POOL, 0x1000, 4096),
        cut_by(AllocatorId::PYTORCH, 0x1000, 1024),
        cut_by(AllocatorId::CUPY, 0x1000, 512),
    ]));
    let tensors = ledger.totals().tensor;
    assert_eq!((tensors.allocations, tensors.peak_bytes, ledger.peak().bytes), (1, 512, 512));
    for lent in [2, 1, 0] {
        apply(&mut ledger, [free(Space::Tensor, 0x1000)]);
        assert_eq!((ledger.bytes_in_use(), ledger.lent_blocks().count()), (0, lent));
    }
}

#[test]
fn a_pool_that_is_thrown_away_takes_its_blocks_with_it() {
    let ledger = after([
        alloc(MemoryKind::Device, 0x1000, 8192),
        cut_by(POOL, 0x1000, 512),
        cut_by(POOL, 0x2000, 1024),
        cut_by(AllocatorId::CUPY, 0x2000, 256),
        free(Space::Linear, 0x1000),
    ]);
    assert_eq!((ledger.blocks().len(), ledger.lent_blocks().count()), (0, 0));
}

#[test]
fn sleeping_tensors_take_no_memory_and_wake_as_they_were() {
    let map = |handle, address| {
        [alloc(MemoryKind::Physical, handle, 4096), Op::Map { address, size: 4096, handle }]
    };
    let unmap = |handle, address| [Op::Unmap { address, size: 4096 }, free(Space::Handle, handle)];
    let mut ledger = Ledger::default();
    for (handle, address) in [(1, 0x1000), (2, 0x4000)] {
        apply(&mut ledger, map(handle, address));
        apply(&mut ledger, [alloc(MemoryKind::Tensor, address, 4000)]);
    }
    apply(&mut ledger, [free(Space::Tensor, 0x4000)]);
    apply(&mut ledger, [unmap(2, 0x4000), unmap(1, 0x1000)].concat());
    assert_eq!((ledger.bytes_in_use(), ledger.blocks().len()), (0, 0));

    apply(&mut ledger, [alloc(MemoryKind::Device, 0x9000, 9000), free(Space::Linear, 0x9000)]);
    ledger = through_checkpoint(&ledger);
    apply(&mut ledger, [map(3, 0x4000), map(4, 0x1000)].concat());
    let tensors = ledger.totals().tensor;
    assert_eq!((ledger.bytes_in_use(), tensors.live_bytes, tensors.allocations), (4000, 4000, 2));
    assert_eq!(ledger.blocks_at_peak().map(|block| block.size).collect::<Vec<_>>(), [9000]);
    assert!(ledger.has_pluggable_pool());
}

#[test]
fn tensors_in_managed_memory_count_once_and_not_as_on_the_card() {
    let mut ledger =
        after([alloc(MemoryKind::Managed, 0x1000, 4096), alloc(MemoryKind::Tensor, 0x1000, 512)]);
    let in_use = ledger.blocks().filter(|block| block.is_managed_in_use());
    assert_eq!(in_use.map(|block| block.size).collect::<Vec<_>>(), [512]);
    let Totals { managed, tensor, .. } = *ledger.totals();
    assert_eq!((ledger.peak().bytes, managed.peak_bytes, tensor.peak_bytes), (0, 4096, 512));
    apply(&mut ledger, [free(Space::Tensor, 0x1000)]);
    assert_eq!((ledger.blocks().len(), ledger.host_memory(0x1000)), (1, HostMemory::Managed));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nested_and_sleeping_blocks_always_add_up(
        steps in proptest::collection::vec((0..9u8, 1..9u64, 1..5u64), 1..120),
    ) {
        let mut ledger = Ledger::default();
        for (what, slot, pages) in steps {
            let (address, size) = (slot << 12, pages << 11);
            let ops = match what {
                0..=2 => vec![cut_by(AllocatorId(what + 1), address, size)],
                3 => vec![free(Space::Tensor, address)],
                4 => vec![alloc(MemoryKind::Device, address, size)],
                5 => vec![alloc(MemoryKind::Managed, address, size)],
                6 => vec![free(Space::Linear, address)],
                7 => vec![alloc(MemoryKind::Physical, slot, size), Op::Map { address, size, handle: slot }],
                _ => vec![Op::Unmap { address, size }, free(Space::Handle, slot)],
            };
            apply(&mut ledger, ops);
            let sum = |wanted: fn(&Block) -> bool| ledger.blocks().filter(|it| wanted(it)).map(|it| it.size).sum::<u64>();
            prop_assert_eq!(ledger.bytes_in_use(), sum(Block::is_in_use));
            prop_assert_eq!(ledger.totals().tensor.live_bytes, sum(Block::is_tensor));
        }
    }
}
