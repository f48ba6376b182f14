"""Names the module calls in stacks, which the library knows only by a number and the module's address."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from .objects import name_of

_MOST_KEPT = 100_000


class _Known(NamedTuple):
    # It tells the module from a later one at the same address.
    reference: weakref.ref[Any]
    merit: tuple[int, bool]
    names: tuple[str, str, str]
    calls: list[int]


class ModuleNames:
    def __init__(self) -> None:
        self._by_address: dict[int, _Known] = {}
        self._waiting: dict[int, int] = {}

    def learn(self, module: object, name: str, model: object, path_to_model: str) -> None:
        """A name is replaced by one in a larger model, or in one that the program has a name for."""
        is_anonymous = path_to_model.startswith(("self", "<"))
        merit, known = (len(name), not is_anonymous), self._alive(id(module))
        if known is not None and known.merit >= merit:
            return
        if len(self._by_address) >= _MOST_KEPT:
            self._by_address.clear()
        names = (name_of(type(model)) if is_anonymous else path_to_model, name, name_of(type(module)))
        self._by_address[id(module)] = _Known(weakref.ref(module), merit, names, [])
        self._waiting.update(dict.fromkeys(known.calls if known else (), id(module)))

    def _alive(self, address: int) -> _Known | None:
        known = self._by_address.get(address)
        return known if known is not None and known.reference() is not None else None

    def name(self, calls: dict[int, int]) -> list[Any]:
        """The calls whose modules are known. The others wait for the next look."""
        named = []
        for call, address in calls.items():
            known = self._alive(address)
            if known is not None:
                known.calls.append(call)
                named.append([call, *known.names])
            elif len(self._waiting) < _MOST_KEPT:
                self._waiting[call] = address
        return named

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def name_waiting(self) -> list[Any]:
        """What a look has not found is given up: it is gone, and another module may take its address."""
        named = self.name(dict(self._waiting))
        self._waiting.clear()
        return named
