"""A new user's script: it keeps every step's output until its 2 GiB are gone."""

import gpumemtrace
import torch

torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
model, outputs = torch.nn.Linear(2048, 2048).cuda(), []
with gpumemtrace.phase("train"):
    while True:
        batch = torch.randn(2048, 2048, device="cuda")
        outputs.append(model(batch).detach())  # site: leak
