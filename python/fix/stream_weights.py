"""`stream_weights`: under `--spill`, some layers' weights wait on the host, and come while the layers before them run.

Spilling cannot copy beside kernels, as it does not know what they write. Here each call of a layer is checked for
writes. Its weights stay tensors of the card all the time, so a use outside the layer's call is slow and right.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from . import host_blocks, offload, targets, writes
from .calls import Forward, ModuleFix
from .outcome import Recorder
from .side_effects import version

# Host blocks are whole pages of this size.
SMALLEST_BYTES = 2 << 20
# One runs while the next comes.
LAYERS_ON_CARD = 2


def _own_stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_available() else None


def _point_at(weight: Parameter, memory: torch.Tensor) -> None:
    with torch.inference_mode(weight.is_inference()):
        weight.data = offload.laid_out_as(weight, memory.untyped_storage())


def _plain_weights(layer: Module) -> list[Parameter]:
    return [it for it in layer.parameters() if type(it) is Parameter and it.layout == torch.strided]


def _weights_on_host(layer: Module) -> list[Parameter]:
    return list(filter(host_blocks.holds, _plain_weights(layer)))


def _has_views(weight: Parameter) -> bool:
    return writes.users(weight.untyped_storage()) > 1


def _can_leave(weight: Parameter) -> bool:
    if weight.is_quantized or offload.link_to(weight.device) is None or host_blocks.holds(weight):
        return False
    # A view would go on with the old memory.
    return bool(weight.untyped_storage().nbytes() >= SMALLEST_BYTES and not _has_views(weight))


def _spread(layers: list[Module], count: int) -> list[Module]:
    return [layers[(2 * it + 1) * len(layers) // (2 * count)] for it in range(count)]


class _Copy:
    """A weight's bytes on their way to the card."""

    def __init__(self, weight: Parameter) -> None:
        link = offload.link_to(weight.device)
        assert link is not None
        self._mark = writes.mark(weight)
        self.weight, self.on_host = weight, offload.bytes_of(weight)
        self.on_card = torch.empty_like(self.on_host)
        self.wait: Callable[[], None] = link.copy(self.on_card, self.on_host)

    def is_current(self) -> bool:
        return self.is_in(self.on_host) and writes.mark(self.weight) == self._mark

    def can_be_dropped(self) -> bool:
        """Not if the layer has kept a view of it."""
        return version(self.weight) == self._mark.version and writes.users(self.on_card.untyped_storage()) == 2

    def is_in(self, memory: torch.Tensor) -> bool:
        return bool(self.weight.untyped_storage().data_ptr() == memory.data_ptr())


class _ModelCall:
    """The outermost call on a thread. No copy outlasts it, as the program may change weights between calls."""

    def __init__(self, expected: list[tuple[Module, threading.RLock]]) -> None:
        self.layers: list[Module] = []
        self._expected = expected
        self._ahead: dict[int, _Copy] = {}
        self._stream = _own_stream()

    def send_for_next(self, after: Module | None = None) -> None:
        passed = next((count for count, (it, _) in enumerate(self._expected, 1) if it is after), 0)
        del self._expected[:passed]
        self.drop_copies()
        for layer, lock in self._expected[:1]:
            # A thread that is in the layer has its weights elsewhere.
            if self._stream == _own_stream() and lock.acquire(blocking=False):
                try:
                    self._ahead = {id(it): _Copy(it) for it in _weights_on_host(layer) if not _has_views(it)}
                finally:
                    lock.release()

    def take(self, weight: Parameter) -> _Copy:
        early = self._ahead.get(id(weight))
        is_good = early is not None and early.is_current() and self._stream == _own_stream()
        return self._ahead.pop(id(weight)) if is_good else _Copy(weight)

    def drop_copies(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].wait()


class StreamWeights(ModuleFix):
    def __init__(self, value: str, record: Recorder) -> None:
        super().__init__(value, record)
        # For each model, the layers that its last call ran. For each layer, its lock once it has been chosen.
        self._orders, self._locks = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._thread, self._choosing = threading.local(), threading.Lock()
        self._has_graphs = False

    def default_modules(self, model: Module) -> list[Module]:
        layers = targets.repeated_layers(model)
        for layer in layers:
            self._locks.setdefault(layer, None)
        return [model, *layers]

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call: _ModelCall | None = getattr(self._thread, "call", None)
        work = functools.partial(forward, *args, **kwargs)
        if offload.is_capturing():
            self._has_graphs = True
            self.refused("a CUDA graph reads weights where they are")
        elif module in self._locks:
            return self._run_layer(module, work, call or _ModelCall([]))
        elif call is None and not torch.is_grad_enabled():
            return self._run_model(module, work)
        return work()

    def _run_model(self, model: Module, work: Callable[[], Any]) -> Any:
        earlier = (it() for it in self._orders.get(model, ()))
        streamed = [(it, self._locks[it]) for it in earlier if it is not None and self._locks[it]]
        call = self._thread.call = _ModelCall(streamed)
        try:
            call.send_for_next()
            result = work()
        finally:
            self._thread.call = None
            call.drop_copies()
        self._orders[model] = [weakref.ref(it) for it in call.layers]
        with self._choosing:
            self._choose(list({id(it): it for it in call.layers}.values()))
        return result

    def _choose(self, layers: list[Module]) -> None:
        """Sends as many more to the host as the card has lacked room for, with as many others between them as can be.

        These have been seen to run. A layer whose weights its model uses by itself would be read across the link.
        """
        devices = (it.device for layer in layers for it in layer.parameters())
        device = next(filter(offload.link_to, devices), None)
        shortfall = host_blocks.take_shortfall(device) if device and not self._has_graphs else 0
        if shortfall is None:
            self.refused("it works together with --spill, which lets the model load")
        if not shortfall:
            return
        sizes = {id(it): sum(weight.nbytes for weight in _plain_weights(it) if _can_leave(weight)) for it in layers}
        staying = [it for it in layers if sizes[id(it)] and not self._locks[it]]
        if not staying:
            self.refused("no more layers have plain weights of 2 MiB or more to themselves")
            return
        usual = sum(sizes[id(it)] for it in staying) / len(staying)
        count = math.ceil(shortfall / usual) + (0 if self.is_applied else LAYERS_ON_CARD)
        leaving = _spread(staying, min(count, len(staying)))
        if all(map(self._send_away, leaving)):
            self.applied(f"the weights of {len(leaving)} of {len(layers)} layers come from the host as they are needed")
        else:
            self.refused("the bound of --spill has no room for more weights")
        torch.cuda.empty_cache()

    def _send_away(self, layer: Module) -> bool:
        lock = self._locks[layer] = threading.RLock()
        with lock:
            for weight in filter(_can_leave, _plain_weights(layer)):
                on_host = host_blocks.borrow(weight.untyped_storage().nbytes(), weight.device)
                if on_host is None:
                    return False
                # Any stream may still be writing it, or be the next to read it.
                offload.wait_for(weight.device)
                on_host.copy_(offload.bytes_of(weight))
                offload.wait_for(weight.device)
                writes.watch(weight)
                _point_at(weight, on_host)
        return True

    def _run_layer(self, layer: Module, work: Callable[[], Any], call: _ModelCall) -> Any:
        call.layers.append(layer)
        lock = self._locks[layer]
        if lock is None:
            return work()
        with lock:
            copies = [call.take(it) for it in _weights_on_host(layer)]
            for copy in copies:
                copy.wait()
            call.send_for_next(after=layer)
            if not copies:
                return work()
            memories = [it.on_card for it in copies]
            before = writes.checksums(memories)
            try:
                for copy in copies:
                    _point_at(copy.weight, copy.on_card)
                return work()
            finally:
                self._put_back(copies, torch.equal(before, writes.checksums(memories)))

    def _put_back(self, copies: list[_Copy], are_unchanged: bool) -> None:
        """Weights that are written, or that a backward pass may read, stay on the card from then on."""
        for copy in (it for it in copies if it.is_in(it.on_card)):
            is_spare = are_unchanged and copy.can_be_dropped()
            if self._has_graphs or writes.users(copy.on_host.untyped_storage()) > 1:
                # A graph or a view has the address on the host.
                _point_at(copy.weight, copy.on_host if is_spare else copy.on_host.copy_(copy.on_card))
            elif is_spare and not torch.is_grad_enabled():
                _point_at(copy.weight, copy.on_host)
            else:
                self.refused("weights that change, or are used with gradients, are left to --spill")
