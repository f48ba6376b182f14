"""How often the diagnosis is right, on real PyTorch models whose tensors lie on the simulated card."""

import ast
from collections import defaultdict

from bench import benchmark, show
from rig import AMPLE, CONTEXT, JOBS, NEEDS, JobServer


class Jobs(JobServer):
    def __init__(self, bench, modules):
        super().__init__(bench, modules)
        self.functions = {
            f"{module}.{node.name}": node
            for module in modules
            for node in ast.parse((JOBS / f"{module}.py").read_text()).body
            if isinstance(node, ast.FunctionDef)
        }

    def is_culprit(self, name, site):
        path, function = JOBS / f"{name.split('.')[0]}.py", self.functions[name]
        lines = path.read_text().splitlines()
        marked = [line for line in range(function.lineno, function.end_lineno + 1) if "# culprit" in lines[line - 1]]
        return any(frame["file"] == str(path) and frame["line"] in marked for frame in site["stack"])


def alarm(jobs, name, report):
    alarms = [leak for leak in report["leaks"] if leak["kind"] != "unfreed"]
    if not alarms:
        return "nothing"
    return alarms[0]["kind"] + ("" if jobs.is_culprit(name, alarms[0]) else " at an innocent line")


def fatal(report):
    return next(failure for failure in reversed(report["ooms"]) if not failure["recovered"])


def allocations(report):
    return report["processes"][0]["memory"]["tensor"]["allocations"]


def answers(jobs, name):
    """Each question about a job, with the answer that the report gave and the right one."""
    leaks = name.startswith("leaky")
    report = jobs.report(name, AMPLE, "fits")
    question, right = ("a leak is found", "growing") if leaks else ("a healthy job raises nothing", "nothing")
    yield question, alarm(jobs, name, report), right

    peak = report["processes"][0]["peak"]["bytes"]
    for percent in (70, 90) if leaks else (50, 85):
        card_size = CONTEXT + peak * percent // 100
        report = jobs.report(name, card_size, percent)
        cause = fatal(report)["cause"]
        if leaks:
            is_misplaced = cause == "leak" and not jobs.is_culprit(name, fatal(report)["culprits"][0])
            yield "a leak is blamed for the failure", cause + " at an innocent line" * is_misplaced, "leak"
            continue
        # Holes can stop a job before its peak does. They did, if it gets further without them.
        gets_further = cause == "fragmentation" and allocations(report) < allocations(
            jobs.report(name, card_size, f"{percent}-expandable", expandable=True)
        )
        right = "fragmentation" if gets_further else "peak"
        yield "a peak or holes are blamed, with no alarm", f"{cause}, {alarm(jobs, name, report)}", f"{right}, nothing"


def score(bench, modules):
    jobs, scores, misses = Jobs(bench, modules), defaultdict(list), []
    with jobs.server:
        for name in jobs.functions:
            for question, given, right in answers(jobs, name):
                scores[question].append(given == right)
                if given != right:
                    misses.append(f"  missed {name}: {given} (right: {right})")
    for question, marks in scores.items():
        show(question, f"{sum(marks)} of {len(marks)}")
    print(*misses, sep="\n")


@benchmark(*NEEDS)
def tuned(bench):
    """the jobs that the rules were tuned on, each on an ample card and on two that are too small"""
    score(bench, ["healthy", "leaky"])


@benchmark(*NEEDS)
def held_out(bench):
    """the same for jobs that they were not tuned on"""
    score(bench, ["healthy_held_out", "leaky_held_out"])
