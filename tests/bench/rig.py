"""Runs real PyTorch jobs whose tensors lie on the simulated card."""

import os
import subprocess
import sys

from bench import MIB, PROGRAMS

JOBS = PROGRAMS / "jobs"
CONTEXT = 526 * MIB
AMPLE = 1 << 40
NEEDS = ("torch", "torchvision", "transformers", "accelerate", "peft")


class JobServer:
    def __init__(self, bench, modules, env=None):
        self.bench = bench
        variables = bench.preload("traces")
        variables["LD_PRELOAD"] += f":{bench.fixtures / 'lib' / 'libc10_cuda_real_tensors.so'}"
        with (bench.folder / "jobs.log").open("w") as log:
            self.server = subprocess.Popen(
                [sys.executable, JOBS / "serve.py", *modules],
                cwd=bench.folder,
                env={**os.environ, **variables, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def record(self, name, card_size, title, expandable=False):
        """Runs a job, and returns the path of its trace."""
        print(name, card_size, f"expandable_segments:{expandable}", file=self.server.stdin, flush=True)
        pid, status = self.server.stdout.readline().split()
        if status != "0":
            raise RuntimeError(f"{name} ended with {status}: see jobs.log, with --keep")
        (trace,) = (self.bench.folder / "traces").glob(f"*-{pid}.gmt")
        return trace.rename(trace.with_name(f"{name}-{title}.gmt"))

    def report(self, name, card_size, title, expandable=False):
        return self.bench.report(self.record(name, card_size, title, expandable))
