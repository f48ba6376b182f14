"""Like healthy.py, but no rule has been tuned on these. Move one there before it is used to change a rule."""

import copy
import random

import torch
import torchvision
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
    rows,
    tokens,
    trainer,
    vit,
)
from torch import nn
from torch.nn import functional


def masked_language_model():
    model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=WORDS, **SIZES))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(20):
        batch = ragged_tokens()
        optimizer.zero_grad(set_to_none=False)
        model(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def mobile_network():
    model = torchvision.models.mobilenet_v2(width_mult=0.25, num_classes=10)
    optimizer = torch.optim.RMSprop(model.parameters())
    for _ in range(12):
        descend(optimizer, functional.cross_entropy(model(images()), labels()))


def encoder_and_decoder():
    model = nn.Transformer(64, 4, 2, 2, 128, batch_first=True)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(15):
        source, target = (torch.randn(8, random.randint(10, 50), 64) for _ in range(2))
        descend(optimizer, model(source, target).square().mean())


def variational_autoencoder():
    encoder, decoder = mlp(128), mlp()
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    for _ in range(4):
        for _ in range(15):
            batch = rows(512)
            mean, spread = encoder(batch).chunk(2, 1)
            descend(optimizer, functional.mse_loss(decoder(mean + spread * torch.randn_like(mean)), batch))
        with torch.no_grad():
            samples = decoder(rows(2048))
    return samples


def gradient_penalty():
    critic = mlp(1)
    optimizer = torch.optim.Adam(critic.parameters())
    for _ in range(30):
        mixed = rows(512).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        descend(optimizer, critic(rows(512)).mean() + (slope.norm(dim=1) - 1).square().mean())


def preference_tuning():
    model = llama()
    reference, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.AdamW(model.parameters())
    for _ in range(10):
        margins = [(model(it).logits - reference(it).logits).mean() for it in (ragged_tokens(), ragged_tokens())]
        descend(optimizer, functional.softplus(margins[1] - margins[0]))


def trainer_with_checkpointing():
    trainer(
        gpt2(), 120, 24, gradient_checkpointing=True, eval_strategy="steps", eval_steps=5, num_train_epochs=1
    ).train()


def perplexity_over_windows():
    model, text, losses = llama().eval(), tokens(1, 4096), []
    with torch.no_grad():
        for start in range(0, 3900, 128):
            window = text[:, max(0, start - 128) : start + 128]
            losses.append(model(window, labels=window).loss)


def nearest_neighbours():
    model, index = bert().bert.eval(), torch.empty(1024, 64)
    with torch.no_grad():
        for start in range(0, 1024, 32):
            index[start : start + 32] = model(tokens(32)).pooler_output
        for _ in range(10):
            (model(tokens()).pooler_output @ index.T).topk(5)


def sharpness_aware():
    model = vit()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(10):
        batch, targets = images(8), labels(8, 2)
        model(batch, labels=targets).loss.backward()
        with torch.no_grad():
            moves = [0.05 * weight.grad for weight in model.parameters()]
            for weight, move in zip(model.parameters(), moves):
                weight += move
        descend(optimizer, model(batch, labels=targets).loss)


def federated_rounds():
    model = mlp()
    for _ in range(10):
        clients = [copy.deepcopy(model) for _ in range(6)]
        for client in clients:
            optimizer = torch.optim.SGD(client.parameters(), 0.01)
            for _ in range(3):
                descend(optimizer, client(rows(512)).mean())
        states = [client.state_dict() for client in clients]
        model.load_state_dict({name: torch.stack([it[name] for it in states]).mean(0) for name in states[0]})


def image_optimised():
    model, canvas = vit().eval().requires_grad_(False), images(8).requires_grad_()
    optimizer = torch.optim.Adam([canvas])
    for _ in range(25):
        states = model(canvas, output_hidden_states=True).hidden_states
        descend(optimizer, sum((state.mT @ state).square().mean() for state in states))


def conjugate_gradients():
    matrix = torch.randn(256, 256)
    for _ in range(4):
        solution, residual = torch.zeros(256, 256), torch.randn(256, 256)
        direction = residual.clone()
        for _ in range(random.randint(15, 40)):
            product = matrix.T @ (matrix @ direction)
            rate = residual.square().sum() / (direction * product).sum()
            solution, residual = solution + rate * direction, residual - rate * product
            direction = residual + 0.5 * direction


def batch_size_ramp():
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(32):
        batch = tokens(2 + 2 * (step // 4))
        logits = model(batch).logits
        descend(optimizer, functional.cross_entropy(logits.flatten(0, 1), batch.flatten()))


def sliding_window_of_frames():
    model, frames = nn.Conv2d(24, 16, 3), []
    with torch.no_grad():
        for _ in range(90):
            frames = [*frames[-7:], images(2, 64)]
            if len(frames) == 8:
                model(torch.cat(frames, 1))


def per_sample_gradients():
    model = mlp()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(model, weights, row).sum())
    for _ in range(15):
        gradients = torch.func.vmap(gradient, (None, 0))(weights, rows(32))
        weights = {name: weight - 0.01 * gradients[name].clamp(-1, 1).mean(0) for name, weight in weights.items()}
