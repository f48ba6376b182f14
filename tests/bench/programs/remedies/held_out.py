"""Models that the rules for remedies were not tuned on. One that changes a rule moves to tuned.py."""

import torch
import torchvision
import transformers
from subjects import WIDER, Subject, classifier, graphs, language_model, sizes, tokens
from torch import nn
from torch.nn import functional


def t5() -> Subject:
    shape = {"d_model": 56 * WIDER, "d_kv": 14 * WIDER, "d_ff": 160 * WIDER, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=350 * WIDER, decoder_start_token_id=0, **shape)
    model = transformers.T5ForConditionalGeneration(config)
    return Subject(model, tokens(350, 30), lambda text: model(text, labels=text, use_cache=False).loss)


def qwen() -> Subject:
    shape = {"num_key_value_heads": 2, "head_dim": 16 * WIDER, "tie_word_embeddings": True, **sizes(64, 5, 208)}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=1200 * WIDER, **shape))
    return language_model(model, model.model, model.lm_head, 1200, 34)


def convnext() -> Subject:
    stage = torchvision.models.convnext.CNBlockConfig
    stages = [stage(16 * WIDER, 32 * WIDER, 2), stage(32 * WIDER, 48 * WIDER, 3), stage(48 * WIDER, None, 2)]
    return classifier(torchvision.models.ConvNeXt(stages, num_classes=10), 64)


def mobilenet() -> Subject:
    stages = [[1, 8, 1, 1], [6, 16, 3, 2], [6, 24, 3, 2]]
    stages = [[expansion, width * WIDER, count, stride] for expansion, width, count, stride in stages]
    return classifier(torchvision.models.MobileNetV2(10, inverted_residual_setting=stages), 48)


class GraphAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        projected = self.project(nodes)
        sources = projected.index_select(0, edges[0])
        weights = self.score(functional.leaky_relu(sources + projected.index_select(0, edges[1]))).sigmoid()
        return functional.elu(torch.zeros_like(projected).index_add_(0, edges[1], sources * weights))


class AttentionNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GraphAttention(width) for _ in range(4))

    def forward(self, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return nodes


def graph_attention() -> Subject:
    return graphs(AttentionNetwork(40 * WIDER), 25, 8, 40)


MODELS = [t5, qwen, convnext, mobilenet, graph_attention]
