"""Turns the way in which a walk came to an object into a path that reads like Python.

A path holds names, and string keys that are identifiers. It holds no other value.
"""

from __future__ import annotations

import types
from collections import deque
from typing import Any, NamedTuple

from . import kinds
from .frames import variables_of
from .objects import (
    attributes_of,
    code_of,
    full_name_of,
    inherited,
    instance_dict,
    items_of,
    name_of,
    referents_of,
)
from .walk import BUFFER, PARAMETER, Link, Root, Step, Walk

_MOST_STEPS = 24
_MOST_NAMED_KEYS = 16
_LONGEST_KEY = 40
_ITEM, _NOTHING = Step("[*]", "container"), Step("", "")
_FRAME_OF = {types.GeneratorType: "gi_frame", types.CoroutineType: "cr_frame", types.AsyncGeneratorType: "ag_frame"}
_EXCEPTION_FIELDS = ("__traceback__", "__context__", "__cause__", "args")


def link(kind: str, name: str = "", code: types.CodeType | None = None, line: int | None = None) -> Link:
    if code is None:
        return {"kind": kind, "name": name}
    return {"kind": kind, "name": name, "file": code.co_filename, "line": line or code.co_firstlineno}


class Path(NamedTuple):
    text: str
    links: tuple[Link, ...]
    # What a report calls this path and its like together, and whether further steps leave that as it is.
    group: str
    is_grouped: bool = False
    steps: tuple[str, ...] = ()
    model: str = ""

    def then(self, step: Step, new_link: Link | None) -> Path:
        links = self.links
        if new_link is not None and all(known["kind"] != new_link["kind"] for known in links):
            links += (new_link,)
        # Chains and nests of any depth fold into their first turns.
        if not step.text or self.text.endswith("..."):
            return self._replace(links=links)
        if self.steps.count(step.text) >= (4 if step.text == "[*]" else 2) or len(self.steps) >= _MOST_STEPS:
            return self._replace(text=f"{self.text}...", links=links, is_grouped=True)
        in_model = step.kind in ("submodule", PARAMETER, BUFFER)
        model = (self.model or self.text) if in_model else ""
        if self.is_grouped:
            group = self.group
        elif step.kind in (PARAMETER, BUFFER):
            group = f"{model}.{step.kind}s()[*]"
        else:
            group = self.group + ("[*]" if step.text.startswith("['") else step.text)
        closes = not in_model and step.text.endswith(("[*]", ".__traceback__"))
        return Path(self.text + step.text, links, group, self.is_grouped or closes, (*self.steps, step.text), model)


def _attribute_step(name: object) -> Step:
    return Step(f".{name}", "attribute") if type(name) is str and name.isidentifier() else Step(".__dict__[*]", "")


def _key_step(key: object, count: int) -> Step:
    """Keys that are many or numbered are indices in all but name, and fold like them."""
    if type(key) is str and count <= _MOST_NAMED_KEYS and len(key) <= _LONGEST_KEY and key.isidentifier():
        return _ITEM if any(map(str.isdigit, key)) else Step(f"['{key}']", "container")
    return _ITEM


class Paths:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._known: dict[int, Path] = {}
        self._edges: dict[int, tuple[dict[int, Step], Step | None]] = {}
        self._extended: dict[tuple[int, Step], Path] = {}

    def of(self, value: Any) -> Path:
        chain = []
        while id(value) not in self._known:
            start = self._start(value)
            if start is not None:
                self._known[id(value)] = Path(start.text, start.links, start.text)
                break
            chain.append(value)
            value = self._walk.parents[id(value)]
        path = self._known[id(value)]
        for index, child in enumerate(reversed(chain)):
            if not path.text.endswith("..."):
                path = self._extend(path, value, child)
            self._known[id(child)], value = path, child
            if index % 1024 == 1023:
                self._walk.check_time()
        return path

    def _start(self, value: Any) -> Root | None:
        parent, kind = self._walk.parents[id(value)], self._walk.kinds.of(value)
        if type(parent) is Root:
            return parent
        if kind == kinds.CLASS:
            return Root(name_of(value), (link("class", full_name_of(value)),))
        if kind == kinds.PYTHON_MODULE and type(name := instance_dict(value).get("__name__")) is str:
            return Root(name, (link("global", name),))
        return None

    def _extend(self, path: Path, holder: Any, child: Any) -> Path:
        step = self._walk.steps.get(id(child)) or self._step(holder, child)
        new_link = _link_of(path, holder, step, child)
        if new_link is not None and "file" in new_link:
            return path.then(step, new_link)
        key = (id(path), step)
        if key not in self._extended:
            self._extended[key] = path.then(step, new_link)
        return self._extended[key]

    def _step(self, holder: Any, child: Any) -> Step:
        if id(holder) not in self._edges:
            self._edges[id(holder)] = self._name_edges(holder)
        named, otherwise = self._edges[id(holder)]
        return named.get(id(child)) or otherwise or Step(f".<{name_of(type(child))}>", "")

    def _name_edges(self, holder: Any) -> tuple[dict[int, Step], Step | None]:
        """The steps from an object to what it refers to, and the step to anything else."""
        cls, owner = type(holder), self._walk.parents[id(holder)]
        if cls is list or cls is set or cls is deque:
            return {}, _ITEM
        if cls is types.CellType:
            return {}, _NOTHING
        if cls is types.TracebackType:
            return {id(holder.tb_frame): Step(".tb_frame", "traceback")}, _NOTHING
        if cls is types.FrameType:
            # Before 3.13, whoever reads `f_locals` leaves a copy of the variables in the frame.
            copies = {id(item): Step(".f_locals", "") for item in referents_of(holder) if type(item) is dict}
            return copies | _variable_steps(holder), _NOTHING
        if issubclass(cls, dict):
            return self._name_items(holder, owner), Step(".keys()[*]", "container")
        if cls is tuple and type(owner) is types.FunctionType and owner.__closure__ is holder:
            names = zip(owner.__code__.co_freevars, owner.__closure__ or ())
            return {id(cell): Step(f".{name}", "") for name, cell in names}, None
        for generator, field in _FRAME_OF.items():
            if cls is generator and (frame := getattr(holder, field)) is not None:
                steps = {key: Step(f".{field}{step.text}", "generator") for key, step in _variable_steps(frame).items()}
                return steps, Step(f".{field}", "generator")
        return self._name_fields(holder)

    def _name_items(self, holder: Any, owner: Any) -> dict[int, Step]:
        items = items_of(holder)
        if self._walk.kinds.of(owner) == kinds.CLASS or instance_dict(owner) is holder:
            return {id(item): _attribute_step(key) for key, item in items}
        steps = {id(item): _key_step(key, len(items)) for key, item in items}
        if type(holder) is not dict:
            steps[id(instance_dict(holder))] = _NOTHING
            steps.update({id(item): _attribute_step(name) for name, item in attributes_of(holder)})
        return steps

    def _name_fields(self, holder: Any) -> tuple[dict[int, Step], Step | None]:
        cls, kind = type(holder), self._walk.kinds.of(holder)
        if kind == kinds.CLASS:
            return {}, _NOTHING
        steps = {}
        if issubclass(cls, tuple) and tuple.__len__(holder) <= _MOST_NAMED_KEYS:
            items, names = list(tuple.__iter__(holder)), inherited(cls, "_fields")
            if type(names) is tuple:
                steps = {id(item): _attribute_step(name) for name, item in zip(names, items)}
            elif len({id(type(item)) for item in items}) > 1:
                steps = {id(item): Step(f"[{index}]", "container") for index, item in enumerate(items)}
        if issubclass(cls, BaseException):
            for name in _EXCEPTION_FIELDS:
                steps[id(vars(BaseException)[name].__get__(holder))] = _attribute_step(name)
        steps.update({id(item): _attribute_step(name) for name, item in attributes_of(holder)})
        steps[id(instance_dict(holder))] = _NOTHING
        if cls is types.FunctionType:
            steps[id(holder.__closure__)] = Step(".__closure__", "closure")
            steps[id(holder.__defaults__)] = Step(".__defaults__", "attribute")
            steps[id(holder.__kwdefaults__)] = Step(".__kwdefaults__", "attribute")
        if full_name_of(cls) == "functools._lru_cache_wrapper":
            caches = (item for item in referents_of(holder) if type(item) is dict and id(item) not in steps)
            steps.update({id(cache): Step(".cache", "memo") for cache in caches})
            return steps, Step(".cache[*]", "memo")
        return steps, _ITEM if kind == kinds.CONTAINER else None


def _variable_steps(frame: types.FrameType) -> dict[int, Step]:
    steps = {}
    for name, value in variables_of(frame):
        steps[id(value)] = Step(f".f_locals['{name}']" if name.isidentifier() else ".f_locals[*]", "variable")
    return steps


def _link_of(path: Path, holder: Any, step: Step, child: Any) -> Link | None:
    if step.kind == "container" and path.text.endswith("_hooks") and (code := code_of(child)) is not None:
        return link("hook", code.co_name, code)
    if step.kind == "closure":
        return link("closure", holder.__code__.co_name, holder.__code__)
    if step.kind == "memo" and (code := code_of(instance_dict(holder).get("__wrapped__"))) is not None:
        return link("memo", code.co_name, code)
    if step.kind == "traceback":
        return link("traceback", child.f_code.co_name, child.f_code, holder.tb_lineno)
    if step.kind == "generator":
        code = getattr(holder, _FRAME_OF[type(holder)].replace("frame", "code"))
        return link("generator", code.co_name, code)
    return link(step.kind) if step.kind in ("container", "attribute", "graph") else None
