"""One look at what keeps the program's tensors, and the record of it. docs/keepers.md describes both."""

from __future__ import annotations

import gc
import sys
import time
from types import FrameType
from typing import Any, Callable, NamedTuple

from . import kinds
from .arrays import Memory
from .modules import ModuleNames
from .orphans import claim_orphans
from .paths import Paths, link
from .roots import Roots, namespaces
from .walk import ROLES, OutOfTimeError, Root, Walk

# How far a look goes: to the models and optimizers at hand; to all that the program's variables lead to; everywhere.
GLANCE, NEAR, WHOLE = "glance", "near", "whole"

# Processor time. With the rest, which is freeing what it built, a look stays under two seconds.
_SECONDS_TO_WALK, _SECONDS_TO_DESCRIBE = 1.2, 0.4
_GLANCE_OBJECTS = 1500
# Listing a larger heap would itself take too long. The interpreter has about three blocks for each object.
_MOST_HEAP_BLOCKS = 10_000_000
# The collector does not list frozen objects, so only a walk finds those. Python 3.12 freezes a few hundred itself.
_FROZEN_AT_START = 2000
# Libraries' workspaces, and the operands of the moment.
_STRAY_BLOCKS = 12
_MOST_STORAGES = 50_000
# The time is checked after so many, never before, so that the nearest tensors are recorded however late it is.
_OBJECTS_BETWEEN_CHECKS, _STORAGES_BETWEEN_CHECKS = 2000, 64

# The library's `find_holders`.
FindHolders = Callable[[Any, list[Any], list[Any], list[Any]], int]


class InUse(NamedTuple):
    blocks: int
    bytes: int


class Look:
    def __init__(self, caller: FrameType | None, failure: BaseException | None, find_holders: FindHolders) -> None:
        self._find_holders = find_holders
        self._walk = Walk(time.thread_time() + _SECONDS_TO_WALK)
        self._roots = Roots(self._walk, caller, failure)
        self._reach, self._gave_up = GLANCE, False
        self.went_far = False

    def search(self, reach: str, in_use: InUse | None) -> None:
        """With `in_use`, it goes over the whole heap only if what is near leaves much of that unexplained."""
        try:
            if reach == GLANCE:
                return self._glance()
            self._search_near()
            if reach == WHOLE and not (in_use and self._explains(in_use)):
                self.went_far = True
                self._search_whole_heap()
        except OutOfTimeError:
            self._gave_up = True

    def _glance(self) -> None:
        self._roots.start_in_program(all_modules=False)
        self._walk.spread(_GLANCE_OBJECTS)
        for frame in self._roots.frames:
            self._roots.start_in_frame(frame)
        self._walk.spread(_GLANCE_OBJECTS)
        self._walk.claim_optimized_weights()

    def _search_near(self) -> None:
        walk, self._reach = self._walk, NEAR
        self._roots.start_in_program(all_modules=True)
        walk.spread()
        programs_own = walk.take_graph_holders()
        # What an inner frame has is often only lent by an outer one.
        for frame in self._roots.frames:
            self._roots.start_in_frame(frame)
            walk.spread()
        walk.claim_optimized_weights()
        walk.spread()
        others = walk.take_graph_holders()
        walk.spread_through_graphs(programs_own)
        walk.spread_through_graphs([tensor for tensor in others if type(walk.parents[id(tensor)]) is Root])
        walk.spread_through_graphs(others)

    def _explains(self, in_use: InUse) -> bool:
        sizes = [tensors[0][1].size for tensors in self._by_storage().values()]
        has_blocks = len(sizes) >= in_use.blocks - max(_STRAY_BLOCKS, in_use.blocks // 10)
        return has_blocks and (self._walk.arrays.took_host_tensors or sum(sizes) >= in_use.bytes * 3 // 4)

    def _search_whole_heap(self) -> None:
        """The libraries are nine tenths of a heap. Of them, only what leads to a tensor that was missed is entered."""
        walk = self._walk
        heap = gc.get_objects() if sys.getallocatedblocks() < _MOST_HEAP_BLOCKS else None
        is_listed, missed = heap is not None, self._missed_among(heap or [])
        holders: list[Any] = []
        if missed:
            is_listed = bool(self._find_holders(heap, missed, namespaces(), holders))
            self._roots.start_in_libraries(holders)
            walk.spread_everywhere()
        del heap, missed
        if not is_listed or gc.get_freeze_count() > _FROZEN_AT_START:
            self._roots.start_everywhere()
            walk.spread_everywhere()
        holders[:] = [value for value in holders if id(value) not in walk.parents]
        claim_orphans(walk, holders, self._roots.frames)
        self._gave_up = walk.skipped_container or not is_listed
        self._reach = WHOLE

    def _missed_among(self, heap: list[Any]) -> list[Any]:
        walk = self._walk
        missed = (value for value in walk.kinds.arrays_among(heap) if id(value) not in walk.parents)
        return [value for value in missed if walk.arrays.memory_of(value, walk.kinds.of(value))]

    def record(self, names: ModuleNames) -> dict[str, Any]:
        walk = self._walk
        walk.deadline = time.thread_time() + _SECONDS_TO_DESCRIBE
        paths = Paths(walk)
        record: dict[str, Any] = {"keepers": [], "layouts": [], "storages": []}
        try:
            self._name_modules(paths, names)
            self._describe_storages(paths, record)
        except OutOfTimeError:
            self._gave_up = True
        return {
            "reach": NEAR if self._gave_up and self._reach == WHOLE else self._reach,
            "gave_up": self._gave_up,
            "missed_graphs": walk.arrays.missed_saved_tensors,
            "missed_arrays": walk.arrays.missed_arrays,
            "objects": len(walk.reached),
            **record,
        }

    def _name_modules(self, paths: Paths, names: ModuleNames) -> None:
        for model, name, module in self._walk.module_names.values():
            names.learn(module, name, model, paths.of(model).text)

    def _describe_storages(self, paths: Paths, record: dict[str, Any]) -> None:
        keepers: dict[tuple[str, str], int] = {}
        layouts: dict[tuple[str, tuple[int, ...], int], int] = {}
        for count, (address, tensors) in enumerate(self._by_storage().items(), 1):
            path = paths.of(tensors[0][0])
            links = path.links + ((link("view"),) if self._is_small_view(tensors, path.links) else ())
            keeper = keepers.setdefault((path.text, repr(links)), len(keepers))
            if keeper == len(record["keepers"]):
                record["keepers"].append({"path": path.text, "group": path.group, "how": links})
            largest = max(
                (memory for _, memory in tensors), key=lambda memory: memory.used * (memory.used <= memory.size)
            )
            layout = layouts.setdefault((largest.dtype, largest.shape, largest.size), len(layouts))
            if layout == len(record["layouts"]):
                record["layouts"].append([largest.dtype, largest.shape, largest.size])
            roles = [self._walk.roles[id(tensor)] for tensor, _ in tensors if id(tensor) in self._walk.roles]
            record["storages"].append([address, keeper, layout, min(roles, key=ROLES.index, default=None)])
            if not count % _STORAGES_BETWEEN_CHECKS:
                self._walk.check_time()

    def _by_storage(self) -> dict[int, list[tuple[Any, Memory]]]:
        """Each storage's tensors, the nearest first."""
        walk = self._walk
        storages: dict[int, list[tuple[Any, Memory]]] = {}
        # Half of the time is left for the paths of those that were read.
        deadline = time.thread_time() + _SECONDS_TO_DESCRIBE / 2
        for start in range(0, len(walk.reached), _OBJECTS_BETWEEN_CHECKS):
            if start and time.thread_time() > deadline:
                self._gave_up = True
                break
            for tensor in walk.kinds.arrays_among(walk.reached[start : start + _OBJECTS_BETWEEN_CHECKS]):
                if len(storages) >= _MOST_STORAGES:
                    self._gave_up = True
                    return storages
                memory = walk.arrays.memory_of(tensor, walk.kinds.of(tensor))
                if memory is not None and memory.address:
                    storages.setdefault(memory.address, []).append((tensor, memory))
        return storages

    def _is_small_view(self, tensors: list[tuple[Any, Memory]], links: tuple[Any, ...]) -> bool:
        """Whether all that the program holds of a storage is at most half of it."""
        if any(known["kind"] == "graph" for known in links) or id(tensors[0][0]) in self._walk.roles:
            return False
        # A view's base is no use of the program's.
        held = [it for it in tensors if self._walk.kinds.of(self._walk.parents[id(it[0])]) not in kinds.ARRAYS]
        used, size = sum(memory.used for _, memory in held), tensors[0][1].size
        return bool(held) and used <= size // 2 and size > 512
