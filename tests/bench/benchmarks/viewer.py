"""How quickly the viewer answers, seen from the other end of a terminal."""

import fcntl
import os
import pty
import random
import select
import statistics
import struct
import subprocess
import termios
import time
from pathlib import Path

from bench import MIB, benchmark, show, show_target

COLUMNS, ROWS = 200, 50
END_OF_FRAME = b"\x1b[?25l"
VIEWS = {"1": "overview", "2": "timeline", "3": "map", "4": "tree", "6": "events"}


class Viewer:
    def __init__(self, bench, trace):
        self.terminal, far_end = pty.openpty()
        fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            ["taskset", "-c", "0,1", bench.gpumemtrace, "view", trace],
            stdin=far_end,
            stdout=far_end,
            env={**os.environ, "TERM": "xterm-256color"},
            start_new_session=True,
        )
        os.close(far_end)

    def read_until(self, mark):
        seen = b""
        while mark not in seen:
            seen += os.read(self.terminal, 1 << 16)
        return time.perf_counter()

    def settle(self, quiet=0.05):
        while select.select([self.terminal], [], [], quiet)[0]:
            os.read(self.terminal, 1 << 16)

    def press(self, keys):
        """The seconds until the frame that answers has been read."""
        self.settle()
        pressed = time.perf_counter()
        os.write(self.terminal, keys.encode())
        return self.read_until(END_OF_FRAME) - pressed

    def seek(self, column):
        """Clicks on the time bar."""
        return self.press(f"\x1b[<0;{column};{ROWS - 2}M")

    def processor_seconds(self):
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def quit(self):
        """The most bytes that were resident."""
        os.write(self.terminal, b"q")
        _, self.process.returncode, usage = os.wait4(self.process.pid, 0)
        os.close(self.terminal)
        return usage.ru_maxrss << 10


def measure(bench, program):
    bench.run(program, bench.preload("traces"))
    (process,) = bench.processes("traces")
    trace = bench.folder / "traces"
    report = bench.run(["taskset", "-c", "0,1", bench.gpumemtrace, "report", trace])
    show("events", f"{process['events']:,}")

    viewer = Viewer(bench, trace)
    show("the progress bar", f"{viewer.read_until(END_OF_FRAME) - viewer.started:.2f} s")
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
