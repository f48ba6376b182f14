"""A new torchmetrics object for each evaluation. It refers to itself, so its state waits for the cycle collector."""

import sys

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1)).to(device).eval()


@torch.no_grad()
def score_one_dataset():
    metric = BinaryAUROC().to(device)  # culprit: never reset
    for _ in range(4):
        scans = torch.randn(2, 1, 48, 48, device=device)
        masks = torch.randint(2, scans.shape, device=device)  # culprit
        metric.update(model(scans).sigmoid(), masks)  # culprit
    value = metric.compute().item()
    if FIXED:
        metric.reset()
    return value


scores = [score_one_dataset() for _ in range(60)]
