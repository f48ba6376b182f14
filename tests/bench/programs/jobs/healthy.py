"""Jobs whose memory is bounded. On too small a card, each has a true peak."""

import collections
import copy
import functools
import random

import peft
import torch
import transformers
from parts import (
    SIZES,
    WORDS,
    bert,
    descend,
    gpt2,
    images,
    labels,
    llama,
    mlp,
    ragged_tokens,
    resnet,
    rows,
    t5,
    tokens,
    trainer,
    vit,
)
from torch import nn
from torch.nn import functional


def language_model():
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(25):
        batch = tokens()
        descend(optimizer, model(batch, labels=batch).loss)


def ragged_batches_with_evaluation():
    model = bert()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model.train()
        for _ in range(12):
            descend(optimizer, model(ragged_tokens(), labels=labels(8, 2)).loss)
        model.eval()
        with torch.no_grad():
            torch.cat([model(ragged_tokens()).logits for _ in range(8)]).argmax(1)


def convolutions():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(20):
        descend(optimizer, functional.cross_entropy(model(images()), labels()))


def trainer_with_accumulation():
    trainer(llama(), 160, 32, gradient_accumulation_steps=4, eval_strategy="epoch", num_train_epochs=2).train()


def many_generations():
    model = llama().eval()
    for _ in range(10):
        model.generate(tokens(4, random.randint(8, 24)), max_new_tokens=16)


def one_long_generation():
    gpt2().eval().generate(tokens(16, 4), max_new_tokens=120)


def beam_search():
    model = t5().eval()
    for _ in range(6):
        model.generate(tokens(4), num_beams=4, max_new_tokens=12, min_new_tokens=12)


def decoding_by_hand():
    model, latest, cache = gpt2().eval(), tokens(16, 4), None
    with torch.no_grad():
        for _ in range(80):
            output = model(latest, past_key_values=cache, use_cache=True)
            latest, cache = output.logits[:, -1:].argmax(2), output.past_key_values


def decoding_without_a_cache():
    model, text = gpt2().eval(), tokens(4, 4)
    with torch.no_grad():
        for _ in range(60):
            logits = model(text, use_cache=False).logits
            text = torch.cat([text, logits[:, -1:].argmax(2)], 1)


def truncated_backpropagation():
    model, state = nn.LSTM(64, 64, 2), None
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        output, state = model(torch.randn(20, 32, 64), state)
        descend(optimizer, output.square().mean())
        state = tuple(part.detach() for part in state)


def unrolled_cell():
    cell = nn.GRUCell(64, 64)
    optimizer = torch.optim.Adam(cell.parameters())
    for length in [20, 25, 18, 22, 30, 24, 21, 90, 20, 26]:
        state = None
        for _ in range(length):
            state = cell(rows(), state)
        descend(optimizer, state.mean())


def adversarial():
    generator, critic = mlp(), mlp(1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for _ in range(12):
        for _ in range(3):
            descend(optimizers[1], critic(generator(rows()).detach()).mean() - critic(rows()).mean())
        descend(optimizers[0], -critic(generator(rows())).mean())


def bounded_replay():
    policy, memory = mlp(), collections.deque(maxlen=40)
    target, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters())
    for step in range(120):
        memory.append(rows(8))
        batch = torch.cat(random.choices(memory, k=128))
        descend(optimizer, functional.mse_loss(policy(batch), target(batch).detach()))
        if step % 20 == 0:
            target.load_state_dict(policy.state_dict())


def checkpointed():
    model = llama().train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        batch = tokens(16)
        descend(optimizer, model(batch, labels=batch).loss)


def adapters():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    for _ in range(15):
        batch = ragged_tokens()
        descend(optimizer, model(batch, labels=batch).loss)


def averaged_and_best_weights():
    model = vit()
    average, optimizer = torch.optim.swa_utils.AveragedModel(model), torch.optim.AdamW(model.parameters())
    for step in range(24):
        with torch.autocast("cpu"):
            loss = model(images(8), labels=labels(8, 2)).loss
        descend(optimizer, loss)
        average.update_parameters(model)
        if step % 4 == 3:
            best = copy.deepcopy(model.state_dict())
    return best


def layers_in_a_plain_loop():
    weights = [torch.randn(64, 64).mul_(0.1).requires_grad_() for _ in range(40)]
    optimizer = torch.optim.SGD(weights, 0.01)
    for _ in range(10):
        hidden = rows(1024)
        for weight in weights:
            hidden = hidden + torch.tanh(hidden @ weight)
        descend(optimizer, hidden.mean())


def modules_in_a_plain_loop():
    blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 128) for _ in range(24))
    optimizer = torch.optim.SGD(blocks.parameters(), 0.01)
    for _ in range(5):
        hidden = torch.randn(32, 8, 64)
        for block in blocks:
            hidden = block(hidden)
        descend(optimizer, hidden.mean())


def quasi_newton():
    model, inputs, targets = mlp(), rows(1024), rows(1024)
    optimizer = torch.optim.LBFGS(model.parameters(), history_size=8, max_iter=10)

    def closure():
        optimizer.zero_grad()
        loss = functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)


def denoising():
    model = mlp()
    with torch.inference_mode():
        for _ in range(3):
            sample = rows(1024)
            for _ in range(30):
                sample = 0.9 * sample - 0.1 * model(sample) + 0.01 * torch.randn_like(sample)


def sweep():
    for rate in range(1, 9):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), rate / 1000)
        for _ in range(8):
            descend(optimizer, model(rows(1024)).square().mean())


def meta_learning():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(8):
        weights = dict(model.named_parameters())
        for _ in range(10):
            loss = torch.func.functional_call(model, weights, rows()).square().mean()
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: it - 0.01 * gradient for (name, it), gradient in zip(weights.items(), gradients)}
        descend(optimizer, torch.func.functional_call(model, weights, rows()).square().mean())


def curriculum():
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in range(8, 104, 4):
        batch = tokens(length=length)
        output = model(batch, labels=batch)
        descend(optimizer, output.loss)


def progressive_resizing():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for side in (16, 32, 48, 64):
        for _ in range(6):
            batch = images(side=side)
            descend(optimizer, functional.cross_entropy(model(batch), labels()))


def translation():
    model = t5()
    optimizer = transformers.Adafactor(model.parameters())
    for _ in range(20):
        descend(optimizer, model(ragged_tokens(), labels=ragged_tokens()).loss)


def mixture_of_experts():
    config = transformers.MixtralConfig(vocab_size=WORDS, num_key_value_heads=4, num_local_experts=4, **SIZES)
    model = transformers.MixtralForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(10):
        batch = tokens()
        descend(optimizer, model(batch, labels=batch).loss)


def distillation():
    teacher, student = llama().eval(), gpt2()
    optimizer = torch.optim.AdamW(student.parameters())
    for _ in range(15):
        batch = ragged_tokens()
        with torch.no_grad():
            target = teacher(batch).logits.softmax(2)
        descend(optimizer, functional.kl_div(student(batch).logits.log_softmax(2), target, reduction="batchmean"))


def train_and_validate_in_one_loop():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(4):
        for phase, steps in (("train", 12), ("validate", 6)):
            correct = 0
            for _ in range(steps):
                targets = labels()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(images())
                    if phase == "train":
                        descend(optimizer, functional.cross_entropy(outputs, targets))
                correct += (outputs.argmax(1) == targets).sum()


def rollouts():
    policy = mlp()
    optimizer = torch.optim.Adam(policy.parameters())
    for _ in range(6):
        with torch.no_grad():
            rollout = [policy(rows(32)) for _ in range(32)]
        for _ in range(3):
            for batch in torch.cat(rollout).chunk(4):
                descend(optimizer, policy(batch).mean())


def policy_gradient():
    policy = mlp()
    optimizer = torch.optim.Adam(policy.parameters())
    for episode in range(25):
        chosen = [policy(rows(32)).log_softmax(1)[:, 0] for _ in range(random.randint(10, 20 + 2 * episode))]
        descend(optimizer, torch.stack(chosen).mean())


def queue_of_negatives():
    encoder = vit().vit
    follower, queue = copy.deepcopy(encoder), torch.empty(0, 64)
    optimizer = torch.optim.AdamW(encoder.parameters())
    for _ in range(40):
        with torch.no_grad():
            keys = follower(images(8)).last_hidden_state[:, 0]
            queue = torch.cat([keys, queue])[:96].clone()
        descend(optimizer, (encoder(images(8)).last_hidden_state[:, 0] @ queue.T).logsumexp(1).mean())


def masks_cached_by_length():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    optimizer = torch.optim.Adam(layer.parameters())
    mask = functools.cache(nn.Transformer.generate_square_subsequent_mask)
    for _ in range(120):
        length = 16 * random.randint(1, 10)
        descend(optimizer, layer(torch.randn(2, length, 64), mask(length)).mean())


def features_extracted_then_fitted():
    encoder, head = bert().bert.eval(), mlp()
    with torch.no_grad():
        features = [encoder(tokens(16)).pooler_output for _ in range(12)]
    optimizer = torch.optim.Adam(head.parameters())
    for _ in range(20):
        for batch in features:
            descend(optimizer, head(batch).mean())


def gradual_unfreezing():
    model = bert().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    for part in [model.classifier, *reversed(model.bert.encoder.layer), model.bert.embeddings]:
        part.requires_grad_()
        for _ in range(5):
            descend(optimizer, model(tokens(), labels=labels(8, 2)).loss)


def adversarial_examples():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(6):
        batch, targets = images(), labels()
        for _ in range(7):
            batch.requires_grad_()
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model(batch), targets), batch)
            batch = batch.detach() + 0.01 * gradient.sign()
        descend(optimizer, functional.cross_entropy(model(batch), targets))


def graphs_of_many_sizes():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
    optimizer = torch.optim.Adam(layers.parameters())
    for _ in range(50):
        nodes = int(random.lognormvariate(5.5, 0.6))
        hidden, (sources, targets) = rows(nodes), torch.randint(nodes, (2, 4 * nodes))
        for layer in layers:
            hidden = torch.zeros_like(hidden).index_add(0, targets, layer(hidden)[sources]).relu()
        descend(optimizer, hidden.mean())


def clustering():
    points = rows(4096)
    for count in (8, 16, 32, 64, 128):
        centres = points[:count].clone()
        for _ in range(10):
            nearest = torch.cdist(points, centres).argmin(1)
            centres = torch.zeros_like(centres).index_reduce(0, nearest, points, "mean", include_self=False)


def batches_sorted_by_length():
    model = bert().eval()
    with torch.no_grad():
        for length in sorted(random.randint(64, 128) for _ in range(40)):
            batch = tokens(length=length)
            output = model(batch, output_hidden_states=True)
    return output


def chat_with_a_growing_prompt():
    model, history = llama().eval(), tokens(2, 8)
    for _ in range(14):
        history = model.generate(torch.cat([history, tokens(2, 6)], 1), max_new_tokens=6)


def sampled_fine_tuning():
    model = gpt2()
    reference, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    for _ in range(6):
        samples = model.generate(tokens(8, 8), max_new_tokens=20, do_sample=True)
        with torch.no_grad():
            baseline = reference(samples).logits
        descend(optimizer, (model(samples).logits - baseline).square().mean())


def summed_micro_batches():
    model = bert()
    optimizer = torch.optim.AdamW(model.parameters())
    for count in (2, 3, 4, 3, 4, 12, 4):
        descend(optimizer, sum(model(tokens(4), labels=labels(4, 2)).loss for _ in range(count)))


def cross_validation():
    for _ in range(7):
        model = resnet()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(6):
            descend(optimizer, functional.cross_entropy(model(images()), labels()))
        with torch.no_grad():
            scores = torch.cat([model(images()) for _ in range(5)])
    return scores


def last_checkpoints():
    model, kept = bert(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(45):
        descend(optimizer, model(tokens(), labels=labels(8, 2)).loss)
        if step % 3 == 2:
            kept = [*kept[-2:], copy.deepcopy(model.state_dict())]
