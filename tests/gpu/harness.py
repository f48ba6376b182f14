"""What a check is, and how it runs programs with and without the library."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "fixtures" / "examples"
PROGRAMS = Path(__file__).resolve().parent / "programs"
MIB = 1 << 20


@dataclass
class Check:
    name: str
    run: Callable[[Job], None]
    needs: tuple[str, ...]
    exclusive: bool
    takes_turns: bool
    simulated: bool
    seconds: int


CHECKS: list[Check] = []


class Skipped(Exception):
    """The machine turned out to lack what the check needs."""


def check(*, needs=(), cases=None, exclusive=False, takes_turns=False, simulated=False, seconds=150):
    """Registers a function of a Job as a check.

    needs: Python packages or programs; without them it is skipped.
    cases: {name: value} makes one check for each, with the value as second argument.
    exclusive: it runs alone, because it takes timings or reads the whole card's usage.
    takes_turns: its programs use the card in turn (programs/turns.py), so it runs only beside others like it.
    simulated: it also makes sense on the simulated driver.
    """

    def register(function):
        name = f"{function.__module__}.{function.__name__}"
        variants = {f"{name}.{case}": (value,) for case, value in cases.items()} if cases else {name: ()}
        for full_name, extra in variants.items():
            manner = (needs, exclusive, takes_turns, simulated, seconds)
            CHECKS.append(Check(full_name, lambda job, extra=extra: function(job, *extra), *manner))
        return function

    return register


@dataclass
class Tools:
    gpumemtrace: Path
    library: Path
    fixtures: Path  # the built examples, which use the driver under test
    simulated_driver: Path  # a folder for LD_LIBRARY_PATH


@dataclass
class Run:
    stdout: str
    stderr: str
    traces: Path | None = None
    report: dict | None = None

    @property
    def figures(self) -> dict:
        """The JSON that the program printed after the word FIGURES."""
        lines = [line for line in self.stdout.splitlines() if "FIGURES " in line]
        assert lines, f"the program printed no figures:\n{self.stderr[-1500:]}"
        return json.loads(lines[-1].split("FIGURES ", 1)[1])

    @property
    def result(self):
        return self.figures["result"] if "FIGURES " in self.stdout else self.stdout

    @property
    def process(self) -> dict:
        """The report's entry for the process that printed the figures, or else for the only one."""
        found = self.report["processes"]
        if "FIGURES " in self.stdout:
            found = [process for process in found if process["pid"] == self.figures["pid"]]
        assert len(found) == 1, f"{len(found)} processes in the report match"
        return found[0]


class Job:
    """One check's folder and time limit."""

    def __init__(self, tools: Tools, folder: Path, seconds: int):
        self.tools, self.folder = tools, folder
        self.deadline = time.monotonic() + seconds
        self.numbers = itertools.count(1)
        folder.mkdir(parents=True)

    def example(self, name: str) -> Path:
        return self.tools.fixtures / "bin" / name

    def run(self, command, *, env=None, status=0, label="run") -> Run:
        """Runs a command, or what a function returns, and keeps its output in the folder."""
        words = [str(word) for word in (command() if callable(command) else command)]
        stem = self.folder / f"{next(self.numbers)}-{label}"
        out, err = stem.with_suffix(".out"), stem.with_suffix(".err")
        variables = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        with out.open("w") as stdout, err.open("w") as stderr:
            child = subprocess.Popen(
                words,
                cwd=self.folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            ended = child.wait(max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            ended = "the time limit"
        run = Run(out.read_text(errors="replace"), err.read_text(errors="replace"))
        assert ended == status, f"{label}: {' '.join(words)} ended with {ended}\n{run.stderr[-1500:]}"
        return run

    def traced(self, command, *, env=None, status=0) -> Run:
        traces = self.folder / f"{next(self.numbers)}-traces"
        traces.mkdir()
        preload = {"LD_PRELOAD": self.tools.library, "GPUMEMTRACE_OUTPUT": traces}
        run = self.run(command, env={**preload, **(env or {})}, status=status, label="traced")
        assert any(traces.iterdir()), f"no trace was written\n{run.stderr[-1500:]}"
        run.traces = traces
        run.report = json.loads(self.run([self.tools.gpumemtrace, "report", "--json", traces], label="json").stdout)
        self.run([self.tools.gpumemtrace, "report", traces], label="report")
        expect("lost events", sum(process["lost_events"] for process in run.report["processes"]), 0)
        return run

    def under_run(self, command, *, program=None, env=None, status=0) -> Run:
        """Records with `gpumemtrace run`, which also prints the report."""
        program, traces = program or self.tools.gpumemtrace, self.folder / "traces"
        run = self.run([program, "run", "-o", traces, "--", *command], env=env, status=status)
        run.report = json.loads(self.run([program, "report", "--json", traces], label="json").stdout)
        return run

    def compare(self, command, *, env=None, status=0) -> Run:
        """Runs a command untraced and traced at once, and returns the traced run if the results are equal."""
        with ThreadPoolExecutor(1) as pool:
            untraced = pool.submit(self.run, command, env=env, status=status, label="untraced")
            traced = self.traced(command, env=env, status=status)
        expect("result under the library", traced.result, untraced.result().result)
        return traced

    def nvcc(self, source: Path, *flags: str) -> Path:
        home = Path(shutil.which("nvcc")).resolve().parents[1]
        program = self.folder / source.stem
        paths = ["-L", home / "lib", "-Xlinker", f"-rpath={home}/lib64:{home}/lib"]
        self.run(["nvcc", "-g", *flags, *paths, source, "-o", program], label="nvcc")
        return program


def expect(what: str, found, wanted) -> None:
    assert found == wanted, f"{what}: found {found}, expected {wanted}"


def expect_at_least(what: str, found, wanted) -> None:
    assert found >= wanted, f"{what}: found {found}, expected at least {wanted}"


def marked_line(source: Path, marker: str) -> int:
    """The number of the line that ends in the comment `site: MARKER`."""
    (number,) = (n for n, line in enumerate(source.read_text().splitlines(), 1) if line.endswith(f"site: {marker}"))
    return number


def line_in(stack: list[dict], source: Path) -> int | None:
    """The line of the stack's innermost frame in this file."""
    return next((frame["line"] for frame in stack if Path(frame.get("file") or "").name == source.name), None)


def expect_line(stack: list[dict], source: Path, marker: str) -> None:
    functions = [frame.get("function") for frame in stack]
    expect(f"line of {source.name} in {str(functions)[:600]}", line_in(stack, source), marked_line(source, marker))


def expect_top_site(run: Run, source: Path, marker: str) -> None:
    assert run.report["top_sites"], "the report has no top sites"
    expect_line(run.report["top_sites"][0]["stack"], source, marker)


def expect_printed_operations(run: Run) -> None:
    """Compares the report's totals with the program's `alloc`, `free` and `copy` lines."""
    memory = {
        kind: dict.fromkeys(("allocations", "frees", "peak_bytes", "live_bytes"), 0) for kind in run.process["memory"]
    }
    transfers = {direction: {"count": 0, "bytes": 0} for direction in run.process["transfers"]}
    for verb, kind, size, *_ in (line.split() for line in run.stdout.splitlines()):
        if verb == "copy":
            transfers[kind]["count"] += 1
            transfers[kind]["bytes"] += int(size)
        elif verb in ("alloc", "free"):
            totals = memory[kind]
            totals["allocations" if verb == "alloc" else "frees"] += 1
            totals["live_bytes"] += int(size) if verb == "alloc" else -int(size)
            totals["peak_bytes"] = max(totals["peak_bytes"], totals["live_bytes"])
    differences = [
        f"{section}.{kind}.{key}: found {run.process[section][kind][key]}, expected {value}"
        for section, wanted in (("memory", memory), ("transfers", transfers))
        for kind, totals in wanted.items()
        for key, value in totals.items()
        if run.process[section][kind][key] != value
    ]
    assert not differences, "\n".join(differences)
