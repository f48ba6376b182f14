//! The ledger against a plain model, and its rules for segments, handles and contexts.

use gpumemtrace_capture::ledger::Ledger;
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
