"""The agent finds what keeps a leak, wherever the failure comes, and changes nothing."""

import json
import sys

from harness import PROGRAMS, ROOT, check, expect

SCRIPT = PROGRAMS / "kept_tensors.py"
MODULE = {"PYTHONPATH": ROOT / "python"}


def expect_keeper(site, path, *kinds):
    assert site["keepers"], "the site has no keepers"
    keeper = site["keepers"][0]
    expect("path", keeper["path"], path)
    missing = set(kinds) - {link["kind"] for link in keeper["how"]}
    assert not missing, f"{keeper} lacks {missing}"


def last_failure(report):
    return [failure for failure in report["ooms"] if not failure["recovered"]][-1]


FAILURES = {
    "in_backward": ("history[*]",),
    "in_worker": ("history[*]",),
    "graphs": ("history[*].grad_fn", "graph"),
}


@check(needs=["torch"], cases={case: case for case in FAILURES})
def failure(job, case):
    run = job.compare([sys.executable, SCRIPT, case], env=MODULE)
    expect_keeper(last_failure(run.report)["culprits"][0], *FAILURES[case])


@check(needs=["torch"])
def async_backend(job):
    """It has no observer, and reports no tensors."""
    variables = {**MODULE, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    run = job.traced([sys.executable, SCRIPT, "graphs"], env=variables)
    expect_keeper(run.report["top_sites"][0], "history[*].grad_fn", "graph")


@check(needs=["torch"])
def each_rank(job):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = job.traced([*launcher, "--nproc-per-node=2", SCRIPT, "in_each_rank"], env=MODULE)
    expect("ranks that failed", len({failure["pid"] for failure in run.report["ooms"]}), 2)
    for failure in run.report["ooms"]:
        expect_keeper(failure["culprits"][0], "history[*]")


@check(needs=["cupy"])
def cupy_slices(job):
    run = job.compare([sys.executable, SCRIPT, "cupy_slices"], env=MODULE)
    expect_keeper(run.report["leaks"][0], "history[*]", "view")


@check(needs=["torch"])
def undisturbed(job):
    """The losses, the memory after each step, the peak, the compilations and the calls of hooks are all as untraced."""
    run = job.compare([sys.executable, SCRIPT, "undisturbed"], env=MODULE)
    assert run.result["freed"], "a tensor outlived its variable"
    assert "what keeps" not in json.dumps(run.report), "a look failed or gave up"
    paths = {tensor["keeper"] for tensor in run.process["peak"]["anatomy"]["tensors"]}
    assert "hostile" in paths, f"the largest tensors are kept by {paths}"
