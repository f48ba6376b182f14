"""time_pairs.py CASE bad|good [profiled]: a loop with one waste of the GPU's time or memory, or its mended twin.

The cases with kernels of their own need time_pairs.cu as a shared library, at the path in OWN_KERNELS.
"""

import ctypes
import json
import os
import sys
import time

import torch
from turns import wait_for_turn

SIDE, TURNS = 8192, 30
case, is_bad = sys.argv[1], sys.argv[2] == "bad"
torch.manual_seed(0)
torch.set_float32_matmul_precision("highest" if case == "float32" and is_bad else "high")
if case == "chain" and not is_bad:
    import torch._inductor.compile_fx
end_turn = wait_for_turn()
x = torch.randn(SIDE, SIDE, device="cuda")


def arithmetic(x):
    return torch.relu(x * 3 - 1) * 0.5  # site: chain


def chain():
    function = arithmetic if is_bad else torch.compile(arithmetic)
    return lambda: function(x)


def float32():
    return lambda: x[: SIDE // 2] @ x  # site: float32


def unaligned():
    side = SIDE - 1 if is_bad else SIDE
    half = x[:side, :side].bfloat16()
    return lambda: half @ half  # site: unaligned


def layout():
    order = torch.contiguous_format if is_bad else torch.channels_last
    layer = torch.nn.Conv2d(128, 128, 3, padding=1, bias=False).to("cuda", torch.bfloat16, memory_format=order)
    images = x.view(-1, 128, 128, 128).to(torch.bfloat16, memory_format=order)
    return lambda: layer(images)  # site: layout


def waits():
    def step():
        out = x[: SIDE // 2] @ x
        if is_bad:
            out[0, 0].item()  # site: waits
        time.sleep(0.0003)
        return out

    return step


class SlowData:
    def __len__(self):
        return TURNS

    def __getitem__(self, index):
        time.sleep(0.006)
        return torch.ones(SIDE)


def loader():
    batches = iter(torch.utils.data.DataLoader(SlowData(), num_workers=0 if is_bad else 8, pin_memory=True))

    def step():
        batch = next(batches).to("cuda", non_blocking=True)  # site: input
        return (x @ x)[:1] + batch

    return step


def uncoalesced():
    other = x.t() if is_bad else x.t().contiguous()
    return lambda: x + other  # site: uncoalesced


def own_kernel():
    launch = ctypes.CDLL(os.environ["OWN_KERNELS"]).launch_own
    launch.argtypes = [ctypes.c_char_p, ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p]
    source = x[:2048, :2048].contiguous() if case == "untiled" else x

    def step():
        out = torch.empty_like(source)
        launch(case.encode(), is_bad, source.data_ptr(), out.data_ptr())  # site: own
        return out

    return step


def mixed():
    """One kernel a line, from tens of microseconds to milliseconds."""
    half, part = x.bfloat16(), x[: SIDE // 4]

    def step():
        x @ x
        half @ half
        x.softmax(1)
        torch.nn.functional.layer_norm(x, [SIDE])
        x.sum(1)
        part.exp()
        return x + x

    return step


def graph():
    step, captured = mixed(), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(captured):
        out = step()
    return lambda: (captured.replay(), out)[1]


def contents():
    dense, wide = x * 2, torch.int64 if is_bad else torch.int32
    duplicate = dense.clone() if is_bad else dense  # site: duplicate
    sparse = torch.nn.functional.dropout(x, 0.99) if is_bad else x[: SIDE // 100] * 3  # site: sparse
    indices = torch.randint(1000, (SIDE // 2, SIDE), device="cuda", dtype=wide)  # site: wide

    def step():
        out = dense + duplicate + (sparse.sum() + indices.max())
        torch.cuda.synchronize()
        return out

    return step


def loop():
    for _ in range(TURNS):
        out = step()
    torch.cuda.synchronize()
    return out


def profiled_seconds():
    """The mean of each of a step's kernels."""
    with torch.profiler.profile() as profile:
        loop()
    kernels = [it for it in profile.events() if it.device_type.name == "CUDA" and not it.name.startswith("Mem")]
    times = [it.time_range.elapsed_us() / 1e6 for it in sorted(kernels, key=lambda it: it.time_range.start)]
    assert times and len(times) % TURNS == 0, f"torch.profiler saw {len(times)} kernels"
    each = len(times) // TURNS
    return [sum(times[first::each]) / TURNS for first in range(each)]


CASES = {it.__name__: it for it in (chain, float32, unaligned, layout, waits, uncoalesced, mixed, graph, contents)}
CASES |= {"input": loader, "bank_conflicts": own_kernel, "untiled": own_kernel}
with torch.no_grad():
    step = CASES[case]()
    out = loop()
    figures = {"pid": os.getpid(), "kernel_seconds": profiled_seconds() if "profiled" in sys.argv else None}
out = out.cpu()
end_turn()
print("FIGURES", json.dumps({**figures, "result": out.double().sum().item()}))
