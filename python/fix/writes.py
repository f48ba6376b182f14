"""Whether a weight has been written, where its version would not say."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from .offload import laid_out_as
from .side_effects import version

# An odd number, so that a change to the top bit of every word shows.
FOLDS = 255

# By the id of each weight that has been watched.
_escapes: dict[int, int] = {}


def users(storage: torch.UntypedStorage) -> int:
    """The tensors in it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def checksums(memories: list[torch.Tensor]) -> torch.Tensor:
    """Of tensors of bytes. Each sum is over words that lie far apart, so that a change of order shows too."""
    parts = []
    for memory in memories:
        folded = len(memory) // (8 * FOLDS) * 8 * FOLDS
        sums = memory[:folded].view(torch.int64).view(FOLDS, -1).sum(0)
        parts += [sums.view(torch.uint8), memory[folded:]]
    return torch.cat(parts)


@functools.cache
def _count_escapes() -> None:
    """What is written through `.data` or the address counts no version, so it is the access that is counted."""

    def counting(access: Callable[[Parameter], Any]) -> Callable[[Parameter], Any]:
        def counted(weight: Parameter) -> Any:
            if id(weight) in _escapes:
                _escapes[id(weight)] += 1
            return access(weight)

        return counted

    data = torch.Tensor.data
    Parameter.data = property(counting(data.__get__), data.__set__)
    Parameter.data_ptr = counting(torch.Tensor.data_ptr)


def watch(weight: Parameter) -> None:
    """One made in inference mode has no version, so it becomes an ordinary tensor if PyTorch allows that."""
    _count_escapes()
    _escapes.setdefault(id(weight), 0)
    if weight.is_inference():
        with torch.inference_mode(False), contextlib.suppress(RuntimeError):
            ordinary = Parameter(laid_out_as(weight, weight.untyped_storage()), weight.requires_grad)
            vars(ordinary).update(vars(weight))
            torch.utils.swap_tensors(weight, ordinary)


class Mark(NamedTuple):
    """It stays equal for as long as Python code cannot have written a watched weight that has no views."""

    version: int
    escapes: object


def mark(weight: Parameter) -> Mark:
    is_watched = id(weight) in _escapes and not weight.is_inference()
    return Mark(version(weight), _escapes[id(weight)] if is_watched else object())
