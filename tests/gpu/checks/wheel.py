"""The wheel alone, as a new user has it. It takes minutes to build, so these checks exist only when given one."""

import ast
import json
import os
import re
import sys

from harness import PROGRAMS, check, expect, expect_line

WHEEL = os.environ.get("GPUMEMTRACE_WHEEL") and os.path.abspath(os.environ["GPUMEMTRACE_WHEEL"])


def with_wheel(**options):
    return check(**options) if WHEEL else lambda function: function


def install(job):
    """The installed program, and the variables that find its module."""
    site = job.folder.with_name(f"{job.folder.name}-site")
    job.run([sys.executable, "-m", "pip", "install", "--no-index", "--target", site, WHEEL], label="pip")
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    return site / "bin" / "gpumemtrace", {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": 1}


@with_wheel(needs=["torch"])
def first_failure(job):
    (program, env), script = install(job), PROGRAMS / "first_failure.py"
    run = job.under_run([sys.executable, script], program=program, env=env, status=1)
    failure = run.report["ooms"][-1]
    expect("cause and phase", (failure["cause"], failure["phase"]), ("leak", "train"))
    expect_line(failure["culprits"][0]["stack"], script, "leak")
    assert "first_failure.py:" in run.stderr.split("OutOfMemoryError")[-1], "the report names no line"


@with_wheel(needs=["torch", "pytest"])
def pytest_plugin(job):
    suite = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", PROGRAMS / "measured_tests.py"]
    output = job.run([*suite, "--gpumemtrace"], env=install(job)[1] | {"GPUMEMTRACE_OUTPUT": "."}, status=1).stdout
    assert re.findall(r"^FAILED .*::(\w+)", output, re.MULTILINE) == ["test_leak"], output
    assert "HISTORY[*].grad_fn" in output, output


def as_advised(remedy):
    """The options of the Trainer that a remedy names."""
    options = {name: ast.literal_eval(value) for name, value in re.findall(r'(\w+)=(True|"\w+")', remedy["text"])}
    if "per_device_train_batch_size" in remedy["text"]:
        lowered, divided = (re.search(pattern, remedy["text"]) for pattern in (r"from 8 to (\d+)", r"size by (\d+)"))
        options["per_device_train_batch_size"] = int(lowered[1]) if lowered else 8 // int(divided[1])
        options["gradient_accumulation_steps"] = int(re.search(r"accumulation_steps by (\d+)", remedy["text"])[1])
    return options


@with_wheel(needs=["transformers", "accelerate", "liger_kernel"], exclusive=True, seconds=200)
def first_fix_works(job):
    (program, env), script = install(job), PROGRAMS / "fine_tuning.py"
    remedy = job.under_run([sys.executable, script], program=program, env=env, status=1).report["ooms"][-1]["remedies"][
        0
    ]
    options = as_advised(remedy)
    assert remedy["fits"] and options, remedy
    setting = re.search(r"(PYTORCH_\w+)=([\w:,]+)", remedy["text"])
    job.run([sys.executable, script, json.dumps(options)], env=setting and dict([setting.groups()]), label="fixed")
