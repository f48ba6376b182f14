"""Lets programs that take timings make their imports side by side, and then use the card one at a time."""

import fcntl
import os


def wait_for_turn():
    """Locks this file, as `flock` does for a native program. Returns what unlocks it before the exit."""
    lock = os.open(__file__, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lambda: fcntl.flock(lock, fcntl.LOCK_UN)
