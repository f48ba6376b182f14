"""Whether reading a trace takes longer as the run gets longer. Times are processor time."""

import os
import resource
import struct
import subprocess
import time
import zlib

from bench import MIB, benchmark, interleaved, show, show_target
from terminal import Viewer

SHORT, LONG = 5_000_000, 50_000_000
HEADER_BYTES, CHUNK_HEADER_BYTES, SUMMARY, UNKNOWN_KIND = 128, 64, 5, 255


def record(bench, name, program):
    bench.run(program, bench.preload(name))
    (trace,) = (bench.folder / name).iterdir()
    return trace


def report(bench, trace, cache="cache"):
    """Its processor seconds, and the most bytes that were resident."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    finished = bench.run([bench.gpumemtrace, "report", trace], {"XDG_CACHE_HOME": str(bench.folder / cache)})
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, finished.peak_resident


def overview(bench, trace):
    viewer = Viewer(bench, trace)
    viewer.read_until(b"Overview")
    seconds = viewer.processor_seconds()
    viewer.quit()
    return seconds


def hide_summaries(trace):
    """Makes it a trace of an earlier release."""
    # Only headers are read: a child's peak of resident memory starts at this process's own.
    with trace.open("r+b", buffering=0) as file:
        (slots,) = struct.unpack_from("<I", file.read(HEADER_BYTES), 12)
        start = HEADER_BYTES + (512 + 64 * slots if slots else 0)
        while header := bytearray(os.pread(file.fileno(), CHUNK_HEADER_BYTES, start)):
            if header[4] == SUMMARY:
                header[4] = UNKNOWN_KIND
                struct.pack_into("<I", header, 60, zlib.crc32(header[:60]))
                os.pwrite(file.fileno(), header, start)
            start += CHUNK_HEADER_BYTES + struct.unpack_from("<I", header, 44)[0]


def compare(label, measure, short, long, at_most):
    seconds = interleaved(3, {"short": lambda: measure(short), "long": lambda: measure(long)})
    show(label, f"{seconds['short']:.2f} s, {seconds['long']:.2f} s")
    show_target("  the second over the first", seconds["long"] / seconds["short"], at_most=at_most)


def ten_times_as_long(bench, program):
    short, long = (record(bench, str(events), [bench.fixtures / "bin" / program, events]) for events in (SHORT, LONG))
    compare("the first report", lambda trace: report(bench, trace)[0], short, long, at_most=2)
    show("  MiB resident", ", ".join(f"{report(bench, trace)[1] / MIB:.0f}" for trace in (short, long)))
    compare("the viewer's overview", lambda trace: overview(bench, trace), short, long, at_most=2)
    hide_summaries(long)
    show("the long one without summaries: first report", f"{report(bench, long, 'old')[0]:.2f} s")


@benchmark()
def few_blocks(bench):
    """5 and 50 million events, with two live blocks and a failure"""
    ten_times_as_long(bench, "long_run")


@benchmark()
def many_blocks(bench):
    """the same with 5,000 to 30,000 live tensors from 500 stacks, and a slow leak"""
    ten_times_as_long(bench, "long_training")


@benchmark()
def leaking_stacks(bench):
    """12,000 and 120,000 stacks that each leak"""
    program = [bench.fixtures / "bin/outgrow", "stacks"]
    few, many = (record(bench, str(count), [*program, count]) for count in (12_000, 120_000))
    compare("the first report", lambda trace: report(bench, trace)[0], few, many, at_most=12)
    seconds, resident = report(bench, many)
    show_target("  seconds for the second", seconds, at_most=4.4)
    show("  MiB resident", f"{resident / MIB:.0f}")


@benchmark()
def live_blocks(bench):
    """Half a million driver allocations that are never freed"""
    seconds, resident = report(bench, record(bench, "blocks", [bench.fixtures / "bin/outgrow", "blocks", 500_000]))
    show("the first report", f"{seconds:.2f} s")
    show_target("  MiB resident", resident / MIB, at_most=173, form="{:.0f}")


@benchmark()
def following(bench):
    """`view --follow` of a slow job that has made 2 or 20 million events"""

    def in_ten_seconds(events):
        name = f"{events}-{time.monotonic_ns()}"
        command = [bench.fixtures / "bin/outgrow", "trickle", str(events // 4)]
        with subprocess.Popen(command, env=bench.preload(name), stdout=subprocess.PIPE) as job:
            job.stdout.readline()
            viewer = Viewer(bench, bench.folder / name, "--follow")
            viewer.read_until(b"Overview")
            viewer.drain(12)
            before = viewer.processor_seconds()
            viewer.drain(10)
            seconds = viewer.processor_seconds() - before
            viewer.quit()
            job.kill()
        return seconds

    short, long = in_ten_seconds(2_000_000), in_ten_seconds(20_000_000)
    show("processor time in ten seconds", f"{short:.2f} s, {long:.2f} s")
    show_target("  the second over the first", long / short, at_most=2)
