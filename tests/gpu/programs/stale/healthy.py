"""Jobs in which nothing is stale. The argument names one. Each keeps a dead tensor only with `--planted`."""

import copy
import os
import sys

import torch
from torch import nn

KIND = sys.argv[1]
planted = torch.ones(16 << 20, device="cuda") if "--planted" in sys.argv else None  # site: planted


def train(steps=30, **options):
    layers = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.GELU())]
    model = nn.Sequential(*layers).cuda().bfloat16()
    average = copy.deepcopy(model) if KIND == "average" else None
    if KIND == "fsdp":
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/store{os.getpid()}", rank=0, world_size=1)
        for part in (*model[::3], model):
            fully_shard(part)
    run = torch.compile(model) if KIND == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    batch = torch.randn(512, 2048, device="cuda", dtype=torch.bfloat16)

    def step():
        loss = run(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if KIND == "fsdp":
            torch.distributed.all_reduce(loss.detach())

    if KIND == "graphs":
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for index in range(steps):
        graph.replay() if KIND == "graphs" else step()
        if average and index % 100 == 99:
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(weight, 0.1)
    torch.cuda.synchronize()


def descriptors():
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def double(source, target):
        corner = [tl.program_id(0) * 64, 0]
        target.store(corner, source.load(corner) * 2)

    source = torch.ones(1 << 17, 64, device="cuda")
    target = torch.empty_like(source)
    maps = [TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (source, target)]
    for _ in range(200):
        double[(2048,)](*maps)
    assert target[-1, -1].item() == 2


OPTIONS = {"fused": {"fused": True}, "foreach": {"foreach": True}, "graphs": {"capturable": True}}
if KIND == "descriptors":
    descriptors()
else:
    train(390 if KIND == "average" else 30, **OPTIONS.get(KIND, {"foreach": False}))
