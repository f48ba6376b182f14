"""How quickly the viewer answers."""

import random
import statistics

from bench import MIB, benchmark, show, show_target
from terminal import COLUMNS, Viewer

VIEWS = {"1": "overview", "2": "timeline", "3": "map", "4": "tree", "6": "events"}


def measure(bench, program):
    bench.run(program, bench.preload("traces"))
    (process,) = bench.processes("traces")
    trace = bench.folder / "traces"
    report = bench.run(["taskset", "-c", "0,1", bench.gpumemtrace, "report", trace])
    show("events", f"{process['events']:,}")

    viewer = Viewer(bench, trace)
    opened = viewer.read_until(b"Overview") - viewer.started
    show_target("seconds to the overview", opened, at_most=1)
    show("processor time until then", f"{viewer.processor_seconds():.2f} s")
    show("the overview's time over the report's", f"{opened / report.seconds:.2f}")
    viewer.settle(quiet=2)
    chance = random.Random(1)
    for zoom, keys in {"": "0", ", zoomed 256 times": "++++++++"}.items():
        for key in "2" + keys:
            viewer.press(key)
        for key, name in VIEWS.items():
            if zoom and name != "timeline":
                continue
            viewer.press(key)
            times = sorted(1e3 * viewer.seek(chance.randrange(2, COLUMNS)) for _ in range(50))
            show(f"{name}{zoom}: median seek", f"{statistics.median(times):.0f} ms")
            show_target(f"{name}{zoom}: slowest, in ms", times[-1], at_most=50, form="{:.0f}")
    show_target("MiB resident", viewer.quit() / MIB, at_most=500, form="{:.0f}")


@benchmark()
def few_blocks(bench):
    """Ten million events, with 16 live blocks"""
    measure(bench, [bench.fixtures / "bin/churn", "cuda", 10_000_000])


@benchmark()
def many_blocks(bench):
    """Ten million events, with up to 10,000 live tensors from 500 stacks"""
    measure(bench, [bench.fixtures / "bin/long_training", 10_000_000])
