"""The anatomy of a healthy run's peak must match what the program counts itself."""

import sys

from harness import PROGRAMS, check

SCRIPT = PROGRAMS / "counted_training.py"
CASES = {name: name for name in ("transformer", "cnn", "lora", "fsdp1", "fsdp2", "compiled", "ddp", "checkpointed")}


@check(needs=["torch", "transformers"], cases=CASES, seconds=200)
def categories(job, case):
    run = job.traced([sys.executable, SCRIPT, case], env={"NCCL_SOCKET_IFNAME": "lo"})
    peak = run.process["peak"]
    found = peak["anatomy"]["categories"]
    for name in ("weights", "gradients", "optimizer"):
        assert abs(found[name] / run.figures[name] - 1) <= 0.01, f"{name}: {found[name]}, not {run.figures[name]}"
    assert found["other"] < 0.05 * peak["bytes"], found
    alarms = [leak["site"] for leak in run.report["leaks"] if leak["kind"] != "unfreed"]
    assert not alarms, alarms
