"""Runs a script, and at a chosen call caps PyTorch a little above what it holds then.

Usage: capped.py long_batch|optimizer SCRIPT [ARGUMENT...]
"""

import runpy
import sys

import torch


def cap_before(owner, name, is_moment, room):
    original = getattr(owner, name)

    def capping(*arguments, **options):
        if is_moment(*arguments):
            torch.cuda.empty_cache()
            cap = torch.cuda.memory_reserved() + room
            torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties(0).total_memory)
            setattr(owner, name, original)
        return original(*arguments, **options)

    setattr(owner, name, capping)


if sys.argv[1] == "long_batch":
    cap_before(torch, "randint", lambda *arguments: arguments[-1] == (16, 64), room=7 << 20)
else:
    cap_before(torch.optim.AdamW, "_init_group", lambda *_: True, room=1024)
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
