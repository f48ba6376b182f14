"""Each remedy and each answer of `fit`, predicted from a trace and then measured by applying it.

With a GPU the models run on it. Without one they are smaller, and their tensors lie on the simulated card.
"""

import ast
import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bench import GPU, MIB, PROGRAMS, benchmark, show, show_target

FOLDER = PROGRAMS / "remedies"
NEEDS = ("torch", "torchvision", "transformers", "peft")
BATCH = 8
# Each failure's batches, as shares of the largest, and its cap, as a share of the peak.
FAILURES = {"late": ([0.25, 0.25, 1], 0.7), "first": ([1, 1, 1], 0.8)}
# Those that can be applied within one process.
APPLIED = {
    "no_grad": lambda change: {"no_grad": True},
    "smaller_batch": lambda change: {
        "batch": max(int(BATCH * change["share"]), 1),
        "accumulate": change["accumulates"],
    },
    "checkpointing": lambda change: {"checkpoint": change["class"]},
    "mixed_precision": lambda change: {"mixed_precision": True},
    "chunked_loss": lambda change: {"chunked_loss": True},
    "optimizer": lambda change: {"optimizer": change["optimizer"]},
    "shard": lambda change: {"ranks": change["ranks"], "unit": change["class"]},
}


class Runs:
    """One model's runs, each made once."""

    def __init__(self, bench, model):
        self.bench, self.model, self.folder = bench, model, bench.folder / model
        self.folder.mkdir(exist_ok=True)
        self.peaks, self.server = {}, None

    def ask(self, runs):
        if not self.server:
            variables = self.bench.preload(self.model)
            if not shutil.which(GPU):
                variables["LD_PRELOAD"] += f":{self.bench.fixtures / 'lib' / 'libc10_cuda_real_tensors.so'}"
            with (self.folder / "log").open("w") as log:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
                self.server = subprocess.Popen(
                    [sys.executable, FOLDER / "train.py"], env=os.environ | variables, **pipes
                )
        print(json.dumps([{"model": self.model, **run} for run in runs]), file=self.server.stdin, flush=True)
        answer = json.loads(self.server.stdout.readline())
        if answer["peaks"] is None:
            raise RuntimeError(f"one of {runs} failed: see {self.model}/log, with --keep")
        self.peaks.update(zip(map(key, runs), answer["peaks"]))
        return answer["pid"]

    def trace(self, title, **run):
        path = self.folder / f"{title}.gmt"
        if not path.exists():
            pid = self.ask([run])
            next(self.folder.glob(f"*-{pid}.gmt")).rename(path)
        return path

    def measure(self, runs):
        """The most that tensors took in each, or None where memory ran out."""
        new = list({key(run): run for run in runs if key(run) not in self.peaks}.values())
        # A real context is slow to start, and the simulated allocator cannot forget its peak.
        for group in [new] if new and shutil.which(GPU) else [[run] for run in new]:
            self.ask(group)
        return [self.peaks[key(run)] for run in runs]

    def close(self):
        if self.server:
            self.server.communicate()


def key(run):
    return json.dumps(run, sort_keys=True)


def applied(remedies, run):
    """Each priced remedy, with the run that applies it."""
    for remedy in remedies:
        if remedy["changes"] and all(change["action"] in APPLIED for change in remedy["changes"]):
            changes = [APPLIED[change["action"]](change) for change in remedy["changes"]]
            yield remedy, run | {name: value for change in changes for name, value in change.items()}


def name(remedy):
    return " + ".join(change.get("optimizer", change["action"]) for change in remedy["changes"])


def peaks(runs):
    """The peak after each remedy for a healthy run."""
    train, evaluate = {"batch": BATCH}, {"batch": BATCH // 4, "evaluate": 2 * BATCH}
    for title, run in (("healthy", train), ("evaluation", evaluate)):
        process = runs.bench.report(runs.trace(title, **run))["processes"][0]
        remedies = [it for it in process["peak"]["remedies"] if run is train or it["action"] == "no_grad"]
        tried = list(applied(remedies, run))
        for (remedy, _), measured in zip(tried, runs.measure([run for _, run in tried])):
            yield "peak", name(remedy), process["memory"]["tensor"]["peak_bytes"] - remedy["saves_bytes"], measured


def verdicts(runs):
    """Whether each remedy for a failure fits."""
    (peak,) = runs.measure([{"batch": BATCH}])
    for title, (shares, room) in FAILURES.items():
        run = {"batch": BATCH, "shares": shares, "cap": int(peak * room)}
        failure = [it for it in runs.bench.report(runs.trace(title, **run))["ooms"] if not it["recovered"]][-1]
        tried = list(applied(failure["remedies"], run))
        for (remedy, _), measured in zip(tried, runs.measure([run for _, run in tried])):
            yield "fits", f"{name(remedy)}, failed {title}", remedy["fits"], measured is not None


def predictions(runs):
    """The peak at four times the largest batch that was recorded."""
    traces = {batch: runs.trace(f"batch-{batch}", batch=batch) for batch in (2, 4)}
    (measured,) = runs.measure([{"batch": 16}])
    for question, batches in (("one trace", [4]), ("two traces", [2, 4])):
        sizes = ["--batch", ",".join(map(str, batches)), "--predict", 16]
        answer = runs.bench.run([runs.bench.gpumemtrace, "fit", *map(traces.get, batches), *sizes, "--json"])
        yield question, f"fit from {question}", json.loads(answer.stdout)["predictions"][0]["tensor_bytes"], measured


def answers(runs):
    try:
        return [*peaks(runs), *verdicts(runs), *predictions(runs)]
    finally:
        runs.close()


def models(module):
    listed = ast.parse((FOLDER / f"{module}.py").read_text()).body[-1].value
    return [model.id for model in listed.elts]


def score(all_runs):
    errors, marks = {"peak": [], "one trace": [], "two traces": []}, []
    with ThreadPoolExecutor(max(os.cpu_count() - 1, 1)) as pool:
        for runs, rows in zip(all_runs, pool.map(answers, all_runs)):
            print(f"  {runs.model:<56}{'predicted':>10}{'measured':>10}")
            for question, label, predicted, measured in rows:
                if question == "fits":
                    marks.append(None if predicted is None else predicted == measured)
                    print(f"    {label:<54}{predicted!s:>10}{measured!s:>10}", "WRONG" * (marks[-1] is False))
                else:
                    errors[question].append(abs(predicted / measured - 1))
                    sizes = f"{predicted // MIB:>10}{measured // MIB:>10} MiB"
                    print(f"    {label:<54}{sizes} {predicted / measured - 1:+7.1%}")
    for question, limit in (("peak", 0.1), ("one trace", 0.1), ("two traces", 0.02)):
        found = errors[question]
        label = f"{question}: worst error; {sum(it <= limit for it in found)} of {len(found)} within"
        show_target(label, max(found), at_most=limit, form="{:.1%}")
    right, wrong = marks.count(True), marks.count(False)
    label = f"fits: {right} right, {wrong} wrong, {marks.count(None)} left open"
    show_target(label, right / (right + wrong), at_least=0.95, form="{:.1%}")


@benchmark(*NEEDS)
def tuned(bench):
    """remedies and `fit` on the models that their rules were tuned on"""
    score([Runs(bench, model) for model in models("tuned")])


@benchmark(*NEEDS)
def held_out(bench):
    """the same for models that they were not tuned on"""
    score([Runs(bench, model) for model in models("held_out")])


@contextlib.contextmanager
def card_of(size):
    """Takes the rest of the GPU, so that a run which fills the card is short."""
    driver, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    statuses = [
        driver.cuInit(0),
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        driver.cuCtxSetCurrent(context),
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)),
        driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(max(free.value - size, 1))),
    ]
    if any(statuses):
        raise RuntimeError(f"the driver answered {statuses}")
    try:
        yield
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(0)


def try_largest(runs, batches):
    traces = [runs.trace(f"batch-{batch}", batch=batch) for batch in batches]
    command = [runs.bench.gpumemtrace, "fit", *traces, "--batch", ",".join(map(str, batches)), "--json"]
    largest = json.loads(runs.bench.run(command).stdout)["largest_batch"]
    larger = max(largest * 11 // 10, largest + 1)
    fitting, failing = runs.measure([{"batch": largest}, {"batch": larger}])
    outcomes = f"{largest} {'runs' if fitting else 'FAILS'}, {larger} {'RUNS' if failing else 'fails'}"
    show(f"{runs.model}, from batches of {batches[0]} and {batches[1]}", outcomes)


@benchmark(GPU, *NEEDS)
def largest_batch(bench):
    """the largest batch that `fit` names must run in 24 GiB, and one that is a tenth larger must not"""
    with card_of(24 << 30):
        for model, batches in (("llama", (32, 64)), ("resnet", (64, 128)), ("t5", (32, 64))):
            with contextlib.closing(Runs(bench, model)) as runs:
                try_largest(runs, batches)
