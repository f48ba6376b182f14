"""Puts on the fixes that a value of `--fix` names. The library has checked its spelling."""

from __future__ import annotations

from . import calls
from .allocator import Allocator
from .chunked_loss import ChunkedLoss
from .no_grad import NoGrad
from .offload import Offload
from .optimizer import Optimizer
from .outcome import Fix, Recorder
from .recompute import Recompute
from .slices import Slices
from .stream_weights import StreamWeights

# Where several have one module, the first is the outermost.
FIXES: dict[str, type[Fix]] = {
    "allocator": Allocator,
    "optimizer": Optimizer,
    "slices": Slices,
    "offload": Offload,
    "no_grad": NoGrad,
    "stream_weights": StreamWeights,
    "recompute": Recompute,
    "chunked_loss": ChunkedLoss,
}


def apply(values: str, record: Recorder) -> None:
    asked = values.split(",")
    fixes = [kind(it, record) for name, kind in FIXES.items() for it in asked if it.partition(":")[0] == name]
    for fix in fixes:
        fix.install()
    calls.intercept([fix for fix in fixes if isinstance(fix, calls.ModuleFix)])
