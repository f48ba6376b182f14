"""Runs the job that each line of input names, and prints its process id and exit status.

A line is `module.function card-size allocator-settings`.

Importing takes far longer than a job, so each is a fork of this process. fixtures/torch/real_tensors.c is preloaded.
"""

import ctypes
import importlib
import os
import random
import sys
import traceback

import torch

SCALE = 256


def run(job, card_size, settings):
    os.environ.update(GPUSIM_MEMORY=card_size, PYTORCH_CUDA_ALLOC_CONF=settings)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    random.seed(0)
    torch.manual_seed(0)
    ctypes.c_size_t.in_dll(ctypes.CDLL(None), "real_tensors_scale").value = SCALE
    try:
        job()
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise


if __name__ == "__main__":
    torch.set_num_threads(1)
    modules = {name: importlib.import_module(name) for name in sys.argv[1:]}
    for line in sys.stdin:
        name, card_size, settings = line.split()
        module, function = name.split(".")
        if not (pid := os.fork()):
            try:
                run(getattr(modules[module], function), card_size, settings)
            except Exception:  # noqa: BLE001 - the child must not return into this loop
                traceback.print_exc()
                os._exit(1)
            ctypes.CDLL(None).exit(0)
        print(pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
