"""A checkpoint was loaded onto the card and is never used again. The last batch does not fit beside it."""

import io

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.cuda.set_per_process_memory_fraction(5.5 * (1 << 30) / torch.cuda.get_device_properties(0).total_memory)
config = LlamaConfig(num_hidden_layers=8, hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())


def step(batch, length):
    tokens = torch.randint(0, 32000, (batch, length), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


step(1, 64)
saved = io.BytesIO()
torch.save({"model": model.state_dict(), "ema": {k: v.clone() for k, v in model.state_dict().items()}}, saved)
saved.seek(0)
checkpoint = torch.load(saved)  # site: stale
model.load_state_dict(checkpoint["model"])
for length in (128, 128, 128, 128, 512):
    step(4, length)
