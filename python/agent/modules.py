"""Names the module calls in stacks, which the library knows only by a number and the module's address."""

from __future__ import annotations

import weakref
from typing import Any

from .objects import name_of

_MOST_KEPT = 100_000


class ModuleNames:
    def __init__(self) -> None:
        # The weak reference tells a module from a later one at the same address.
        self._by_address: dict[int, tuple[weakref.ref[Any], str, str, str]] = {}
        self._waiting: dict[int, int] = {}

    def learn(self, module: object, root: str, name: str) -> None:
        if len(self._by_address) >= _MOST_KEPT:
            self._by_address.clear()
        self._by_address[id(module)] = (weakref.ref(module), root, name, name_of(type(module)))

    def name(self, calls: dict[int, int]) -> list[Any]:
        """The calls whose modules are known. The others wait for the next look."""
        named = []
        for call, address in calls.items():
            known = self._by_address.get(address)
            if known is not None and known[0]() is not None:
                named.append([call, *known[1:]])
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
