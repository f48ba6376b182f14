"""Spilling: a program that needs more than the card has must give the results of one that has room."""

import re
from concurrent.futures import ThreadPoolExecutor

from harness import PROGRAMS, ROOT, check, expect, marked_line

SPILL = {"GPUMEMTRACE_SPILL": "12G", "GPUMEMTRACE_SPILL_MOVES": "on"}
ALLOCATORS = {"default": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
TRAINING = PROGRAMS / "spill_training.py"
ROOM_MIB = 3584


def episodes(run):
    return [failure["spill"] for failure in run.report["ooms"] if failure["spilled"]]


def expect_back_within(steps, episode):
    assert episode["ended"] and episode["steps"] <= steps, f"memory stayed on the host: {episode}"


def expect_one_line(run, source, marker):
    lines = [line for line in run.stderr.splitlines() if line.startswith("gpumemtrace:")]
    assert len(lines) == 1 and f"{source.name}:{marked_line(source, marker)}: spilling" in lines[0], lines


@check(needs=["torch"], exclusive=True)
def long_batch(job):
    def start(run, allocator, room, settings, status=0):
        env = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **settings}
        return threads.submit(run, ["python3", TRAINING, room], env=env, status=status)

    with ThreadPoolExecutor(3 * len(ALLOCATORS)) as threads:
        runs = {
            name: (
                start(job.traced, allocator, 0, {}),
                start(job.traced, allocator, ROOM_MIB, SPILL),
                start(job.run, allocator, ROOM_MIB, {}, status=1),
            )
            for name, allocator in ALLOCATORS.items()
        }
    for name, started in runs.items():
        expect_same_and_back(name, *(run.result() for run in started))


def expect_same_and_back(name, roomy, run, unspilled):
    assert "out of memory" in unspilled.stderr
    expect("losses", run.result, roomy.result)
    expect_one_line(run, TRAINING, "forward")
    (episode,) = episodes(run)
    need, peak = episode["need_bytes"] - run.figures["ballast"], roomy.process["peak"]["bytes"]
    print(f"{name}: need {need / peak:.4f} of the peak; {episode}")
    assert abs(need - peak) <= peak / 50, f"the need is {need}, and the peak with room {peak}"
    expect_back_within(3, episode)


@check(needs=["torch"], exclusive=True)
def streamed_weights(job):
    command, env = ["python3", ROOT / "tests/torch/fixes/streamed.py"], {"PYTHONPATH": PROGRAMS}
    roomy = job.run([*command, 0], env=env)
    run = job.traced([*command, 512 + 290], env=env | SPILL | {"GPUMEMTRACE_FIX": "stream_weights"})
    expect("results", run.stdout, roomy.stdout)
    assert "applied stream_weights" in run.stderr and "ON HOST plain 0" not in run.stderr, run.stderr
    expect("late copies", re.findall(r"LATE \w+ (\d+) of [1-9]", run.stderr), ["0", "0"])


@check(needs=["nvcc"], exclusive=True)
def static_runtime(job):
    source = PROGRAMS / "spill_runtime.cu"
    program = job.nvcc(source)
    job.run([program], status=1)
    run = job.traced([program], env=SPILL)
    expect("result", run.stdout, "right\n")
    expect_one_line(run, source, "spills")


@check(needs=["cupy"], exclusive=True)
def cupy_steps(job):
    run = job.under_run(["python3", PROGRAMS / "spill_cupy.py"], env=SPILL)
    expect("sums", run.result, [3 * (1 << (28 if step == 10 else 26)) for step in range(40)])
    (episode,) = episodes(run)
    # CuPy does not say how much is in use, so its pool is emptied only after a calm.
    expect_back_within(20, episode)


SCENARIOS = "split kinds returning moving_under_threads sharing reset graph"


@check(cases={name: name for name in SCENARIOS.split()}, simulated=True, exclusive=True, seconds=60)
def scenarios(job, name):
    for moving in ("on", "off"):
        env = SPILL | {"GPUMEMTRACE_SPILL_MOVES": moving}
        assert episodes(job.traced([job.example("spilling"), name], env=env)), "nothing spilled"


TIMED = {"GPUSIM_TIMING": 1, "GPUSIM_EXACT_EVENTS": 1}
MOVES = "phases reading_often reading_once threads returning_under_copies own_mapping graph_copies"


@check(cases={name: name for name in MOVES.split()}, simulated=True, exclusive=True, seconds=60)
def moves(job, name):
    found = episodes(job.traced([job.example("spill_moves"), name], env=SPILL | TIMED))
    print(found[:1])
    assert any(episode["to_card_bytes"] for episode in found), "nothing moved"


@check(cases={name: name for name in ("queries", "overruns", "capture")}, simulated=True, exclusive=True, seconds=60)
def contracts(job, name):
    command = [job.example("pool_contracts"), name]
    # It asks about freed addresses, which pages made ahead could take. This size allows none.
    size = {"GPUMEMTRACE_SPILL": "48M"} if name == "queries" else {}
    run = job.traced(command, env=SPILL | size | {"FULL_CARDS": 1})
    expect("what the program saw", run.stdout, job.run(command).stdout)
    assert episodes(run), "nothing spilled"
