"""Stale memory is found at its line, healthy jobs have none, and the kernel table is the compiler's."""

import re

from harness import MIB, PROGRAMS, ROOT, check, expect, expect_line

FOLDER = PROGRAMS / "stale"
STORIES = ROOT / "tests/bench/programs/cases"
# Beside these small models, cuBLAS's usual workspaces would be most of the memory.
SMALL_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
FAILING = {"kept_checkpoint": None, "checkpoint_left_on_card": "optimizer", "retry_inside_except": "long_batch"}
HEALTHY = "eager compiled graphs fused foreach average fsdp descriptors"


@check(needs=["transformers"], cases={name: name for name in FAILING})
def cause(job, name):
    source = (STORIES if FAILING[name] else FOLDER) / f"{name}.py"
    cap = [FOLDER / "capped.py", FAILING[name]] if FAILING[name] else []
    failure = job.traced(["python3", *cap, source], env=SMALL_WORKSPACES, status=1).report["ooms"][-1]
    if FAILING[name] == "optimizer":
        # No whole step has passed, so the checkpoint gets only a question.
        expect("questions", sum("Does `checkpoint`" in advice for advice in failure["advice"]), 1)
        return
    expect("cause", failure["cause"], "stale")
    frames = [frame for frame in failure["culprits"][0]["stack"] if frame.get("function") == "<module>"]
    expect_line(frames, source, "stale")


@check(needs=["torch"], cases={"release": (1, "release"), "load_on_host": (5, "load_on_host")})
def partly_used(job, case):
    """The first remedy spares the part of a checkpoint that is in use, and works."""
    layers, action = case
    command = ["python3", FOLDER / "anchored.py", layers]
    remedy = job.traced([*command, "none"], env=SMALL_WORKSPACES, status=1).report["ooms"][-1]["remedies"][0]
    expect("first remedy", (remedy["action"], remedy["fits"]), (action, True))
    assert "that may be in use" in remedy["text"] and remedy["saves_bytes"] <= (20 - layers) * 16 * MIB, remedy
    job.run([*command, action], env=SMALL_WORKSPACES)


@check(needs=["transformers"])
def without_a_failure(job):
    source = STORIES / "checkpoint_left_on_card.py"
    (stale,) = job.traced(["python3", source]).report["stale"]
    expect_line(stale["stack"], source, "stale")


@check(needs=["torch"], cases={name: name for name in HEALTHY.split()})
def healthy(job, name):
    """The planted tensor shows that the search could see."""
    source = FOLDER / "healthy.py"
    found = job.traced(["python3", source, name, "--planted"]).report["stale"]
    expect("stale sites", len(found), 1)
    expect_line(found[0]["stack"], source, "planted")


@check(needs=["nvcc", "cuobjdump"])
def native(job):
    source = FOLDER / "native.cu"
    program = job.nvcc(source, "-arch=native", "-lcublas")
    run = job.traced([program])
    (idle,) = [it for it in run.report["resting"] if it["kind"] == "idle"]
    expect_line(idle["stack"], source, "stale")
    usage = job.run(["cuobjdump", "--dump-resource-usage", program]).stdout
    kernels = {kernel["name"]: kernel for kernel in run.process["kernels"]}
    for name, blocks in (line.split() for line in run.stdout.splitlines()):
        listed = re.search(rf"Function {name}:\n(.*)", usage)[1]
        figures = {key: int(value) for key, value in re.findall(r"(\S+):(\d+)", listed)}
        kernel = kernels[name]
        expect(f"{name}: registers", kernel["registers"], figures["REG"])
        expect(f"{name}: local memory", kernel["local_bytes"], figures["STACK"] + figures["LOCAL"])
        # cuobjdump adds the 1 KiB that the driver keeps, to a kernel that has any.
        expect(f"{name}: shared memory", kernel["shared_bytes"], max(figures["SHARED"] - 1024, 0))
        expect(f"{name}: constant memory", kernel["constant_bytes"], int(re.search(r"CONSTANT\[3\]:(\d+)", usage)[1]))
        expect(f"{name}: occupancy", kernel["occupancy"], int(blocks) * 256 / 2048)
    expect("launches", [kernels[name]["launches"] for name in ("tiled", "framed")], [100, 1])
