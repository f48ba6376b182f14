"""`--kernels` and `--contents`. With --keep, each check leaves its traces, and `report --time` of each."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import EXAMPLES, PROGRAMS, Skipped, check, expect, expect_line, line_in, marked_line

NATIVE, PYTORCH = PROGRAMS / "time_pairs.cu", PROGRAMS / "time_pairs.py"
TIMED = {
    "chain": "unfused",
    "float32": "no_tensor_cores",
    "unaligned": "no_tensor_cores",
    "layout": "layout",
    "waits": "gpu_idle",
    "input": "gpu_idle",
}
COUNTED = {case: case for case in ("uncoalesced", "bank_conflicts", "untiled")}
KINDS = TIMED | COUNTED
CASES = {case: case for case in KINDS}
NSIGHT_SAYS = {"uncoalesced": "uncoalesced global accesses", "bank_conflicts": "uncoalesced shared accesses"}
# PyTorch brings cuDNN.
COMPILERS = ["nvcc", "torch"]
BUILT, BUILDING = {}, threading.Lock()
IN_TURN = ["flock", PROGRAMS / "turns.py"]


def built(job, *flags):
    cudnn = Path(importlib.util.find_spec("nvidia.cudnn").submodule_search_locations[0])
    paths = [f"-I{cudnn}/include", f"-L{cudnn}/lib", "-Xlinker", f"-rpath={cudnn}/lib"]
    with BUILDING:
        if flags not in BUILT:
            BUILT[flags] = job.nvcc(NATIVE, "-arch=native", *paths, "-l:libcublas.so.13", "-l:libcudnn.so.9", *flags)
    return BUILT[flags]


def timed(job, mode, command, env=None):
    run = job.traced(command, env={"GPUMEMTRACE_KERNELS": mode, **(env or {})})
    text = job.run([job.tools.gpumemtrace, "report", "--time", run.traces], label="time").stdout
    assert run.process["gpu_time"], text
    if "keeps them for administrators" in run.stderr:
        raise Skipped("counters are locked here; the times were recorded")
    assert "no hardware counters" not in run.stderr, run.stderr
    return run


def findings(run):
    return run.process["gpu_time"]["findings"]


def expect_pair(job, case, command, place, env=None):
    """The bad twin has its finding at its line, and the good one has none."""
    mode = "counters" if case in COUNTED else "time"
    with ThreadPoolExecutor() as threads:
        bad, good = threads.map(lambda twin: timed(job, mode, [*command, case, twin], env), ("bad", "good"))
    if case in COUNTED:
        expect("result with counters", bad.result, job.run([*command, case, "bad"], env=env).result)
    expect("findings", [it["kind"] for it in findings(bad)], [KINDS[case]])
    # A kernel's own line comes first, and then that of its launch.
    (source, marker), stack = place, findings(bad)[0]["stack"]
    kernel = findings(bad)[0]["kernels"][:3] if source == NATIVE else []
    is_within = lambda it: any(name in (it.get("function") or "") for name in kernel)
    expect_line([it for it in stack if not is_within(it)], source, marker)
    expect("the twin's findings", [it["text"] for it in findings(good)], [])


@check(needs=COMPILERS, cases=CASES, takes_turns=True, seconds=300)
def native(job, case):
    expect_pair(job, case, [*IN_TURN, built(job)], (NATIVE, case))


@check(needs=COMPILERS, cases=CASES, takes_turns=True, seconds=300)
def pytorch(job, case):
    is_own = case in ("bank_conflicts", "untiled")
    env = {"OWN_KERNELS": built(job, "-shared", "-Xcompiler", "-fPIC")} if is_own else None
    expect_pair(job, case, ["python3", PYTORCH], (PYTORCH, "own" if is_own else case), env)


@check(needs=[*COMPILERS, "ncu"], cases=COUNTED, takes_turns=True, seconds=300)
def findings_equal_those_of_nsight_compute(job, case):
    # The first two launches fill the blocks.
    nsight = ["ncu", "--section", "SourceCounters", "--launch-skip", 2, "--launch-count", 1]
    for twin in ("bad", "good"):
        command = [built(job), case, twin]
        ours = {it["kind"] for it in findings(timed(job, "counters", [*IN_TURN, *command]))} & set(NSIGHT_SAYS)
        said = " ".join(job.run([*IN_TURN, *nsight, *command], label="ncu").stdout.split())
        assert "Source Counters" in said, said
        expect(f"findings of the {twin} twin", ours, {kind for kind, words in NSIGHT_SAYS.items() if words in said})


@check(needs=["torch"], cases={"eager": "mixed", "graph": "graph"}, takes_turns=True, seconds=300)
def times_equal_those_of_a_profiler_that_starts_later(job, case):
    run = timed(job, "time", ["python3", PYTORCH, case, "bad", "profiled"])
    repeated = [it for it in run.process["gpu_time"]["sites"] if it["launches"] >= 10 and it["kernels"] != ["fill"]]
    ours, theirs = sorted(it["seconds"] / it["launches"] for it in repeated), sorted(run.figures["kernel_seconds"])
    expect("kernels in a step", len(ours), len(theirs))
    ratios = {f"{peer * 1e6:.0f} µs": round(own / peer, 3) for own, peer in zip(ours, theirs) if peer > 20e-6}
    print(f"        our times over torch.profiler's: {ratios}")
    assert ratios and all(abs(ratio - 1) <= 0.05 for ratio in ratios.values()), ratios


def expect_contents(run, source, wanted):
    found = sorted((it["kind"], line_in(it["stack"], source)) for it in run.process["contents"])
    expect("contents", found, sorted((kind, marked_line(source, marker)) for marker, kind in wanted.items()))


@check(simulated=True, seconds=40)
def native_contents(job):
    """The program has sound blocks beside the others, and a capture."""
    run = job.compare([job.example("loose_contents")], env={"GPUMEMTRACE_CONTENTS": "on"})
    wanted = {"duplicate": "duplicate", "sparse": "sparse", "mask": "wide", "indices": "wide"}
    expect_contents(run, EXAMPLES / "loose_contents.c", wanted)


@check(needs=["torch"], cases={"bad": "bad", "good": "good"}, takes_turns=True, seconds=300)
def pytorch_contents(job, twin):
    run = job.compare(["python3", PYTORCH, "contents", twin], env={"GPUMEMTRACE_CONTENTS": "on"})
    expect_contents(run, PYTORCH, {kind: kind for kind in ("duplicate", "sparse", "wide") if twin == "bad"})
