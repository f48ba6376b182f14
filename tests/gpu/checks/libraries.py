"""CuPy, JAX and Numba, none of which goes through a shared CUDA runtime."""

import sys

from harness import MIB, PROGRAMS, check, expect_at_least, expect_top_site

SCRIPT = PROGRAMS / "array_libraries.py"


def round_trip(job, library, env=None):
    run = job.compare([sys.executable, SCRIPT, library], env=env)
    expect_at_least("peak of device memory", run.process["memory"]["device"]["peak_bytes"], 128 * MIB)
    for direction in ("host_to_device", "device_to_host"):
        expect_at_least(direction, run.process["transfers"][direction]["bytes"], 64 * MIB)
    return run


@check(needs=["cupy"])
def cupy(job):
    expect_top_site(round_trip(job, "cupy"), SCRIPT, "cupy")


@check(needs=["jax"])
def jax(job):
    round_trip(job, "jax", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


@check(needs=["numba"])
def numba(job):
    expect_top_site(round_trip(job, "numba"), SCRIPT, "numba")
