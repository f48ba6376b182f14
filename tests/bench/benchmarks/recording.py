"""What recording costs, on the simulated driver, where nothing hides it."""

import os
import re
import shutil

from bench import MIB, benchmark, interleaved, show, show_target


def churn(bench, kind, events, threads=1, env=None, launcher=()):
    """The nanoseconds that one event takes a thread."""
    output = bench.run(
        [*launcher, bench.fixtures / "bin/churn", kind, events, threads], {**bench.simulated, **(env or {})}
    ).stdout
    return float(re.search(r"nanoseconds (\S+)", output)[1])


def traced_churn(bench, events, threads=1, env=None):
    shutil.rmtree(bench.folder / "traces", ignore_errors=True)
    return churn(bench, "cuda", events, threads, {**bench.preload("traces"), **(env or {})})


def require_whole(bench):
    (process,) = bench.processes("traces")
    if process["lost_events"]:
        raise RuntimeError(f"{process['lost_events']} events were lost, so the times mean nothing")
    return process


@benchmark("heaptrack")
def per_event(bench):
    """Allocations and frees under 30 frames"""
    events, heaptrack = 2_000_000, ["heaptrack", "-o", bench.folder / "heaptrack"]
    contenders = {
        "driver": lambda: churn(bench, "cuda", events),
        "driver under gpumemtrace": lambda: traced_churn(bench, events),
        "malloc": lambda: churn(bench, "malloc", events),
        "malloc under heaptrack": lambda: churn(bench, "malloc", events, launcher=heaptrack),
    }
    times = interleaved(5, contenders)
    for name, nanoseconds in times.items():
        show(name, f"{nanoseconds:.0f} ns", "an event")
    ours = times["driver under gpumemtrace"] - times["driver"]
    show_target(
        "our added time over heaptrack's", ours / (times["malloc under heaptrack"] - times["malloc"]), at_most=0.5
    )
    show_target("bytes an event", bench.bytes_in("traces") / require_whole(bench)["events"], at_most=8)


@benchmark()
def threads(bench):
    """The same from 8 threads at once"""
    if os.cpu_count() < 10:
        return show("skipped: it needs 10 cores", "")
    added = {}
    for count in (1, 8):
        events = 1_000_000 * count
        contenders = {
            "untraced": lambda count=count, events=events: churn(bench, "cuda", events, count),
            "traced": lambda count=count, events=events: traced_churn(bench, events, count),
        }
        times = interleaved(3, contenders)
        require_whole(bench)
        added[count] = times["traced"] - times["untraced"]
        show(f"{count} thread(s)", f"{added[count]:.0f} ns", f"added to each call of {times['untraced']:.0f} ns")
    return show_target("8 threads over one", added[8] / added[1], at_most=1.5)


@benchmark()
def flood(bench):
    """8 threads that outrun the recorder and its summary, 5 times 16 million events"""
    lost = 0
    for _ in range(5):
        traced_churn(bench, 16_000_000, threads=8)
        lost += bench.processes("traces")[0]["lost_events"]
    show_target("events lost", lost, at_most=0, form="{:,}")


@benchmark()
def ready_to_spill(bench):
    """Driver allocations that may spill, and never have to"""
    setups = {"recording": {}, "with spilling on": {"GPUMEMTRACE_SPILL": "1G"}}
    runs = {name: lambda env=env: traced_churn(bench, 1_000_000, env=env) for name, env in setups.items()}
    times = interleaved(9, runs)
    for name, nanoseconds in times.items():
        show(name, f"{nanoseconds:.0f} ns", "an event")
    show("the second over the first", f"{times['with spilling on'] / times['recording']:.2f}")


@benchmark()
def without_cuda(bench):
    """A process that never uses CUDA"""
    setups = {"untraced": {}, "preloaded": bench.preload("traces")}
    times = interleaved(200, {name: lambda env=env: bench.run(["true"], env).seconds for name, env in setups.items()})
    show("untraced", f"{1e3 * times['untraced']:.2f} ms")
    show_target("added milliseconds", 1e3 * (times["preloaded"] - times["untraced"]), at_most=2)


@benchmark()
def scale(bench):
    """Memory and reading speed as the trace grows"""
    program = bench.fixtures / "bin/churn"
    untraced = int(re.search(r"resident (\d+)", bench.run([program, "cuda", 1_000_000], bench.simulated).stdout)[1])
    for millions in (1, 10, 100):
        name = f"{millions}M"
        output = bench.run([program, "cuda", millions * 1_000_000], {**bench.simulated, **bench.preload(name)}).stdout
        growth = (int(re.search(r"resident (\d+)", output)[1]) - untraced) / MIB
        show_target(f"{name} events: MiB added to the process", growth, at_most=64, form="{:.1f}")
        if millions > 1:
            report = bench.run(["taskset", "-c", "0,1", bench.gpumemtrace, "report", bench.folder / name])
            show(f"{name} events: report", f"{report.seconds:.2f} s", f"in {report.peak_resident / MIB:.0f} MiB")
            show_target(f"{name} events: millions read a second", millions / report.seconds, at_least=10, form="{:.1f}")
