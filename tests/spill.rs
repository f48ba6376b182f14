//! Unmodified programs that need more than the card has, on the simulated driver.

mod common;

use common::{
    LIBRARY, MIB, Recorded, example, gpumemtrace, line_of, record, record_any, simulation, succeed,
    text,
};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// An example on two small cards, where moves have to be asked for.
fn spilling(name: &str, arguments: &[&str]) -> Command {
    let mut command = example(name);
    command.args(arguments).stdin(Stdio::null());
    command.envs([("GPUSIM_DEVICES", "2"), ("GPUSIM_MEMORY", "2G"), ("GPUMEMTRACE_SPILL", "1g")]);
    command.env("GPUMEMTRACE_SPILL_MOVES", "on");
    command
}

/// With recording alone, with the pool, and with neither and no moves before launches.
fn in_every_mode(command: &mut Command, check: impl Fn(&Recorded)) {
    let modes = [["off", "on", "on"], ["vmm", "on", "on"], ["on", "off", "on"], ["off"; 3]];
    for [pool, recording, moves] in modes {
        command.env("GPUMEMTRACE_SPILL_MOVES", moves);
        check(&record(command.env("GPUMEMTRACE_POOL", pool).env("GPUMEMTRACE_RECORD", recording)));
    }
}

fn assert_lines(run: &Recorded, wanted: &[&str]) {
    let lines = run.stderr();
    assert_eq!(lines.lines().count(), wanted.len(), "{lines}");
    assert!(lines.lines().zip(wanted).all(|(line, words)| line.contains(words)), "{lines}");
}

const STARTS: &str = "spilling to host memory";

macro_rules! scenarios {
    ($($test:ident: $scenario:literal $lines:expr,)*) => {$(
        #[test]
        fn $test() {
            in_every_mode(&mut spilling("spilling", &[$scenario]), |run| assert_lines(run, &$lines));
        }
    )*};
}

scenarios! {
    pitched_stream_ordered_and_virtual_memory_spill: "kinds" [STARTS],
    blocks_move_to_the_card_when_it_has_room: "returning" [STARTS],
    a_move_loses_no_write_of_another_thread: "moving_under_threads" [STARTS],
    what_has_spilled_is_not_exported: "sharing" [STARTS, "cannot share a block"],
    spilled_blocks_end_with_their_context: "reset" [STARTS],
    a_captured_allocation_spills_and_returns: "graph" [STARTS],
    idle_memory_is_used_first: "idle_first" [],
    a_pool_that_holds_all_the_room_serves_without_a_look_at_the_card: "pool_has_the_room" [],
}

const TIMED: [(&str, &str); 2] = [("GPUSIM_TIMING", "1"), ("GPUSIM_EXACT_EVENTS", "1")];

fn moving(scenario: &str) -> Command {
    let mut command = spilling("spill_moves", &[scenario]);
    command.envs(TIMED).env("GPUSIM_DEVICES", "1").env_remove("GPUMEMTRACE_SPILL_MOVES");
    command
}

macro_rules! moves {
    ($($test:ident: $scenario:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_lines(&record(&mut moving($scenario)), &[STARTS]);
        }
    )*};
}

moves! {
    what_kernels_read_often_is_on_the_card_in_time: "reading_often",
    what_kernels_read_once_stays_on_the_host: "reading_once",
    threads_that_keep_copying_do_not_keep_a_block_away: "returning_under_copies",
    host_pages_are_made_ahead_and_kept: "stocked",
    a_move_that_the_driver_refuses_loses_nothing: "failing_driver",
    a_library_that_calls_cuda_as_it_loads_does_not_deadlock_a_move: "loading_library",
    a_callback_is_not_queued_during_a_move: "callback",
    a_capture_that_begins_beside_a_move_is_not_broken: "late_capture",
    a_child_forked_during_a_move_can_exit: "forking",
    a_kernel_that_waits_for_the_host_only_delays_a_launch: "waiting_kernel",
    a_programs_own_mappings_move_whole_and_keep_their_access: "own_mapping",
    a_graphs_copies_follow_the_pages: "graph_copies",
}

#[test]
fn a_move_that_cannot_be_undone_is_the_last() {
    assert_lines(&record(&mut moving("jammed")), &[STARTS, "no more will move"]);
}

#[test]
fn a_program_can_exit_while_host_pages_are_made() {
    assert_lines(&record(&mut moving("exiting")), &[]);
}

#[test]
fn with_two_cards_a_block_that_fits_can_be_copied_to_the_other() {
    let mut command = moving("to_other_card");
    assert_eq!(record(command.env("GPUSIM_DEVICES", "2")).stdout(), "0\n");
    assert_eq!(record(command.env("GPUMEMTRACE_SPILL_MOVES", "on")).stdout(), "1\n");
    let run = record(spilling("spilling", &["split"]).env_remove("GPUMEMTRACE_SPILL_MOVES"));
    assert_lines(&run, &["GPUMEMTRACE_SPILL_MOVES is off"]);
}

#[test]
fn the_simulated_driver_punishes_a_careless_move() {
    succeed(&mut moving("careless_move"));
}

#[test]
fn no_use_that_was_not_foreseen_faults_or_is_lost() {
    for recording in ["on", "off"] {
        assert_lines(&record(moving("threads").env("GPUMEMTRACE_RECORD", recording)), &[STARTS]);
    }
}

#[test]
fn the_idle_phase_makes_room_and_the_report_says_what_moved() {
    let run = record(&mut moving("phases"));
    let report = run.report();
    let [failure] = &report["ooms"].as_array().unwrap()[..] else { panic!("{report:#}") };
    let figure = |key: &str| failure["spill"][key].as_u64().unwrap() / MIB;
    assert_eq!(figure("bytes"), 30);
    assert!((5 * 30..=10 * 32).contains(&figure("to_card_bytes")), "{failure:#}");
    assert!(figure("to_card_bytes").abs_diff(figure("to_host_bytes")) <= 8, "{failure:#}");
    let card = &report["processes"][0]["cards"][0];
    assert!(card["remainder_bytes"].as_i64().unwrap().unsigned_abs() < 10 * MIB, "{card:#}");
    assert!(run.report_words().contains("to the card and"), "{}", run.report_text());
}

#[test]
fn blocks_that_fit_stay_the_drivers_where_they_may_be_shared() {
    for scenario in ["export", "for_network"] {
        let run = record(&mut moving(scenario));
        assert_eq!(run.stdout(), "801\n");
        assert_lines(&run, &["set GPUMEMTRACE_SPILL_MOVES=off"]);
        for (name, value) in [("GPUMEMTRACE_SPILL_MOVES", "off"), ("WORLD_SIZE", "2")] {
            assert_eq!(record(moving(scenario).env(name, value)).stdout(), "0\n", "{name}");
        }
    }
}

#[test]
fn a_container_that_forbids_choosing_a_node_can_spill() {
    assert_lines(&record(spilling("spilling", &["kinds"]).env("GPUSIM_NO_NUMA", "1")), &[STARTS]);
    let older = [("GPUSIM_NO_NUMA", "1"), ("GPUSIM_DRIVER_VERSION", "12080")];
    assert_lines(&record(spilling("spilling", &["until_refused"]).envs(older)), &["SYS_NICE"]);
}

#[test]
fn only_the_excess_spills_and_one_line_says_where() {
    let line = line_of("fixtures/examples/spilling.c", "site: split");
    in_every_mode(&mut spilling("spilling", &["split"]), |run| {
        assert_lines(run, &["GPU 0 has no room for 96.0 MiB at "]);
        assert_lines(run, &[&format!("spilling.c:{line}: {STARTS}")]);
    });
}

#[test]
fn it_is_off_unless_set_to_a_size() {
    for (setting, lines) in [("", 0), ("off", 0), (" OFF\r", 0), ("0", 0), ("plenty", 1)] {
        let run =
            record(spilling("spilling", &["until_refused"]).env("GPUMEMTRACE_SPILL", setting));
        assert_eq!((run.stdout().trim(), run.stderr().lines().count()), ("0", lines), "{setting}");
    }
}

#[test]
fn spilled_blocks_act_as_the_drivers_own() {
    let scenarios =
        "edges queries overruns reuse barrier capture pinned sticky_error threads leaving";
    for scenario in scenarios.split(' ') {
        let mut command = spilling("pool_contracts", &[scenario]);
        if scenario == "queries" {
            // It asks about freed addresses, which pages made ahead could take. This size allows none.
            command.env("GPUMEMTRACE_SPILL", "48M");
        }
        let expected = succeed(&mut command);
        let run = record(command.env("FULL_CARDS", "1"));
        assert_eq!(run.stdout(), expected, "{scenario}");
        assert!(run.stderr().contains(STARTS), "{scenario} never spilled");
    }
}

#[test]
fn peers_get_access_unless_their_atomics_would_break() {
    let mut command = spilling("spilling", &["peers"]);
    assert_eq!(record(&mut command).stdout(), "enabled 0, access 3\nallocated 0, access 3\n");
    let run = record(command.env("GPUSIM_PEER_ATOMICS", "1"));
    assert_eq!(run.stdout(), "enabled 801, access 0\nallocated 2, access 0\n");
    assert_lines(&run, &[STARTS, "would not be atomic", "would not be atomic"]);
}

#[test]
fn past_the_setting_the_program_gets_the_drivers_error() {
    let run = record(spilling("spilling", &["until_refused"]).env("GPUMEMTRACE_SPILL", "55 MiB"));
    assert_eq!(run.stdout(), "50\n");
    assert_lines(&run, &[STARTS, "would exceed GPUMEMTRACE_SPILL=55.0 MiB"]);
}

#[test]
fn an_old_driver_is_named_as_the_reason() {
    let run =
        record(spilling("spilling", &["until_refused"]).env("GPUSIM_DRIVER_VERSION", "12010"));
    assert_eq!(run.stdout(), "0\n");
    assert_lines(&run, &["CUDA 12.2 or later"]);
}

/// Starts a process that spills until it is refused, and returns it with the MiB that it holds.
fn spill_all_on(host: &Path) -> (Child, u64) {
    let preload = format!("{LIBRARY}:{}/lib/libfake_host.so", simulation().display());
    let mut command = spilling("spilling", &["until_refused"]);
    command.env("LD_PRELOAD", preload).env("GPUMEMTRACE_RECORD", "off").env("FAKE_HOST", host);
    let pipes = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = pipes.spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    (child, line.unwrap().unwrap().parse().unwrap())
}

#[test]
fn the_machine_the_cgroups_and_the_other_ranks_bound_it() {
    let host = tempfile::tempdir().unwrap();
    let write = |path: &str, text: String| {
        let path = host.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    let spilled = || {
        let (mut child, mebibytes) = spill_all_on(host.path());
        assert!(child.wait().unwrap().success());
        mebibytes
    };
    write("proc/self/cgroup", "0::/job/step\n".into());
    write("proc/meminfo", format!("MemAvailable: {} kB\n", 210 << 10));
    assert_eq!(spilled(), 200);

    // The job's limit is the higher, but its other steps have used most of it.
    for (group, limit, used) in [("job", 1000, 930), ("job/step", 500, 0)] {
        write(&format!("sys/fs/cgroup/{group}/memory.max"), format!("{}\n", limit << 20));
        write(&format!("sys/fs/cgroup/{group}/memory.current"), format!("{}\n", used << 20));
    }
    assert_eq!(spilled(), 60);
    write(
        "sys/fs/cgroup/job/memory.stat",
        format!("anon 1\nactive_file {0}\ninactive_file {0}\n", 20 << 20),
    );
    assert_eq!(spilled(), 100);

    let (mut rank, _) = spill_all_on(host.path());
    assert_eq!(spilled(), 0);
    rank.kill().unwrap();
    rank.wait().unwrap();
    assert_eq!(spilled(), 100);
}

const ALLOCATORS: [&str; 3] = ["", "expandable_segments:True", "backend:cudaMallocAsync"];

fn steps(allocator: &str, long: &[&str]) -> Command {
    let mut command = spilling("spilling_steps.py", long);
    command.env("GPUSIM_MEMORY", "1200M").env("PYTORCH_CUDA_ALLOC_CONF", allocator);
    command
}

/// After each step, how many gradients are on the host, and how many MiB are held there.
fn on_host(run: &Recorded) -> Vec<(u64, u64)> {
    let figures =
        |line: &str| line.split_once(' ').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    run.stdout().lines().filter_map(figures).collect()
}

#[test]
fn a_long_step_spills_and_the_next_is_back_on_the_card() {
    let line = line_of("fixtures/examples/spilling_steps.py", "site: activations");
    for allocator in ALLOCATORS {
        let mut command = steps(allocator, &["4", "9"]);
        in_every_mode(&mut command, |run| {
            assert_lines(run, &[&format!("spilling_steps.py:{line}: {STARTS}")]);
            let after = on_host(run);
            assert!(
                [3, 5, 8, 10].iter().all(|&step| after[step] == (0, 0)),
                "{allocator}: {after:?}"
            );
        });
        assert!(!record_any(command.env_remove("GPUMEMTRACE_SPILL")).output.status.success());
    }
}

#[test]
fn a_job_that_never_fits_keeps_its_host_memory_between_steps() {
    let every_step: Vec<String> = (0..8).map(|step| step.to_string()).collect();
    let run = record(steps("", &[]).args(every_step).env("GPUSIM_MEMORY", "1100M"));
    let after = on_host(&run);
    assert!(after[3..8].iter().all(|&(_, held)| held > 0) && after[11] == (0, 0), "{after:?}");
}

#[test]
fn the_program_is_not_blamed_for_the_emptying_of_its_cache() {
    let trace = common::repository().join("fixtures/traces/spilled_steps.gmt");
    let report = succeed(gpumemtrace().arg("report").arg(trace));
    let words = Vec::from_iter(report.split_whitespace()).join(" ");
    assert!(words.contains("Spilling has PyTorch's cache emptied"), "{words}");
}

#[test]
fn each_episode_is_one_failure_with_the_whole_need() {
    for allocator in ALLOCATORS {
        let roomy = record(steps(allocator, &["4", "9"]).env("GPUSIM_MEMORY", "8G")).report();
        assert_eq!(roomy["processes"][0]["spilled_bytes"], 0);
        let run = record(&mut steps(allocator, &["4", "9"]));
        let report = run.report();
        let failures = report["ooms"].as_array().unwrap();
        let episodes: Vec<_> =
            failures.iter().filter(|failure| failure["spilled"] == true).collect();
        assert_eq!(episodes.len(), 2, "{allocator}: {}", run.report_text());
        assert!(failures.len() <= 4, "{allocator}: {}", run.report_text());
        let peak = roomy["processes"][0]["peak"]["bytes"].as_u64().unwrap();
        for episode in episodes {
            assert_eq!(
                (&episode["outcome"], &episode["cause"]),
                (&"spilled".into(), &"peak".into()),
                "{allocator}"
            );
            assert_eq!(episode["requested_bytes"], 36 * MIB);
            let spill = &episode["spill"];
            assert!(
                spill["need_bytes"].as_u64().unwrap().abs_diff(peak) <= peak / 50,
                "{spill} {peak}"
            );
            assert!(spill["ended"] == true && spill["lost_seconds"].is_f64(), "{spill}");
        }
        let spilled = report["processes"][0]["spilled_bytes"].as_u64().unwrap();
        assert!((peak - 674 * MIB..peak - 550 * MIB).contains(&spilled), "{spilled} of {peak}");
        let card = &report["processes"][0]["cards"][0];
        assert!(card["remainder_bytes"].as_i64().unwrap().unsigned_abs() < 40 * MIB, "{card:#}");
        let words = run.report_words();
        assert!(
            words.contains("it spilled to host memory") && words.contains("The program needed 8"),
            "{words}"
        );
        assert!(!words.contains("run empty in"), "{words}");
    }
}

fn on_small_card(script: &str) -> Recorded {
    let mut command = common::simulated("python3");
    command.args(["-c", script]).envs([("GPUSIM_MEMORY", "1200M"), ("GPUMEMTRACE_SPILL", "1G")]);
    record_any(&mut command)
}

#[test]
fn the_first_screen_has_the_large_episode_and_not_a_slight_later_one() {
    let run = on_small_card(
        "import torch
for size in (1100, 720):
    batch = torch.empty(size << 20)
    del batch
    torch.cuda.empty_cache()
    small = [torch.empty(2 << 20) for _ in range(4)]",
    );
    let episodes = run.report()["ooms"].as_array().unwrap().clone();
    assert_eq!(episodes.iter().filter(|it| it["spilled"] == true).count(), 2);
    let text = run.report_text();
    assert!(text.lines().take(4).any(|line| line.contains("asked for 1.07 GiB")), "{text}");
}

#[test]
fn a_list_that_spills_is_a_leak_only_if_no_work_follows() {
    let cause = |count: u32| {
        let run = on_small_card(&format!(
            "import time, torch
matrices = [torch.empty(16 << 20) for _ in range({count})]
for _ in range(30):
    state = torch.empty(1 << 20)
    time.sleep(0.05)"
        ));
        let report = run.report();
        let failures = report["ooms"].as_array().unwrap();
        let failure = failures.iter().rfind(|it| it["recovered"] == false).unwrap();
        [&failure["outcome"], &failure["cause"]].map(|it| it.as_str().unwrap().to_owned())
    };
    assert_eq!(cause(48), ["spilled", "peak"]);
    assert_eq!(cause(1000), ["fatal", "leak"]);
}

#[test]
fn run_spills_and_a_gate_fails_on_it() {
    let folder = tempfile::tempdir().unwrap();
    let gate = |scenario: &str| {
        let traces = folder.path().join(scenario);
        let mut run = gpumemtrace();
        run.args(["run", "--spill", "1 GiB", "-o"]).arg(&traces).arg("--");
        succeed(
            run.arg(simulation().join("bin/spilling")).arg(scenario).env("GPUSIM_MEMORY", "2G"),
        );
        let output =
            gpumemtrace().args(["report", "--fail-on", "spill"]).arg(&traces).output().unwrap();
        (output.status.code(), text(&output.stderr))
    };
    assert_eq!(gate("idle_first"), (Some(0), String::new()));
    let (status, complaint) = gate("split");
    assert!(status == Some(1) && complaint.contains("up to 32.0 MiB spilled"), "{complaint}");
}

#[test]
fn a_request_beyond_the_limit_is_an_ordinary_failure() {
    for allocator in &ALLOCATORS[..2] {
        let mut command = common::simulated("python3");
        command.args(["-c", "import torch; kept = torch.empty(512); torch.empty(1 << 30)"]);
        command.envs([
            ("GPUSIM_MEMORY", "1200M"),
            ("GPUMEMTRACE_SPILL", "100M"),
            ("PYTORCH_CUDA_ALLOC_CONF", allocator),
        ]);
        let run = record_any(&mut command);
        assert!(!run.stderr().contains(STARTS) && run.stderr().contains("OutOfMemoryError"));
        let report = run.report();
        let outcomes: Vec<_> =
            report["ooms"].as_array().unwrap().iter().map(|it| &it["outcome"]).collect();
        assert_eq!(outcomes, ["fatal"]);
        assert_eq!(report["processes"][0]["spilled_bytes"], 0);
    }
}

#[test]
fn a_launch_finds_its_whole_tensor_on_the_card() {
    for allocator in &ALLOCATORS[..2] {
        let mut command = spilling("spilling_models.py", &[]);
        command.env("GPUSIM_MEMORY", "800M").envs(TIMED);
        let requests = on_host(&record(command.env("PYTORCH_CUDA_ALLOC_CONF", allocator)));
        let misses: u64 = requests.iter().map(|it| it.0).sum();
        assert!(
            requests.len() == 4 && misses <= 1 && requests[3].1 <= 200,
            "{allocator}: {requests:?}"
        );
        let run = record(command.env("GPUMEMTRACE_SPILL_MOVES", "off"));
        assert!(on_host(&run).iter().all(|it| it.0 >= 9), "{allocator}: {}", run.stdout());
    }
}

#[test]
fn a_failed_job_ends_under_the_spilling_that_is_priced_for_it() {
    let mut command = steps("", &["4"]);
    let report = record_any(command.env_remove("GPUMEMTRACE_SPILL")).report();
    let remedies =
        report["ooms"].as_array().unwrap().last().unwrap()["remedies"].as_array().unwrap();
    let remedy = remedies.iter().find(|it| it["action"] == "spill").expect("it is offered");
    assert!(remedy["fits"] != false && remedy["results"] == "same", "{remedy:#}");
    let change = &remedy["changes"][0];
    assert!(
        remedy["slowdown"].is_null() && change["copy_seconds"].as_f64() > Some(0.0),
        "{remedy:#}"
    );
    let run = record(command.env("GPUMEMTRACE_SPILL", change["size"].as_str().unwrap()));
    let spilled = run.report()["processes"][0]["spilled_bytes"].as_u64().unwrap();
    let priced = change["host_bytes"].as_u64().unwrap();
    assert!((spilled / 2..=spilled).contains(&priced), "{spilled} spilled under {remedy:#}");
}

#[test]
fn a_job_that_reaches_the_bound_is_told_a_size_that_does() {
    let mut command = steps("", &["4"]);
    let run = record_any(command.env("GPUMEMTRACE_SPILL", "60M"));
    assert!(!run.output.status.success());
    let report = run.report_text();
    let first_screen = Vec::from_iter(report.lines().take(24).map(str::trim)).join(" ");
    assert!(first_screen.contains("Spilling reached its bound of 60.0 MiB"), "{first_screen}");
    let size = first_screen.split("try `--spill ").nth(1).unwrap().split('`').next().unwrap();
    record(command.env("GPUMEMTRACE_SPILL", size));
}

#[test]
fn emptying_the_cache_makes_no_context_on_another_gpu() {
    let run = record(&mut spilling("spilling_on_second_gpu.py", &[]));
    assert_lines(&run, &[STARTS]);
    assert_eq!(run.stdout(), "0 0\n");
}

/// Recorded in an environment with `torch` in its path, where the model's layers passed for steps of a leak.
#[test]
fn a_model_that_moves_in_every_pass_is_offered_streaming() {
    let trace = common::repository().join("fixtures/traces/spilled_passes.gmt");
    assert_eq!(common::report(&trace)["ooms"].as_array().unwrap().last().unwrap()["cause"], "peak");
    let text = common::report_text(&trace);
    let first_screen = Vec::from_iter(text.lines().take(24).map(str::trim)).join(" ");
    assert!(first_screen.contains("`run --spill 8G --fix=stream_weights`"), "{text}");
    assert!(!text.contains("Growing"), "{text}");
}
