"""A checkpoint that is left on the card, when launches still point into some of it."""

import sys

import pytest
from rig import CONTEXT, MIB

# Each of the 20 weights takes 16 MiB on the card. The last batch does not fit.
JOB = """
    import io
    import sys

    import simulated_kernels
    import torch

    touched, last_touch = map(int, sys.argv[1:])
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(20)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    saved.seek(0)
    checkpoint = torch.load(saved)
    with simulated_kernels.Kernels():
        model.load_state_dict(checkpoint)
        for step, rows in enumerate([8, 8, 8, 256]):
            if step <= last_touch:
                for layer in range(touched):
                    checkpoint[f"{layer}.weight"].sum()
            model(torch.randn(rows, 128)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def run(rig, touched, last_touch):
    env = rig.preloading("libtorch_kernels.so")
    ended = rig.run_fresh(sys.executable, rig.script(JOB), touched, last_touch, card=CONTEXT + 1200 * MIB, env=env)
    assert ended.ran_out, ended.stderr
    return ended


@pytest.mark.parametrize(("touched", "last_touch"), [(0, 0), (1, 2), (1, 3)])
def test_one_block_in_use_hides_no_others_and_is_to_be_kept(rig, touched, last_touch):
    ended = run(rig, touched, last_touch)
    assert ended.failure["cause"] == "stale", ended.text
    assert [it["bytes"] for it in ended.report["stale"]] == [(20 - touched) * 16 * MIB], ended.text
    assert ("keep the 16.0 MiB" in ended.failure["advice"][0]) == bool(touched), ended.text


@pytest.mark.parametrize("last_touch", [2, 3])
def test_a_quarter_that_is_in_use_stays_on_the_card(rig, last_touch):
    ended = run(rig, 5, last_touch)
    assert ended.report["stale"] == [], ended.text
    (remedy,) = (it for it in ended.failure["remedies"] if it["action"] == "load_on_host")
    assert remedy["saves_bytes"] == 240 * MIB and "move the 80.0 MiB" in remedy["text"], ended.text


def test_a_checkpoint_that_is_all_in_use_is_not_sent_to_the_host(rig):
    ended = run(rig, 20, 3)
    assert ended.failure["cause"] == "peak" and "map_location" not in str(ended.failure["advice"]), ended.text
