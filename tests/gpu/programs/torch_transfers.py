"""A training loop that is tidy, and one that wastes time on transfers."""

import json
import os
import sys

import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(120))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
tidy = sys.argv[1] == "tidy"
batch = torch.randn(1024, 1024, pin_memory=tidy)
labels = list(torch.randn(50, 16))
stacked = torch.stack(labels).pin_memory()
total = 0
for _ in range(40):
    inputs = batch.to("cuda", non_blocking=tidy)  # site: pageable_copy
    if tidy:
        targets = stacked.to("cuda", non_blocking=True)
    else:
        targets = torch.stack([label.cuda() for label in labels])  # site: small_copies
    optimizer.zero_grad()
    loss = (model(inputs)[:50, :16] - targets).square().mean()
    loss.backward()
    optimizer.step()
    total += loss.detach() if tidy else loss.item()  # site: stalling_reads
print("FIGURES", json.dumps({"pid": os.getpid(), "result": float(total)}))
