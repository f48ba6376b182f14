"""Fine-tunes a Llama of a billion weights under the Trainer. Its sixth batch has one row that is too long for the card.

The argument is JSON, with changes to the TrainingArguments.
"""

import json
import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
    use_cache=False,
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)

lengths = [512] * 56
lengths[42] = 38 * (torch.cuda.get_device_properties(0).total_memory >> 30)
rows = [torch.randint(config.vocab_size, (length,)) for length in lengths]


def collate(batch):
    tokens = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    return {"input_ids": tokens, "labels": tokens}


options = {"per_device_train_batch_size": 8, "bf16": True, **json.loads(sys.argv[1] if sys.argv[1:] else "{}")}
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    remove_unused_columns=False,
    **options,
)
Trainer(model, arguments, data_collator=collate, train_dataset=rows).train()
