"""Finds out what keeps the tensors that no variable leads to, by counting references as the cycle collector does."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

from . import kinds
from .frames import operand_addresses
from .objects import module_name_of, name_of, referents_of
from .paths import link
from .walk import Root, Walk


def claim_orphans(walk: Walk, involved: list[Any], frames: list[FrameType]) -> None:
    """`involved` has the tensors and all that leads to them, and must be our only reference to those."""
    involved.append([])  # shows how many references are ours
    counts = list(map(sys.getrefcount, involved))
    references = {id(value): count - counts[-1] for value, count in zip(involved, counts)}
    holders: dict[int, list[Any]] = defaultdict(list)
    involved.pop()
    for index, holder in enumerate(involved):
        for child in referents_of(holder):
            if id(child) in references:
                holders[id(child)].append(holder)
        if not index % 1024:
            walk.check_time()

    operands = {address: frame for frame in frames for address in operand_addresses(frame)}
    held_outside = [value for value in involved if references[id(value)] > len(holders[id(value)])]
    unnamed = [value for value in held_outside if id(value) in operands]
    for value in unnamed:
        frame = operands[id(value)]
        origin = link("expression", _function_of(frame), frame.f_code, frame.f_lineno)
        walk.start_at(value, Root(f"<{name_of(type(value))}>", (origin,)))
    walk.spread_everywhere()

    # A tensor counts its node as a reference only while nothing else shares the tensor.
    native = [value for value in held_outside if not _is_kept_by_own_output(walk, value)]
    for value in native:
        if walk.kinds.of(value) not in kinds.ARRAYS:
            _start_at_class(walk, value, "native")
    for value in sorted(_in_cycles(involved, holders), key=lambda value: _vagueness(walk, value)):
        _start_at_class(walk, value, "cycle")
    for value in held_outside:
        if _is_kept_by_own_output(walk, value):
            _start_at_class(walk, value, "cycle")
    # These come last, as native code refers to the base of each view, and to all that a graph has saved.
    for value in native:
        _start_at_class(walk, value, "native")


def _function_of(frame: FrameType) -> str:
    is_comprehension = frame.f_code.co_name.endswith("comp>") and frame.f_back is not None
    return (frame.f_back if is_comprehension and frame.f_back else frame).f_code.co_name


def _start_at_class(walk: Walk, value: Any, kind: str) -> None:
    if id(value) not in walk.parents:
        name = name_of(type(value))
        walk.start_at(value, Root(f"<{name}>", (link(kind, name),)))
        walk.spread_everywhere()


def _is_kept_by_own_output(walk: Walk, node: Any) -> bool:
    if walk.kinds.of(node) != kinds.NODE:
        return False
    near = list(referents_of(node))
    near += [item for fields in near if type(fields) is dict for item in referents_of(fields)]
    return any(walk.kinds.of(item) == kinds.TENSOR and walk.arrays.node_of(item) is node for item in near)


def _in_cycles(involved: list[Any], holders: dict[int, list[Any]]) -> list[Any]:
    """What is left once everything that merely hangs from a cycle has been peeled off."""
    held = Counter(id(holder) for value in involved for holder in holders[id(value)])
    peeled = [value for value in involved if not held[id(value)]]
    for value in peeled:
        for holder in holders[id(value)]:
            held[id(holder)] -= 1
            if not held[id(holder)]:
                peeled.append(holder)
    return [value for value in involved if held[id(value)]]


def _vagueness(walk: Walk, value: Any) -> int:
    """A cycle is best named after an instance of a class, or an exception."""
    if walk.kinds.of(value) in kinds.ARRAYS:
        return 1
    is_built_in = module_name_of(type(value)) in ("builtins", "functools", "collections")
    return 2 if is_built_in and not issubclass(type(value), BaseException) else 0
