"""`--kernels time` with real PyTorch's stacks, steps and tensors, and simulated kernels; and what runs of the real CUPTI."""

import ctypes
import re
import sys
from pathlib import Path

import nvidia.cu13
import pytest

NVIDIA = Path(nvidia.cu13.__path__[0]) / "lib"
COLLECTOR = "".join(it.read_text() for it in (Path(__file__).parents[2] / "interpose/src").rglob("*.rs"))

JOB = """
    import torch
    import simulated_kernels

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(128, 128, bias=False)

        def forward(self, x):
            return (self.linear(x) * 3 - 1) * 0.5 + 2

    model = torch.nn.Sequential(Block(), Block())
    plain = torch.nn.Linear(128, 128, bias=False)
    optimizer = torch.optim.AdamW([*model.parameters(), plain.weight], fused=True)
    batch = torch.randn(2048, 128)
    with simulated_kernels.Kernels():
        for _ in range(6):
            plain(model(batch)).backward(batch)
            optimizer.step()
            optimizer.zero_grad()
    simulated_kernels.wait()
"""


def test_a_models_chains_are_one_finding_with_their_backward_pass(rig):
    # The simulated CUPTI must come before the one that PyTorch brings.
    env = {"GPUMEMTRACE_KERNELS": "time"} | rig.preloading("libcupti.so", "libtorch_kernels.so")
    ended = rig.run_fresh(sys.executable, rig.script(JOB), env=env, scale=8192)
    assert ended.status == 0, ended.stderr
    time = ended.report["processes"][0]["gpu_time"]
    assert time["steps"] == 4
    # A busy machine can add idle time to any program.
    products, chains = (it for it in time["findings"] if it["kind"] != "gpu_idle")
    assert (products["kind"], chains["kind"]) == ("no_tensor_cores", "unfused")
    assert "Call .compile() on the Sequential" in chains["text"]
    assert 10 in [frame["line"] for frame in chains["stack"] if (frame["file"] or "").endswith("train.py")]
    # In each of two blocks, four kernels become one going forward, and two become one going back.
    kernel = 2 * 2048 * 128 * 4 * 8192 / 3000e9
    fused = kernel * 3000e9 / (0.85 * 4814e9)
    assert abs(chains["saves_seconds"] / time["steps"] / (2 * (6 * kernel - 2 * fused)) - 1) < 0.01
    bounds = {it["module"]: it["bound"] for it in time["sites"]}
    assert (bounds["model.*"], bounds["model.*.linear"]) == ("memory", "compute")
    assert len(time["lines"]) < len(time["sites"])
    for key in ("launches", "seconds"):
        assert sum(it[key] for it in time["lines"]) == pytest.approx(sum(it[key] for it in time["sites"]))
    # The simulation is slow between a model's operators, where the user has no work to move.
    slow_host = [it for it in time["waits"] if it["cause"] == "host"]
    assert all(it["count"] <= time["steps"] for it in slow_host), slow_host


def test_the_real_cupti_refuses_the_simulated_card_and_the_job_goes_on(rig):
    job = """
        import torch
        import simulated_kernels
        with simulated_kernels.Kernels():
            print(int((torch.ones(1024) + 1).sum()))
    """
    env = {"GPUMEMTRACE_KERNELS": "counters"} | rig.preloading("libtorch_kernels.so")
    ended = rig.run_fresh(sys.executable, rig.script(job), env=env)
    assert (ended.status, ended.stdout) == (0, "2048\n"), ended.stderr
    assert "not timed: cuptiSubscribe failed with CUPTI_ERROR_" in " ".join(
        ended.command("report", "--time").stdout.split()
    )


def test_the_real_cupti_has_every_function_that_the_collector_calls():
    cupti, names = ctypes.CDLL(NVIDIA / "libcupti.so.13"), set(re.findall(r'c"(cupti\w+)"', COLLECTOR))
    assert len(names) > 20
    assert [name for name in names if not hasattr(cupti, name)] == []


def test_nvidias_evaluator_knows_every_metric_on_every_generation():
    """CUPTI hands the names to this library, which needs no card."""
    library = ctypes.CDLL(NVIDIA / "libnvperf_host.so")

    def ask(function, *fields):
        words = [it if isinstance(it, int) else ctypes.addressof(it) for it in fields]
        parameters = (ctypes.c_uint64 * (2 + len(words)))(8 * (2 + len(words)), 0, *words)
        return getattr(library, f"NVPW_{function}")(parameters), parameters[-1]

    metrics, buffer = re.findall(r'c"([a-z0-9]+__[\w.]+)"', COLLECTOR), ctypes.create_string_buffer
    assert len(metrics) > 10 and ask("InitializeHost")[0] == 0
    for chip in (b"GV100", b"TU104", b"GA100", b"GA102", b"AD102", b"GH100", b"GB100", b"GB202"):
        _, size = ask("CUDA_MetricsEvaluator_CalculateScratchBufferSize", buffer(chip), 0, 0)
        scratch = buffer(size)
        _, evaluator = ask("CUDA_MetricsEvaluator_Initialize", scratch, size, buffer(chip), 0, 0, 0, 0)
        convert = "MetricsEvaluator_ConvertMetricNameToMetricEvalRequest"
        names = [*metrics, "no__such.sum"]
        unknown = [it for it in names if ask(convert, evaluator, buffer(it.encode()), buffer(16), 12)[0]]
        assert unknown == ["no__such.sum"], chip
