"""Unmodified PyTorch jobs. The allocator's own statistics say what the report must."""

import signal
import socket
import sys

from harness import MIB, PROGRAMS, check, expect, expect_at_least, expect_line, expect_top_site

SCRIPT = PROGRAMS / "torch_cases.py"
CACHING = {"default": "backend:native", "expandable": "expandable_segments:True"}


def case(name):
    return [sys.executable, SCRIPT, name]


def expect_exact_tensors(run):
    tensors, stats = run.process["memory"]["tensor"], run.figures["stats"]
    expect("tensors allocated", tensors["allocations"], stats["allocation.all.allocated"])
    expect("peak of tensors", tensors["peak_bytes"], stats["allocated_bytes.all.peak"])


@check(needs=["torch"], cases=CACHING)
def train(job, settings):
    run = job.compare(case("train"), env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    expect_exact_tensors(run)
    expect_top_site(run, SCRIPT, "largest")
    reserved = run.figures["stats"]["reserved_bytes.all.peak"]
    expect_at_least("peak of device memory", run.process["memory"]["device"]["peak_bytes"], reserved)
    expect("ending", run.process["ended"], "exit")
    expect("failures", run.report["ooms"], [])


@check(needs=["torch"])
def train_on_the_async_backend(job):
    run = job.compare(case("train"), env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    expect_top_site(run, SCRIPT, "largest")
    expect_at_least("device allocations", run.process["memory"]["device"]["allocations"], 200)


@check(needs=["torch"], cases=CACHING)
def out_of_memory(job, settings):
    run = job.compare(case("out_of_memory"), env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    expect("failed requests", [oom["requested_bytes"] for oom in run.report["ooms"]], [2048 * MIB])
    expect_line(run.report["ooms"][0]["stack"], SCRIPT, "impossible")


@check(needs=["torch"])
def cuda_graph(job):
    run = job.compare(case("graph"))
    expect_exact_tensors(run)
    expect_top_site(run, SCRIPT, "captured")


@check(needs=["torch", "triton"], seconds=200)
def compiled(job):
    run = job.compare(case("compiled"), env={"TORCHINDUCTOR_COMPILE_THREADS": 2})
    allocated = run.figures["stats"]["allocation.all.allocated"]
    expect("tensors allocated", run.process["memory"]["tensor"]["allocations"], allocated)


@check(needs=["torch"])
def data_loader_workers(job):
    run = job.compare(case("loader"))
    expect_exact_tensors(run)
    expect("processes that used CUDA", len(run.report["processes"]), 1)
    expect_at_least("pinned allocations", run.process["memory"]["pinned"]["allocations"], 1)
    expect_at_least("bytes sent", run.process["transfers"]["host_to_device"]["bytes"], 2 * MIB)


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, SCRIPT, "distributed"]


@check(needs=["torch"], seconds=160)
def nccl(job):
    run = job.compare(torchrun, env={"NCCL_SOCKET_IFNAME": "lo"})
    expect_exact_tensors(run)
    modules = {frame.get("module") or "" for site in run.report["top_sites"] for frame in site["stack"]}
    assert any("nccl" in module for module in modules), f"no top site is in NCCL: {sorted(modules)}"


@check(needs=["torch"])
def profiler_keeps_its_memory_events(job):
    run = job.compare(case("profiled"))
    expect_at_least("allocations that torch.profiler saw", run.result["allocations_profiled"], 30)
    expect_exact_tensors(run)


@check(needs=["torch"])
def backward_stack(job):
    sites = job.compare(case("backward")).report["top_sites"][:2]  # the table and its gradient
    stacks = [site["stack"] for site in sites if any("EmbeddingBackward" in str(f["function"]) for f in site["stack"])]
    expect("sites under the backward operator", len(stacks), 1)
    expect_line(stacks[0], SCRIPT, "backward")


@check(needs=["torch"])
def killed(job):
    run = job.compare(case("killed"), status=-signal.SIGKILL)
    expect("ending", run.process["ended"], "abrupt")
    expect_exact_tensors(run)
    expect_top_site(run, SCRIPT, "last")
