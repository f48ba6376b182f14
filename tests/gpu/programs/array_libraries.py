"""Sends 64 MiB to the GPU, computes on it and reads it back, with the library that the first argument names."""

import json
import os
import sys

import numpy as np


def with_cupy(values):
    import cupy

    spare = cupy.zeros(256 << 20, dtype=cupy.uint8)  # site: cupy
    return (cupy.asarray(values) * 3 + int(spare[-1])).get()


def with_jax(values):
    import jax

    on_device = jax.device_put(values, jax.devices("gpu")[0])
    return np.asarray(jax.jit(lambda x: x * 3)(on_device))


def with_numba(values):
    np.row_stack = np.vstack  # numba-cuda may still expect this name, which NumPy 2.5 dropped
    from numba import cuda

    @cuda.jit
    def triple(source, target):
        index = cuda.grid(1)
        target[index] = source[index] * 3

    target = cuda.device_array(4 * values.size, dtype=values.dtype)  # site: numba
    triple[values.size // 256, 256](cuda.to_device(values), target)
    return target[: values.size].copy_to_host()


if __name__ == "__main__":
    values = np.arange(16 << 20, dtype=np.int32)
    tripled = globals()[f"with_{sys.argv[1]}"](values)
    assert np.array_equal(tripled, values * 3)
    print("FIGURES", json.dumps({"pid": os.getpid(), "result": int(tripled.sum(dtype=np.int64))}))
