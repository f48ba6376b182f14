"""A job of the `spill` benchmark, as it is or under a peer.

Usage: torch_job.py JOB [PEER]
It waits for a line with the bytes to leave free on the card, or 0, and prints its figures.
Without a card it runs small models on the host, which tries the script and nothing else.
"""

import hashlib
import json
import sys
import time

import accelerate
import torch
from ballast import leave_free
from diffusers.hooks import apply_group_offloading
from transformers import AutoModelForCausalLM, LlamaConfig

HAS_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_CARD else "cpu")
CARD = 0 if HAS_CARD else "cpu"
SHRINK = 1 if HAS_CARD else 32
LONG_STEP = 23
job, peer = [*sys.argv[1:], None][:2]
models = []


def llama(layers, width=4096, dtype=torch.bfloat16):
    width //= SHRINK
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": 4 * width // 512 or 1}
    with DEVICE:
        config = LlamaConfig(vocab_size=1024, num_hidden_layers=layers, max_position_embeddings=4096, **sizes)
        models.append(AutoModelForCausalLM.from_config(config, dtype=dtype))
    return models[-1]


def tokens(*shape):
    return torch.randint(1024, shape).to(DEVICE)


def in_turn():
    first, second, words = llama(11), llama(11), tokens(1, 4096 // SHRINK)
    return 3, lambda _: [model(words, use_cache=False).logits[0, -1].clone() for model in [first] + [second] * 20]


def passes():
    model, words = llama(22), tokens(1, 4096 // SHRINK)
    return 3, lambda _: [model(words, use_cache=False).logits[0, -1].clone() for _ in range(4)]


def generation():
    model, words = llama(22), tokens(1, 16)
    return 3, lambda _: [model.generate(words, do_sample=False, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)]


def trainer(steps, model, shape_of):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @torch.enable_grad()
    def step(number):
        words = tokens(*shape_of(number))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(words, labels=words, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return steps, step


def training():
    return trainer(12, llama(8, 2048, torch.float32), lambda _: (8, 1024 // SHRINK))


def long_batch():
    return trainer(36, llama(8, 2048, torch.float32), lambda step: (16 if step == LONG_STEP else 8, 1024 // SHRINK))


def dispatch_model():
    """Four fifths of the layers stay on the card."""
    for model in models:
        layers = len(model.model.layers)
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], CARD)
        places |= {f"model.layers.{it}": CARD if it < round(layers * 4 / 5) else "cpu" for it in range(layers)}
        # It keeps an offloaded weight wherever it finds it, so on the card it would copy nothing.
        accelerate.dispatch_model(model.cpu(), places)


def model_cpu_offload():
    """The hooks that Diffusers' enable_model_cpu_offload puts on a pipeline's models. Returns what ends a request."""
    hook = None
    for model in models:
        _, hook = accelerate.cpu_offload_with_hook(model, DEVICE, prev_module_hook=hook)
    return hook.offload


def group_offloading():
    for model in models:
        apply_group_offloading(model.model, DEVICE, num_blocks_per_group=1, use_stream=HAS_CARD, record_stream=HAS_CARD)


def link_speed():
    """Bytes a second from pinned memory."""
    source, seconds = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True), []
    for _ in range(3):
        started = time.perf_counter()
        source.to(DEVICE)
        seconds.append(time.perf_counter() - started)
    return source.nbytes / min(seconds)


room = int(input("ready\n"))
torch.use_deterministic_algorithms(True)
torch.utils.deterministic.fill_uninitialized_memory = False
torch.set_grad_enabled(False)
torch.manual_seed(0)
if room and HAS_CARD:
    # A first product loads cuBLAS, so that its memory does not come out of the room.
    (torch.ones(8, 8, device=DEVICE) @ torch.ones(8, 8, device=DEVICE)).cpu()
    leave_free(room)
count, request = globals()[job]()
weights = sum(it.nbytes for model in models for it in model.parameters())
end_request = globals()[peer]() if peer else None
digest, seconds = hashlib.sha256(), []
for number in range(2 if peer else count):
    started = time.perf_counter()
    results = [it.float().cpu() for it in request(number)]
    if end_request:
        end_request()
    seconds.append(time.perf_counter() - started)
    digest.update(repr([it.tolist() for it in results]).encode())
figures = {"seconds": seconds, "result": digest.hexdigest(), "weights": weights, "peak": weights, "link": 50e9}
figures["long_step"] = LONG_STEP
if HAS_CARD:
    figures["peak"] = torch.cuda.max_memory_allocated()
    figures["link"] = None if room else link_speed()
print("FIGURES", json.dumps(figures))
