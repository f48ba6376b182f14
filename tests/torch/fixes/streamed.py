"""streamed.py ROOM_MIB: serves a model of 294 MiB, and does to it all that streamed weights could get wrong.

On a card it leaves ROOM_MIB free, unless that is 0. It prints a digest of each stage's results.
"""

import contextlib
import copy
import gc
import hashlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, DEPTH = 1792, 12


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.write = None

    def forward(self, x):
        if self.write:
            self.write(self.up.weight)
        return self.norm(x + self.down(self.up(x).relu()))


def show(stage, *tensors):
    print(stage, hashlib.sha256(b"".join(it.detach().cpu().numpy().tobytes() for it in tensors)).hexdigest())


def count_on_host(model):
    blocks = sys.modules.get("_gpumemtrace_fix.host_blocks")
    return sum(map(blocks.holds, model.parameters())) if blocks else 0


def serve(model, stage):
    with torch.inference_mode(), kernels():
        show(stage, *[model(batch) for _ in range(8)])
    print(f"ON HOST {stage} {count_on_host(model)}", file=sys.stderr)


def count_late_copies(stage):
    """Those that begin only once their layer is called."""
    if not (fix := sys.modules.get("_gpumemtrace_fix.stream_weights")):
        return
    called, late, begin = set(), [], fix._Copy
    with contextlib.ExitStack() as stack:
        for layer in model:
            stack.enter_context(layer.register_forward_pre_hook(lambda it, _: called.update(it.parameters())))
        stack.enter_context(mock.patch.object(fix, "_Copy", lambda it: late.append(it in called) or begin(it)))
        infer(batch)
    print(f"LATE {stage} {sum(late)} of {len(late)}", file=sys.stderr)


def new_model():
    with torch.device(DEVICE):
        return nn.Sequential(*[Layer() for _ in range(DEPTH)])


def serve_writing(stage, layers, write):
    for layer in layers:
        layer.write = write
    serve(model, stage)
    for layer in layers:
        layer.write = None


def swap_rows(weight):
    weight.data[:2] = weight.data[:2].flip(0)


def patch(layer, _):
    layer.down.weight.data.mul_(1.01)


def patch_in_place(layer, _):
    torch._foreach_mul_([layer.up.weight], 1.01)


def infer(inputs):
    with torch.no_grad():
        return model(inputs)


def infer_in_threads(batches):
    """A move waits for kernels, and not for the processor's arithmetic. So there, threads take turns by the layer."""
    turn = threading.Lock() if DEVICE == "cpu" else threading.Semaphore(len(batches))

    def work(inputs):
        with turn:
            return infer(inputs)

    def give_way(*_):
        turn.release()
        time.sleep(0.001)
        turn.acquire()

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        for layer in model:
            stack.enter_context(layer.register_forward_pre_hook(give_way))
        with turn:
            results = [threads.submit(work, it) for it in batches]
        wait(results)
    return [it.result() for it in results]


torch.manual_seed(0)
batch, kernels = torch.randn(64, WIDTH, device=DEVICE), contextlib.nullcontext
if DEVICE == "cpu":
    import simulated_card
    from simulated_kernels import Kernels as kernels

    simulated_card.link_to_host()
elif room := int(sys.argv[1]) << 20:
    from ballast import leave_free

    nn.functional.linear(batch, batch, batch[:, 0].contiguous()).relu().cpu()
    leave_free(room)

model = new_model()
serve(model, "plain")
count_late_copies("plain")
for weight in model.parameters():
    weight.data += 0.01  # as PEFT merges an adapter
serve(model, "merged")
show("state", *model.state_dict().values())
show("outside", *[batch @ layer.up.weight for layer in model], copy.deepcopy(model[3]).up.weight)
show("threads", *infer_in_threads([batch * it for it in range(6)]))
state = model.state_dict()
serve_writing("written_under_views", model, lambda weight: weight.mul_(1.01))
show("views", *state.values())
del state
serve_writing("written", model[:6], lambda weight: weight.mul_(1.01))
model(batch).square().sum().backward(inputs=[model[0].norm.weight])
show("trained", model[0].norm.weight.grad, *model.parameters())
print(f"ON HOST trained {count_on_host(model)}", file=sys.stderr)
del model, weight
gc.collect()

# Writes that count no version, and begin once the weights are streamed.
model = new_model()
serve(model, "second")
hooks = [layer.register_forward_pre_hook(patch) for layer in model]
serve(model, "patched_before_the_call")
for hook in hooks:
    hook.remove()
serve_writing("written_through_data", model[::2], swap_rows)
views = []
serve_writing("viewed", model[1::2], lambda weight: views.append(weight.detach()))
for view in views[:DEPTH]:
    view.data.mul_(1.01)
show("written_through_views", infer(batch), *model.parameters())
views.clear()
del model, view, hooks
gc.collect()

model = new_model()
serve_writing("written_from_the_first_call", model, swap_rows)
del model
gc.collect()

with torch.inference_mode():
    model = new_model()
serve(model, "made_for_inference")
count_late_copies("made_for_inference")
for layer in model:
    layer.register_forward_pre_hook(patch_in_place)
serve(model, "patched_with_no_version")
