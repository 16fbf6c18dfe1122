"""A real model, trained once with PyTorch's fused step and once with ours."""

import dataclasses
import functools
import runpy

import pytest
import torch

from demo import steps, tasks
from demo.gpt import GPT
from demo.training import peak_bytes, train


@pytest.mark.filterwarnings("error:.*PyTorch's own code runs instead")
def test_loss_follows_pytorch_and_overflows_are_skipped(torch_device):
    device = torch.device(torch_device)
    task = tasks.small_gpt(width=64, layers=2, context=32, batch=8, steps=40)
    theirs = list(train(task, steps.pytorch_step, device))
    ours = list(train(task, steps.lanewise_step, device))

    skipped = [each.skipped for each in ours]
    assert skipped == [each.skipped for each in theirs]
    assert skipped[0]
    assert sum(skipped) < task.steps // 2

    losses = [each.loss for each in ours]
    # Under autocast, a last-bit difference in a weight can change how it rounds to float16.
    tolerance = 1e-3 if device.type == "cpu" else 1e-2
    assert losses == pytest.approx([each.loss for each in theirs], rel=tolerance)
    assert min(losses[-5:]) < 0.75 * losses[0]


def test_a_users_rms_norm_trains_as_pytorchs_does(torch_device):
    device = torch.device(torch_device)
    task = tasks.small_gpt(width=64, layers=2, context=32, batch=8, steps=40)

    def losses(norm):
        changed = dataclasses.replace(task, make_model=lambda: GPT(64, 2, 32, norm))
        return [each.loss for each in train(changed, steps.lanewise_step, device)]

    ours = losses(runpy.run_path(tasks.ROOT / "examples/python/rms_norm.py")["RMSNorm"])
    theirs = losses(functools.partial(torch.nn.RMSNorm, eps=1e-6))
    assert ours == pytest.approx(theirs, rel=1e-3 if device.type == "cpu" else 1e-2)
    assert min(ours[-5:]) < 0.75 * ours[0]


def test_the_fused_llama_follows_its_unfused_loss_in_less_memory(torch_device):
    device = torch.device(torch_device)
    task = tasks.small_llama(width=64, layers=2, context=32, batch=8, steps=40)
    runs = (task, steps.pytorch_step), (tasks.fused(task), steps.lanewise_step)
    theirs, ours = ([each.loss for each in train(*run, device)] for run in runs)
    assert ours == pytest.approx(theirs, rel=1e-3 if device.type == "cpu" else 1e-2)
    assert min(ours[-5:]) < 0.75 * ours[0]

    # Weights and two moments, in float32.
    least = 12 * sum(each.numel() for each in task.make_model().parameters())
    assert least < peak_bytes(*runs[1], device) < 0.95 * peak_bytes(*runs[0], device)
