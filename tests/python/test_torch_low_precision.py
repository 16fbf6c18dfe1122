"""state_dtype, stochastic rounding and master weights."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import lanewise.torch as lt
from torch_support import (
    ALL,
    assert_identical,
    parameters,
    parameters_of,
    random,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

BF16 = torch.bfloat16
STOCHASTIC = {"rounding": "stochastic", "seed": 3}
MASTER = {"master_weights": True}


def mixed_parameters(device):
    dtypes = BF16, torch.float16, torch.float32
    return [param for dtype in dtypes for param in parameters(device, dtype, [(), (3, 50)])]


def master_of(optimizer, param):
    """As docs/low-precision.md states it."""
    state = optimizer.state[param]
    if param.dtype == BF16:
        return (param.float().view(torch.int32) + state["master_remainder"]).view(torch.float32)
    return state.get("master", param)


def steady_adam(device, steps, dtype=BF16, start=1.0, **options):
    param = torch.full((2000,), start, dtype=dtype, device=device)
    param.grad = torch.ones_like(param)
    optimizer = lt.Adam([param], lr=1e-3, **options)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


@pytest.mark.parametrize(("options", "expected"), [({}, 1), (STOCHASTIC, 0.9), (MASTER, 0.9)])
def test_small_updates_are_not_lost(torch_device, options, expected):
    param, _ = steady_adam(torch_device, 100, **options)
    assert param.float().mean().item() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(("options", "expected"), [({}, 2), (STOCHASTIC, 1), (MASTER, 1)])
def test_the_second_moment_does_not_stall(torch_device, options, expected):
    param, optimizer = steady_adam(torch_device, 5000, **options)
    param.zero_()
    optimizer.step()
    assert param.float().mean().item() == pytest.approx(-1e-3 * expected, rel=0.03)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", torch.float32, torch.float64])
def test_the_three_dtypes_are_independent(torch_device, state_dtype):
    params = mixed_parameters(torch_device)
    optimizer = lt.SGD(params, lr=0.5, momentum=0.5, state_dtype=state_dtype)
    before = [param.double() for param in params]
    for param, dtype in zip(params, [torch.float32] * 3 + [BF16] * 3, strict=True):
        param.grad_dtype = None
        param.grad = random(param.shape, 9).to(torch_device, dtype)
    optimizer.step()
    for param, old in zip(params, before, strict=True):
        default = BF16 if param.dtype == BF16 else torch.float32
        dtype = BF16 if state_dtype == "bfloat16" else state_dtype or default
        assert_identical(optimizer.state[param]["momentum_buffer"], param.grad.to(dtype))
        torch.testing.assert_close(param, (old - 0.5 * param.grad.double()).to(param.dtype))


@pytest.mark.parametrize("name", ALL)
def test_master_weights_are_a_float32_run(torch_device, name):
    params = mixed_parameters(torch_device)
    wide = [param.to(torch.float32, copy=True) for param in params]
    ours = getattr(lt, name)(params, **ALL[name], **MASTER, max_grad_norm=5.0)
    plain = getattr(lt, name)(wide, **ALL[name], max_grad_norm=5.0)
    for step in range(6):
        set_gradients(params, step)
        for param, twin in zip(params, wide, strict=True):
            twin.grad = param.grad.float()
        ours.step()
        plain.step()
    assert_identical([master_of(ours, param) for param in params], wide)
    assert_identical(params[2:], [x.to(param) for x, param in zip(wide, params, strict=True)][2:])


def test_a_bfloat16_parameter_is_its_master_with_ties_away(torch_device):
    highs = [0x0000, 0x0001, 0x3F80, 0x3F81, 0x7F7F, 0x8000, 0xBF80, 0xFF7F]
    lows = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    words = [high << 16 | low for high in highs for low in lows if high << 16 | low != 1 << 31]
    values = np.array([*words, 0x7F800000, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    param = torch.zeros(len(values), dtype=BF16, device=torch_device)
    param.grad_dtype = None
    param.grad = -torch.from_numpy(values).to(torch_device)
    optimizer = lt.SGD([param], lr=1, **MASTER)
    for _ in range(2):
        optimizer.step()
        param.grad.zero_()
        np.testing.assert_array_equal(master_of(optimizer, param).cpu(), values)
        rounded = [(word >> 16) + (word & 0xFFFF >= 0x8000) for word in words]
        assert param.view(torch.uint16).tolist()[:-2] == [*rounded, 0x7F80]
        assert param[-2:].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0, -1e-3])
def test_a_parameter_that_the_user_has_changed_wins(torch_device, dtype, value):
    optimizer = lt.SGD(parameters(torch_device, dtype, [(500,)]), lr=0.01, **MASTER)
    [param] = train(optimizer, range(2))
    expected = param.fill_(value).clone()
    param.grad.zero_()
    optimizer.step()
    assert torch.equal(param, expected)
    param.grad.fill_(-100)
    optimizer.step()
    torch.testing.assert_close(param, expected + 1)


def coin_flips(device, count=3, missing=(), steps=1, seed=0):
    """Each output lands half way between 1 and its neighbour. Which of them went up?"""
    params = [torch.ones(20000, dtype=BF16, device=device) for _ in range(count)]
    groups = [{"params": [param]} for param in params]
    optimizer = lt.SGD(groups, 1, 2**-8, rounding="stochastic", seed=seed)
    live = [param for k, param in enumerate(params) if k not in missing]
    flips = []
    for _ in range(steps):
        for param in live:
            param.fill_(2 + 2**-5).grad = torch.ones_like(param)
            optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)
        optimizer.step()
        for param in live:
            flips += [param > 1 + 3 * 2**-7, optimizer.state[param]["momentum_buffer"] > 1]
    return torch.stack(flips).cpu()


def test_noise_differs_by_tensor_output_step_and_seed(torch_device):
    flips = torch.cat([coin_flips(torch_device, steps=2, seed=seed) for seed in (0, 1, 2**63)])
    signs = flips.double() * 2 - 1
    five_sigma = 5 / flips.shape[1] ** 0.5
    assert signs.mean(1).abs().max() < five_sigma
    assert (signs @ signs.T / flips.shape[1]).fill_diagonal_(0).abs().max() < five_sigma


def test_a_missing_gradient_leaves_the_others_noise_alone(torch_device):
    assert torch.equal(coin_flips(torch_device, missing=[0]), coin_flips("cpu")[2:])


@pytest.mark.parametrize(
    "options", [STOCHASTIC, MASTER, {**STOCHASTIC, **MASTER, "state_dtype": BF16}]
)
@pytest.mark.parametrize("name", ALL)
def test_a_resumed_run_equals_an_unbroken_one(torch_device, name, options):
    first = getattr(lt, name)(mixed_parameters(torch_device)[:4], **ALL[name], **options)
    second = getattr(lt, name)([param.clone() for param in train(first, range(3))], **options)
    second.load_state_dict(through_a_file(first.state_dict()))
    third = copy.deepcopy(first)
    for optimizer in first, second, third:
        train(optimizer, range(3, 6))
        assert_identical(snapshot(optimizer), snapshot(first))


SAMPLE = Path(__file__).parent / "data" / "adamw_low_precision.pt"


def sample_optimizers(params):
    return [
        lt.AdamW(params[:6], lr=0.01, state_dtype=BF16, **STOCHASTIC, **MASTER),
        lt.Lion(params[6:], lr=0.01, **STOCHASTIC),
    ]


def save_sample():
    """Made the file. Running it again would hide a change of the format or of the noise."""
    params = mixed_parameters("cpu") + parameters("cpu", BF16, [(100,)])
    optimizers = sample_optimizers(params)
    for optimizer in optimizers:
        train(optimizer, range(3))
    states = [optimizer.state_dict() for optimizer in optimizers]
    saved = through_a_file({"params": params, "optimizers": states})
    grads = [param.grad for param in params]
    for optimizer in optimizers * 2:
        optimizer.step()
    torch.save({**saved, "grads": grads, "after": list(map(snapshot, optimizers))}, SAMPLE)


def test_a_saved_sample_resumes_to_the_same_bits(torch_device):
    sample = torch.load(SAMPLE, weights_only=True)
    formats = [
        {key: value.dtype for key, value in sample["optimizers"][k]["state"][index].items()}
        for k, index in [(0, 1), (0, 3), (0, 5), (1, 0)]
    ]
    adam = {"step": torch.float32, "exp_avg": BF16, "exp_avg_sq": BF16}
    assert formats == [
        adam | {"master_remainder": torch.int16},
        adam | {"master": torch.float32},
        adam,
        {"step": torch.float32, "exp_avg": BF16},
    ]
    params = [param.to(torch_device) for param in sample["params"]]
    for param, grad in zip(params, sample["grads"], strict=True):
        param.grad = grad.to(torch_device)
    runs = zip(sample_optimizers(params), sample["optimizers"], sample["after"], strict=True)
    for optimizer, saved, after in runs:
        optimizer.load_state_dict(saved)
        optimizer.step()
        optimizer.step()
        assert_identical(snapshot(optimizer), after)


def test_pytorchs_checkpoint_gains_master_weights(torch_device):
    theirs = torch.optim.AdamW(parameters(torch_device, BF16), lr=0.01)
    ours = lt.AdamW([param.clone() for param in train(theirs, range(2))], **MASTER)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    torch.testing.assert_close(train(ours, [2]), train(theirs, [2]), rtol=2**-6, atol=2**-10)
    assert ours.state[parameters_of(ours)[-1]]["master_remainder"].any()


def test_masters_that_cannot_be_used_are_refused():
    optimizer = lt.AdamW(parameters("cpu", BF16), **MASTER)
    params = train(optimizer, [0])
    with pytest.raises(ValueError, match=r"\['master_remainder'\] needs an optimizer with master_"):
        lt.AdamW(params).load_state_dict(optimizer.state_dict())
    cast = through_a_file(optimizer.state_dict())  # as PyTorch's loader leaves it
    cast["state"][2]["master_remainder"] = cast["state"][2]["master_remainder"].to(BF16)
    with pytest.raises(ValueError, match=r"has dtype torch.bfloat16, but must be torch.int16"):
        optimizer.load_state_dict(cast)
    optimizer.state[params[2]]["master_remainder"] = torch.zeros(7)
    with pytest.raises(TypeError, match=r"master_remainder\[2\] has dtype float32, but must be"):
        optimizer.step()


@pytest.mark.parametrize(
    "bad", [{"rounding": "up"}, {"state_dtype": torch.int8}, {"state_dtype": "x"}, {"seed": 0.5}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=f"AdamW: {min(bad)} is .*, but must be"):
        lt.AdamW([torch.ones(1)], **bad)


@pytest.mark.parametrize("name", ALL)
def test_float16_state_is_warned_of_where_it_holds_squares(name, recwarn):
    for dtype in "bfloat16", "float16":
        getattr(lt, name)([torch.ones(1)], state_dtype=dtype)
    has_squares = name not in ("SGD", "ASGD", "Rprop", "Adamax", "Lion")
    pattern = f"{name}: state_dtype is float16, in which the square .* underflows"
    assert [bool(re.match(pattern, str(w.message))) for w in recwarn] == [True] * has_squares
