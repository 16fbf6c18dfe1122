"""Optimizers for tests."""

import io

import torch

#: Every optimizer, with options that bring all of its state into play.
PYTORCHS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "ASGD": {"lr": 0.1, "lambd": 0.1, "t0": 2},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True, "eps": 0.01},
    "Adadelta": {"eps": 0.01},
    "Rprop": {"step_sizes": (0.003, 0.015)},
    "Adam": {"lr": 0.1, "amsgrad": True, "eps": 0.01},
    "AdamW": {"lr": 0.1, "eps": 0.01},
    "Adamax": {"lr": 0.1, "eps": 0.01},
    "NAdam": {"lr": 0.1, "eps": 0.01},
    "RAdam": {"lr": 0.1, "eps": 0.01},
}
ALL = {
    **PYTORCHS,
    "Lion": {"lr": 0.1, "weight_decay": 0.1},
    "LAMB": {"lr": 0.1, "eps": 0.01},
    "FusedAdam": {"lr": 0.1, "eps": 0.01},
}
SHAPES = [(), (0,), (7,), (3, 5), (9001,)]


def random(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [random(shape, k, dtype).to(device) for k, shape in enumerate(shapes)]


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, step, factor=1):
    for k, param in enumerate(params):
        param.grad = (random(param.shape, 100 * step + 50 + k, param.dtype) * factor).to(param)


def train(optimizer, steps):
    params = parameters_of(optimizer)
    for step in steps:
        set_gradients(params, step)
        optimizer.step()
    return params


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    """A copy of the parameters and the state."""
    return through_a_file([parameters_of(optimizer), optimizer.state_dict()["state"]])


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
