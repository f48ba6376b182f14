"""Jobs that keep more with every step. The line that allocates what they keep is marked `culprit`."""

import collections
import copy
import functools
import gc
import random
import threading

import torch
import torchvision
from parts import bert, descend, gpt2, images, labels, llama, mlp, ragged_tokens, resnet, rows, t5, tokens, trainer, vit
from torch import nn
from torch.nn import functional


def evaluation_without_no_grad():
    model, total = bert().eval(), 0
    for _ in range(25):
        total += model(ragged_tokens(), labels=labels(8, 2)).loss  # culprit


def validation_after_training():
    model = resnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(20):
        descend(optimizer, functional.cross_entropy(model(images()), labels()))
    model.eval()
    return [model(images()) for _ in range(20)]  # culprit


def logits_for_a_metric():
    model, seen = gpt2(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(90):
        batch = tokens(4)
        output = model(batch, labels=batch)  # culprit
        descend(optimizer, output.loss)
        seen.append(output.logits.detach())


def hook_that_stores_activations():
    model, seen = resnet(), []
    for layer in model[1]:
        layer.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(30):
        descend(optimizer, functional.cross_entropy(model(images()), labels()))  # culprit


def hook_added_each_step():
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        model[0].register_forward_hook(lambda _, __, output: seen.append(output.detach().clone()))  # culprit
        descend(optimizer, model(rows()).mean())


def backward_hook_that_stores_gradients():
    model, seen = llama(), []
    model.lm_head.register_full_backward_hook(lambda _, __, output: seen.append(output[0].clone()))  # culprit
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(60):
        batch = tokens(4)
        descend(optimizer, model(batch, labels=batch).loss)


def state_never_detached():
    model, state = nn.GRU(64, 64), None
    for _ in range(25):
        output, state = model(torch.randn(6, 64, 64), state)  # culprit
        output.mean().backward(retain_graph=True)


def embeddings_concatenated():
    model, index = mlp(), torch.empty(0, 64)
    with torch.no_grad():
        for _ in range(60):
            index = torch.cat([index, model(rows())])  # culprit


def attention_maps_logged_now_and_then():
    model, log = vit(), {}
    model.set_attn_implementation("eager")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(70):
        descend(optimizer, model(images(2), labels=labels(2, 2)).loss)
        if step % 5 == 0:
            with torch.no_grad():
                log[step] = model(images(4), output_attentions=True).attentions  # culprit


def weights_of_every_epoch():
    model, saved = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(25):
        for _ in range(8):
            descend(optimizer, model(rows(32)).mean())
        saved.append(copy.deepcopy(model.state_dict()))  # culprit


def sweep_that_keeps_its_models():
    results = []
    for rate in range(1, 16):
        model = mlp()  # culprit
        optimizer = torch.optim.Adam(model.parameters(), rate / 1000)
        for _ in range(8):
            descend(optimizer, model(rows(32)).square().mean())  # culprit
        results.append((model, optimizer))


def running_mean_with_its_graph():
    model, teacher, centre = mlp(), mlp(), 0
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        batch = rows()
        centre = 0.9 * centre + 0.1 * teacher(batch).mean(0)  # culprit
        descend(optimizer, (model(batch) - centre.detach()).square().mean())


def sessions_never_closed():
    model, sessions = llama().eval(), {}
    for user in range(25):
        prompt = tokens(4, random.randint(16, 48))
        sessions[user] = model.generate(prompt, max_new_tokens=6, return_dict_in_generate=True)  # culprit


def errors_kept_with_their_frames():
    model, errors = t5().eval(), []

    def handle(request):
        logits = model(request, decoder_input_ids=request).logits  # culprit
        if random.random() < 0.3:
            raise ValueError(logits.shape)

    for _ in range(60):
        try:
            handle(tokens(4))
        except ValueError as error:
            errors.append(error)


def cache_keyed_by_tensor():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    @functools.cache
    def distances(batch):
        return torch.cdist(batch, batch)  # culprit

    for _ in range(40):
        batch = rows()
        descend(optimizer, (distances(batch) @ model(batch)).mean())


def gradients_with_their_graph():
    model = mlp()
    for _ in range(30):
        model(rows()).square().mean().backward(create_graph=True)  # culprit


def trainer_that_gathers_logits():
    trainer(gpt2(), 8, 400, compute_metrics=lambda _: {}).evaluate()  # culprit


def unbounded_replay():
    policy, memory = mlp(), []
    optimizer = torch.optim.Adam(policy.parameters())
    for _ in range(40):
        for _ in range(random.randint(3, 12)):
            with torch.no_grad():
                memory.append(policy(rows(64)))  # culprit
        descend(optimizer, policy(torch.cat(random.choices(memory, k=4))).mean())


def gradient_history():
    model, history = bert(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(25):
        descend(optimizer, model(tokens(4), labels=labels(4, 2)).loss)
        history.append([weight.grad.clone() for weight in model.parameters()])  # culprit


def slices_that_keep_their_base():
    model = bert().bert.eval()
    with torch.no_grad():
        return [model(ragged_tokens()).last_hidden_state[:, 0] for _ in range(120)]  # culprit


def predictions_of_every_epoch():
    model, predictions = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(10):
        for _ in range(15):
            descend(optimizer, model(rows()).mean())
        with torch.no_grad():
            for _ in range(6):
                predictions.append(model(rows()))  # culprit


def ragged_outputs():
    model, seen = llama(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(70):
        batch = ragged_tokens()
        output = model(batch, labels=batch, output_hidden_states=True)  # culprit
        descend(optimizer, output.loss)
        seen.append([state.detach() for state in output.hidden_states])


def validation_phase_sums_its_loss():
    model = resnet()
    optimizer, total = torch.optim.SGD(model.parameters(), 0.01), 0
    for phase in ("train", "validate"):
        for _ in range(20):
            loss = functional.cross_entropy(model(images()), labels())  # culprit
            if phase == "train":
                descend(optimizer, loss)
            total += loss


def meter_that_averages_tensors():
    model, probe, meters = vit(), mlp(1), collections.defaultdict(list)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(40):
        output = model(images(4), labels=labels(4, 2), output_hidden_states=True)
        meters["probe"].append(probe(output.hidden_states[-1].detach()).mean())  # culprit
        descend(optimizer, output.loss)


def module_that_logs_its_auxiliary_loss():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.balance = nn.Linear(64, 64), []

        def forward(self, hidden):
            self.balance.append(self.gate(hidden).softmax(1).square().mean())  # culprit
            return hidden

    model = nn.Sequential(*(part for _ in range(3) for part in (mlp(), Router())))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        descend(optimizer, model(rows()).mean())


def function_that_stores_its_output():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            context.result = value.exp()  # culprit
            return context.result

        @staticmethod
        def backward(context, gradient):
            return gradient * context.result

    model = mlp(256)
    optimizer = torch.optim.Adam(model.parameters())
    gc.disable()
    for _ in range(40):
        descend(optimizer, Scaled.apply(model(rows())).mean())


def cache_never_reset():
    model, cache = llama().eval(), None
    with torch.no_grad():
        for _ in range(60):
            output = model(tokens(4, 16), past_key_values=cache, use_cache=True)  # culprit
            cache = output.past_key_values


def scores_of_every_generation():
    model, scores = gpt2().eval(), []
    wanted = {"output_scores": True, "return_dict_in_generate": True}
    for _ in range(30):
        scores.extend(model.generate(tokens(32, 2), max_new_tokens=8, **wanted).scores)  # culprit


def producer_ahead_of_its_consumer():
    model, waiting = mlp(), collections.deque()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(80):
        waiting.extend(rows() for _ in range(random.randint(1, 2)))  # culprit
        descend(optimizer, model(waiting.popleft()).mean())


def request_threads():
    model, answers = bert().bert.eval(), {}

    def answer(number):
        answers[number] = model(ragged_tokens()).pooler_output  # culprit

    with torch.no_grad():
        for number in range(20):
            thread = threading.Thread(target=answer, args=[number])
            thread.start()
            thread.join()
            if number not in answers:
                break


def parameter_groups_added():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        offset = nn.Parameter(rows())  # culprit
        optimizer.add_param_group({"params": [offset]})
        descend(optimizer, model(rows() + offset).mean())  # culprit


def hard_examples_kept():
    model, hard = resnet(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(90):
        batch = images()
        losses = functional.cross_entropy(model(batch), labels(), reduction="none")
        descend(optimizer, losses.mean())
        hard.append(batch[losses > losses.mean()])  # culprit


def padded_predictions():
    model, gathered = t5().eval(), None
    with torch.no_grad():
        for _ in range(60):
            logits = model(ragged_tokens(), decoder_input_ids=ragged_tokens()).logits.flatten(0, 1)
            gathered = logits if gathered is None else torch.cat([gathered, logits])  # culprit


def accuracy_over_all_so_far():
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(50):
        output = model(rows())  # culprit
        descend(optimizer, output.mean())
        seen.append(output.detach())
        torch.cat(seen).argmax(1).float().mean()


def trajectory():
    field, frames = torch.randn(1, 1, 128, 128), []
    kernel = torch.ones(1, 1, 3, 3) / 9
    for step in range(300):
        field = field + 0.1 * functional.conv2d(field, kernel, padding=1)  # culprit
        if step % 7 == 0:
            frames.append(field)


def sampling_with_gradients_on():
    model, sample = mlp(), rows()
    for _ in range(60):
        sample = 0.9 * sample - 0.1 * model(sample) + 0.01 * torch.randn_like(sample)  # culprit


def target_network_of_every_update():
    policy, league = mlp(), []
    optimizer = torch.optim.Adam(policy.parameters())
    for step in range(400):
        descend(optimizer, policy(rows(32)).mean())
        if step % 25 == 0 or random.random() < 0.02:
            league.append(copy.deepcopy(policy))  # culprit


def cleared_but_for_a_few():
    model, recent, samples = mlp(), [], []
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        for _ in range(6):
            output = model(rows())  # culprit
            descend(optimizer, output.mean())
            recent.append(output.detach())
        samples.append(recent[0])
        recent.clear()


def leak_after_a_long_warm_up():
    model, seen = gpt2(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(70):
        batch = tokens(2)
        descend(optimizer, model(batch, labels=batch).loss)
        if step >= 45:
            seen.append(nn.utils.parameters_to_vector(model.parameters()).detach())  # culprit


def saliency_maps():
    model, maps = vit().eval(), []
    for _ in range(20):
        batch = images(4).requires_grad_()
        (gradient,) = torch.autograd.grad(model(batch).logits.sum(), batch, create_graph=True)  # culprit
        maps.append(gradient.abs().amax(1))


def losses_that_keep_their_inputs():
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(400):
        points = torch.rand(512, 2, requires_grad=True)  # culprit
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), points, create_graph=True)
        losses.append(curvature.square().mean())
        descend(optimizer, losses[-1])  # culprit


def test_outputs_with_their_graphs():
    model = torchvision.models.mobilenet_v2(width_mult=0.25, num_classes=10).eval()
    return {index: model(images(4)).softmax(1) for index in range(20)}  # culprit
