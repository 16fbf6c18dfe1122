"""The moving average of weights, beside PyTorch's."""

import pickle

import pytest
import torch
from torch.optim import swa_utils

import lanewise.torch as lt
from lanewise import _core
from torch_support import assert_identical, parameters, random


@pytest.mark.parametrize("decay", [0, 0.3, 0.999, 1])
def test_an_averaged_model_follows_pytorchs(torch_device, decay):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)).to(torch_device)
    model.phase = torch.nn.Parameter(random((3,), 0, torch.complex64).to(torch_device))
    ours, theirs = (
        swa_utils.AveragedModel(model, multi_avg_fn=x.get_ema_multi_avg_fn(decay), use_buffers=True)
        for x in (lt, swa_utils)
    )
    for step in range(5):
        with torch.no_grad():
            model(random((8, 4), step).to(torch_device))
            model[1].num_batches_tracked.mul_(11)
            for param in model.parameters():
                param.add_(1 + step)
        ours = pickle.loads(pickle.dumps(ours))
        for average in ours, theirs:
            average.update_parameters(model)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_float32_averages_of_bfloat16_weights_take_one_launch(torch_device):
    params = parameters(torch_device, torch.bfloat16)
    averages = [torch.ones_like(param, dtype=torch.float32) for param in params]

    def update():
        lt.get_ema_multi_avg_fn(0.75)(averages, params, 1)

    assert len(_core.sources_of(update, "cuda")) == 1
    update()
    torch.testing.assert_close(averages, [0.75 + 0.25 * param.float() for param in params])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda a: lt.get_ema_multi_avg_fn(1.5), "decay is 1.5, but must be in"),
        (lambda a: lt.get_ema_multi_avg_fn()(a, [torch.ones(3)], 1), "2 averages, but 1 params"),
        (
            lambda a: lt.get_ema_multi_avg_fn()(a, [torch.ones(3), torch.ones(1)], 1),
            r"params\[1\] has shape \(1,\), but averages\[1\] has shape \(3,\)",
        ),
        (
            lambda a: lt.get_ema_multi_avg_fn()([torch.ones(2) * 1j], [torch.ones(2)], 1),
            r"params\[0\] has dtype torch.float32, but averages\[0\] has dtype torch.complex64",
        ),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(misuse, message):
    averages = [torch.zeros(3), torch.zeros(3)]
    with pytest.raises(ValueError, match=message):
        misuse(averages)
    assert_identical(averages, [torch.zeros(3)] * 2)
