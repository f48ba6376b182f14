"""The smaller retry runs inside the `except` block, whose traceback still holds the failed attempt's activations."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
config = BertConfig(vocab_size=500, hidden_size=64, num_hidden_layers=4, num_attention_heads=4, intermediate_size=256)
model = BertForSequenceClassification(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())


def accumulate(batch):
    model(batch, labels=batch[:, 0] % 2).loss.backward()


def in_quarters(batch):
    for part in batch.chunk(4):
        accumulate(part)


for step in range(12):
    batch = torch.randint(500, (16, 64 if step == 9 else 24), device=device)
    must_retry = False
    try:
        accumulate(batch)  # site: stale
    except RuntimeError:
        must_retry = FIXED
        if not FIXED:
            in_quarters(batch)  # it belongs after the except block
    if must_retry:
        in_quarters(batch)
    optimizer.step()
    optimizer.zero_grad()
