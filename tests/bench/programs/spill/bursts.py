"""Trains a small Transformer whose steps are bound by launches. It answers each line with a step's seconds."""

import statistics
import sys
import time

import torch
from torch import nn

STEPS = 6

with torch.device("cuda"):
    model = nn.Sequential(*[nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)])
    batch = torch.randn(8, 128, 256)
optimizer = torch.optim.AdamW(model.parameters())
for _ in sys.stdin:
    seconds = []
    for _ in range(STEPS):
        started = time.perf_counter()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - started)
    print(statistics.median(seconds), flush=True)
