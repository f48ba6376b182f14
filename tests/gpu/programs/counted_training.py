"""counted_training.py CASE: ordinary training that counts its own weights, gradients and optimizer state.

Each step accumulates two batches, so all the gradients are live at the peak. The count is taken before the last update,
at the NVTX mark `counted`.
"""

import json
import os
import sys
import tempfile

import torch
from torch import distributed

STEPS, WORDS, RANKS = 6, 8192, 4
counts = {}


def bytes_of(tensors):
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if torch.is_tensor(tensor))
    storages = (tensor.untyped_storage() for tensor in local if tensor.is_cuda)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def count(model, optimizer):
    torch.cuda.nvtx.mark("counted")
    counts["weights"] = bytes_of([*model.parameters(), *model.buffers()])
    counts["gradients"] = bytes_of(weight.grad for weight in model.parameters())
    counts["optimizer"] = bytes_of(value for state in optimizer.state.values() for value in state.values())


def llama(layers=6):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": layers}
    with torch.device("cuda"):
        return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


def language_loss(model):
    tokens = torch.randint(WORDS, (8, 256), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        return model(tokens, labels=tokens).loss


def train(model, optimizer, loss_of):
    for step in range(STEPS):
        for _ in range(2):
            loss_of(model).backward()
        if step == STEPS - 1:
            count(model, optimizer)
        optimizer.step()
        optimizer.zero_grad()


def train_language_model(model):
    train(model, torch.optim.AdamW(model.parameters()), language_loss)


def transformer():
    train_language_model(llama())


def checkpointed():
    model = llama()
    model.gradient_checkpointing_enable()
    train_language_model(model.train())


def cnn():
    import torchvision

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    train(model, optimizer, lambda model: model(torch.randn(16, 3, 224, 224, device="cuda")).square().mean())


def lora():
    import peft
    import transformers

    class Counter(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
            if state.global_step == STEPS - 1:
                count(model, optimizer)

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(WORDS, (128, 256)).tolist()]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, gradient_accumulation_steps=2, bf16=True, **quiet
        )
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Counter()]).train()


def be_one_of_several_ranks():
    """The collectives do nothing, so that one GPU holds what one rank of a real job would."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    be_one_of_several_ranks()
    model = llama()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    train_language_model(FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    be_one_of_several_ranks()
    model, mesh = llama(), distributed.init_device_mesh("cuda", (RANKS,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    train_language_model(model)


def ddp():
    distributed.init_process_group("gloo", rank=0, world_size=1, store=distributed.HashStore())
    train_language_model(torch.nn.parallel.DistributedDataParallel(llama()))


def compiled():
    layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True)
    model = torch.compile(torch.nn.TransformerEncoder(layer, 2).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    train(model, optimizer, lambda model: model(torch.randn(32, 512, 512, device="cuda")).square().mean())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("FIGURES", json.dumps({"pid": os.getpid(), "peak": torch.cuda.max_memory_allocated(), **counts}))
