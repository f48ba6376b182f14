"""`stream_weights`: under `--spill`, some layers' weights wait on the host, and come while the layers before them run.

Spilling cannot copy beside kernels, as it does not know what they write. Here each call of a layer is checked for writes.
Its weights stay tensors of the card all the time, so a use outside the layer's call is slow and right.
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

from . import host_blocks, offload, targets
from .calls import Forward, ModuleFix
from .outcome import Recorder
from .side_effects import version

# Host blocks are whole pages of this size.
SMALLEST_BYTES = 2 << 20
# One runs while the next comes.
LAYERS_ON_CARD = 2
# An odd number, so that a change to the top bit of every word shows.
FOLDS = 255


def _own_stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_available() else None


def _point_at(weight: Parameter, memory: torch.Tensor) -> None:
    with torch.inference_mode(weight.is_inference()):
        layout = weight.storage_offset(), weight.shape, weight.stride()
        weight.data = weight.data.new_empty(0).set_(memory.untyped_storage(), *layout)


def _plain_weights(layer: Module) -> list[Parameter]:
    return [it for it in layer.parameters() if type(it) is Parameter and it.layout == torch.strided]


def _weights_on_host(layer: Module) -> list[Parameter]:
    return list(filter(host_blocks.holds, _plain_weights(layer)))


def _users(storage: torch.UntypedStorage) -> int:
    """The tensors in it."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def _can_leave(weight: Parameter) -> bool:
    if weight.is_quantized or offload.link_to(weight.device) is None or host_blocks.holds(weight):
        return False
    storage = weight.untyped_storage()
    # A view would go on with the old memory.
    return bool(storage.nbytes() >= SMALLEST_BYTES and _users(storage) == 1)


def _spread(layers: list[Module], count: int) -> list[Module]:
    return [layers[(2 * it + 1) * len(layers) // (2 * count)] for it in range(count)]


class _Copy:
    """A weight's bytes on their way to the card."""

    def __init__(self, weight: Parameter) -> None:
        link = offload.link_to(weight.device)
        assert link is not None
        self.weight, self.version, self.on_host = weight, version(weight), offload.bytes_of(weight)
        self.on_card = torch.empty_like(self.on_host)
        self.wait: Callable[[], None] = link.copy(self.on_card, self.on_host)
        self._touches = host_blocks.touches(self.on_host)

    def is_current(self) -> bool:
        is_untouched = version(self.weight) == self.version and host_blocks.touches(self.on_host) == self._touches
        return is_untouched and self.is_in(self.on_host)

    def can_be_dropped(self) -> bool:
        """Not if the layer has kept a view of it."""
        return version(self.weight) == self.version and _users(self.on_card.untyped_storage()) == 2

    def is_in(self, memory: torch.Tensor) -> bool:
        return bool(self.weight.untyped_storage().data_ptr() == memory.data_ptr())


def _checksums(copies: list[_Copy]) -> torch.Tensor:
    """A write through `.data` or by a custom kernel counts no version. Each sum is over words that lie far apart."""
    parts = []
    for copy in copies:
        folded = len(copy.on_card) // (8 * FOLDS) * 8 * FOLDS
        sums = copy.on_card[:folded].view(torch.int64).view(FOLDS, -1).sum(0)
        parts += [sums.view(torch.uint8), copy.on_card[folded:]]
    return torch.cat(parts)


class _StreamedLayer:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Not once an early copy has gone stale, as it would again.
        self.comes_early = True


class _ModelCall:
    """The outermost call on a thread. No copy outlasts it, as the program may change weights between calls."""

    def __init__(self, expected: list[tuple[Module, _StreamedLayer]]) -> None:
        self.layers: list[Module] = []
        self._expected = expected
        self._ahead: dict[int, _Copy] = {}
        self._stream = _own_stream()

    def send_for_next(self, after: Module | None = None) -> None:
        passed = next((count for count, (it, _) in enumerate(self._expected, 1) if it is after), 0)
        del self._expected[:passed]
        self.drop_copies()
        for layer, state in self._expected[:1]:
            if state.comes_early and self._stream == _own_stream():
                self._ahead = {id(it): _Copy(it) for it in _weights_on_host(layer)}

    def take(self, weight: Parameter, state: _StreamedLayer) -> _Copy:
        if (early := self._ahead.get(id(weight))) and self._stream == _own_stream():
            if early.is_current():
                return self._ahead.pop(id(weight))
            state.comes_early = False
        return _Copy(weight)

    def drop_copies(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].wait()


class StreamWeights(ModuleFix):
    def __init__(self, value: str, record: Recorder) -> None:
        super().__init__(value, record)
        # For each model, the layers that its last call ran. For each layer, its state once it has been chosen.
        self._orders, self._states = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._thread, self._choosing = threading.local(), threading.Lock()
        self._has_graphs = False

    def default_modules(self, model: Module) -> list[Module]:
        layers = targets.repeated_layers(model)
        for layer in layers:
            self._states.setdefault(layer, None)
        return [model, *layers]

    def run(self, module: Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call: _ModelCall | None = getattr(self._thread, "call", None)
        work = functools.partial(forward, *args, **kwargs)
        if offload.is_capturing():
            self._has_graphs = True
            self.refused("a CUDA graph reads weights where they are")
        elif module in self._states:
            return self._run_layer(module, work, call or _ModelCall([]))
        elif call is None and not torch.is_grad_enabled():
            return self._run_model(module, work)
        return work()

    def _run_model(self, model: Module, work: Callable[[], Any]) -> Any:
        earlier = (it() for it in self._orders.get(model, ()))
        streamed = [(it, self._states[it]) for it in earlier if it is not None and self._states[it]]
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
        staying = [it for it in layers if sizes[id(it)] and not self._states[it]]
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
        state = self._states[layer] = _StreamedLayer()
        with state.lock:
            for weight in filter(_can_leave, _plain_weights(layer)):
                on_host = host_blocks.borrow(weight.untyped_storage().nbytes(), weight.device)
                if on_host is None:
                    return False
                # Any stream may still be writing it, or be the next to read it.
                offload.wait_for(weight.device)
                on_host.copy_(offload.bytes_of(weight))
                offload.wait_for(weight.device)
                _point_at(weight, on_host)
        return True

    def _run_layer(self, layer: Module, work: Callable[[], Any], call: _ModelCall) -> Any:
        call.layers.append(layer)
        state = self._states[layer]
        if state is None:
            return work()
        with state.lock:
            copies = [call.take(it, state) for it in _weights_on_host(layer)]
            for copy in copies:
                copy.wait()
            call.send_for_next(after=layer)
            if not copies:
                return work()
            before = _checksums(copies)
            try:
                for copy in copies:
                    _point_at(copy.weight, copy.on_card)
                return work()
            finally:
                self._put_back(copies, torch.equal(before, _checksums(copies)))

    def _put_back(self, copies: list[_Copy], are_unchanged: bool) -> None:
        """Weights that are written, or that a backward pass may read, stay on the card from then on."""
        for copy in (it for it in copies if it.is_in(it.on_card)):
            is_spare = are_unchanged and copy.can_be_dropped()
            if self._has_graphs:
                # A graph has the address on the host.
                _point_at(copy.weight, copy.on_host if is_spare else copy.on_host.copy_(copy.on_card))
            elif is_spare and not torch.is_grad_enabled():
                _point_at(copy.weight, copy.on_host)
            else:
                self.refused("weights that change, or are used with gradients, are left to --spill")
