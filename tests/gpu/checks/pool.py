"""The pool: each program must print what it prints without one."""

import difflib
import json
import shutil

from harness import EXAMPLES, PROGRAMS, check, expect

MODES = {
    f"{mode}_{free}": {"GPUMEMTRACE_POOL": mode, "GPUMEMTRACE_POOL_FREE": free}
    for mode, free in (("on", "wait"), ("vmm", "wait"), ("vmm", "deferred"))
}
DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
SCENARIOS = (
    "edges queries capabilities overruns reuse barrier reset capture pinned managed sticky_error threads leaving"
)


def expect_unchanged(job, command, modes):
    unpooled, differences = job.run(command).stdout.splitlines(), []
    for name in modes:
        run = job.traced(command, env=MODES[name])
        assert run.process["pool"], f"{name}: the pool served nothing"
        differences += difflib.unified_diff(unpooled, run.stdout.splitlines(), "unpooled", name, n=1, lineterm="")
    assert not differences, "\n".join(differences[:60])


@check(cases={name: name for name in SCENARIOS.split()}, simulated=True, seconds=60)
def contracts(job, scenario):
    modes = [name for name in MODES if scenario != "barrier" or name.endswith("wait")]
    expect_unchanged(job, [job.example("pool_contracts"), scenario], modes)


@check(simulated=True, exclusive=True, seconds=60)
def free_memory(job):
    expect_unchanged(job, [job.example("pool_contracts"), "free_memory"], ["on_wait", "vmm_deferred"])


@check(needs=["nvcc"])
def runtime(job):
    expect_unchanged(job, [job.nvcc(PROGRAMS / "pool_runtime.cu")], ["on_wait", "vmm_deferred"])


@check(needs=["torch"], cases={name: name for name in MODES})
def training(job, mode):
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1, **DETERMINISTIC}
    run = job.compare(["python3", PROGRAMS / "pool_training.py"], env=env | MODES[mode])
    assert run.process["pool"], "the pool served nothing"


RIGHT = "right bytes\n"
SHARING = {
    "small": ("on_wait", "same", "4K", RIGHT * 3),
    "small_to_bare": ("vmm_wait", "bare", "4K", "import refused\n" + RIGHT * 2),
    "whole_to_bare": ("on_wait", "bare", "6M", RIGHT * 3),
    "mapped": ("vmm_wait", "same", "6M", "export refused\n" * 3),
}


@check(cases=SHARING, simulated=True, seconds=60)
def ipc(job, case):
    mode, reader, size, expected = case
    expect("what was read", job.traced([job.example("pool_ipc"), reader, size], env=MODES[mode]).stdout, expected)


@check(cases={"mpi": "libmpi.so.40", "nccl": "libnccl.so.2"}, simulated=True, seconds=60)
def transport(job, name):
    library = shutil.copy(job.tools.fixtures / "lib/libtransport.so", job.folder / name)
    run = job.traced([job.example("pool_ipc"), "bare", "4K", library], env=MODES["vmm_wait"])
    expect("what was read", run.stdout, RIGHT * 3)


def replayed(job, run):
    """The replay of a traced run, and its outcome under the allocator that the run had."""
    output = json.loads(job.run([job.tools.gpumemtrace, "simulate", "--json", run.traces], label="simulate").stdout)
    simulation = output["processes"][0]["devices"][0]
    return simulation, next(outcome for outcome in simulation["allocators"] if outcome["as_recorded"])


@check(needs=["torch"], cases={"default": "False", "expandable": "True"})
def pytorch_model(job, expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}", **DETERMINISTIC}
    simulation, model = replayed(job, job.traced(["python3", PROGRAMS / "pool_training.py"], env=env))
    error = model["peak_reserved_bytes"] / simulation["recorded_peak_reserved_bytes"] - 1
    assert abs(error) <= 0.02, f"the model's peak is off by {error:.1%}"


@check(needs=["torch"])
def advice_fits(job):
    command = ["python3", EXAMPLES / "fenced_rounds.py"]
    run = job.traced(command, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:128"})
    simulation, model = replayed(job, run)
    expect("the run, and whether it fits in the model", (run.stdout, model["fits"]), ("out of memory\n", False))
    name, value = next(outcome for outcome in simulation["allocators"] if outcome["best"])["settings"].split("=")
    expect(f"the run under {value}", job.run(command, env={name: value}).stdout, "fitted\n")
