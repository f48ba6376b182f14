"""What a benchmark is, and what it has to work with."""

import json
import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().parent / "programs"
GPU = "nvidia-smi"
# Lets a program import from those of the checks on a card.
CARD_PROGRAMS = {"PYTHONPATH": os.pathsep.join(filter(None, [f"{ROOT}/tests/gpu/programs", os.getenv("PYTHONPATH")]))}
MIB = 1 << 20
MODELS = ("torch", "torchvision", "transformers", "accelerate", "peft")

BENCHMARKS = {}


def benchmark(*needs):
    """Registers a function of a Bench. It is skipped unless each need is a program or a Python package."""

    def register(function):
        BENCHMARKS[f"{function.__module__}.{function.__name__}"] = (function, needs)
        return function

    return register


@dataclass
class Finished:
    stdout: str
    seconds: float
    peak_resident: int


class Bench:
    def __init__(self, gpumemtrace, folder, fixtures):
        self.gpumemtrace, self.folder, self._fixtures = gpumemtrace, folder, fixtures
        folder.mkdir(parents=True)

    @cached_property
    def library(self):
        return self.run([self.gpumemtrace, "lib-path"]).stdout.strip()

    @cached_property
    def fixtures(self):
        """The built simulation, whose examples run on the simulated driver."""
        self.run(["make", f"-j{os.cpu_count()}", "-C", ROOT / "fixtures", f"OUT={self._fixtures}"])
        return self._fixtures

    @property
    def simulated(self):
        """The variables that put the simulated driver before a real one."""
        return {"LD_LIBRARY_PATH": str(self.fixtures / "lib")}

    def preload(self, name):
        """The variables that record a program into a folder of this name."""
        return {"LD_PRELOAD": self.library, "GPUMEMTRACE_OUTPUT": str(self.folder / name)}

    def pool(self, mode, free="wait"):
        """The variables that pool a program's allocations, and record nothing."""
        settings = {"GPUMEMTRACE_RECORD": "off", "GPUMEMTRACE_POOL": mode, "GPUMEMTRACE_POOL_FREE": free}
        return {"LD_PRELOAD": self.library, **settings}

    def run(self, command, env=None):
        words, started = [str(word) for word in command], time.perf_counter()
        with subprocess.Popen(
            words, cwd=self.folder, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE, text=True
        ) as child:
            stdout = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, words, stdout)
        return Finished(stdout, time.perf_counter() - started, usage.ru_maxrss << 10)

    def report(self, path):
        return json.loads(self.run([self.gpumemtrace, "report", "--json", path]).stdout)

    def processes(self, name):
        """The report's entries for the traces in a folder of this name."""
        return self.report(self.folder / name)["processes"]

    def bytes_in(self, name):
        return sum(path.stat().st_size for path in (self.folder / name).iterdir())


def interleaved(rounds, contenders):
    """Runs each function in turn, again and again, so that drift hits all alike. Returns each one's median."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def show(label, figure, note=""):
    print(f"  {label:<46}{figure:>14}  {note}".rstrip(), flush=True)


def show_target(label, value, *, at_most=None, at_least=None, form="{:.2f}"):
    met = value <= at_most if at_least is None else value >= at_least
    bound = f"at most {form.format(at_most)}" if at_least is None else f"at least {form.format(at_least)}"
    show(label, form.format(value), f"target {bound}: {'met' if met else 'MISSED'}")
