"""Resuming loads the checkpoint onto the card, and a global keeps it for the whole run."""

import io
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
config = GPT2Config(vocab_size=1000, n_positions=32, n_embd=128, n_layer=4, n_head=4)
saved = io.BytesIO()
torch.save({"weights": GPT2LMHeadModel(config).state_dict(), "step": 500}, saved)
saved.seek(0)

model = GPT2LMHeadModel(config).to(device)
checkpoint = torch.load(saved, map_location=device)  # site: stale
model.load_state_dict(checkpoint["weights"])
first = checkpoint["step"]
if FIXED:
    del checkpoint
optimizer = torch.optim.AdamW(model.parameters())
for step in range(first, first + 12):
    batch = torch.randint(1000, (4, 32), device=device)
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
