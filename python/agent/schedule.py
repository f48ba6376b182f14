"""The agent's entry points: decides how far each look may go, and keeps it from disturbing the program."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import json
import os
import sys
import time
import traceback
from types import FrameType
from typing import Any

from .arrays import loaded
from .frames import stack_of
from .look import GLANCE, NEAR, WHOLE, InUse, Look
from .modules import ModuleNames

# Beyond the first of each sort, looks share this part of the run, which counts as at least half a minute.
_SHARE_OF_RUN = 0.01
_SHORTEST_RUN = 30.0
# A glance is repeated once the program has made this many times the allocations.
_GLANCE_SPACING = {"backward": 4, "step": 4, "modules": 2, "any": 4}


class Agent:
    def __init__(self, on_failure: int, on_exit: int, find_holders: int) -> None:
        """Takes the addresses of the library's functions."""
        self._find_holders = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.py_object] * 4)(find_holders)
        self._observer = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(on_failure)
        self._observes = False
        self._pid = 0
        atexit.register(ctypes.PYFUNCTYPE(None)(on_exit))

    def _begin_process(self) -> None:
        self._pid, self._began = os.getpid(), time.monotonic()
        self._spent = {"glances": 0.0, "searches": 0.0}
        self._whole_seconds = 0.0
        self._went_far_for: set[str] = set()
        self._owes_search = self._was_in_optimizer = False
        self._next_glance = {"any": 16.0}
        self._modules = ModuleNames()

    def serve(self, message: str) -> str | None:
        """Returns a record, if there is something to record.

        The message has the reason, the allocations so far, the blocks and bytes in use, whether memory is rising, and
        each new module call's number and address.
        """
        # A collection before the library has the record would free the garbage that the record is about.
        collects = gc.isenabled()
        gc.disable()
        try:
            return self._answer(*message.split())
        finally:
            if collects:
                gc.enable()

    def _answer(self, reason: str, *numbers: str) -> str | None:
        try:
            with (loaded("torch._C", "DisableTorchFunction") or contextlib.nullcontext)():
                record = self._serve(reason, *map(int, numbers))
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if not all(map(_is_ours, frames)):
                raise  # a signal handler of the program's, which happened to run here
            place = f"{os.path.basename(frames[-1].f_code.co_filename)}:{frames[-1].f_lineno}"
            record = {"error": f"{type(error).__name__} at {place}"}
            del frames
        return None if record is None else json.dumps({"reason": reason, **record}, separators=(",", ":"))

    def _serve(
        self, reason: str, allocations: int, blocks: int, size: int, is_rising: int, *calls: int
    ) -> dict[str, Any] | None:
        if self._pid != os.getpid():
            self._begin_process()
        self._observe_failures()
        named = self._modules.name(dict(zip(calls[::2], calls[1::2])))
        caller = sys._getframe(2).f_back
        if _is_backward_elsewhere():
            # That thread replaces the gradients and frees the graph that a look would read.
            record = None
            self._owes_search |= reason != "probe"
        elif reason == "probe":
            record = self._glance(caller, allocations)
        elif reason == "exit" and not (self._owes_search or is_rising):
            record = self._look(GLANCE, caller, None)[0]
        else:
            record = self._search(reason, caller, InUse(blocks, size))
        if record is not None:
            named += self._modules.name_waiting()
        return {**(record or {}), "modules": named} if record or named else None

    def _observe_failures(self) -> None:
        # Attaching the observer any earlier would initialise CUDA.
        if not self._observes and loaded("torch.cuda", "_initialized"):
            self._observes = True
            with contextlib.suppress(RuntimeError):  # the cudaMallocAsync backend has none
                loaded("torch._C", "_cuda_attach_out_of_memory_observer")(self._observer)

    def _credit(self, account: str) -> float:
        return _SHARE_OF_RUN * max(time.monotonic() - self._began, _SHORTEST_RUN) - self._spent[account]

    def _glance(self, caller: FrameType | None, allocations: int) -> dict[str, Any] | None:
        """Gradients are whole just after a backward pass, and an optimizer's state just after its step."""
        stack = stack_of(caller)
        in_optimizer = any("/torch/optim/" in frame.f_code.co_filename for frame in stack)
        occasions = {
            "backward": any(map(_runs_backward, stack[-2:])) and not _is_in_backward(),
            "step": self._was_in_optimizer and not in_optimizer,
            "modules": self._modules.has_waiting(),
            "any": True,
        }
        self._was_in_optimizer = in_optimizer
        due = [name for name, is_now in occasions.items() if is_now and allocations >= self._next_glance.get(name, 0)]
        is_first = any(name not in self._next_glance for name in due)
        if not is_first and (not due or self._credit("glances") <= 0):
            return None
        self._next_glance.update({name: allocations * _GLANCE_SPACING[name] for name in (*due, "any")})
        record = self._look(GLANCE, caller, None)[0]
        self._spent["glances"] += record["seconds"]
        return record

    def _search(self, reason: str, caller: FrameType | None, in_use: InUse) -> dict[str, Any] | None:
        # Growth leaves half of the time to the failure that may follow it.
        credit = self._credit("searches") - (_SHARE_OF_RUN * _SHORTEST_RUN / 2 if reason == "growth" else 0)
        is_asked_for, occasion = reason in ("request", "exit"), "growth" if reason == "growth" else "failure"
        is_first = occasion not in self._went_far_for
        if credit <= 0 and not is_asked_for and (reason == "growth" or not is_first):
            self._owes_search |= reason != "growth"
            return None
        reach = WHOLE if is_asked_for or is_first or self._whole_seconds < credit else NEAR
        must_go_far = (
            reason == "request" or self._owes_search or (reason not in ("growth", "exit") and not self._went_far_for)
        )
        record, went_far = self._look(reach, caller, _failure(reason), None if must_go_far else in_use)
        if not is_asked_for:
            self._spent["searches"] += 0 if is_first and went_far else record["seconds"]
            if went_far:
                self._whole_seconds = record["seconds"]
                self._went_far_for.add(occasion)
        self._owes_search = False
        return record

    def _look(
        self, reach: str, caller: FrameType | None, failure: BaseException | None, in_use: InUse | None = None
    ) -> tuple[dict[str, Any], bool]:
        began = time.thread_time()
        look = Look(caller, failure, self._find_holders)
        look.search(reach, in_use)
        record, went_far = look.record(self._modules), look.went_far
        del look
        return {**record, "seconds": round(time.thread_time() - began, 4)}, went_far


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<gpumemtrace>") or frame.f_globals is vars(contextlib)


def _failure(reason: str) -> BaseException | None:
    """The failure that a look comes after. PyTorch's observer comes before there is one."""
    error = {"failure": sys.exc_info()[1], "exit": vars(sys).get("last_value")}.get(reason)
    return error if issubclass(type(error), (RuntimeError, MemoryError)) else None


def _runs_backward(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name in ("_engine_run_backward", "backward", "grad") and "/torch/autograd/" in code.co_filename


def _is_in_backward() -> bool:
    current_task = loaded("torch._C", "_current_graph_task_id")
    return current_task is not None and current_task() != -1


def _is_backward_elsewhere() -> bool:
    return not _is_in_backward() and any(map(_runs_backward, sys._current_frames().values()))


def start(addresses: str) -> None:
    """The library calls this once, and from then on `serve`."""
    globals()["serve"] = Agent(*(int(address, 16) for address in addresses.split())).serve
    # The agent's files were loaded as modules, which the program need not see.
    for name in list(sys.modules):
        if type(name) is str and name.split(".")[0] == __name__.split(".")[0]:
            del sys.modules[name]
