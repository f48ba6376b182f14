"""Tells apart the objects that a walk treats in a way of their own. Classes are known by name, so none is imported."""

from __future__ import annotations

import itertools
from typing import Any

from .objects import full_name_of, name_of, namespace_of

# Of the kinds of a class's bases, the highest counts.
PLAIN, CONTAINER, FUNCTION, FRAME, CLASS, PYTHON_MODULE = range(1, 7)
BYTE_TENSOR, TENSOR, WRAPPER_TENSOR, CUPY_ARRAY, CUPY_POINTER, JAX_ARRAY, RMM_BUFFER = ARRAYS = range(7, 14)
NODE, MODULE, OPTIMIZER, ATTENTION_CACHE, SHARDED_PARAMETER = range(14, 19)

_BY_BASE = {
    "builtins.list": CONTAINER,
    "builtins.tuple": CONTAINER,
    "builtins.dict": CONTAINER,
    "builtins.set": CONTAINER,
    "builtins.frozenset": CONTAINER,
    "collections.deque": CONTAINER,
    "builtins.function": FUNCTION,
    "builtins.frame": FRAME,
    "builtins.type": CLASS,
    "builtins.module": PYTHON_MODULE,
    "torch._C.TensorBase": TENSOR,
    "torch._C._TensorBase": TENSOR,
    "torch.Tensor": BYTE_TENSOR,
    "torch._C._FunctionBase": NODE,
    "torch.nn.modules.module.Module": MODULE,
    "torch.optim.optimizer.Optimizer": OPTIMIZER,
    "torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam": SHARDED_PARAMETER,
    "transformers.cache_utils.Cache": ATTENTION_CACHE,
    "cupy._core.core._ndarray_base": CUPY_ARRAY,
    "cupy.cuda.memory.MemoryPointer": CUPY_POINTER,
    "rmm.pylibrmm.device_buffer.DeviceBuffer": RMM_BUFFER,
    "jaxlib._jax.ArrayImpl": JAX_ARRAY,
    "jaxlib.xla_extension.ArrayImpl": JAX_ARRAY,
}


_OWN_NAMES = frozenset(name.rpartition(".")[2] for name in _BY_BASE)
_direct_bases = vars(type)["__bases__"].__get__


class Kinds:
    def __init__(self) -> None:
        self.by_class: dict[int, int] = {}
        self._classes: list[type] = []  # kept, so that no other takes the address

    def of(self, value: object) -> int:
        return self.by_class.get(id(type(value))) or self._of_class(type(value))

    def arrays_among(self, objects: list[Any]) -> list[Any]:
        classes = list(map(id, map(type, objects)))
        chosen = {cls for cls, example in dict(zip(classes, objects)).items() if self.of(example) in ARRAYS}
        return list(itertools.compress(objects, map(chosen.__contains__, classes))) if chosen else []

    def _of_class(self, cls: type) -> int:
        if id(cls) not in self.by_class:
            self.by_class[id(cls)] = self._classify(cls)
            self._classes.append(cls)
        return self.by_class[id(cls)]

    def _classify(self, cls: type) -> int:
        kind = max(map(self._of_class, _direct_bases(cls)), default=PLAIN)
        if name_of(cls) in _OWN_NAMES and full_name_of(cls) in _BY_BASE:
            return max(kind, _BY_BASE[full_name_of(cls)])
        # Even the shape of a tensor that handles its own operators may come from Python code.
        if kind == TENSOR and "__torch_dispatch__" in namespace_of(cls):
            return WRAPPER_TENSOR
        return NODE if kind == PLAIN and "_register_hook_dict" in namespace_of(cls) else kind
