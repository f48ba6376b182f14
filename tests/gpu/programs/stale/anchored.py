"""Each step pulls the first layers back towards a checkpoint. The last batch does not fit beside all of it."""

import io
import sys

import torch

layers, fix = int(sys.argv[1]), sys.argv[2]
torch.cuda.set_per_process_memory_fraction(1270 * (1 << 20) / torch.cuda.get_device_properties(0).total_memory)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(20)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
saved = io.BytesIO()
torch.save(model.state_dict(), saved)
saved.seek(0)
checkpoint = torch.load(saved, map_location="cpu" if fix == "load_on_host" else None)
model.load_state_dict(checkpoint)
anchors = [checkpoint[f"{layer}.weight"].cuda() for layer in range(layers)]
if fix == "release":
    del checkpoint
for rows in (8, 8, 8, 8, 8, 4096):
    model(torch.randn(rows, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    for layer, anchor in zip(model, anchors):
        layer.weight.detach().lerp_(anchor, 0.1)
