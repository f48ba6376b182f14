"""Reads objects without running any of their code: no property, `__getattr__`, `__hash__` or `__class__`."""

from __future__ import annotations

import ctypes
import gc
import types
from collections.abc import Iterator, Mapping
from typing import Any, Callable

_of_type = vars(type)
bases_of: Callable[[type], tuple[type, ...]] = _of_type["__mro__"].__get__
namespace_of: Callable[[type], Mapping[str, Any]] = _of_type["__dict__"].__get__
name_of: Callable[[type], str] = _of_type["__name__"].__get__
_dict_offset: Callable[[type], int] = _of_type["__dictoffset__"].__get__
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def module_name_of(cls: type) -> str:
    try:
        name = _of_type["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def full_name_of(cls: type) -> str:
    return f"{module_name_of(cls)}.{name_of(cls)}"


def base_named(cls: type, *full_names: str) -> Any:
    return next((base for base in bases_of(cls) if full_name_of(base) in full_names), None)


def inherited(cls: type, name: str) -> Any:
    return next((namespace_of(base)[name] for base in bases_of(cls) if name in namespace_of(base)), None)


def instance_dict(value: object) -> dict[Any, Any]:
    if not _dict_offset(type(value)):
        return {}
    found = _generic_dict(id(value), None)
    return found if type(found) is dict else dict(items_of(found))


def items_of(value: Any) -> list[tuple[Any, Any]]:
    """A copy, made in one step, so that another thread cannot change it midway. Empty if it is no dictionary."""
    return list(dict.items(value)) if issubclass(type(value), dict) else []


def attributes_of(value: object) -> Iterator[tuple[str, Any]]:
    """Instance attributes, slots, and the fields of built-in types."""
    yield from ((name, item) for name, item in items_of(instance_dict(value)) if type(name) is str)
    for base in bases_of(type(value)):
        for name, member in list(namespace_of(base).items()):
            if type(member) is types.MemberDescriptorType and member.__objclass__ is base:
                try:
                    yield name, member.__get__(value)
                except AttributeError:
                    continue


def referents_of(value: object) -> Iterator[Any]:
    """What it refers to, without numbers, strings and the like, which hold nothing."""
    return filter(gc.is_tracked, gc.get_referents(value))


def code_of(function: object) -> types.CodeType | None:
    """The code behind a function, a method, a partial or a callable object."""
    for _ in range(4):
        if type(function) is types.FunctionType:
            return function.__code__
        fields = dict(attributes_of(function))
        inner = [fields[name] for name in ("__func__", "func", "hook") if name in fields]
        function = inner[0] if inner else inherited(type(function), "__call__")
    return None
