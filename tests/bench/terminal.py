"""The viewer, seen from the other end of a terminal."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

COLUMNS, ROWS = 200, 50
END_OF_FRAME = b"\x1b[?25l"


class Viewer:
    def __init__(self, bench, trace, *flags):
        self.terminal, far_end = pty.openpty()
        fcntl.ioctl(far_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            ["taskset", "-c", "0,1", bench.gpumemtrace, "view", *flags, trace],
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

    def drain(self, seconds):
        """Reads what it draws for this long."""
        end = time.perf_counter() + seconds
        while (left := end - time.perf_counter()) > 0:
            if select.select([self.terminal], [], [], left)[0]:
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
        # It cannot leave while a frame waits to be read.
        with contextlib.suppress(OSError):
            while os.read(self.terminal, 1 << 16):
                pass
        _, self.process.returncode, usage = os.wait4(self.process.pid, 0)
        os.close(self.terminal)
        return usage.ru_maxrss << 10
