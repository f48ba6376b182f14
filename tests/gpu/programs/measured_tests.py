"""A suite for `pytest --gpumemtrace`, of which only `test_leak` must fail."""

import gpumemtrace
import pytest
import torch

HISTORY = []


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1024)).cuda()


@pytest.mark.limit_gpu_leaks
def test_workspaces_and_a_fixtures_gradients_are_no_leak(model):
    model(torch.randn(256, 1024, device="cuda")).sum().backward()
    torch.nn.Conv2d(8, 8, 3).cuda()(torch.randn(4, 8, 32, 32, device="cuda")).sum().backward()


@pytest.mark.limit_gpu_leaks
def test_leak(model):
    HISTORY.append(model(torch.randn(4096, 1024, device="cuda")).mean())


def test_a_block_has_pytorchs_own_peak(model):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with gpumemtrace.measure() as usage:
        model(torch.randn(8192, 1024, device="cuda")).sum().backward()
    assert usage.rise_bytes == torch.cuda.max_memory_allocated() - before
    now = gpumemtrace.memory()
    assert now.anatomy.categories["gradients"] == sum(weight.grad.nbytes for weight in model.parameters())
