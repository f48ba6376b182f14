"""NVTX phases, CuPy's blocks, and the wheel."""

import json
import os
import sys

from harness import MIB, PROGRAMS, Job, check, expect, expect_line, expect_top_site

PHASES = PROGRAMS / "named_phases.py"


def under_run(job, command, *, program=None, env=None, status=0):
    """Records with `gpumemtrace run`, which also prints the report."""
    program, traces = program or job.tools.gpumemtrace, job.folder / "traces"
    run = job.run([program, "run", "-o", traces, "--", *command], env=env, status=status)
    run.report = json.loads(job.run([program, "report", "--json", traces], label="json").stdout)
    return run


def phase_growth(run):
    return {phase["name"]: phase["growth_bytes"] for phase in run.process["phases"]}


@check(needs=["torch"])
def nvtx_under_pytorch(job):
    run = job.compare([sys.executable, PHASES, "torch"])
    expect("phases", phase_growth(run), {"setup": 64 * MIB, "eval": 0})
    expect("the highest peak", run.process["phases"][0]["peak_bytes"], 320 * MIB)


@check(needs=["cupy"], cases={"run": under_run, "preload": Job.traced})
def cupy_blocks(job, record):
    run = record(job, [sys.executable, PHASES, "cupy"])
    blocks = run.process["memory"]["tensor"]
    expect("blocks and their peak", (blocks["allocations"], blocks["peak_bytes"]), (7, 72 * MIB))
    expect("CuPy's own figure at the end", run.result, 64 * MIB + 1024)
    expect("phases", phase_growth(run), {"setup": 64 * MIB})
    expect_top_site(run, PHASES, "kept")
    expect("failures", len(run.report["ooms"]), 1)
    expect_line(run.report["ooms"][0]["stack"], PHASES, "refused")


# The wheel takes minutes to build, so this check exists only when it is given one.
if "GPUMEMTRACE_WHEEL" in os.environ:
    WHEEL = os.path.abspath(os.environ["GPUMEMTRACE_WHEEL"])

    @check(needs=["torch"])
    def wheel(job):
        site, script = job.folder / "site", PROGRAMS / "first_failure.py"
        job.run([sys.executable, "-m", "pip", "install", "--no-index", "--target", site, WHEEL], label="pip")
        program = site / "bin" / "gpumemtrace"
        run = under_run(job, [sys.executable, script], program=program, env={"PYTHONPATH": site}, status=1)
        failure = run.report["ooms"][-1]
        expect("cause and phase", (failure["cause"], failure["phase"]), ("leak", "train"))
        expect_line(failure["culprits"][0]["stack"], script, "leak")
        assert "first_failure.py:" in run.stderr.split("OutOfMemoryError")[-1], "the report names no line"
