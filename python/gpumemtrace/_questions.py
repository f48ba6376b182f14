"""The diagnosis of a trace, and what holds memory now."""

from __future__ import annotations

import os

from . import _library, _program
from ._errors import Error
from ._results import Anatomy, Memory, Report


def report(*paths: str | os.PathLike[str]) -> Report:
    """The diagnosis of traces, folders of them or PyTorch snapshots. With no path, that of this process so far."""
    if paths:
        return Report.of(_program.ask("report", *map(os.path.expanduser, paths)))
    trace = _library.trace_path()
    if trace is None:
        raise Error("There is nothing to report yet: this process has not used CUDA.")
    _library.look()
    return Report.of(_program.ask("report", trace))


def memory() -> Memory:
    """What holds this process's GPU memory now, and what keeps it."""
    trace = _library.trace_path()
    if trace is None:
        return Memory(0, (), Anatomy({}, {}, {}, (), ()), "No GPU memory is in use: this process has not used CUDA.")
    _library.look()
    return Memory.of(_program.ask("memory", trace))
