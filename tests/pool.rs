//! Unmodified programs under the pool, on the simulated driver.

mod common;

use common::{MIB, Recorded, events, example, gpumemtrace, record, simulation, succeed};
use gpumemtrace_capture::{AllocFlags, MemoryKind, Op, Space};
use std::collections::BTreeMap;
use std::process::Command;

const BACKINGS: [&str; 2] = ["on", "vmm"];
const FREES: [&str; 2] = ["wait", "deferred"];

/// An example on two small cards.
fn program(name: &str, arguments: &[&str]) -> Command {
    let mut command = example(name);
    command.args(arguments).env("GPUSIM_DEVICES", "2").env("GPUSIM_MEMORY", "2G");
    command
}

fn pooled(name: &str, arguments: &[&str], backing: &str, settings: &[(&str, &str)]) -> Recorded {
    record(program(name, arguments).env("GPUMEMTRACE_POOL", backing).envs(settings.iter().copied()))
}

/// The scenario prints the same under every backing and each of `frees` as with no preload at all.
fn assert_unchanged(name: &str, scenario: &str, frees: &[&str], settings: &[(&str, &str)]) {
    let expected = succeed(program(name, &[scenario]).envs(settings.iter().copied()));
    for (backing, free) in
        BACKINGS.iter().flat_map(|backing| frees.iter().map(move |free| (backing, free)))
    {
        let run = pooled(
            name,
            &[scenario],
            backing,
            &[settings, &[("GPUMEMTRACE_POOL_FREE", free)]].concat(),
        );
        let output = run.stdout();
        let difference =
            expected.lines().zip(output.lines()).enumerate().find(|(_, (want, got))| want != got);
        assert!(output == expected, "{scenario}, {backing}, {free}: {difference:?}");
        assert_eq!(run.stderr(), "");
        assert!(!pooled_sizes(&run).is_empty(), "{scenario} never used the pool");
    }
}

fn pooled_sizes(run: &Recorded) -> Vec<u64> {
    let size = |op| match op {
        Op::Alloc { flags, size, .. } if flags.contains(AllocFlags::POOLED) => Some(size),
        _ => None,
    };
    events(&run.trace()).into_iter().filter_map(|event| size(event.op)).collect()
}

macro_rules! unchanged {
    ($($test:ident: $program:literal $scenario:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_unchanged($program, $scenario, &FREES, &[]);
        }
    )*};
}

unchanged! {
    edge_sizes_and_bad_frees_get_the_drivers_answers: "pool_contracts" "edges",
    queries_describe_the_block_and_not_its_slab: "pool_contracts" "queries",
    blocks_are_fit_for_rdma_and_show_no_page_handle: "pool_contracts" "capabilities",
    a_copy_that_overruns_its_block_is_refused: "pool_contracts" "overruns",
    a_block_is_not_reused_while_a_kernel_may_write_to_it: "pool_contracts" "reuse",
    idle_memory_counts_as_free_and_fails_no_request: "pool_contracts" "free_memory",
    blocks_end_with_their_context: "pool_contracts" "reset",
    a_capture_is_broken_or_spared_as_without_the_pool: "pool_contracts" "capture",
    a_sticky_error_is_not_hidden: "pool_contracts" "sticky_error",
    pinned_blocks_keep_their_flags_and_bytes: "pool_contracts" "pinned",
    a_managed_block_inherits_no_advice: "pool_contracts" "managed",
    threads_on_several_cards_keep_their_own_bytes: "pool_contracts" "threads",
    a_free_in_an_exit_handler_works: "pool_contracts" "leaving",
    peers_can_use_earlier_and_later_blocks: "pool_devices" "peers",
    one_contexts_idle_memory_does_not_starve_another: "pool_devices" "second_context",
    a_reset_returns_mapped_pages_too: "pool_devices" "reset_returns_all",
    a_forked_child_leaves_the_pool_alone: "pool_devices" "forks",
}

#[test]
fn a_free_waits_for_the_device_unless_it_is_deferred() {
    assert_unchanged("pool_contracts", "barrier", &["wait"], &[]);
    let deferred =
        pooled("pool_contracts", &["barrier"], "on", &[("GPUMEMTRACE_POOL_FREE", "deferred")]);
    assert!(deferred.stdout().contains("*result = 0"), "{}", deferred.stdout());
}

#[test]
fn deferred_frees_are_safe_on_a_driver_that_cannot_mark_a_context() {
    assert_unchanged(
        "pool_contracts",
        "reuse",
        &["deferred"],
        &[("GPUSIM_DRIVER_VERSION", "12040")],
    );
}

#[test]
fn an_eager_background_disturbs_no_capture_reset_or_thread() {
    for scenario in ["capture", "reset", "threads"] {
        assert_unchanged(
            "pool_contracts",
            scenario,
            &["deferred"],
            &[("GPUMEMTRACE_POOL_IDLE", "0")],
        );
    }
}

#[test]
fn a_block_is_not_reused_while_a_peer_may_write_to_it() {
    for free in FREES {
        pooled("pool_devices", &["busy_peer"], "on", &[("GPUMEMTRACE_POOL_FREE", free)]);
    }
}

/// The driver's allocation calls for device, pinned and managed memory, in 500 rounds of each.
fn driver_calls(backing: &str, settings: &[(&str, &str)]) -> Vec<u64> {
    let output = pooled("pool_devices", &["repeat"], backing, settings).stdout();
    output.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn a_loop_hardly_calls_the_driver_whether_or_not_it_is_recorded() {
    assert_eq!(driver_calls("off", &[]), [500; 3]);
    assert_eq!(driver_calls("on", &[]), [2, 2, 3]);
    assert_eq!(driver_calls("vmm", &[("GPUMEMTRACE_RECORD", "off")]), [4, 2, 3]);
}

#[test]
fn requests_beyond_the_maximum_go_to_the_driver() {
    let run = pooled("pool_devices", &["repeat"], "on", &[("GPUMEMTRACE_POOL_MAX", "4 MiB")]);
    assert_eq!(pooled_sizes(&run).into_iter().max(), Some(300 * 1024 + 4));
}

#[test]
fn idle_memory_goes_back_in_the_background_down_to_the_initial_size() {
    let idle = ("GPUMEMTRACE_POOL_IDLE", "100ms");
    for backing in BACKINGS {
        assert_eq!(pooled("pool_devices", &["idle"], backing, &[idle]).stdout(), "100 then 0\n");
    }
    let run =
        pooled("pool_devices", &["idle"], "vmm", &[idle, ("GPUMEMTRACE_POOL_INITIAL", "16m")]);
    assert_eq!(run.stdout(), "100 then 16\n");
}

#[test]
fn another_process_reads_the_right_bytes_or_gets_an_error() {
    const RIGHT: &str = "right bytes\nright bytes\nright bytes\n";
    for backing in BACKINGS {
        assert_eq!(pooled("pool_ipc", &["same", "4K"], backing, &[]).stdout(), RIGHT);
        // After one such export, small blocks are whole too.
        let bare = pooled("pool_ipc", &["bare", "4K"], backing, &[]);
        assert_eq!(bare.stdout(), "import refused\nright bytes\nright bytes\n");
        assert_eq!(bare.stderr().matches("GPUMEMTRACE_POOL=off").count(), 1);
    }
    assert_eq!(pooled("pool_ipc", &["bare", "6M"], "on", &[]).stdout(), RIGHT);
    let mapped = pooled("pool_ipc", &["same", "6M"], "vmm", &[]);
    assert_eq!(mapped.stdout(), "export refused\n".repeat(3));
    assert!(mapped.stderr().contains("set GPUMEMTRACE_POOL=on"));
}

#[test]
fn buffers_that_mpi_ucx_or_nccl_may_share_are_whole_allocations() {
    let folder = tempfile::tempdir().unwrap();
    for (name, size) in [
        ("libmpi.so.40", "4K"),
        ("libucp.so.0", "6M"),
        ("libnccl.so.2", "4K"),
        ("libnccl.so.2", "6M"),
    ] {
        let library = folder.path().join(name);
        std::fs::copy(simulation().join("lib/libtransport.so"), &library).unwrap();
        for backing in BACKINGS {
            let run = pooled("pool_ipc", &["bare", size, library.to_str().unwrap()], backing, &[]);
            assert_eq!(run.stdout(), "right bytes\n".repeat(3), "{name}, {backing}");
            assert_eq!(run.stderr().lines().count(), 1, "{}", run.stderr());
            assert_eq!(pooled_sizes(&run).len(), 4);
        }
    }
}

#[test]
fn the_trace_has_each_block_inside_its_slabs_and_the_programs_own_totals() {
    let totals =
        |run: &Recorded| ["memory", "events"].map(|key| run.report()["processes"][0][key].clone());
    let unpooled = totals(&pooled("pool_contracts", &["edges"], "off", &[]));
    for backing in BACKINGS {
        let run = pooled("pool_contracts", &["edges"], backing, &[]);
        assert_eq!(totals(&run), unpooled);
        let mut slabs = BTreeMap::new();
        for event in events(&run.trace()) {
            match event.op {
                Op::Alloc { kind: MemoryKind::PoolSlab, address, size, .. } => {
                    _ = slabs.insert(address, address + size)
                }
                Op::Free { space: Space::PoolSlab, address } => {
                    assert!(slabs.remove(&address).is_some())
                }
                Op::Alloc { flags, address, size, .. } if flags.contains(AllocFlags::POOLED) => {
                    let in_slab =
                        |at| slabs.range(..=at).next_back().is_some_and(|(_, &end)| at < end);
                    assert!((address..address + size).step_by(MIB as usize).all(in_slab));
                }
                Op::Free { .. } if event.status != 0 => assert_ne!(event.stack, Default::default()),
                _ => {}
            }
        }
    }
}

#[test]
fn run_has_a_flag_for_each_setting_and_wrong_values_are_named() {
    let flags = [
        "--pool",
        "VMM",
        "--pool-free",
        "deferred",
        "--pool-initial",
        "1g",
        "--pool-max",
        "2 GiB",
        "--pool-idle",
        "1m",
    ];
    let folder = tempfile::tempdir().unwrap();
    let output = succeed(
        gpumemtrace().current_dir(&folder).args(["run", "-q"]).args(flags).args(["--", "env"]),
    );
    for setting in
        ["POOL=VMM", "POOL_FREE=deferred", "POOL_INITIAL=1g", "POOL_MAX=2 GiB", "POOL_IDLE=1m"]
    {
        assert!(output.contains(&format!("GPUMEMTRACE_{setting}\n")), "{setting}");
    }
    let run = pooled("pool_contracts", &["leaving"], "fast", &[]);
    assert!(run.stderr().contains("GPUMEMTRACE_POOL=fast is not one of off, on, vmm"));
    let run = pooled("pool_contracts", &["leaving"], "1", &[("GPUMEMTRACE_POOL_IDLE", "soon")]);
    assert!(run.stderr().contains("GPUMEMTRACE_POOL_IDLE=soon") && !pooled_sizes(&run).is_empty());
}
