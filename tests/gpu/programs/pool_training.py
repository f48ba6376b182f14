"""A few deterministic training steps with a side stream and pinned inputs. Prints each loss exactly."""

import torch
from torch import nn

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.LayerNorm(2048), nn.Linear(2048, 512)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.cuda.Stream()
for step in range(30):
    with torch.cuda.stream(loader):
        batch = torch.randn(64 + 37 * step, 512).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(loader)
    batch.record_stream(torch.cuda.current_stream())
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item().hex())
