"""One saliency call registers a hook and never removes it. Every later prediction feeds the hook's list."""

import sys

import timm
import torch

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model("test_resnet", num_classes=10).to(device).eval()


def saliency(image):
    features = []
    handle = model.layer1.register_forward_hook(lambda _, __, output: features.append(output))  # culprit
    (gradient,) = torch.autograd.grad(model(image).max(), features[0])
    if FIXED:
        handle.remove()
    return (gradient.mean((2, 3), keepdim=True) * features[0]).sum(1).relu().tolist()


@torch.no_grad()
def predict(images):
    return model(images).argmax(1).tolist()


saliency(torch.randn(1, 3, 64, 64, device=device))
for _ in range(60):
    predict(torch.randn(2, 3, 64, 64, device=device))
