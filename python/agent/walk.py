"""A breadth-first walk over the heap, which remembers how it first came to each object."""

from __future__ import annotations

import gc
import itertools
import time
from collections import deque
from typing import Any, NamedTuple

from . import kinds
from .arrays import Arrays
from .objects import attributes_of, instance_dict, items_of, referents_of

# Of several roles on one storage, the first in this order counts.
ROLES = PARAMETER, BUFFER, GRADIENT, OPTIMIZER_STATE, ATTENTION_CACHE, SAVED = (
    "parameter",
    "buffer",
    "gradient",
    "optimizer_state",
    "attention_cache",
    "saved_for_backward",
)
# Where FSDP keeps weights and gradients: on its flat parameters, and on its record of each sharded one.
_SHARDS = {
    "_local_shard": PARAMETER,
    "_full_param_padded": PARAMETER,
    "_full_prec_full_param_padded": PARAMETER,
    "_mp_shard": PARAMETER,
    "_saved_grad_shard": GRADIENT,
    "_sharded_param_data": PARAMETER,
    "_sharded_post_forward_param_data": PARAMETER,
    "all_gather_outputs": PARAMETER,
    "unsharded_accumulated_grad": GRADIENT,
}
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_TENSORS = (kinds.TENSOR, kinds.WRAPPER_TENSOR)
_LONGEST_NAME = 200
_SIZED: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
# A longer container waits until the rest is done, so that a data set does not use up the time.
_SHORT, _LONG = 100, 20_000
# Merely listing the items of a longer one would take more time than a look has.
_TOO_LONG = 1_000_000
_WORK_BETWEEN_CHECKS = 256

Link = dict[str, Any]


class Root(NamedTuple):
    """Where a path starts."""

    text: str
    links: tuple[Link, ...]


class Step(NamedTuple):
    """An edge that the garbage collector does not show, or shows in several pieces."""

    text: str
    kind: str


_TO_GRADIENT, _TO_BASE, _TO_GRAPH = Step(".grad", ""), Step("", "base"), Step(".grad_fn", "graph")
_IN_GRAPH, _TO_STATE = Step("", ""), Step(".state[*]", "container")


class OutOfTimeError(Exception):
    pass


def _member_step(name: object, kind: str) -> Step:
    if type(name) is str and name.isidentifier():
        return Step(f".{name}", kind)
    return Step("[*]", kind)


def _length(container: object) -> int:
    return next((int(cls.__len__(container)) for cls in _SIZED if issubclass(type(container), cls)), 0)


class Walk:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.kinds, self.arrays = kinds.Kinds(), Arrays()
        # These go by address, which is sound because `reached` keeps every object until the walk is dropped.
        self.parents: dict[int, Any] = {}
        self.steps: dict[int, Step] = {}
        self.roles: dict[int, str] = {}
        self.module_names: dict[int, tuple[Any, str, Any]] = {}
        self.reached: list[Any] = []
        # What waits to be entered: now; after that; once graphs are read; only in a walk of the whole heap.
        self.queue: deque[Any] = deque()
        self.members: deque[Any] = deque()
        self.graph_holders: list[Any] = []
        self.distant: deque[Any] = deque()
        self.enters_libraries = self.skipped_container = False
        self.leads_to_arrays: set[int] = set()
        self._optimized: list[tuple[Any, Any]] = []

    def claim(self, value: Any, parent: Any, step: Step | None = None, queue: deque[Any] | None = None) -> None:
        if id(value) in self.parents or not gc.is_tracked(value):
            return
        self.parents[id(value)] = parent
        self.reached.append(value)
        (self.queue if queue is None else queue).append(value)
        if step is not None:
            self.steps[id(value)] = step

    def start_at(self, value: Any, root: Root) -> None:
        self.claim(value, root)
        if self.kinds.of(value) == kinds.MODULE:
            self._claim_model(value)

    def spread(self, most: int | None = None) -> None:
        """Enters what waits, and what that leads to. With `most`, only the nearest few, though it reads models whole."""
        # A heap has millions of edges, so this loop calls as little as it can.
        queue, parents, known_kinds = self.queue, self.parents, self.kinds.by_class
        keep, enqueue, referents, is_tracked = self.reached.append, queue.append, gc.get_referents, gc.is_tracked
        work, next_check = 0, _WORK_BETWEEN_CHECKS
        while queue or (most is None and self._release_members()):
            holder = queue.popleft()
            cls = type(holder)
            kind = known_kinds.get(id(cls)) or self.kinds.of(holder)
            outside = None
            if kind == kinds.CONTAINER:
                length = len(holder) if cls is dict or cls is tuple or cls is list else _length(holder)
                if length > _SHORT and not self._enters_long(holder, length, None if most is None else most - work):
                    continue
                work += length >> 2
            elif kind == kinds.FUNCTION:
                outside = holder.__globals__
            elif kind == kinds.FRAME:
                outside = holder.f_globals
            elif kind > kinds.PYTHON_MODULE:
                self._enter_framework_object(holder, kind)
            elif kind != kinds.PLAIN and not self.enters_libraries:
                self.distant.append(holder)
                continue
            for child in filter(is_tracked, referents(holder)):
                if id(child) not in parents and child is not outside:
                    parents[id(child)] = holder
                    keep(child)
                    enqueue(child)
            work += 1
            if work >= next_check:
                next_check = work + _WORK_BETWEEN_CHECKS
                self.check_time()
                if most is not None and work >= most:
                    queue.clear()

    def _release_members(self) -> bool:
        self.queue.extend(self.members)
        self.members.clear()
        return bool(self.queue)

    def _enters_long(self, container: object, length: int, work_left: int | None) -> bool:
        if work_left is not None:
            return length <= work_left
        if length <= _LONG:
            return True
        has_arrays = id(container) in self.leads_to_arrays or self._starts_with_arrays(container)
        if not has_arrays and not self.enters_libraries:
            self.distant.append(container)
        elif length <= _TOO_LONG:
            return True
        else:
            self.skipped_container = True
        return False

    def spread_through_graphs(self, holders: list[Any]) -> None:
        """A graph comes after what is held directly, and may itself lead to objects that hold graphs."""
        while holders:
            for tensor in holders:
                self.claim(self.arrays.node_of(tensor), tensor, _TO_GRAPH)
            self.spread()
            holders = self.take_graph_holders()

    def spread_everywhere(self) -> None:
        self.spread()
        self.spread_through_graphs(self.take_graph_holders())

    def take_graph_holders(self) -> list[Any]:
        holders, self.graph_holders = self.graph_holders, []
        return holders

    def check_time(self) -> None:
        if time.thread_time() > self.deadline:
            raise OutOfTimeError

    def _starts_with_arrays(self, container: Any) -> bool:
        cls = next(cls for cls in _SIZED if issubclass(type(container), cls))
        items = cls.values(container) if cls is dict else cls.__iter__(container)
        first = list(itertools.islice(items, 4))
        return any(self.kinds.of(item) in kinds.ARRAYS for item in first + gc.get_referents(*first))

    def _enter_framework_object(self, holder: Any, kind: int) -> None:
        if kind in _TENSORS:
            self.claim(self.arrays.gradient_of(holder), holder, _TO_GRADIENT)
            self.claim(self.arrays.base_of(holder), holder, _TO_BASE)
            self.graph_holders.append(holder)
        elif kind == kinds.NODE:
            for saved in self.arrays.saved_by(holder):
                self.claim(saved, holder, _IN_GRAPH)
                self._mark(saved, SAVED, depth=1)
            for earlier in self.arrays.earlier_than(holder):
                self.claim(earlier, holder, _IN_GRAPH)
        elif kind == kinds.MODULE:
            self._claim_model(holder)
        elif kind == kinds.OPTIMIZER:
            self._claim_optimizer(holder)
        elif kind == kinds.ATTENTION_CACHE:
            self._mark(holder, ATTENTION_CACHE, depth=6)
        elif kind == kinds.SHARDED_PARAMETER:
            self._claim_shards(holder)

    def _mark(self, value: Any, role: str, depth: int) -> None:
        """Gives a role to the tensors in `value`, and to those that they wrap."""
        kind = self.kinds.of(value)
        if kind in _TENSORS:
            self.roles[id(value)] = min(role, self.roles.get(id(value), role), key=ROLES.index)
        if kind == kinds.WRAPPER_TENSOR and depth > 0:
            inside = [item for _, item in attributes_of(value) if self.kinds.of(item) in _TENSORS]
        elif kind in (kinds.PLAIN, kinds.CONTAINER, kinds.ATTENTION_CACHE) and depth > 1 and _length(value) < _LONG:
            inside = list(referents_of(value))
        else:
            return
        self.check_time()
        for item in inside:
            self.claim(item, value, queue=self.members)
            self._mark(item, role, depth - 1)

    def _claim_weight(self, weight: Any, owner: Any, step: Step, role: str) -> None:
        if self.kinds.of(weight) not in _TENSORS:
            return
        self.claim(weight, owner, step, self.members)
        self._mark(weight, role, depth=3)
        gradient = self.arrays.gradient_of(weight)
        self.claim(gradient, weight, _TO_GRADIENT, self.members)
        self._mark(gradient, GRADIENT, depth=3)
        if any(type(fields) is dict and "_local_shard" in fields for fields in gc.get_referents(weight)):
            self._claim_shards(weight)

    def _claim_shards(self, holder: Any) -> None:
        for name, shard in items_of(instance_dict(holder)):
            if type(name) is str and name in _SHARDS:
                self.claim(shard, holder, Step(f".{name}", ""), self.members)
                self._mark(shard, _SHARDS[name], depth=2)

    def _claim_model(self, model: Any) -> None:
        """Takes a whole tree of modules at once, so that each part is named by its place in it."""
        if id(model) in self.module_names:
            return
        tree, inside = [(model, "")], {id(model)}
        for module, name in tree:
            self.check_time()
            fields = instance_dict(module)
            for key, child in items_of(fields.get("_modules")):
                if self.kinds.of(child) == kinds.MODULE and id(child) not in inside and type(key) is str:
                    inside.add(id(child))
                    is_wrapped = key in _WRAPPERS
                    tree.append((child, name if is_wrapped else f"{name}.{key}".lstrip(".")[:_LONGEST_NAME]))
                    self.claim(child, module, _member_step(key, "submodule"), self.members)
            for field, role in (("_parameters", PARAMETER), ("_buffers", BUFFER)):
                for key, weight in items_of(fields.get(field)):
                    self._claim_weight(weight, module, _member_step(key, role), role)
            self._claim_weight(fields.get("_flat_param"), module, Step("._flat_param", PARAMETER), PARAMETER)
        for module, name in tree:
            known = self.module_names.get(id(module))
            if known is None or id(known[0]) in inside:
                self.module_names[id(module)] = (model, name, module)

    def _claim_optimizer(self, optimizer: Any) -> None:
        fields = instance_dict(optimizer)
        for _, state in items_of(fields.get("state")):
            self.claim(state, optimizer, _TO_STATE, self.members)
            self._mark(state, OPTIMIZER_STATE, depth=4)
        for group in referents_of(fields.get("param_groups")):
            weights = dict.get(group, "params") if issubclass(type(group), dict) else None
            self._optimized += [(optimizer, weight) for weight in referents_of(weights)]

    def claim_optimized_weights(self) -> None:
        """Comes last, as a weight is better named after its module."""
        for optimizer, weight in self._optimized:
            self._claim_weight(weight, optimizer, Step(".param_groups[*]['params'][*]", "container"), PARAMETER)
        self._optimized.clear()
