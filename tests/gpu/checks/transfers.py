"""Findings, the savings that they predict, and prefetching. Each measuring check leaves figures.json."""

import importlib.util
import json
import os
import statistics
from pathlib import Path

from harness import MIB, PROGRAMS, check, expect, expect_line

PATTERNS = {
    "false_async": "pageable_copy",
    "reads": "stalling_reads",
    "blocking": "blocking_copies",
    "round_trip": "round_trip",
    "pitch": "unaligned_pitch",
    "read_once": "zero_copy",
}
PRICED = {"pageable": "waste_copies", "small": "waste_copies", "churn": "waste_memory"}
MANAGED = {"unprefetched": "managed_not_prefetched", "ping_pong": "managed_ping_pong"}


def kinds(run):
    return [finding["kind"] for finding in run.report["findings"]]


def expect_only_in_the_wasteful(job, program, case, kind):
    expect("findings", kinds(job.traced([job.example(program), case, "wasteful"])), [kind])
    expect("the twin's findings", kinds(job.traced([job.example(program), case, "fixed"])), [])


def save(job, figures):
    (job.folder / "figures.json").write_text(json.dumps(figures))


@check(cases={case: case for case in PATTERNS}, simulated=True, seconds=60)
def pattern(job, case):
    expect_only_in_the_wasteful(job, "waste_copies", case, PATTERNS[case])


@check(needs=["torch"], cases={"tidy": [], "wasteful": ["pageable_copy", "small_copies", "stalling_reads"]})
def pytorch(job, wanted):
    source = PROGRAMS / "torch_transfers.py"
    run = job.traced(["python3", source, "wasteful" if wanted else "tidy"])
    expect("findings", sorted(kinds(run)), wanted)
    for finding in run.report["findings"]:
        expect_line(finding["stack"], source, finding["kind"])


@check(exclusive=True, seconds=60)
def predicted_savings(job):
    cache = {"XDG_CACHE_HOME": job.folder / "cache"}
    job.run([job.tools.gpumemtrace, "doctor", "--calibrate"], env=cache, label="calibrate")
    figures = {}
    for case, program in PRICED.items():
        traces = job.traced([job.example(program), case, "wasteful"]).traces
        report = job.run([job.tools.gpumemtrace, "report", "--json", traces], env=cache, label="calibrated")
        lines = job.run([job.example(program), case, *["wasteful", "fixed"] * 5]).stdout.splitlines()
        wasteful, fixed = (statistics.median(float(line.split()[1]) for line in lines[turn::2]) for turn in (0, 1))
        (finding,) = json.loads(report.stdout)["findings"]
        figures[case] = {"predicted": finding["saving_seconds"], "saved": wasteful - fixed}
        save(job, figures)
    misses = {case: pair for case, pair in figures.items() if abs(pair["predicted"] / pair["saved"] - 1) > 0.25}
    expect("predictions that are off by over 25%", misses, {})


@check(needs=["nvcc"], exclusive=True, seconds=60)
def prefetch_matches_a_hand_prefetched_twin(job):
    program = job.nvcc(PROGRAMS / "managed_sum.cu", "-O2", "-arch=native")
    ours = job.traced([program], env={"GPUMEMTRACE_MANAGED": "prefetch"})
    plain, by_hand = job.run([program], label="plain"), job.run([program, "by_hand"], label="by_hand")
    save(job, {"plain": plain.figures, "by_hand": by_hand.figures, "ours": ours.figures})
    expect("result", ours.result, by_hand.result)
    expect("prefetches, one for each fill", ours.process["managed_ranges"][0]["prefetches"], 7)
    ratio = ours.figures["after_fill"] / by_hand.figures["after_fill"]
    assert ratio <= 1.1, f"it takes {ratio:.2f} times as long as by hand"


@check(needs=["nvcc", "nvidia"], exclusive=True, seconds=60)
def counters(job):
    program = job.nvcc(PROGRAMS / "managed_faults.cu", "-O2", "-arch=native")
    folders = (Path(root) for root in importlib.util.find_spec("nvidia").submodule_search_locations)
    wheels = [str(path.parent) for folder in folders for path in folder.glob("*/lib/libcupti.so.*")]
    libraries = os.pathsep.join([*wheels, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    run = job.traced([program], env={"GPUMEMTRACE_COUNTERS": "on", "LD_LIBRARY_PATH": libraries})
    expect("messages", run.stderr, "")
    ranges = {each["bytes"] // MIB: each["counters"] for each in run.process["managed_ranges"]}
    save(job, ranges)
    expect("kinds of access", [ranges[128]["access"], ranges[64]["access"]], ["streaming", "random"])
    advised = {each["bytes"] // MIB: each["kind"] for each in run.report["findings"]}
    expect("advice", [advised[32], advised[24]], ["managed_read_mostly", "managed_prefer_host"])


@check(cases={case: case for case in MANAGED}, exclusive=True, simulated=True, seconds=60)
def managed(job, case):
    expect_only_in_the_wasteful(job, "waste_memory", case, MANAGED[case])
