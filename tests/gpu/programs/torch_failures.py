"""PyTorch jobs with a planted fault, or none, chosen by the first argument."""

import contextlib
import ctypes
import gc
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn

MIB = 1 << 20
GIB = 1 << 30


def raw(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def extension():
    library = ctypes.CDLL(os.environ["LEAKY_LIBRARY"])
    library.leaky_transform.argtypes = library.leaky_reserve.argtypes = (ctypes.c_size_t,)
    return library


class Network(nn.Module):
    def __init__(self, layers=4, width=256):
        super().__init__()
        self.embed = nn.Embedding(1000, width)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, batch_first=True) for _ in range(layers))
        self.head = nn.Linear(width, 1000)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)  # site: layers
        return self.head(hidden)  # site: logits


def tokens(batch=16, length=128):
    return torch.randint(1000, (batch, length), device="cuda")


class Trainer:
    def __init__(self, **shape):
        self.model = Network(**shape).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, batch):
        self.optimizer.zero_grad()
        logits = self.model(batch)
        nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten()).backward()
        self.optimizer.step()
        return logits.detach()


def kept_outputs():
    cap(GIB)
    trainer = Trainer()
    return [trainer.step(tokens()) for _ in range(1000)]


def kept_graphs():
    cap(2 * GIB)
    model, total = Network().cuda(), 0
    for _ in range(1000):
        total = total + model(tokens()).mean()


def kept_graphs_of_one_input():
    cap(2 * GIB)
    model, batch = Network().cuda(), tokens()
    return [model(batch) for _ in range(1000)]


def undetached_state():
    cap(GIB)
    cell, state = nn.GRUCell(1024, 1024).cuda(), None
    for _ in range(1000):
        state = cell(torch.randn(1024, 1024, device="cuda"), state)  # site: state
        state.mean().backward(retain_graph=True)


def cycles():
    class Record:
        def __init__(self):
            self.owner, self.payload = self, raw(100 * MIB)  # site: cycle

    trainer = Trainer(layers=1)
    gc.disable()
    for step in range(40):
        trainer.step(tokens())
        Record()
        if step % 8 == 7:
            gc.collect()


def deep_model():
    cap(GIB)
    Trainer(layers=40).step(tokens())


def stack_of_layers(count):
    return nn.Sequential(*(part for _ in range(count) for part in (nn.Linear(1024, 1024), nn.ReLU()))).cuda()


def deep_sequential():
    cap(GIB)
    model = stack_of_layers(60)
    model(torch.randn(8192, 1024, device="cuda"))  # site: sequential


def frozen_teacher():
    """The second step fails, beside the graph that the teacher left in the first."""
    teacher, student = Network(layers=8).cuda(), Trainer(layers=1)
    for _ in range(2):
        batch = tokens(batch=64)
        target = teacher(batch)  # site: teacher
        student.step(target.argmax(-1))
        cap(torch.cuda.memory_reserved() + 200 * MIB)


def summed_losses():
    cap(GIB)
    model = stack_of_layers(4)
    for batches in (8, 8, 8, 8, 400):
        sum(model(torch.randn(256, 1024, device="cuda")).mean() for _ in range(batches)).backward()


def large_embedding():
    cap(GIB)
    model = Network()
    model.embed = nn.Embedding(300_000, 256)
    optimizer = torch.optim.Adam(model.cuda().parameters())
    model(tokens(batch=1)).sum().backward()
    optimizer.step()


def large_inputs():
    cap(600 * MIB)
    model = stack_of_layers(4)
    for batch in torch.utils.data.DataLoader(torch.zeros(64, 1024, 1024), batch_size=32):
        batch = batch.cuda()
        model(batch).sum().backward()


def long_batch():
    cap(GIB)
    trainer = Trainer()
    for step in range(30):
        trainer.step(tokens(batch=16 if step < 20 else 256))


def survivors():
    cap(GIB)
    trainer = Trainer(layers=1)
    trainer.step(tokens())
    torch.cuda.empty_cache()
    raw(800 * MIB)
    pairs = []
    for _ in range(16):
        large = raw(38 * MIB)
        pairs.append((large, raw(12 * MIB)))  # site: survivor
    pairs = [small for _, small in pairs]
    raw(300 * MIB)


def captured_temporary():
    cap(GIB)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = raw(700 * MIB).fill_(1)[:16].clone()  # site: captured
    graph.replay()
    return result, raw(500 * MIB)


def native_leak():
    trainer, library = Trainer(layers=1), extension()
    for _ in range(30):
        trainer.step(tokens())
        library.leaky_transform(6 * MIB)  # site: extension


def idle_cache():
    torch.zeros(1, device="cuda")
    raw(torch.cuda.mem_get_info()[0] - GIB)  # site: cached
    extension().leaky_reserve(4 * GIB)


def neighbour():
    hog = "import sys, torch; x = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device=0)"
    command = [sys.executable, "-c", f"{hog}; print(flush=True); sys.stdin.read()"]
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    torch.zeros(1, device="cuda")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as other:
        other.stdout.readline()
        raw(8 * GIB)


def distributed():
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        trainer = Trainer()
        trainer.model = nn.parallel.DistributedDataParallel(trainer.model)
        for _ in range(10):
            torch.distributed.all_reduce(trainer.step(tokens()))
        time.sleep(1)  # so that the driver's figure is sampled with everything in place
        trainer.step(tokens(batch=64))
        torch.distributed.destroy_process_group()


def varying_batches():
    trainer, choose = Trainer(), random.Random(0).randint
    for _ in range(3):
        losses = [trainer.step(tokens(choose(2, 32), choose(16, 256))).mean() for _ in range(20)]
        with torch.no_grad():
            losses += [trainer.model(tokens()).mean() for _ in range(5)]


def inference():
    model, batch = stack_of_layers(10), torch.randn(2048, 1024, device="cuda")
    for _ in range(30):
        output = model(batch)
    return output


def rising_batches():
    trainer = Trainer()
    for step in range(40):
        batch = tokens(length=32 + 8 * step)
        logits = trainer.step(batch)
    return logits


if __name__ == "__main__":
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        globals()[sys.argv[1]]()
