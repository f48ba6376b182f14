"""Planted faults must get the right cause and line, on the report's first screen."""

import sys

from harness import EXAMPLES, PROGRAMS, check, expect, expect_line, marked_line

SCRIPT = PROGRAMS / "torch_failures.py"
SCREEN_LINES = 24


def record(job, case):
    variables = {"LEAKY_LIBRARY": job.tools.fixtures / "lib/libleaky.so", "NCCL_SOCKET_IFNAME": "lo"}
    return job.traced([sys.executable, SCRIPT, case], env=variables)


def expect_on_first_screen(job, run, marker):
    text = job.run([job.tools.gpumemtrace, "report", run.traces], label="screen").stdout
    screen = "\n".join(text.splitlines()[:SCREEN_LINES])
    assert f"{SCRIPT.name}:{marked_line(SCRIPT, marker)}" in screen, f"site {marker} is not in:\n{screen}"


def expect_verdict(job, case, cause, marker):
    run = record(job, case)
    failure = [oom for oom in run.report["ooms"] if not oom["recovered"]][-1]
    expect("cause", failure["cause"], cause)
    if marker:
        lines = [frame["line"] for frame in failure["culprits"][0]["stack"] if frame["file"] == str(SCRIPT)]
        assert marked_line(SCRIPT, marker) in lines, f"the first culprit is at lines {lines}"
        expect_on_first_screen(job, run, marker)


def alarms(run):
    return [leak for leak in run.report["leaks"] if leak["kind"] != "unfreed"]


UNDER_A_CAP = {
    "kept_outputs": ("leak", "logits"),
    "kept_graphs": ("leak", "layers"),
    "kept_graphs_of_one_input": ("leak", "layers"),
    "undetached_state": ("leak", "state"),
    "deep_sequential": ("peak", "sequential"),
    "deep_model": ("peak", "layers"),
    "long_batch": ("peak", "layers"),
    "survivors": ("fragmentation", "survivor"),
    "captured_temporary": ("graph_pool", "captured"),
}
ON_A_FULL_CARD = {"idle_cache": ("idle_cache", "cached"), "neighbour": ("other_process", None)}


@check(needs=["torch"], cases={case: case for case in UNDER_A_CAP})
def under_a_cap(job, case):
    expect_verdict(job, case, *UNDER_A_CAP[case])


@check(needs=["torch"], cases={case: case for case in ON_A_FULL_CARD}, exclusive=True)
def on_a_full_card(job, case):
    expect_verdict(job, case, *ON_A_FULL_CARD[case])


@check(needs=["torch"])
def frozen_teacher(job):
    first = record(job, "frozen_teacher").report["ooms"][-1]["remedies"][0]
    expect("the first remedy", (first["action"], first["fits"]), ("no_grad", True))
    assert f"{SCRIPT.name}:{marked_line(SCRIPT, 'teacher')}" in first["text"], first


@check(needs=["torch"])
def summed_losses(job):
    failure = record(job, "summed_losses").report["ooms"][-1]
    expect("the first remedy", failure["remedies"][0]["action"], "earlier_backward")
    assert failure["step"]["times_usual"] > 10, failure["step"]


@check(needs=["torch"])
def large_embedding(job):
    run = record(job, "large_embedding")
    expect("cause", run.report["ooms"][-1]["cause"], "peak")
    text = job.run([job.tools.gpumemtrace, "report", run.traces], label="screen").stdout
    assert "Largest weights: `model.embed.weight`" in text, text


@check(needs=["torch"])
def large_inputs(job):
    run = record(job, "large_inputs")
    expect("inputs", run.report["ooms"][-1]["anatomy"]["categories"]["inputs"], 128 << 20)
    assert "Not of this step" not in job.run([job.tools.gpumemtrace, "report", run.traces], label="screen").stdout


@check(needs=["torch"])
def native_leak(job):
    run = record(job, "native_leak")
    expect("leaks", [(leak["kind"], leak["library"]) for leak in alarms(run)], [("growing", "libleaky.so")])
    expect_line(alarms(run)[0]["stack"], EXAMPLES / "libleaky.c", "forgotten")
    expect_on_first_screen(job, run, "extension")


@check(needs=["torch"])
def cycles(job):
    run = record(job, "cycles")
    expect("leaks", [leak["kind"] for leak in alarms(run)], ["late_freed"])
    expect_on_first_screen(job, run, "cycle")


@check(needs=["torch"], cases={case: case for case in ("varying_batches", "rising_batches", "inference")})
def healthy(job, case):
    run = record(job, case)
    expect("alarms", run.report["ooms"] + alarms(run), [])


@check(needs=["torch"], exclusive=True)
def the_card_is_accounted_for(job):
    (card,) = record(job, "distributed").process["cards"]
    assert any(part["label"] == "NCCL" for part in card["parts"]), card
    assert abs(card["remainder_bytes"]) <= 0.03 * card["used_bytes"], card
