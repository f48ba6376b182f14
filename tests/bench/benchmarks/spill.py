"""`--spill`, on jobs that are a fifth too large for their card, beside the same jobs with room and under peers."""

import contextlib
import functools
import json
import math
import os
import re
import select
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench import CARD_PROGRAMS, GPU, PROGRAMS, benchmark, interleaved, show, show_target

TORCH_JOB, CUPY_JOB, BURSTS = (PROGRAMS / "spill" / name for name in ("torch_job.py", "cupy_job.py", "bursts.py"))
NEEDS = (GPU, "torch", "transformers", "accelerate", "diffusers")
SPILL = {"GPUMEMTRACE_SPILL": "12G", "GPUMEMTRACE_SPILL_MOVES": "on"}
PEERS = {
    "in_turn": ["dispatch_model", "model_cpu_offload", "group_offloading"],
    "passes": ["dispatch_model", "group_offloading"],
}
GENERATED_TOKENS = 16
JOB_SECONDS = 40


class JobQueue(contextlib.ExitStack):
    """Processes that make their imports side by side, and then use the card in turn, all within `seconds`."""

    def __init__(self, bench, seconds):
        super().__init__()
        self.bench, self.deadline = bench, time.monotonic() + seconds
        self.children, self.importing, self.failures, self.with_room = {}, [], [], {}

    def __exit__(self, *error):
        super().__exit__(*error)
        assert error[0] or not self.failures, self.failures

    def add(self, *command, record=False, spill=False, fix=""):
        """Returns the job's name."""
        words = [str(len(self.children)), *command[1:], fix or ("spill" if spill else "roomy")]
        name = "-".join(words)
        env = {**CARD_PROGRAMS, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "GPUMEMTRACE_FIX": fix}
        env |= (self.bench.preload(name) if record or spill else {}) | (SPILL if spill else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        child = self.enter_context(subprocess.Popen([sys.executable, *command], env=os.environ | env, **pipes))
        self.callback(child.kill)
        self.children[name] = child
        self.importing.append(child.stdout)
        return name

    def pair(self, *command):
        return self.add(*command), self.add(*command, spill=True)

    def left(self):
        return max(self.deadline - time.monotonic(), 0)

    def fail(self, name, why):
        show(name, "FAILED", why)
        self.failures.append(f"{name}: {why}")

    def run(self, name, room=0):
        """Its figures, or None if it fails or takes too long."""
        # Each prints a line after its imports, which must not take the processors from a timed job.
        while self.importing:
            select.select([self.importing.pop()], [], [], self.left())
        child = self.children[name]
        try:
            printed = child.communicate(f"{int(room)}\n", min(JOB_SECONDS, self.left()))[0]
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            return self.fail(name, "out of time")
        found = re.search(r"FIGURES (.*)", printed)
        return json.loads(found[1]) if found else self.fail(name, f"ended with {child.returncode}")

    def run_short(self, name, roomy, room):
        """As `run`, but results that differ from `roomy`'s fail too."""
        figures = self.run(name, room)
        if figures and figures["result"] != roomy["result"]:
            return self.fail(name, "the results differ from those with room")
        return figures

    def compare(self, label, names, share_of, time_of):
        """Runs a job with room, and then with a fifth of its `share_of` too little. Returns the figures of both."""
        roomy = self.with_room[names[0]] = self.with_room.get(names[0]) or self.run(names[0])
        spilled = roomy and self.run_short(names[1], roomy, roomy["peak"] - roomy[share_of] / 5)
        if not spilled:
            return None
        episodes = [it["spill"] for it in self.bench.report(self.bench.folder / names[1])["ooms"] if it["spill"]]
        if not episodes:
            return self.fail(label, "nothing spilled")
        show(label, f"{time_of(spilled):.3f} s", f"{time_of(roomy):.3f} s with room; the same results")
        show("  the most on the host", f"{max(it['bytes'] for it in episodes) / 2**30:.1f} GiB")
        moved, seconds = (sum(it[key] for it in episodes) for key in ("to_card_bytes", "moving_seconds"))
        show("  moved to the card in all", f"{moved / 2**30:.1f} GiB", f"in {seconds:.2f} s")
        return spilled, roomy


def slowdown(time_of, short, roomy):
    return time_of(short) / time_of(roomy)


def settled(figures):
    """A request's seconds, from the second on."""
    return statistics.mean(figures["seconds"][1:])


@benchmark(*NEEDS)
def inference(bench):
    """8 GiB of Llama layers: two models in turn, four passes over one, and generation"""
    with JobQueue(bench, 240) as jobs:
        pairs = {name: jobs.pair(TORCH_JOB, name) for name in ["generation", *PEERS]}
        streamed = {name: jobs.add(TORCH_JOB, name, spill=True, fix="stream_weights") for name in pairs}
        peers = [(name, peer, jobs.add(TORCH_JOB, name, peer)) for name in PEERS for peer in PEERS[name]]
        ours = {name: {} for name in pairs}
        for name, (with_room, spilled) in pairs.items():
            for label, job in {"spilling": spilled, "with stream_weights": streamed[name]}.items():
                if runs := jobs.compare(f"{name}, {label}", (with_room, job), "weights", settled):
                    seconds, usual = map(settled, runs)
                    ours[name][label], roomy = seconds, runs[1]
                    if name == "generation":
                        allowed = 1.3 * usual + GENERATED_TOKENS * roomy["weights"] / 5 / roomy["link"]
                        show_target("  over 1.3 times that, plus the link's time", seconds / allowed, at_most=1)
                    else:
                        show_target("  over the time with room", seconds / usual, at_most=1.5)
        for name, peer, job in peers:
            if figures := jobs.run(job):
                show(f"{name} under {peer}", f"{settled(figures):.3f} s")
                for label, seconds in ours[name].items():
                    show_target(f"  {label}, over that", seconds / settled(figures), at_most=1)


def usual_step(figures):
    """From the seventh on, when PyTorch's cache has settled."""
    return statistics.mean(figures["seconds"][6:])


def long_step(figures):
    return figures["seconds"][figures["long_step"]]


def later_step(figures):
    return statistics.median(figures["seconds"][figures["long_step"] + 1 :])


def follow_report(jobs, name, roomy):
    """Trains in the same room with the fix that the report on a spilled run prints."""
    report = jobs.bench.run([jobs.bench.gpumemtrace, "report", jobs.bench.folder / name]).stdout
    if not (printed := re.search(r"gpumemtrace run --fix=(\S+)", report)):
        return jobs.fail(name, f"the report prints no command:\n{report}")
    job = jobs.add(TORCH_JOB, "training", record=True, fix=printed[1])
    if fixed := jobs.run_short(job, roomy, roomy["peak"] * 4 / 5):
        show(f"with --fix={printed[1]}", f"{usual_step(fixed):.3f} s", "the same results")
        show_target("  over the time with room", slowdown(usual_step, fixed, roomy), at_most=2)


@benchmark(*NEEDS)
def training(bench):
    """steps that all overflow, and one long batch"""
    with JobQueue(bench, 140) as jobs:
        every, one = (jobs.pair(TORCH_JOB, name) for name in ("training", "long_batch"))
        if runs := jobs.compare("every step", every, "peak", usual_step):
            show_target("  over the time with room", slowdown(usual_step, *runs), at_most=2)
            follow_report(jobs, every[1], runs[1])
        if runs := jobs.compare("one long batch", one, "peak", long_step):
            show_target("  over the time with room", slowdown(long_step, *runs), at_most=5)
            show_target("  the steps after it, likewise", slowdown(later_step, *runs), at_most=1.1)


@benchmark(GPU, "torch")
def never_overflows(bench):
    """launch-bound steps, in processes that take short turns, since two that are alike differ by several percent"""
    processes, rounds = 5, 10

    def burst(child):
        print(file=child.stdin, flush=True)
        return float(child.stdout.readline())

    with JobQueue(bench, 0) as jobs:
        names = [jobs.add(BURSTS, record=True, spill=it) for it in [False, True] * processes]
        # The first step loads kernels.
        with ThreadPoolExecutor(len(names)) as threads:
            list(threads.map(burst, jobs.children.values()))
        seconds = list(interleaved(rounds, {it: functools.partial(burst, jobs.children[it]) for it in names}).values())
    alone, ready = seconds[::2], seconds[1::2]
    usual = statistics.mean(alone)
    error = math.sqrt((statistics.variance(alone) + statistics.variance(ready)) / processes)
    show("a step, recorded", f"{usual * 1e3:.2f} ms")
    show_target("ready to spill, over that", statistics.mean(ready) / usual, at_most=1.01, form="{:.3f}")
    show("  its standard error", f"{error / usual:.3f}")


@benchmark(GPU, "cupy")
def two_phases(bench):
    """6 GiB of CuPy's matrices"""
    with JobQueue(bench, 50) as jobs:
        if runs := jobs.compare("a request", jobs.pair(CUPY_JOB), "weights", settled):
            show_target("  over the time with room", slowdown(settled, *runs), at_most=1.5)
