"""How often the first screen names the right keeper, on real PyTorch models whose tensors lie on the simulated card."""

import re
import sys
from collections import defaultdict

from bench import MIB, PROGRAMS, ROOT, benchmark, show, show_target
from rig import AMPLE, CONTEXT, NEEDS, JobServer

SCREEN_LINES = 24
TABLE = PROGRAMS / "keepers.tsv"


def right_keepers(module):
    """Each job of a module, with its card in MiB if it has one of its own, and a pattern for its keeper."""
    rows = (line.split("\t") for line in TABLE.read_text().splitlines() if not line.startswith("#"))
    return [row for row in rows if row[0].startswith(f"{module}.")]


def first_keeper(report):
    """The first sentence of the report's first screen that says what keeps something."""
    screen = " ".join(" ".join(report.splitlines()[:SCREEN_LINES]).split())
    found = re.search(r"(kept (only )?by|held by no).{0,160}", screen)
    return found.group() if found else "no keeper"


def reports(bench, jobs, name, card):
    """A leak runs on an ample card, and on one that it fills."""

    def report(card_size, title):
        return bench.run([bench.gpumemtrace, "report", jobs.record(name, card_size, title)]).stdout

    if card != "-":
        return {"fails": report(int(card) * MIB, "fails")}
    fits = report(AMPLE, "fits")
    number, unit = re.search(r"^Peak: ([\d.]+) ([MG])iB", fits, re.MULTILINE).groups()
    peak = float(number) * (1024 if unit == "G" else 1) * MIB
    return {"fits": fits, "fails": report(CONTEXT + int(peak * 0.7), "fails")}


def score(bench, module, jobs):
    marks = defaultdict(list)
    with jobs.server:
        for name, card, pattern in right_keepers(module):
            for title, report in reports(bench, jobs, name, card).items():
                given = first_keeper(report)
                is_right = re.match(f"(kept|held) (by|only by)[^`]*(`|\\b)({pattern})", given) is not None
                marks[title].append(is_right)
                if not is_right:
                    print(f"  missed {name} when it {title}: {given}", flush=True)
    for title, scored in marks.items():
        show(f"the right keeper comes first when the job {title}", f"{sum(scored)} of {len(scored)}")
    everything = [mark for scored in marks.values() for mark in scored]
    show_target("share of all runs", sum(everything) / len(everything), at_least=0.9)


@benchmark(*NEEDS)
def tuned(bench):
    """the leaky jobs that the agent was tuned on"""
    score(bench, "leaky", JobServer(bench, ["leaky"]))


@benchmark(*NEEDS)
def held_out(bench):
    """the same for jobs that it was not tuned on"""
    score(bench, "leaky_held_out", JobServer(bench, ["leaky_held_out"]))


@benchmark(*NEEDS, "timm", "torchmetrics")
def scripts(bench):
    """whole scripts after users' reports, each with one known story"""
    score(bench, "scripts", JobServer(bench, ["scripts"], {"PYTHONPATH": str(PROGRAMS / "cases")}))


@benchmark()
def cost(bench):
    """processor time of one look at 400,000 objects that the program's variables lead to"""
    path = f"{bench.fixtures / 'site-packages'}:{ROOT / 'python'}"
    variables = {**bench.preload("traces"), **bench.simulated, "PYTHONPATH": path}
    look, collection = map(float, bench.run([sys.executable, PROGRAMS / "large_heap.py"], variables).stdout.split())
    show_target("seconds", look, at_most=2)
    show("beside one full collection of garbage", f"{look / collection:.1f} times")
    assert "gave up" not in bench.run([bench.gpumemtrace, "report", bench.folder / "traces"]).stdout
