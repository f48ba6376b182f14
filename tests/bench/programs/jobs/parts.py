"""Small versions of well-known models, with random weights, and batches for them."""

import random

import torch
import torchvision
import transformers
from torch import nn

WORDS = 256
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 128}


def gpt2():
    config = transformers.GPT2Config(vocab_size=WORDS, n_positions=256, n_embd=64, n_layer=4, n_head=4)
    config.bos_token_id = config.eos_token_id = None
    return transformers.GPT2LMHeadModel(config)


def llama():
    config = transformers.LlamaConfig(vocab_size=WORDS, bos_token_id=None, eos_token_id=None, **SIZES)
    return transformers.LlamaForCausalLM(config)


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=WORDS, **SIZES))


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    )


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=4, **SIZES))


def resnet():
    blocks = nn.Sequential(*(torchvision.models.resnet.BasicBlock(32, 32) for _ in range(4)))
    return nn.Sequential(nn.Conv2d(3, 32, 7, 4), blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def mlp(outputs=64):
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


def tokens(batch=8, length=32):
    return torch.randint(2, WORDS, (batch, length))


def ragged_tokens():
    return tokens(length=random.randint(8, 64))


def images(batch=16, side=32):
    return torch.randn(batch, 3, side, side)


def labels(batch=16, classes=10):
    return torch.randint(classes, (batch,))


def rows(batch=256):
    return torch.randn(batch, 64)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def trainer(model, train, evaluate, **settings):
    def examples(count):
        return [dict.fromkeys(("input_ids", "labels"), row) for row in tokens(count).tolist()]

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    metrics = settings.pop("compute_metrics", None)
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, **quiet, **settings)
    data = {"train_dataset": examples(train), "eval_dataset": examples(evaluate)}
    return transformers.Trainer(model, arguments, compute_metrics=metrics, **data)
