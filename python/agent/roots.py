"""Where a walk starts: the variables of running frames, and the globals of the program's own modules."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

from . import kinds
from .arrays import loaded
from .frames import is_library, stack_of, variables_of
from .objects import instance_dict, items_of, name_of, namespace_of, referents_of
from .paths import link
from .walk import Link, Root, Walk


class Roots:
    def __init__(self, walk: Walk, caller: types.FrameType | None, failure: BaseException | None) -> None:
        """The frames that `failure` has unwound count as running: they show the moment of the failure."""
        self._walk, self._failure = walk, failure
        self.frames = stack_of(caller)
        running = set(map(id, self.frames))
        self.frames += [frame for frame in _unwound_by(failure) if id(frame) not in running]
        self._threads: dict[int, tuple[Link, ...]] = {}
        own = sys._getframe()
        for number, top in sys._current_frames().items():
            stack = stack_of(top)
            if not any(frame is own for frame in stack):
                self.frames += stack
                self._threads.update(dict.fromkeys(map(id, stack), _thread_links(number)))
        del own, top, stack  # a frame that refers to itself would wait for the cycle collector
        # Entering any of these would lead to every library at once.
        for barrier in (*self.frames, *(frame.f_builtins for frame in self.frames), sys.modules):
            walk.parents[id(barrier)] = Root("", ())

    def start_in_program(self, all_modules: bool) -> None:
        """The names that the user chose come first, the outermost before the others."""
        own = [frame for frame in self.frames if not is_library(frame.f_code.co_filename)]
        self._start_at_globals(instance_dict(sys.modules.get("__main__")))
        for frame in own:
            self.start_in_frame(frame, with_arguments=False)
        for frame in own:
            self._start_at_globals(frame.f_globals)
        handled = sys.exc_info()[1]
        if handled is not None and handled is self._failure:
            handled = vars(BaseException)["__context__"].__get__(handled)
        self._walk.start_at(handled, Root("sys.exception()", (link("handled"),)))
        if self._failure is None:
            self._walk.start_at(vars(sys).get("last_value"), Root("sys.last_value", (link("uncaught"),)))
        for namespace in namespaces() if all_modules else ():
            if not is_library(namespace.get("__file__")):
                self._start_at_globals(namespace)

    def start_in_libraries(self, holders: list[Any]) -> None:
        """Starts at those of `holders` that are a module's variables or a class's attributes."""
        walk = self._walk
        wanted = walk.leads_to_arrays = set(map(id, holders))
        scopes = [(space.get("__name__"), "global", items_of(space)) for space in namespaces() if id(space) in wanted]
        classes = [cls for cls in holders if walk.kinds.of(cls) == kinds.CLASS]
        scopes += [(name_of(cls), "class", list(namespace_of(cls).items())) for cls in classes]
        for scope, kind, variables in scopes:
            for name, value in variables:
                if id(value) in wanted and type(scope) is str and type(name) is str and name.isidentifier():
                    walk.start_at(value, Root(f"{scope}.{name}", (link(kind, scope),)))
        walk.queue.extend(value for value in walk.distant if id(value) in wanted)

    def start_everywhere(self) -> None:
        self._walk.enters_libraries = True
        for name, module in items_of(sys.modules):
            if type(name) is str:
                self._walk.claim(module, Root(name, (link("global", name),)))
        self._walk.queue.extend(self._walk.distant)

    def _start_at_globals(self, namespace: dict[Any, Any]) -> None:
        if id(namespace) in self._walk.parents:
            return
        self._walk.parents[id(namespace)] = Root("", ())
        self._walk.reached.append(namespace)
        module = dict.get(namespace, "__name__")
        module = module if type(module) is str else "__main__"
        prefix, links = "" if module == "__main__" else f"{module}.", (link("global", module),)
        names = [(name, value) for name, value in items_of(namespace) if type(name) is str and name.isidentifier()]
        # IPython has aliases such as `_` and `_12` for `Out[12]`. The names that users know come before those.
        for name, value in names:
            if not name.startswith("_"):
                self._walk.start_at(value, Root(prefix + name, links))
        for number, value in items_of(dict.get(namespace, "_oh")):
            if type(number) is int:
                self._walk.start_at(value, Root(f"Out[{number}]", (link("output", f"_{number}"),)))
        for name, value in names:
            if name.startswith("_") and not name.startswith("__"):
                self._walk.start_at(value, Root(prefix + name, links))

    def start_in_frame(self, frame: types.FrameType, with_arguments: bool = True) -> None:
        code = frame.f_code
        links = (link("local", code.co_name, code), *self._threads.get(id(frame), ()))
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in variables_of(frame):
            if with_arguments or name not in arguments:
                is_shared = type(value) is types.CellType and name in code.co_cellvars + code.co_freevars
                for item in referents_of(value) if is_shared else (value,):
                    self._walk.start_at(item, Root(name if name.isidentifier() else "<iterator>", links))


def namespaces() -> list[dict[Any, Any]]:
    modules = (module for _, module in items_of(sys.modules) if issubclass(type(module), types.ModuleType))
    return [vars(module) if type(module) is types.ModuleType else instance_dict(module) for module in modules]


def _unwound_by(failure: BaseException | None) -> Iterator[types.FrameType]:
    entry = None if failure is None else vars(BaseException)["__traceback__"].__get__(failure)
    while entry is not None:
        yield entry.tb_frame
        entry = entry.tb_next


def _thread_links(number: int) -> tuple[Link, ...]:
    thread = (loaded("threading", "_active") or {}).get(number)
    name = instance_dict(thread).get("_name")
    if thread is loaded("threading", "_main_thread"):
        return ()
    return (link("thread", name if type(name) is str else ""),)
