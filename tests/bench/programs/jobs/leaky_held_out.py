"""Like leaky.py, but no rule has been tuned on these. Move one there before it is used to change a rule."""

import copy
import random

import torch
import torchvision
import transformers
from parts import bert, descend, gpt2, images, labels, llama, mlp, ragged_tokens, resnet, rows, t5, tokens, trainer, vit
from torch import nn
from torch.nn import functional


def scores_of_every_shard_with_their_graphs():
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=10).eval()

    def score(batches):
        return [model(images(4)).amax(1) for _ in range(batches)]  # culprit

    report = {}
    for shard in range(12):
        report[shard] = torch.cat(score(2))


def loss_of_an_untrained_branch():
    model, monitor, log = gpt2(), bert(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(40):
        batch = tokens(4)
        descend(optimizer, model(batch, labels=batch).loss)
        if step % 2:
            log.append(monitor(batch).logits.mean())  # culprit


def callback_that_keeps_gradients():
    kept = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            kept.append({name: weight.grad.abs() for name, weight in model.named_parameters()})  # culprit

    job = trainer(llama(), 240, 8, num_train_epochs=1)
    job.add_callback(Recorder())
    job.train()


def attention_kept_by_the_layer():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.maps = nn.Linear(64, 64), []

        def forward(self, hidden):
            weights = (self.project(hidden) @ hidden.mT).softmax(2)  # culprit
            self.maps.append(weights.detach())
            return hidden + weights @ hidden

    model = nn.Sequential(*(Attention() for _ in range(5)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        descend(optimizer, model(torch.randn(4, random.randint(20, 80), 64)).mean())


def memory_bank_without_a_bound():
    model, bank = mlp(), rows(8)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(70):
        features = model(rows(128))
        descend(optimizer, (features @ bank[-64:].T).logsumexp(1).mean())
        bank = torch.cat([bank, features.detach()])  # culprit


def generated_images_kept():
    generator, critic, gallery = nn.ConvTranspose2d(64, 3, 32), resnet(), []
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for step in range(90):
        fake = generator(torch.randn(16, 64, 1, 1))
        descend(optimizers[1], critic(fake.detach()).mean() - critic(images()).mean())
        descend(optimizers[0], -critic(fake).mean())
        if step % 3 == 0:
            gallery.append(functional.interpolate(fake.detach(), scale_factor=2))  # culprit


def encodings_memoised_by_request():
    model, memo = t5().encoder.eval(), {}
    with torch.inference_mode():
        for _ in range(200):
            key = random.randrange(100_000) if random.random() < 0.7 else 0
            if key not in memo:
                memo[key] = model(ragged_tokens()).last_hidden_state  # culprit
            memo[key].mean(1)


def closures_that_capture_the_batch():
    model, callbacks = resnet(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(80):
        batch = images()  # culprit
        descend(optimizer, functional.cross_entropy(model(batch), labels()))
        callbacks.append(lambda batch=batch: batch.shape)


def weights_updated_out_of_place():
    weights = [torch.randn(64, 64, requires_grad=True) for _ in range(3)]
    for _ in range(40):
        hidden = rows()  # culprit
        for weight in weights:
            hidden = torch.tanh(hidden @ weight)  # culprit
        gradients = torch.autograd.grad(hidden.mean(), weights, create_graph=True)  # culprit
        weights = [weight - 0.01 * gradient for weight, gradient in zip(weights, gradients)]


def every_clients_model_of_every_round():
    model, archive = mlp(), []
    for _ in range(12):
        for _ in range(4):
            client = copy.deepcopy(model)  # culprit
            optimizer = torch.optim.SGD(client.parameters(), 0.01)
            for _ in range(3):
                descend(optimizer, client(rows(64)).mean())  # culprit
            archive.append(client)


def reward_with_its_graph():
    policy, reward_model, rewards = gpt2().eval(), bert().eval(), []
    for _ in range(16):
        samples = policy.generate(tokens(4, 8), max_new_tokens=10, do_sample=True)
        rewards.append(reward_model(samples).logits[:, 0])  # culprit


def krylov_basis_never_restarted():
    matrix, basis = torch.randn(256, 256), [torch.randn(256, 64)]
    for _ in range(40):
        vector = matrix @ basis[-1]
        for earlier in basis:
            vector = vector - (earlier * vector).sum() * earlier
        basis.append(vector / vector.norm())  # culprit


def calibration_inputs_of_each_layer():
    model, inputs = llama().eval(), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1).double()))  # culprit
    with torch.no_grad():
        for _ in range(40):
            model(ragged_tokens())


def tracker_of_the_best_so_far():
    model, best, improvements = vit(), 0, []
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(60):
        descend(optimizer, model(images(2), labels=labels(2, 2)).loss)
        if (score := step + random.gauss(0, 3)) > best:
            best = score
            improvements.append({name: value.clone() for name, value in model.state_dict().items()})  # culprit


def video_state_with_its_graph():
    encoder, cell, state = resnet(), nn.LSTMCell(10, 64), None
    for _ in range(25):
        state = cell(encoder(images(8)), state)  # culprit
        state[0].argmax(1).tolist()


def augmentations_cached_per_epoch():
    model, data, cache = resnet(), [images() for _ in range(6)], {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(14):
        for index, batch in enumerate(data):
            cache[epoch, index] = batch.flip(3) + 0.1 * torch.randn_like(batch)  # culprit
            descend(optimizer, functional.cross_entropy(model(cache[epoch, index]), labels()))
