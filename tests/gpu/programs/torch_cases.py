"""Small PyTorch jobs, chosen by the first argument. Each prints its result and the allocator's own figures."""

import json
import os
import signal
import sys
import tempfile

import torch
from torch import nn

MIB = 1 << 20


def finish(result):
    stats = torch.cuda.memory_stats()
    print("FIGURES", json.dumps({"pid": os.getpid(), "result": result, "stats": stats}), flush=True)


def make_model():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)).cuda()


def step(model, optimizer, batch):
    optimizer.zero_grad(set_to_none=True)
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def fit(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return [step(model, optimizer, batch.cuda(non_blocking=True)).item() for batch in batches]


def batches(count=10):
    return [torch.randn(64 + 32 * index, 256) for index in range(count)]


def train():
    table = torch.zeros(512 * MIB, dtype=torch.uint8, device="cuda")  # site: largest
    finish([fit(make_model(), batches()), table[-1].item()])


def graph():
    model, batch = make_model(), torch.randn(64, 256).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(model, optimizer, batch)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad(set_to_none=True)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        scratch = torch.ones(512 * MIB, dtype=torch.uint8, device="cuda")  # site: captured
        loss = step(model, optimizer, batch)
    losses = []
    for _ in range(5):
        captured.replay()
        losses.append(loss.item())
    finish([losses, scratch[-1].item()])


class Gate(nn.Module):
    """Has no reduction, whose tuned order of summing could differ between two runs."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 256, bias=False)

    def forward(self, batch):
        hidden = self.project(batch)
        return hidden * hidden.sigmoid() + batch


def compiled():
    finish(fit(torch.compile(Gate().cuda()), torch.randn(5, 64, 256)))


def loader():
    model = make_model()  # CUDA is in use before the workers are forked
    data = torch.utils.data.DataLoader(torch.randn(1024, 256), batch_size=64, num_workers=2, pin_memory=True)
    finish([fit(model, data) for _ in range(2)])


def distributed():
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl")
    losses = fit(nn.parallel.DistributedDataParallel(make_model(), device_ids=[0]), batches(3))
    total = torch.ones(MIB, device="cuda")
    torch.distributed.all_reduce(total)
    result = [losses, total.sum().item()]
    torch.distributed.destroy_process_group()
    finish(result)


def profiled():
    model, kinds = make_model(), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA], profile_memory=True) as profiler:
        losses = fit(model, batches(3))
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/profile.json")
        with open(f"{folder}/profile.json") as file:
            events = json.load(file)["traceEvents"]
    on_gpu = [event for event in events if event.get("name") == "[memory]" and event["args"]["Device Type"] == 1]
    finish({"losses": losses, "allocations_profiled": sum(event["args"]["Bytes"] > 0 for event in on_gpu)})


def backward():
    table = nn.Embedding(65536, 1024, device="cuda")
    loss = table(torch.arange(8, device="cuda")).sum()
    loss.backward()  # site: backward
    finish(table.weight.grad[:16].sum().item())


def out_of_memory():
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    losses = fit(make_model(), batches(2))
    try:
        torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")  # site: impossible
    except torch.cuda.OutOfMemoryError:
        finish(losses)


def killed():
    losses = fit(make_model(), batches())
    last = torch.empty(768 * MIB, dtype=torch.uint8, device="cuda")  # site: last
    finish([losses, last.numel()])
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
