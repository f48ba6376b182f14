"""What the remedies are tried on: a model with random weights, its batches and its loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

# On the simulated card every tensor counts 256 times, so the models can be small there.
WIDER = 8 if torch.cuda.is_available() else 1
FINER = 3 if torch.cuda.is_available() else 1


@dataclass
class Subject:
    model: nn.Module
    batch: Callable[[int], tuple[torch.Tensor, ...]]
    loss: Callable[..., torch.Tensor]
    # For a language model: the states before its head, that head, and the words to predict.
    before_head: Callable[..., tuple[torch.Tensor, nn.Module, torch.Tensor]] | None = None
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


def sizes(width: int, layers: int, inner: int) -> dict[str, int]:
    return {
        "hidden_size": width * WIDER,
        "intermediate_size": inner * WIDER,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }


def tokens(words: int, length: int) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: (torch.randint(words * WIDER, (batch, length * WIDER)),)


def language_model(model: nn.Module, body: nn.Module, head: nn.Module, words: int, length: int) -> Subject:
    return Subject(
        model,
        tokens(words, length),
        lambda text: model(text, labels=text, use_cache=False).loss,
        lambda text: (body(text, use_cache=False).last_hidden_state, head, text),
    )


def classifier(model: nn.Module, side: int, rows: int = 1) -> Subject:
    """Each item of a batch is `rows` images."""

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores = model(images)
        return functional.cross_entropy(getattr(scores, "logits", scores), labels)

    def batch(size: int) -> tuple[torch.Tensor, ...]:
        return torch.randn(size * rows, 3, side * FINER, side * FINER), torch.randint(10, (size * rows,))

    return Subject(model, batch, loss)


def graphs(model: nn.Module, nodes: int, degree: int, width: int) -> Subject:
    def batch(size: int) -> tuple[torch.Tensor, ...]:
        count = size * nodes * WIDER
        return torch.randn(count, width * WIDER), torch.randint(count, (2, count * degree))

    return Subject(model, batch, lambda features, edges: model(features, edges).square().mean())
