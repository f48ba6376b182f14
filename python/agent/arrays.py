"""Where the memory of a tensor or an array is. Only the library's own accessors run, never those of a subclass."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import kinds
from .objects import base_named, bases_of, inherited, instance_dict, namespace_of


class Memory(NamedTuple):
    address: int
    size: int
    used: int
    dtype: str
    shape: tuple[int, ...]


def loaded(module: str, name: str) -> Any:
    """A name in a module that the program has imported, or `None`."""
    return instance_dict(sys.modules.get(module)).get(name)


class Arrays:
    def __init__(self) -> None:
        self._tensor = loaded("torch._C", "TensorBase") or loaded("torch._C", "_TensorBase")
        # Until PyTorch uses CUDA, only a replaced host allocator can have put its tensors on a card.
        self._skips_host = bool(loaded("torch.cuda", "_initialized"))
        self._saved_names: dict[int, list[str]] = {}
        self.missed_saved_tensors = self.missed_arrays = self.took_host_tensors = False

    def _field(self, tensor: object, name: str) -> Any:
        return getattr(self._tensor, name).__get__(tensor)

    def memory_of(self, value: Any, kind: int) -> Memory | None:
        try:
            if kind == kinds.TENSOR:
                return self._of_tensor(value)
            if kind == kinds.BYTE_TENSOR:
                size = instance_dict(value).get("nbytes")
                address = base_named(type(value), "torch.Tensor").data_ptr(value)
                return Memory(address, size, size, "uint8", (size,)) if type(size) is int else None
            if kind == kinds.CUPY_ARRAY:
                return _of_cupy_array(value)
            if kind == kinds.CUPY_POINTER:
                return _of_cupy_pointer(value)
            if kind == kinds.JAX_ARRAY:
                return _of_jax_array(value)
            if kind == kinds.RMM_BUFFER:
                return _of_rmm_buffer(value)
        except (RuntimeError, AttributeError, TypeError, ValueError):  # sparse, deleted, sharded or half made
            self.missed_arrays = True
        return None

    def _of_tensor(self, tensor: object) -> Memory | None:
        if not self._field(tensor, "is_cuda"):
            if self._skips_host or not self._field(tensor, "is_cpu"):
                return None
            self.took_host_tensors = True
        storage = self._tensor.untyped_storage(tensor)
        shape = () if self._field(tensor, "is_nested") else tuple(self._field(tensor, "shape"))
        used = self._tensor.numel(tensor) * self._tensor.element_size(tensor)
        dtype = str(self._field(tensor, "dtype")).removeprefix("torch.")
        return Memory(storage.data_ptr(), storage.nbytes(), used, dtype, shape)

    def gradient_of(self, tensor: object) -> Any:
        # Asking any other tensor for its gradient warns.
        has_one = not self._tensor._is_view(tensor) and self._field(tensor, "is_leaf")
        return self._field(tensor, "grad") if has_one or self._field(tensor, "retains_grad") else None

    def base_of(self, tensor: object) -> Any:
        return self._field(tensor, "_base")

    def node_of(self, tensor: object) -> Any:
        try:
            return self._field(tensor, "grad_fn")
        except RuntimeError:  # a view whose base has changed in a way that autograd forbids
            return None

    def earlier_than(self, node: object) -> list[Any]:
        """The nodes that a node of an autograd graph keeps, or its leaf tensor."""
        cls = _native_class(node)
        if "variable" in namespace_of(cls):
            return [namespace_of(cls)["variable"].__get__(node)]
        try:
            return [earlier for earlier, _ in namespace_of(cls)["next_functions"].__get__(node) if earlier is not None]
        except RuntimeError:  # only its Python half is left
            return []

    def saved_by(self, node: object) -> Iterator[Any]:
        """What a node saved for the backward pass, as it was packed: unpacking would run the program's hooks."""
        cls = _native_class(node)
        if id(cls) not in self._saved_names:
            self._saved_names[id(cls)] = [name for name in namespace_of(cls) if name.startswith("_raw_saved_")]
        for name in self._saved_names[id(cls)]:
            try:
                slots = namespace_of(cls)[name].__get__(node)
                for slot in slots if type(slots) is tuple else (slots,):
                    if inherited(type(slot), "data") is not None:
                        yield slot.data
                        yield slot.unpack_hook
                    elif slot is not None:
                        self.missed_saved_tensors = True
            except RuntimeError:  # the backward pass has released them
                continue


def _native_class(node: object) -> type:
    cls = type(node)
    return cls if len(bases_of(cls)) == 2 else base_named(cls, "torch._C._FunctionBase")


def _of_cupy_pointer(pointer: Any) -> Memory:
    memory = base_named(type(pointer), "cupy.cuda.memory.MemoryPointer").mem.__get__(pointer)
    fields = base_named(type(memory), "cupy.cuda.memory.BaseMemory")
    size = fields.size.__get__(memory)
    return Memory(fields.ptr.__get__(memory), size, size, "uint8", (size,))


def _of_cupy_array(array: Any) -> Memory:
    fields = base_named(type(array), "cupy._core.core._ndarray_base")
    dtype, shape = fields.dtype.__get__(array), fields.shape.__get__(array)
    whole = _of_cupy_pointer(fields.data.__get__(array))
    return Memory(whole.address, whole.size, math.prod(shape) * dtype.itemsize, dtype.type.__name__, shape)


def _of_rmm_buffer(buffer: Any) -> Memory:
    fields = base_named(type(buffer), "rmm.pylibrmm.device_buffer.DeviceBuffer")
    size = fields.size.__get__(buffer)
    return Memory(fields.ptr.__get__(buffer), size, size, "uint8", (size,))


def _of_jax_array(array: Any) -> Memory | None:
    # Asking for the address of an array that is still being computed would wait for it.
    if array.is_deleted() or not array.is_ready():
        return None
    dtype, shape = array.aval.dtype, tuple(array.aval.shape)
    size = math.prod(shape) * dtype.itemsize
    return Memory(array.unsafe_buffer_pointer(), size, size, dtype.type.__name__, shape)
