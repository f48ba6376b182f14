"""The preloaded library's functions, where there is one."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

from ._errors import NotRecordedError


def _find() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(None)
        library.gpumemtrace_phase_begin.restype = ctypes.c_uint64
        library.gpumemtrace_phase_end.argtypes = [ctypes.c_uint64]
    except (AttributeError, OSError, TypeError):
        return None
    return library


_library = _find()
# The library of release 0.1 has only phases and marks.
_can_answer = hasattr(_library, "gpumemtrace_trace_path")
if _library is not None and _can_answer:
    _library.gpumemtrace_trace_path.restype = ctypes.c_char_p
    _library.gpumemtrace_trace_time.restype = ctypes.c_uint64


def _encode(name: str) -> bytes:
    return str(name).encode(errors="backslashreplace")


def is_recorded() -> bool:
    """Whether this process has the library, so that `report()`, `memory()` and `measure()` work."""
    return _can_answer


def trace_path() -> str | None:
    """`None` until the process has used CUDA."""
    if _library is None or not _can_answer:
        raise NotRecordedError
    path = _library.gpumemtrace_trace_path()
    if path == b"":
        raise NotRecordedError("This process has no trace: recording is off, or its folder could not be written to.")
    return None if path is None else os.fsdecode(path)


def trace_time() -> int:
    return int(_library.gpumemtrace_trace_time()) if _library is not None and _can_answer else 0


def begin_phase(name: str) -> int:
    return 0 if _library is None else int(_library.gpumemtrace_phase_begin(_encode(name)))


def end_phase(number: int) -> None:
    if _library is not None:
        _library.gpumemtrace_phase_end(number)


def alias_file(file: str, alias: str) -> None:
    if _library is not None and _can_answer:
        _library.gpumemtrace_alias_file(_encode(file), _encode(alias))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Names a stretch of the program, as a `with` block or a decorator."""
    number = begin_phase(name)
    try:
        yield
    finally:
        end_phase(number)


def look() -> bool:
    """Records what keeps each tensor now, for `gpumemtrace snapshot` and the report. Returns whether it could."""
    # The look runs Python code, so the interpreter's lock must stay held.
    return _can_answer and bool(ctypes.PyDLL(None).gpumemtrace_look())


def mark(name: str) -> None:
    """Names this moment."""
    if _library is not None:
        _library.gpumemtrace_mark(_encode(name))
