"""Compiled programs, whose every operation is known: counts and bytes must be exact."""

import difflib

from harness import EXAMPLES, PROGRAMS, check, expect, expect_line, expect_printed_operations, expect_top_site

ROUTES = {"linked": [], "dlsym": ["dlsym", "per-thread"], "resolver": ["resolver"], "twins": ["resolver", "per-thread"]}
RUNTIMES = {
    "static": ["-cudart", "static"],
    "shared": ["-cudart", "shared"],
    "per_thread": ["--default-stream", "per-thread"],
}


@check(needs=["nvcc"], cases=RUNTIMES)
def nvcc(job, flags):
    source = PROGRAMS / "every_kind.cu"
    run = job.compare([job.nvcc(source, *flags)])
    assert "result 17 17\n" in run.stdout, "the program computed a wrong result"
    expect_printed_operations(run)
    expect_top_site(run, source, "largest")


@check(cases=ROUTES, simulated=True, seconds=60)
def driver_memory(job, route):
    run = job.compare([job.example("driver_memory"), *route])
    expect_printed_operations(run)
    expect_top_site(run, EXAMPLES / "driver_memory.c", "largest")
    expect("failed requests", [oom["requested_bytes"] for oom in run.report["ooms"]], [4 << 40])
    expect_line(run.report["ooms"][0]["stack"], EXAMPLES / "driver_memory.c", "impossible")


@check(cases=ROUTES, simulated=True, seconds=60)
def driver_copies(job, route):
    expect_printed_operations(job.compare([job.example("driver_copies"), *route]))


@check(simulated=True, seconds=60)
def ipc(job):
    run = job.compare([job.example("driver_ipc")])
    expect("output", run.stdout, "read 22 to 22\n")
    expect("bytes read", sorted(p["transfers"]["device_to_host"]["bytes"] for p in run.report["processes"]), [0, 4096])


@check(needs=["mpirun"], seconds=60)
def each_mpi_rank_has_a_trace(job):
    options = ["--allow-run-as-root", "--oversubscribe", "-n", 2]
    run = job.traced(["mpirun", *options, job.example("churn"), "cuda", 100])
    ranks = [process["rank"] for process in run.report["processes"] if process["memory"]["device"]["allocations"]]
    expect("ranks", sorted(ranks), [0, 1])


@check(simulated=True, seconds=60)
def edge_cases_are_unchanged_by_tracing(job):
    job.compare([job.example("driver_behaviour")])


@check(seconds=60)
def simulated_driver_matches_the_real_one(job):
    program = [job.example("driver_behaviour")]
    real = job.run(program, label="real").stdout.splitlines()
    simulated = job.run(program, env={"LD_LIBRARY_PATH": job.tools.simulated_driver}, label="simulated")
    difference = list(difflib.unified_diff(real, simulated.stdout.splitlines(), "real", "simulated", n=0, lineterm=""))
    assert not difference, "\n".join(difference)
