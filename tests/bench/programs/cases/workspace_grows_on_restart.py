"""Each in-process restart sets up communication again, which multiplies a global workspace by the number of streams."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
STREAMS, WORKSPACE_BYTES = 3, 16384
workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def set_up_overlap():
    global workspace
    if not FIXED or len(workspace) == WORKSPACE_BYTES:
        workspace = workspace.repeat(STREAMS)  # culprit


def attempt():
    set_up_overlap()
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(15):
        model(torch.randn(128, 64, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


for restart in range(6):
    attempt()
