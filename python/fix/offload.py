"""`offload`: what a call saves for the backward pass waits in pinned host memory.

Copies run on a stream of their own. All memory is allocated and freed on the program's stream, which waits for a copy
before it lets go. So the host never waits, and the peak does not depend on how far it runs ahead of the card.
"""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from .calls import Forward, ModuleFix
from .outcome import Recorder
from .side_effects import version

# The report's replay goes by these two.
SMALLEST_BYTES = 1 << 20
COPIES_UNDER_WAY = 2


class Link:
    """The way between one card and the host."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def host_memory(self, size: int) -> torch.Tensor:
        # PyTorch keeps pinned blocks, so only the first step pays for them.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> Any:
        """Returns a function that makes the program's stream wait for the copy."""
        own = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(own)
        with torch.cuda.stream(self._stream):
            destination.copy_(source, non_blocking=True)
        return functools.partial(own.wait_event, self._stream.record_event())


@functools.cache
def link_to(device: torch.device) -> Link | None:
    return Link(device) if device.type == "cuda" else None


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing() -> bool:
    return bool(torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def laid_out_as(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


class _Stored:
    """One storage, however many saved tensors are views of one base on it."""

    def __init__(self, link: Link, tensor: torch.Tensor, earlier: weakref.ref[_Stored] | None) -> None:
        self._wait: Any = None
        self._link, self._device, self.earlier = link, tensor.device, earlier
        self._on_card: torch.Tensor | None = bytes_of(tensor)
        self._base = torch._C._WeakTensorRef(_base_of(tensor))
        self._on_host = link.host_memory(self._on_card.numel())

    def set_out(self) -> None:
        assert self._on_card is not None
        self._wait = self._link.copy(self._on_host, self._on_card)

    def _settle(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None

    __del__ = _settle

    def leave_card(self) -> None:
        self._settle()
        self._on_card = None

    def send_for(self) -> torch.Tensor:
        if self._on_card is None:
            self._on_card = torch.empty(self._on_host.numel(), dtype=torch.uint8, device=self._device)
            self._wait = self._link.copy(self._on_card, self._on_host)
        return self._on_card

    def fetch(self) -> torch.Tensor:
        """The backward pass takes tensors in about the reverse of the order in which they were saved."""
        on_card = self.send_for()
        following: _Stored | None = self
        for _ in range(COPIES_UNDER_WAY):
            following = following.earlier() if following and following.earlier else None
            if following:
                following.send_for()
        self._settle()
        return on_card


class _View(NamedTuple):
    stored: _Stored
    dtype: torch.dtype
    layout: tuple[int, torch.Size, tuple[int, ...]]


def _unpack(saved: Any) -> torch.Tensor:
    if isinstance(saved, _View):
        on_card = saved.stored.fetch()
        return on_card.new_empty(0, dtype=saved.dtype).set_(on_card.untyped_storage(), *saved.layout)
    tensor, count = saved
    # Autograd leaves this check to whoever has hooks.
    if version(tensor) != count:
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    return tensor


def _is_activation(tensor: torch.Tensor, weights: set[int]) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    storage, base = tensor.untyped_storage(), _base_of(tensor)
    if storage.nbytes() < SMALLEST_BYTES or storage.data_ptr() in weights or (base.is_leaf and base.requires_grad):
        return False
    # Autocast keeps its copy of a weight anyway.
    sources = base.grad_fn.next_functions if type(base.grad_fn).__name__ == "ToCopyBackward0" else ()
    return not any(hasattr(node, "variable") for node, _ in sources)


class Offload(ModuleFix):
    def __init__(self, value: str, record: Recorder) -> None:
        super().__init__(value, record)
        self._stored: weakref.WeakValueDictionary[object, _Stored] = weakref.WeakValueDictionary()
        self._latest: weakref.ref[_Stored] | None = None

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            self.refused("its saved tensors are checkpointed or offloaded already")
            return forward(*args, **kwargs)
        if is_capturing():
            self.refused("a CUDA graph is being captured")
            return forward(*args, **kwargs)
        state = (*module.parameters(), *module.buffers())
        plain = (it for it in state if type(it) in (torch.Tensor, torch.nn.Parameter) and it.layout == torch.strided)
        weights = {it.untyped_storage().data_ptr() for it in plain}
        leaving: collections.deque[_Stored] = collections.deque()
        # An operator saves its arguments before it runs, and may fill one that has no gradient, as RReLU its noise.
        unfilled: collections.deque[tuple[int, _Stored]] = collections.deque()

        def send(stored: _Stored) -> None:
            stored.set_out()
            leaving.append(stored)
            if len(leaving) > COPIES_UNDER_WAY:
                leaving.popleft().leave_card()

        def pack(tensor: torch.Tensor) -> Any:
            operator = torch._C._autograd._get_sequence_nr()
            while unfilled and unfilled[0][0] != operator:
                send(unfilled.popleft()[1])
            link = link_to(tensor.device)
            if link is None or not _is_activation(tensor, weights):
                return tensor.detach(), version(tensor)
            # A version counts the changes through one base only, and an LSTM cell's gates share a storage but no base.
            # While a weak reference lasts, nothing else can take the address.
            key = StorageWeakRef(tensor.untyped_storage()), _base_of(tensor)._cdata, version(tensor)
            stored = self._stored.get(key)
            if stored is None:
                stored = self._stored[key] = _Stored(link, tensor, self._latest)
                self._latest = weakref.ref(stored)
                if tensor.requires_grad:
                    send(stored)
                else:
                    unfilled.append((operator, stored))
                self.applied(f"the activations of {self.subject(module)} wait in host memory")
            return _View(stored, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                result = forward(*args, **kwargs)
        finally:
            while unfilled:
                send(unfilled.popleft()[1])
            while leaving:
                leaving.pop().leave_card()
        if not self.is_applied:
            self.refused(f"{type(module).__name__} has so far saved no activation of 1 MiB or more on a card")
        return result
