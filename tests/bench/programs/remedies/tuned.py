"""The models that the rules for remedies were tuned on."""

import peft
import torch
import torchvision
import transformers
from subjects import FINER, WIDER, Subject, classifier, graphs, language_model, sizes, tokens
from torch import nn
from torch.nn import functional


def gpt2() -> Subject:
    shape = {"n_positions": 48 * WIDER, "n_embd": 48 * WIDER, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(vocab_size=500 * WIDER, bos_token_id=None, eos_token_id=None, **shape)
    model = transformers.GPT2LMHeadModel(config)
    return language_model(model, model.transformer, model.lm_head, 500, 40)


def llama() -> Subject:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000 * WIDER, **sizes(64, 4, 176)))
    return language_model(model, model.model, model.lm_head, 2000, 32)


def wide_llama() -> Subject:
    """Its weights and the optimizer's state outweigh its activations."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=300 * WIDER, **sizes(128, 5, 352)))
    return language_model(model, model.model, model.lm_head, 300, 6)


def lora() -> Subject:
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=400 * WIDER, **sizes(96, 6, 256)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4 * WIDER, target_modules=["q_proj", "v_proj"]))
    return language_model(model, base.model, base.lm_head, 400, 28)


def bert() -> Subject:
    config = transformers.BertConfig(vocab_size=300 * WIDER, attn_implementation="eager", **sizes(64, 4, 256))
    model = transformers.BertForSequenceClassification(config)
    return Subject(model, tokens(300, 32), lambda text: model(text, labels=text[:, 0] % 2).loss)


def vit() -> Subject:
    config = transformers.ViTConfig(image_size=32 * FINER, patch_size=4, num_labels=10, **sizes(48, 6, 192))
    return classifier(transformers.ViTForImageClassification(config), 32)


def resnet() -> Subject:
    width, block = 16 * WIDER, torchvision.models.resnet.Bottleneck
    stages = [nn.Conv2d(3, width * 2, 3, 2, 1), *(block(width * 2, width // 2) for _ in range(3))]
    stages += [nn.Conv2d(width * 2, width * 4, 3, 2, 1), *(block(width * 4, width) for _ in range(3))]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width * 4, 10))
    subject = classifier(model, 32)
    subject.optimizer = lambda weights, **options: torch.optim.SGD(weights, 0.01, 0.9, **options)
    return subject


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(4, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.time, self.skip = nn.Linear(32, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        inner = self.first(x) + self.time(time)[:, :, None, None]
        return self.second(inner) + self.skip(x)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.down = nn.ModuleList(Residual(width << level, width << level + 1) for level in range(2))
        self.middle = Residual(width * 4, width * 4)
        self.up = nn.ModuleList(Residual(width << level + 2, width << level) for level in (1, 0))

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        x, skips = self.enter(x), []
        for block in self.down:
            skips.append(block(x, time))
            x = functional.avg_pool2d(skips[-1], 2)
        x = self.middle(x, time)
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1), time)
        return self.leave(x)


def diffusion() -> Subject:
    model, side = UNet(8 * WIDER), 20 * FINER
    return Subject(
        model,
        lambda size: (torch.randn(size, 3, side, side), torch.randn(size, 32)),
        lambda noise, time: functional.mse_loss(model(noise * 0.5, time), noise),
    )


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
        self.update, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        messages = self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1))
        inbox = messages.new_zeros(nodes.shape).index_add_(0, edges[1], messages)
        return self.norm(nodes + self.update(inbox))


class GraphNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MessagePassing(width) for _ in range(5))

    def forward(self, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return nodes


def graph_network() -> Subject:
    return graphs(GraphNetwork(32 * WIDER), 30, 6, 32)


def encoder() -> Subject:
    """PyTorch's own layers, and a loss that is computed outside any module."""
    width, words = 64 * WIDER, 700 * WIDER
    layers = (nn.TransformerEncoderLayer(width, 4, 3 * width, batch_first=True, norm_first=True) for _ in range(4))
    body, head = nn.Sequential(nn.Embedding(words, width), *layers), nn.Linear(width, words)
    model = nn.Sequential(body, head)
    return Subject(
        model,
        tokens(700, 36),
        lambda text: functional.cross_entropy(model(text).flatten(0, 1), text.flatten()),
        lambda text: (body(text), head, text),
    )


MODELS = [gpt2, llama, wide_llama, lora, bert, vit, resnet, diffusion, graph_network, encoder]
