"""Names for the stretches and moments of a program that gpumemtrace records.

Without the preloaded library, these functions do nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

__all__ = ["look", "mark", "phase"]


def _find_library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(None)
        library.gpumemtrace_phase_begin.restype = ctypes.c_uint64
        library.gpumemtrace_phase_end.argtypes = [ctypes.c_uint64]
    except (AttributeError, OSError, TypeError):
        return None
    return library


_library = _find_library()


def _encode(name: str) -> bytes:
    return str(name).encode(errors="backslashreplace")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Names a stretch of the program, as a `with` block or a decorator."""
    if _library is None:
        yield
        return
    key = _library.gpumemtrace_phase_begin(_encode(name))
    try:
        yield
    finally:
        _library.gpumemtrace_phase_end(key)


def look() -> bool:
    """Records what keeps each tensor now, for `gpumemtrace snapshot` and the report. Returns whether it could."""
    # The look runs Python code, so the interpreter's lock must stay held.
    return _library is not None and bool(ctypes.PyDLL(None).gpumemtrace_look())


def mark(name: str) -> None:
    """Names this moment."""
    if _library is not None:
        _library.gpumemtrace_mark(_encode(name))
