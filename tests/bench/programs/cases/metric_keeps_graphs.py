"""A metric keeps one small value a step, and with it the whole graph of a second forward pass."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"


class Calibration:
    def __init__(self):
        self.confidences = []

    def update(self, logits):
        confidence = logits.softmax(-1).max(-1).values
        self.confidences.append(confidence.detach() if FIXED else confidence)  # culprit


net = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.GELU(),
    nn.Conv2d(16, 16, 3, padding=1),
    nn.GELU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, 10),
).to(device)
optimizer, calibration = torch.optim.AdamW(net.parameters()), Calibration()
for _ in range(30):
    images = torch.randn(2, 3, 32, 32, device=device)
    net(images).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    calibration.update(net(images.flip(-1)))
