"""`--fix`: a job learns the same under each fix, and one that ran out of memory ends under the report's command."""

import ast
import re
import sys
from pathlib import Path

import pytest
from rig import CONTEXT, MIB

FOLDER = Path(__file__).parent / "fixes"


def cases(name):
    """Read from the source, as only the jobs may import PyTorch."""
    body = ast.parse((FOLDER / name).read_text()).body
    (table,) = (it.value for it in body if isinstance(it, ast.Assign) and it.targets[0].id == "EXPECTED")
    return [pytest.param(FOLDER / name, case, line, id=case) for case, line in ast.literal_eval(table).items()]


@pytest.mark.parametrize(("path", "case", "line"), cases("plain.py") + cases("libraries.py"))
def test_results_are_kept(rig, path, case, line):
    run = rig.run((path, case), scale=1, env={"GPUMEMTRACE_RECORD": "off"})
    assert run.status == 0 and run.stdout.endswith("equal\n"), run.stderr
    assert f"gpumemtrace: {line}" in run.stderr


JOB = FOLDER / "job.py"


def remedy_with(run, name):
    return next(it for it in run.failure["remedies"] if re.fullmatch(f"{name}(:[^,]*)?", it["fix"] or ""))


@pytest.mark.parametrize(
    ("job", "name", "share"),
    [
        ("deep", "recompute", 0.7),
        ("deep", "offload", 0.7),
        ("wordy", "chunked_loss", 0.7),
        ("evaluates", "no_grad", 0.7),
        ("decodes", "slices", 0.7),
        ("wide", "optimizer", 0.92),
    ],
)
def test_a_failed_job_ends_as_predicted(rig, job, name, share):
    roomy = rig.run(JOB, job)
    card = CONTEXT + int(roomy.peak * share)
    failed = rig.run(JOB, job, card=card)
    assert failed.ran_out, failed.stderr
    remedy = remedy_with(failed, name)
    assert remedy["fits"] is not False and remedy["results"] != "changed"
    fixed = rig.run(JOB, job, card=card, env={"GPUMEMTRACE_FIX": remedy["fix"]})
    assert fixed.status == 0, (remedy, fixed.stderr)
    assert [(it["fix"], it["applied"]) for it in fixed.report["processes"][0]["fixes"]] == [(remedy["fix"], True)]
    assert fixed.stderr.count("gpumemtrace:") == 1, fixed.stderr
    assert float(fixed.stdout) == pytest.approx(float(roomy.stdout), rel=0 if remedy["results"] == "same" else 1e-4)
    print(name, remedy["fix"], remedy["basis"], remedy["peak_bytes"] / fixed.peak)
    if not remedy["basis"].startswith("A lower bound"):
        assert remedy["peak_bytes"] == pytest.approx(fixed.peak, rel=0.05)
    if name in ("recompute", "offload"):
        assert re.fullmatch(rf"{name}:layers\.0-[1-6]", remedy["fix"]), "not all 8 layers are needed"


def test_a_bare_fix_follows_the_last_failure(rig, tmp_path):
    card = CONTEXT + int(rig.run(JOB, "deep").peak * 0.7)
    failed = rig.run_fresh(rig.gpumemtrace, "run", "-o", tmp_path, "--", sys.executable, JOB, card=card)
    (value,) = re.findall(rf"gpumemtrace run --fix=(\S+) -- python\S* {JOB}\n", failed.stderr)
    fixed = rig.run_fresh(rig.gpumemtrace, "run", "-o", tmp_path, "--fix", "--", sys.executable, JOB, card=card)
    assert fixed.status == 0 and f"gpumemtrace: applied {value}: " in fixed.stderr, fixed.stderr
    assert "The peak was predicted at" in fixed.stderr


def test_spilling_covers_a_batch_that_the_fix_does_not(rig):
    fix = {"GPUMEMTRACE_FIX": "recompute:layers.0-3"}
    roomy = rig.run(JOB, "deep")
    card = CONTEXT + int(roomy.peak * 0.45)
    assert rig.run(JOB, "deep", card=card, env=fix).ran_out
    both = rig.run(JOB, "deep", card=card, env=fix | {"GPUMEMTRACE_SPILL": "8G"})
    assert (both.status, both.stdout) == (0, roomy.stdout), both.stderr
    (process,) = both.report["processes"]
    assert process["fixes"][0]["applied"] and 0 < process["spilled_bytes"] < roomy.peak * 0.4


def test_streamed_weights_give_the_results_of_a_card_with_room(rig):
    def run(card, **settings):
        kernels = rig.preloading("libtorch_kernels.so")
        ended = rig.run_fresh(sys.executable, FOLDER / "streamed.py", 0, card=card, scale=1, env=kernels | settings)
        assert ended.status == 0, ended.stderr
        return ended

    roomy, spilled = run(CONTEXT + 1024 * MIB), run(CONTEXT + 320 * MIB, GPUMEMTRACE_SPILL="1G")
    (size,) = set(re.findall(r"`run --spill (\w+) --fix=stream_weights`", " ".join(spilled.text.split())))
    streamed = run(CONTEXT + 320 * MIB, GPUMEMTRACE_SPILL=size, GPUMEMTRACE_FIX="stream_weights")
    assert streamed.stdout == spilled.stdout == roomy.stdout
    on_host = {stage: int(count) for stage, count in re.findall(r"ON HOST (\w+) (\d+)", streamed.stderr)}
    assert 4 <= on_host["plain"] == on_host["merged"] <= 14, "only as many go as need to"
    assert on_host["patched_before_the_call"] == on_host["second"] >= 4
    assert re.findall(r"LATE \w+ (\d+) of [1-9]", streamed.stderr) == ["0", "0"], streamed.stderr
    assert on_host["trained"] == 0 and "--fix=stream_weights`" not in streamed.text


def test_expandable_segments_join_the_programs_settings(rig):
    script = rig.script("""
        import os, torch
        weights = torch.ones(1 << 18)
        print(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
    """)
    run = rig.run(script, env={"GPUMEMTRACE_FIX": "allocator", "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"})
    assert run.stdout == "max_split_size_mb:512,expandable_segments:True\n", run.stderr
    assert run.peak == 256 * MIB


def test_a_fix_that_is_misspelt_or_never_reached_is_in_the_report(rig):
    script = rig.script("import torch; weights = torch.ones(1 << 18)")
    misspelt, idle = (rig.run(script, env={"GPUMEMTRACE_FIX": it}) for it in ("recompte", "offload"))
    assert misspelt.status == 0 and "`recompte` is not one of recompute" in misspelt.stderr
    assert "Did not apply --fix=offload: the program made no call" in idle.text


def test_offloading_says_so_when_it_finds_nothing_to_move(rig):
    script = rig.script("import torch; torch.nn.Linear(64, 64)(torch.ones(8, 64)).sum().backward()")
    run = rig.run(script, env={"GPUMEMTRACE_FIX": "offload"})
    assert run.status == 0 and "did not apply offload: Linear has so far saved no activation" in run.stderr


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        (["--fix=recompte"], {}, "`recompte` is not one of recompute"),
        ([], {"GPUMEMTRACE_FIX": "recompute:layers.*"}, "`layers.*` is not a module's path"),
        (["--fix"], {}, "no trace in which this command ran out of memory"),
    ],
)
def test_a_value_that_cannot_work_stops_run_before_the_program(rig, options, env, cause):
    run = rig.run_fresh(rig.gpumemtrace, "run", *options, "--", "echo", "started", env=env)
    assert (run.status, run.stdout) == (2, "") and cause in run.stderr
