//! Symbol look-ups give what they would without the library, and other programs never notice it.

use crate::common::{LIBRARY, example, record_any, repository, simulated};
use crate::support::{allocated_sizes, example_library, preloading, undisturbed};
use std::fs;
use std::path::Path;
use tempfile::TempDir;

#[test]
fn the_resolver_gives_the_same_answers_and_leaves_no_gap() {
    let run = undisturbed(&mut example("resolve_everything"));
    assert!(run.stdout().contains("cuMemcpyHtoD 3020 2: 0 0 0 1"));
    assert_eq!(run.trace().dictionary().coverage_gaps, [""; 0]);
}

#[test]
fn namesakes_plugins_and_missing_symbols_are_left_alone() {
    let run = undisturbed(&mut example("symbol_lookups"));
    assert!(
        run.stdout().starts_with("namesake 4242\nerror after success 0\nplugin sees itself 1\n")
    );
    assert!(run.stdout().contains("threads 1,"));
    assert!(run.files().is_empty());
}

#[test]
fn the_library_works_under_any_name_in_any_place() {
    let folder = TempDir::new().unwrap();
    let moved = folder.path().join("renamed.so");
    fs::copy(LIBRARY, &moved).unwrap();
    let run = preloading(&mut example("runtime_basics_static"), &[&moved]);
    assert_eq!(allocated_sizes(&run.trace()), [8 << 20, 3000, 1 << 20, 4096]);
}

#[test]
fn other_preloaded_wrappers_keep_their_chain_in_any_order() {
    let folder = TempDir::new().unwrap();
    let (ours, first, second) =
        (Path::new(LIBRARY), example_library("libwrapper.so"), folder.path().join("second.so"));
    fs::copy(&first, &second).unwrap();
    let orders: [[&Path; 3]; 3] =
        [[ours, &first, &second], [&first, ours, &second], [&first, &second, ours]];
    for order in orders {
        let run = preloading(&mut example("symbol_lookups"), &order);
        assert!(
            run.stdout().contains("wrapped 711\n"),
            "{order:?}: {}{}",
            run.stdout(),
            run.stderr()
        );
        let run = preloading(example("allocate_then_end").args(["1", "exit"]), &order);
        assert_eq!(run.stdout(), "wrapper saw an allocation\n".repeat(2), "{order:?}");
        assert_eq!(allocated_sizes(&run.trace()), [1], "{order:?}");
    }
}

#[test]
fn programs_that_never_use_cuda_see_nothing_even_with_bad_settings() {
    let source = repository().join("fixtures/examples/libnamesake.c");
    for program in [
        simulated("sh").args(["-c", "echo $(echo one | cat); (exit 3); echo $?"]),
        simulated("cc").args(["-fsyntax-only"]).args([source]),
        simulated("python3")
            .args(["-c", "import ctypes, threading; print(threading.active_count())"]),
    ] {
        assert!(undisturbed(program.env("GPUMEMTRACE_STACKS", "wrong")).files().is_empty());
    }
}

#[test]
fn loading_the_driver_without_using_it_does_not_start_it() {
    let script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cuMemFree_v2(0))";
    let run = undisturbed(
        simulated("python3").args(["-c", script]).args([example_library("libcuda.so.1")]),
    );
    assert_eq!(run.stdout(), "3\n");
    assert!(run.files().is_empty());
}

#[test]
fn cuda_use_that_no_hook_saw_is_announced() {
    // With RTLD_DEEPBIND the runtime takes dlsym from its own dependencies.
    let script =
        "import ctypes, os, sys; print(ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND).cudaFree(None))";
    let run = record_any(
        simulated("python3").args(["-c", script]).args([example_library("libcudart.so.13")]),
    );
    assert_eq!(run.stdout(), "0\n");
    run.assert_one_warning(&["used CUDA", "no trace"]);
}
