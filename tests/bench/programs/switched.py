"""Times pairs of steps, one untraced and one under a recorder, within one process, and prints them as JSON.

Processes differ by 5%, and many pairs of neighbouring steps average that out. libgpumemtrace.so is preloaded, and is
switched off by writing a jump to the real function over the start of each hook, so that none of its code runs. x86-64 only.
"""

import argparse
import ctypes
import itertools
import json
import mmap
import os
import random
import re
import sys
import time
from pathlib import Path

import gpt
import torch

REPORT_TENSOR = b"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
libc = ctypes.CDLL("libc.so.6")


class Hooks:
    def __init__(self, addresses):
        """Takes each hook with its name and its real function."""
        self.code, self.launches = {}, {hook for name, hook, _ in addresses if name.startswith(b"cuLaunchKernel")}
        for _, hook, real in addresses:
            jump = b"\x48\xb8" + real.to_bytes(8, "little") + b"\xff\xe0"  # mov rax, real; jmp rax
            self.code[hook] = (jump, ctypes.string_at(hook, len(jump)))
            start = hook - hook % mmap.PAGESIZE
            access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            if libc.mprotect(ctypes.c_void_p(start), hook + len(jump) - start, access):
                raise OSError("the library's code cannot be changed")

    def switch(self, recorder):
        for hook, code in self.code.items():
            on = recorder == "gpumemtrace" or (recorder == "launches" and hook in self.launches)
            ctypes.memmove(hook, code[on], len(code[on]))


def find_hooks():
    path = re.search(r"[^: ]*libgpumemtrace[^: ]*", os.environ["LD_PRELOAD"])[0]
    ours, driver, c10 = map(ctypes.CDLL, (path, "libcuda.so.1", Path(torch.__file__).parent / "lib/libc10.so"))
    look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    hooked_dlsym, dlsym = look_up(("dlsym", ours)), look_up(("dlsym", libc))
    pairs = [(REPORT_TENSOR, dlsym(ours._handle, REPORT_TENSOR), dlsym(c10._handle, REPORT_TENSOR))]
    for name in set(re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", Path(path).read_bytes())):
        if (real := dlsym(driver._handle, name)) and (export := dlsym(ours._handle, name)):
            pairs += [(name, hook, real) for hook in {export, hooked_dlsym(driver._handle, name)} - {real}]
    return Hooks(pairs)


def tensors_made():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*gpt.SHAPES, "generation"])
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--stacks", default="all", help="of PyTorch's history")
    arguments = parser.parse_args()
    step = gpt.generation() if arguments.workload == "generation" else gpt.training(arguments.workload)
    for _ in range(10):
        step()
    hooks, unrecorded = find_hooks(), 0

    def turn(recorder):
        nonlocal unrecorded
        hooks.switch(recorder)
        torch.cuda.memory._record_memory_history("all" if recorder == "history" else None, stacks=arguments.stacks)
        before, seconds = tensors_made(), step()
        unrecorded += 0 if recorder == "gpumemtrace" else tensors_made() - before
        return seconds

    print(flush=True)
    sys.stdin.readline()
    # `launches` has only the hooks that count launches and look for their uses.
    pairs = {"gpumemtrace": [], "launches": [], "history": []}
    # The history adds ten times as much, and needs fewer pairs to be known as well.
    recorders = itertools.cycle(["history", *["gpumemtrace", "launches"] * 4])
    end = time.monotonic() + arguments.seconds
    while time.monotonic() < end:
        recorder = next(recorders)
        seconds = {name: turn(name) for name in random.sample([None, recorder], 2)}
        pairs[recorder].append([seconds[None], seconds[recorder]])
    print(json.dumps({"pairs": pairs, "recorded_tensors": tensors_made() - unrecorded}))


if __name__ == "__main__":
    main()
