"""Host memory that the library lends under `--spill`. To PyTorch it is a card's, and kernels can use it."""

from __future__ import annotations

import ctypes
import weakref

import torch

_library = ctypes.CDLL(None)
_library.gpumemtrace_take_shortfall.restype = ctypes.c_int64
_library.gpumemtrace_borrow_host_block.restype = ctypes.c_uint64
_addresses: set[int] = set()


class _Block:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        _addresses.add(address)
        weakref.finalize(self, _give_back, address).atexit = False


def _give_back(address: int) -> None:
    _addresses.discard(address)
    _library.gpumemtrace_return_host_block(ctypes.c_uint64(address))


def as_tensor(block: _Block, device: torch.device) -> torch.Tensor:
    """It keeps the block."""
    return torch.as_tensor(block, device=device)


def take_shortfall(device: torch.device) -> int | None:
    """The most bytes that the card has lacked since the last call. None without spilling."""
    shortfall: int = _library.gpumemtrace_take_shortfall(device.index or 0)
    return shortfall if shortfall >= 0 else None


def borrow(size: int, device: torch.device) -> torch.Tensor | None:
    """Bytes, or None at the bound of spilling."""
    address = _library.gpumemtrace_borrow_host_block(device.index or 0, ctypes.c_uint64(size))
    return as_tensor(_Block(address, size), device) if address else None


def holds(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() in _addresses
