"""kept_tensors.py CASE: leaks into a list called `history`, and a job that the looks must leave exactly as it is."""

import gc
import json
import os
import sys
import threading
import time
import weakref

import gpumemtrace

MIB = 1 << 20


def with_room(mebibytes):
    import torch

    torch.manual_seed(0)
    torch.cuda.set_per_process_memory_fraction(mebibytes * MIB / torch.cuda.get_device_properties(0).total_memory)
    return torch


def leak_until_it_fails():
    """The gradient of the slice is the largest tensor of a step, so the failure comes in the backward pass."""
    torch = with_room(512)
    table, history = torch.zeros(24 * MIB, device="cuda", requires_grad=True), []
    try:
        while True:
            part = table[: 3 * MIB].exp()
            history.append(part.detach())
            part.sum().backward()
    except torch.OutOfMemoryError as error:
        return [len(history), error.__traceback__.tb_next is not None]


def in_backward():
    return leak_until_it_fails()


def in_worker():
    results = []
    worker = threading.Thread(target=lambda: results.append(leak_until_it_fails()), name="server")
    worker.start()
    worker.join()
    return results


def in_each_rank():
    from torch import distributed

    distributed.init_process_group("gloo")
    result = leak_until_it_fails()
    distributed.barrier()
    return result


def graphs():
    torch = with_room(512)
    model, history = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))).cuda(), []
    try:
        while True:
            history.append(model(torch.randn(2048, 512, device="cuda")).mean())
    except torch.OutOfMemoryError:
        return len(history)


def cupy_slices():
    import cupy

    history = []
    for _ in range(200):
        history.append((cupy.ones((512, 1024)) * 2)[0])
    return len(history)


def undisturbed():
    """Looks in the midst of compiled code, a capture, a backward pass and hostile tensors."""
    torch = with_room(2048)
    from torch._dynamo.utils import counters

    calls = []

    class Hostile(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

        @property
        def grad_fn(self):
            time.sleep(60)

    @torch.compile(backend="cudagraphs")
    def loss_of(batch):
        hidden = first(batch).relu()
        torch._dynamo.graph_break()
        return second(hidden).square().mean()

    gc.disable()
    first, second = torch.nn.Linear(1024, 1024).cuda(), torch.nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
    hostile, losses, levels = torch.ones(MIB, device="cuda").as_subclass(Hostile), [], []
    for _ in range(40):
        torch.compiler.cudagraph_mark_step_begin()
        loss = loss_of(torch.randn(256, 1024, device="cuda"))
        if len(losses) in (1, 5):
            gpumemtrace.look()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        levels.append(torch.cuda.memory_allocated())

    with torch.autograd.graph.saved_tensors_hooks(lambda it: [it], lambda it: calls.append("unpack") or it[0]):
        hidden = first(torch.ones(256, 1024, device="cuda"))
        loss = hidden.square().sum()
    hidden.register_hook(lambda _: [gpumemtrace.look()].clear())
    gpumemtrace.look()
    loss.backward()
    reference = weakref.ref(hidden)
    del hidden, loss

    graph, source = torch.cuda.CUDAGraph(), torch.ones(1024, device="cuda")
    with torch.cuda.graph(graph):
        doubled = source * 2
        gpumemtrace.look()
        total = doubled.sum()
    graph.replay()
    return {
        "losses": losses,
        "levels": levels,
        "peak": torch.cuda.max_memory_allocated(),
        "compiled": dict(counters["frames"]),
        "calls": calls,
        "freed": reference() is None,
        "replayed": total.item(),
        "hostile": type(hostile).__name__,
    }


if __name__ == "__main__":
    print("FIGURES", json.dumps({"pid": os.getpid(), "result": globals()[sys.argv[1]]()}))
