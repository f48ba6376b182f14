"""The variables of frames, and whose code they run."""

from __future__ import annotations

import ctypes
import os
import sys
from types import FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_IS_FUNCTION = 1
# From 3.11, a frame object points to the interpreter's frame, in which the variables start at this word.
_POINTER_OFFSET = 3 * _WORD
_FIRST_VARIABLE = {11: 9, 12: 9, 13: 9, 14: 10, 15: 10}.get(sys.version_info.minor)
_STANDARD_LIBRARY = os.path.dirname(ctypes.__path__[0]) + os.sep


def is_library(file: object) -> bool:
    if type(file) is not str:
        return True
    return "-packages/" in file or file.startswith((_STANDARD_LIBRARY, "<frozen "))


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _slots(frame: FrameType, kind: Any) -> tuple[Any, int]:
    """The frame's words, and the index of its first variable. Each read finds the frame anew, as it may move."""
    if sys.version_info >= (3, 11):
        return ctypes.POINTER(kind).from_address(id(frame) + _POINTER_OFFSET), _FIRST_VARIABLE or 0
    return ctypes.cast(id(frame), ctypes.POINTER(kind)), FrameType.__basicsize__ // _WORD - 1


def _slot_names(frame: FrameType) -> list[str]:
    code = frame.f_code
    cells = [name for name in code.co_cellvars if sys.version_info < (3, 11) or name not in code.co_varnames]
    return [*code.co_varnames, *cells, *code.co_freevars]


def variables_of(frame: FrameType) -> list[tuple[str, Any]]:
    """A function's variables. Before 3.13, those that it shares with a closure come as cells."""
    if not frame.f_code.co_flags & _IS_FUNCTION:
        return []
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    # Here `f_locals` would leave a copy in the frame, and with it every tensor would outlive its variable.
    slots, first = _slots(frame, ctypes.py_object)
    found = []
    for index, name in enumerate(_slot_names(frame), first):
        try:
            found.append((name, slots[index]))
        except ValueError:  # unbound
            continue
    return found


def operand_addresses(frame: FrameType) -> list[int]:
    """Where the values of an unfinished expression may be. Some are stale, so they may only be compared."""
    if sys.version_info >= (3, 11) and _FIRST_VARIABLE is None:
        return []
    slots, first = _slots(frame, ctypes.c_size_t)
    first += len(_slot_names(frame))
    return [word & ~3 for word in slots[first : first + frame.f_code.co_stacksize]]
