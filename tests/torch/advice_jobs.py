"""Jobs that run out of memory, and follow the words in $ADVICE. Each prints a figure of its results."""

import os
import re
import sys

import lightning
import peft
import simulated_card
import timm
import torch
import torch_geometric
import torchvision
from datasets import Dataset
from diffusers import AutoencoderKL, UNet2DModel
from lightning.pytorch import strategies
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.distributed import fsdp
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer

QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def told(words):
    return words in os.environ.get("ADVICE", "")


def said(pattern, otherwise, **variables):
    """The value of the code that the advice has in the pattern's group."""
    found = re.search(pattern, os.environ.get("ADVICE", ""))
    return eval(found[1], globals(), variables) if found else otherwise


def options(pattern):
    """The same for keyword arguments."""
    found = re.findall(pattern, os.environ.get("ADVICE", ""))
    return eval(f"dict({', '.join(found)})")


def lowered(what, batch):
    divided = batch // said(rf"Divide {re.escape(what)} by (\d+)", 1)
    return said(rf"Lower {re.escape(what)} from {batch} to (\d+)", divided)


def pretend(package, version):
    """The advice goes by the version that a package says it has."""
    sys.modules[package].__version__ = version


def show(*tensors):
    print("RESULT", sum(tensor.detach().double().abs().sum().item() for tensor in tensors))


def show_gradients(optimizer):
    show(*(weight.grad for weight in optimizer.param_groups[0]["params"]))


def llama(kind=LlamaForCausalLM, **changes):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
    return kind(LlamaConfig(**{**sizes, "num_attention_heads": 4, "pad_token_id": 1, **changes}))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", "_", ".", *"abcdefgh"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token=".", model_input_names=names)


def from_pretrained(kind=LlamaForCausalLM, given=(), **changes):
    with simulated_card.on_host():
        llama(kind, **changes).save_pretrained("saved")
        return kind.from_pretrained("saved", **{**dict(given), **options(r"pass (\S+=\S+) to from_pretrained")})


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(x)))


def layers(width, count=4):
    return nn.Sequential(*(Layer(width) for _ in range(count)))


def unfrozen_base():
    model = nn.Sequential(layers(128), nn.Linear(128, 4))
    if told("call model.requires_grad_(False), and then requires_grad_(True)"):
        model.requires_grad_(False)
        model[1].requires_grad_(True)
    optimizer = torch.optim.AdamW(model[1].parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 128)).square().mean().backward()
        optimizer.step()
    show_gradients(optimizer)


def embedder():
    model = llama(LlamaModel, num_hidden_layers=12).eval()
    model.config.use_cache = said(r"set config.use_cache = (\w+) on `model`", True)
    with torch.inference_mode():
        for length in (8, 8, 64):
            last = model(torch.randint(64, (8, length))).last_hidden_state[:, -1].clone()
    show(last)


def kept_scores():
    model = llama(vocab_size=1024, num_hidden_layers=2, hidden_size=16)
    optimizer = torch.optim.SGD(model.parameters())
    for length in (8, 8, 64):
        optimizer.zero_grad()
        tokens = torch.randint(1024, (8, length))
        outputs = model(tokens, labels=tokens)
        loss = outputs.loss
        if told("`del outputs` before backward()"):
            del outputs
        loss.backward()
        optimizer.step()
    show_gradients(optimizer)


def loaded_twice():
    model = layers(128).eval()
    served = model if told("use one model for both `model` and `served`") else layers(128).eval()
    served.load_state_dict(model.state_dict())
    with torch.no_grad():
        for rows in (2, 2, 256):
            answer = served(torch.ones(rows, 128))
    show(answer)


def language_model(is_switched_on=False):
    model = llama(num_hidden_layers=6, use_cache=False).eval()
    if is_switched_on or told("call gradient_checkpointing_enable() on model"):
        model.gradient_checkpointing_enable()
    if told("model.train()") or told("and then train()"):
        model.train()
    optimizer = torch.optim.SGD(model.parameters())
    for length in (4, 4, 32):
        optimizer.zero_grad()
        tokens = torch.randint(64, (8, length))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    show_gradients(optimizer)


def inactive_checkpointing():
    language_model(is_switched_on=True)


def distances():
    model = nn.Linear(8, 48)
    optimizer = torch.optim.SGD(model.parameters())
    for frames in (16, 16, 64):
        optimizer.zero_grad()
        x, y = model(torch.randn(2, frames, 8)), torch.randn(2, frames, 48)
        if told("torch.cdist(x, y)"):
            squares = torch.cdist(x, y).square()
        else:
            squares = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
        squares.mean().backward()
        optimizer.step()
    show_gradients(optimizer)


def nearest_neighbours():
    points, centres = torch.randn(256, 32), torch.randn(64, 32)
    chunks = points.chunk(said(r"into (\d+) chunks", 1))
    show(torch.cat([(rows[:, None] - centres).abs().amax(-1) for rows in chunks]))


def own_loop(make=lambda: layers(32, 6)):
    model = make()
    optimizer = torch.optim.SGD(model.parameters())
    batch = lowered("the batch size", 8)
    assert 8 // batch == said(r"run (\d+) times as many batches", 1)
    checkpointed = said(r"The first (\d+) would do", len(model)) if told("torch.utils.checkpoint.checkpoint(") else 0
    for length in (4, 4, 64):
        optimizer.zero_grad()
        for x in torch.randn(8, 32, length).mT.contiguous().split(batch):
            with torch.autocast("cpu", torch.bfloat16, enabled=told('torch.autocast("cuda", torch.bfloat16)')):
                for layer in model[:checkpointed]:
                    x = checkpoint(layer, x, use_reentrant=False)
                loss = (model[checkpointed:] if checkpointed else model)(x).float().square().mean()
            (loss / said(r"divide each mean loss by (\d+)", 1)).backward()
        optimizer.step()
    show_gradients(optimizer)


class Normalised(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.norm(super().forward(x).mT).mT


def batch_norm():
    own_loop(lambda: nn.Sequential(*(Normalised(32) for _ in range(6))))


def large_state(kind=torch.optim.AdamW):
    model = layers(128)
    if told("use torch.optim.Adafactor"):
        optimizer = torch.optim.Adafactor(model.parameters())
    else:
        # On a card, that is the default.
        optimizer = kind(model.parameters(), **(options(rf"pass (\S+) to {kind.__name__}") or {"foreach": True}))
    for _ in range(3):
        model(torch.ones(2, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    show(*model.parameters())


def trainer(model, rows, kind=Trainer, label=lambda row: row, **given):
    given |= options(r"set (\S+) in TrainingArguments")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        given[name] = lowered(name, given.get(name, 8))
    accumulated = given.get("gradient_accumulation_steps", 1)
    given["gradient_accumulation_steps"] = accumulated * said(r"multiply gradient_accumulation_steps by (\d+)", 1)
    rows = [{"input_ids": row, "labels": label(row)} for row in rows.tolist()]
    arguments = TrainingArguments("out", max_steps=2, **QUIET, **given)
    made = kind(model, arguments, train_dataset=rows, eval_dataset=rows)
    if told("trainer.model_accepts_loss_kwargs = False"):
        made.model_accepts_loss_kwargs = False
    return made


def trainer_activations():
    print("RESULT", trainer(llama(num_hidden_layers=6), torch.randint(64, (16, 32))).train().training_loss)


def trainer_classifier():
    model = llama(LlamaForSequenceClassification, num_hidden_layers=6)
    print("RESULT", trainer(model, torch.randint(2, 64, (16, 32)), label=lambda row: row[0] % 2).train().training_loss)


def trainer_own_loss():
    class Smoothing(Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"]).logits
            return functional.cross_entropy(logits.mT, inputs["labels"], label_smoothing=0.1)

    running = trainer(llama(num_hidden_layers=6), torch.randint(64, (16, 32)), Smoothing)
    print("RESULT", running.train().training_loss)


def trainer_state():
    model = llama(vocab_size=1024, hidden_size=64, intermediate_size=256, num_hidden_layers=6).bfloat16()
    print("RESULT", trainer(model, torch.randint(64, (2, 4)), per_device_train_batch_size=1).train().training_loss)


def trainer_evaluation():
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 32}
    running = trainer(llama(vocab_size=512, num_hidden_layers=2), torch.randint(64, (32, 16)), **sizes)
    running.train()
    print("RESULT", running.evaluate()["eval_loss"])


def preferences():
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 3}
    model = llama(**sizes)
    reference = None if told("pass no ref_model") else llama(**sizes)
    if reference:
        reference.load_state_dict(model.state_dict())
    pairs = Dataset.from_list([{"prompt": "a b", "chosen": " c d", "rejected": " e"}] * 2)
    given = {"per_device_train_batch_size": 1, "bf16": False, **options(r"set (\S+) in DPOConfig")}
    arguments = DPOConfig("out", max_steps=2, **QUIET, **given)
    running = DPOTrainer(model, reference, args=arguments, train_dataset=pairs, processing_class=tokenizer())
    print("RESULT", running.train().training_loss)


class Lit(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.layers = layers(width, 6)

    def training_step(self, batch):
        return self.layers(batch).float().square().mean()

    def configure_optimizers(self):
        if told("return torch.optim.Adafactor from configure_optimizers"):
            return torch.optim.Adafactor(self.parameters())
        given = options(r"pass (\S+) to AdamW in configure_optimizers")
        return torch.optim.AdamW(self.parameters(), **(given or {"foreach": True}))


def fit(model, rows, **given):
    given |= options(r"pass (\S+) to the Trainer")
    given["accumulate_grad_batches"] = said(r"accumulate_grad_batches by (\d+)", 1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(rows, batch_size=lowered("the DataLoader's batch_size", 8))
    lightning.Trainer(max_steps=2, accelerator="cpu", enable_model_summary=False, **quiet, **given).fit(model, loader)
    show(*model.parameters())


def lightning_activations():
    fit(Lit(32), torch.randn(16, 64, 32))


def lightning_state():
    fit(Lit(128), torch.randn(16, 1, 128), precision="bf16-mixed", gradient_clip_val=1.0)


def loading():
    model = from_pretrained(hidden_size=64, intermediate_size=256, num_hidden_layers=6)
    simulated_card.move(model)
    show(model.generate(torch.randint(64, (1, 4)), max_new_tokens=2))


def loading_own():
    with simulated_card.on_host():
        model = layers(128).eval().to(said(r"call model.to\((\S+)\) before", torch.float32))
    simulated_card.move(model)
    with torch.no_grad():
        show(model(torch.ones(1, 128, dtype=model[0].up.weight.dtype)))


def eager_attention():
    model = simulated_card.move(from_pretrained(LlamaModel, {"attn_implementation": "eager"}, use_cache=False))
    with torch.no_grad():
        for length in (64, 256):
            states = model(torch.randint(64, (1, length))).last_hidden_state
    show(states)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 48)

    def forward(self, x):
        queries, keys, values = self.project(x)[:, None].chunk(3, -1)
        if told("scaled_dot_product_attention"):
            return functional.scaled_dot_product_attention(queries, keys, values)[:, 0]
        return ((queries @ keys.mT / 4).softmax(-1) @ values)[:, 0]


def own_attention():
    model = nn.Sequential(*(Attention() for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters())
    for length in (64, 64, 256):
        optimizer.zero_grad()
        model(torch.randn(1, length, 16)).square().mean().backward()
        optimizer.step()
    show_gradients(optimizer)


def generation():
    model = llama(num_hidden_layers=6).eval()
    batches = torch.randint(3, 64, (16, 32)).split(lowered("the prompts in each call of generate()", 16))
    show(*(model.generate(prompts, min_new_tokens=3, max_new_tokens=3) for prompts in batches))


def sentence_model():
    with simulated_card.on_host():
        llama(LlamaModel, use_cache=False).save_pretrained("saved")
        tokenizer().save_pretrained("saved")
        model = SentenceTransformer("saved", device="cpu", **options(r"with (model_kwargs=\{.*?\})"))
    return simulated_card.move(model)


def sentences():
    batch = said(r"Lower the batch_size of encode\(\) from 32 to (\d+)", 32)
    show(torch.tensor(sentence_model().encode(["a b c d " * 8] * 32, batch_size=batch)))


def negatives():
    model = sentence_model().train()
    if told("gradient_checkpointing_enable()"):
        model.gradient_checkpointing_enable()
    loss = said(
        r"use (Cached.*?\))", losses.MultipleNegativesRankingLoss(model), model=model, batch_size=8, **vars(losses)
    )
    optimizer = torch.optim.SGD(model.parameters())
    for length in (1, 1, 12):
        optimizer.zero_grad()
        texts = [[f"{word} {other} " * length for word in "abcdefgh"] for other in "ab"]
        loss([model.preprocess(column) for column in texts], None).backward()
        optimizer.step()
    show_gradients(optimizer)


def decoding():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=2, sample_size=32).eval()
    if told("call vae.enable_tiling()"):
        vae.enable_tiling()
    with torch.no_grad():
        show(vae.decode(torch.randn(1, 4, 64, 64)).sample)


def denoising():
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = UNet2DModel(**blocks, block_out_channels=(8, 8), norm_num_groups=2, add_attention=False)
    if told("call enable_gradient_checkpointing() on unet"):
        unet.enable_gradient_checkpointing()
    optimizer = torch.optim.SGD(unet.parameters())
    for side in (8, 8, 32):
        optimizer.zero_grad()
        unet(torch.randn(2, 3, side, side), 1).sample.square().mean().backward()
        optimizer.step()
    show_gradients(optimizer)


def full_graph():
    x, edge_index = torch.randn(128, 64), (torch.rand(128, 128) < 0.4).nonzero().T.contiguous()
    edge_index = said(r"give the layers (\S+ \S+) in place of edge_index", edge_index, x=x, edge_index=edge_index)
    model = torch_geometric.nn.GraphSAGE(64, 64, 3)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(x, edge_index).square().mean().backward()
        optimizer.step()
    show_gradients(optimizer)


def two_equal_steps(model, loss, kind=torch.optim.AdamW):
    """So that the job dies in its first."""
    optimizer = kind(weight for weight in model.parameters() if weight.requires_grad)
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    show_gradients(optimizer)


def adapters(**sizes):
    settings = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(llama(**{"num_hidden_layers": 6, "use_cache": False, **sizes}), settings)
    if told("call gradient_checkpointing_enable("):
        model.gradient_checkpointing_enable(said(r"gradient_checkpointing_enable\((\S+ \S+)\) on", None))
    tokens = torch.randint(64, (8, 32))
    two_equal_steps(model, lambda: model(tokens, labels=tokens).loss)


def adapters_with_many_words():
    adapters(vocab_size=4096, num_hidden_layers=3)


def translation():
    sizes = {"vocab_size": 64, "d_model": 32, "max_position_embeddings": 64, "dropout": 0.0, "use_cache": False}
    for stage in ("encoder", "decoder"):
        sizes |= {f"{stage}_layers": 4, f"{stage}_attention_heads": 4, f"{stage}_ffn_dim": 128}
    model = BartForConditionalGeneration(BartConfig(**sizes))
    source, target = torch.randint(4, 64, (8, 64)), torch.randint(4, 64, (8, 32))
    two_equal_steps(model, lambda: model(source, labels=target).loss)


def vision_transformer():
    model = timm.create_model("vit_tiny_patch16_224", img_size=96, embed_dim=48, depth=8, num_classes=10)
    images = torch.randn(16, 3, 96, 96)
    two_equal_steps(model, lambda: functional.cross_entropy(model(images), torch.arange(16) % 10), torch.optim.SGD)


def old_adapters():
    pretend("transformers", "4.44.2")
    adapters()


def other_optimizer():
    large_state(torch.optim.RMSprop)


def trainer_unfused():
    # As on a card.
    sys.modules["torch.optim.adam"]._default_to_fused_or_foreach = lambda *_, **__: (False, True)
    model = llama(hidden_size=64, intermediate_size=256, num_hidden_layers=6)
    running = trainer(model, torch.randint(64, (2, 4)), per_device_train_batch_size=1, optim="adamw_torch")
    print("RESULT", running.train().training_loss)


def lightning_full_precision():
    fit(Lit(128), torch.randn(16, 1, 128), gradient_clip_val=1.0)


def trained_broadcast():
    model = nn.Linear(8, 32)
    points, centres = torch.randn(256, 8), torch.randn(64, 32)

    def distances(rows):
        return (rows[:, None] - centres).abs().amax(-1)

    def loss():
        chunks = model(points).chunk(said(r"into (\d+) chunks", 1))
        if told("each under torch.utils.checkpoint"):
            return torch.cat([checkpoint(distances, rows, use_reentrant=False) for rows in chunks]).mean()
        return torch.cat([distances(rows) for rows in chunks]).mean()

    two_equal_steps(model, loss)


def loss_in_chunks(head, states, words, count=None):
    def part(rows, wanted):
        return functional.cross_entropy(head(rows), wanted, reduction="sum")

    chunks = zip(states.flatten(0, 1).chunk(8), words.flatten().chunk(8))
    return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks) / (count or words.numel())


BY_HAND = "the last linear layer and the loss on an eighth of the rows at a time, each under torch.utils.checkpoint"


def own_scores():
    model = nn.Sequential(nn.Embedding(64, 16), layers(16, 2), nn.Linear(16, 2048))
    words = torch.randint(64, (8, 32))
    if told(BY_HAND):
        two_equal_steps(model, lambda: loss_in_chunks(model[-1], model[:-1](words), words))
    else:
        two_equal_steps(model, lambda: functional.cross_entropy(model(words).flatten(0, 1), words.flatten()))


class ChunkingTrainer(Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None, **_):
        states = model.transformer(inputs["input_ids"], use_cache=False).last_hidden_state
        count = num_items_in_batch if told("divide the summed loss by num_items_in_batch") else None
        return loss_in_chunks(model.lm_head, states[:, :-1], inputs["labels"][:, 1:], count)


def trainer_scores():
    """Liger has no loss for GPT-2."""
    model = GPT2LMHeadModel(GPT2Config(vocab_size=2048, n_positions=32, n_embd=16, n_layer=2, n_head=2))
    kind = ChunkingTrainer if told(f"in the Trainer's compute_loss, run {BY_HAND}") else Trainer
    print(
        "RESULT", trainer(model, torch.randint(64, (32, 32)), kind, gradient_accumulation_steps=2).train().training_loss
    )


def many_calls():
    model = layers(32, 3)
    optimizer = torch.optim.SGD(model.parameters())
    for calls in (4, 4, 24):
        optimizer.zero_grad()
        losses = (model(torch.ones(64, 32)).square().mean() for _ in range(calls))
        for loss in losses if told("Call backward() after each") else [sum(losses)]:
            loss.backward()
        optimizer.step()
    show_gradients(optimizer)


def validation(keeps_graph=False):
    model = layers(32, 8)
    two_equal_steps(model, lambda: model(torch.ones(128, 32)).square().mean())
    rows = 512 if keeps_graph else 4096
    with torch.set_grad_enabled(keeps_graph and not told("under torch.no_grad()")):
        batches = torch.ones(1, 32).expand(rows, -1).split(lowered("the evaluation's batch size", rows))
        show(*(model.eval()(batch).sum().detach() for batch in batches))


def validation_with_graph():
    validation(keeps_graph=True)


class Offloaded(Layer):
    def forward(self, x):
        if not told("torch.autograd.graph.save_on_cpu(pin_memory=True)"):
            return super().forward(x)
        hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
        # Here its own copies go nowhere.
        pack, unpack = hooks.pack_hook, hooks.unpack_hook
        hooks.pack_hook, hooks.unpack_hook = simulated_card.on_host()(pack), lambda it: unpack(it).clone()
        with hooks:
            return super().forward(x)


def saved_activations():
    own_loop(lambda: nn.Sequential(*(Offloaded(32) for _ in range(6))))


def join_ranks():
    """As the first of as many ranks as the advice has, whose exchanges move nothing. Returns their mesh."""
    ranks = said(r"over (\d+) GPUs", 1)
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    return torch.distributed.init_device_mesh("cpu", (ranks,))


def fully_shard(model, is_layer):
    mesh = join_ranks()
    for module in [*filter(is_layer, model.modules()), model]:
        fsdp.fully_shard(module, mesh=mesh)


def wrapped(model, **given):
    join_ranks()
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **given)


def sharded_steps(model, loss):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    print("RESULT", len(optimizer.state), flush=True)
    # DTensor's destructors need the interpreter, which the rig does not take apart.
    os._exit(0)


def many_weights():
    model = layers(128, 8)
    if told("fully_shard to each layer and to the model, before you make the optimizer"):
        fully_shard(model, lambda it: isinstance(it, Layer))
    elif told("wrap the model in FullyShardedDataParallel"):
        model = wrapped(model, auto_wrap_policy=said(r"auto_wrap_policy=(\S+),", None, **vars(fsdp.wrap)))
    sharded_steps(model, lambda: model(torch.ones(2, 128)).square().mean())


def many_weights_in_old_torch():
    pretend("torch", "2.4.1")
    many_weights()


def lightning_weights():
    """Lightning shards only on cards, so FSDP gets the strategy's options from us."""
    model = Lit(128)
    if strategy := said(r"pass strategy=(\S+) and devices=\d+ to", None, **vars(strategies)):
        model.layers = wrapped(model.layers, **strategy.kwargs)
        sharded_steps(model, lambda: model.training_step(torch.ones(2, 128)))
    else:
        fit(model, torch.randn(16, 1, 128))


def trainer_weights():
    """Accelerate shards only on cards, so FSDP gets the arguments' policy from us."""
    model, tokens = llama(hidden_size=64, intermediate_size=256, num_hidden_layers=8), torch.randint(64, (2, 4))
    if given := options(r"set (fsdp=.*) in TrainingArguments"):
        policy = TrainingArguments("out", **QUIET, **given).fsdp_plugin_args["auto_wrap_policy"]
        units = model._no_split_modules if policy == "TRANSFORMER_BASED_WRAP" else ()
        fully_shard(model, lambda it: type(it).__name__ in units)
        sharded_steps(model, lambda: model(tokens, labels=tokens).loss)
    else:
        print("RESULT", trainer(model, tokens, per_device_train_batch_size=1).train().training_loss)


def old_trainer_weights():
    pretend("transformers", "4.57.1")
    trainer_weights()


def convnext():
    stage = torchvision.models.convnext.CNBlockConfig
    model = torchvision.models.ConvNeXt([stage(16, 32, 2), stage(32, 48, 3), stage(48, None, 2)], num_classes=10)
    images = torch.randn(int(sys.argv[1]), 3, 32, 32)
    two_equal_steps(model, lambda: model(images).square().mean())


def summed_for_the_log():
    """As in PyTorch 2.4, the graphs do not show what they have saved."""
    del torch._C._autograd.SavedTensor.data
    model, total = layers(32, 2), 0
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(40):
        optimizer.zero_grad()
        model(torch.randn(64, 32)).square().mean().backward()
        optimizer.step()
        loss = model(torch.randn(64, 32)).square().mean()
        total = total + (loss.item() if told("loss.item()") else loss)
    show(torch.as_tensor(total))
