"""timed_models.py MODEL STEPS [CHANGE...]: trains with random weights, and prints the seconds of a step."""

import contextlib
import importlib
import sys
import time

import torch
from turns import wait_for_turn

name, steps, changes = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
device = "cuda" if torch.cuda.is_available() else "cpu"
layout = torch.channels_last if "layout" in changes else torch.contiguous_format
if "no_tensor_cores" in changes:
    torch.set_float32_matmul_precision("high")


def on_tokens(model, words, shape):
    tokens = torch.randint(words, shape, device=device)
    return model, lambda: model(tokens, labels=tokens).loss


def random_images(shape):
    return torch.randn(shape, device=device).to(memory_format=layout)


def classifying(model, shape):
    images = random_images(shape)
    return model, lambda: model(images).logsumexp(1).mean()


def denoising(model, shape, conditions):
    images, times = random_images(shape), torch.randint(1000, shape[:1], device=device)
    return model, lambda: torch.nn.functional.mse_loss(model(images, *[times] * conditions).sample, images)


def llama():
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": 6}
    return on_tokens(library.LlamaForCausalLM(library.LlamaConfig(**sizes, use_cache=False)), 32000, (8, 1024))


def bert():
    return on_tokens(library.BertForMaskedLM(library.BertConfig(num_hidden_layers=4)), 30000, (16, 512))


def resnet():
    return classifying(library.resnet50(), (256, 3, 224, 224))


def vgg():
    return classifying(library.vgg13_bn(), (128, 3, 192, 192))


def unet():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    model = library.UNet2DModel(64, block_out_channels=(128, 256), layers_per_block=1, **blocks)
    return denoising(model, (128, 3, 64, 64), conditions=1)


def dit():
    model = library.DiTTransformer2DModel(num_layers=4, sample_size=32, out_channels=4)
    return denoising(model, (128, 4, 32, 32), conditions=2)  # the time, and a class


# Each model's module, and the type that it computes in.
library, precision = {
    "llama": ("transformers.models.llama.modeling_llama", torch.bfloat16),
    "resnet": ("torchvision.models", torch.bfloat16),
    "unet": ("diffusers.models.unets.unet_2d", torch.bfloat16),
    "bert": ("transformers.models.bert.modeling_bert", None),
    "vgg": ("torchvision.models", torch.float16),
    "dit": ("diffusers.models.transformers.dit_transformer_2d", torch.bfloat16),
}[name]
library = importlib.import_module(library)
# Compiling takes long, and hardly uses the card.
is_compiled = "unfused" in changes
if not is_compiled:
    print("ready", flush=True)
    wait_for_turn()
with torch.device(device):
    model, loss_of = globals()[name]()
model.to(memory_format=layout)
if is_compiled:
    model.compile()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)


def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        with torch.autocast(device, precision, enabled=bool(precision)):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()
    return (time.perf_counter() - began) / steps


if is_compiled:
    train(2)
    torch.cuda.empty_cache()
    print("ready", flush=True)
    wait_for_turn()
train(3)
with torch.profiler.profile(with_stack=True) if "profiled" in changes else contextlib.nullcontext():
    seconds = train(steps)
print(seconds)
