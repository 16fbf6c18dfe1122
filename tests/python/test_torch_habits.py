"""What training scripts and their tools do to an optimizer."""

import inspect
import typing

import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from torch_support import ALL, PYTORCHS, parameters, through_a_file, train

OPTIONS = {
    "max_grad_norm": 1,
    "state_dtype": "float64",
    "rounding": "stochastic",
    "seed": 1,
    "master_weights": True,
    "state_bits": 8,
}


def defaults_of(cls):
    return {name: p.default for name, p in inspect.signature(cls).parameters.items()}


def small(dtype=torch.float32):
    return parameters("cpu", dtype, [(3,), (2,)])


@pytest.mark.parametrize("name", ALL)
def test_a_signature_names_every_argument(name):
    cls = getattr(lt, name)
    found = defaults_of(cls)
    assert list(found)[-len(OPTIONS) :] == list(OPTIONS)
    assert found.keys() >= {"foreach", "fused", "capturable", *ALL[name]}
    assert typing.get_type_hints(cls.__init__).keys() >= {"lr", "max_grad_norm"}
    if name in PYTORCHS:
        theirs = list(defaults_of(getattr(torch.optim, name)).items())
        assert list(found.items())[: len(theirs)] == theirs
    assert cls(**found | {"params": small()}).defaults == cls(small()).defaults


def test_a_signature_follows_the_kernel_or_the_subclass():
    class Plain(lt.KernelOptimizer):
        kernel = lw.kernel(lambda p, g, *, decay=0.5, lr, step: p * decay - lr * g / step)

    class Other(Plain):
        kernel = lw.kernel(lambda p, g, *, rate=2: p - rate * g)

    class Own(Plain):
        def __init__(self, params, speed=1):
            super().__init__(params, lr=speed)

    assert list(defaults_of(Plain))[:3] == ["params", "decay", "lr"]
    assert list(defaults_of(Other))[:3] == ["params", "rate", "foreach"]
    assert list(defaults_of(Own)) == ["params", "speed"]


@pytest.mark.parametrize("name", PYTORCHS)
def test_a_schedule_may_end_a_rounding_error_below_zero(name):
    found = []
    for library in lt, torch.optim:
        optimizer = getattr(library, name)(small())
        train(optimizer, [0])
        optimizer.param_groups[0]["lr"] = -3.6e-20  # as after LinearLR(0.9, 0, 39) from 1e-3
        found.append(train(optimizer, [1]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("drop", [dict.pop, lambda state, key: state.update({key: None})])
def test_a_dropped_momentum_buffer_starts_again(drop, dampening):
    found = []
    for library in lt, torch.optim:
        optimizer = library.SGD(small(), 0.1, momentum=0.9, dampening=dampening)
        drop(optimizer.state[train(optimizer, [0, 1])[0]], "momentum_buffer")
        found.append(train(optimizer, [2, 3]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_group_may_repeat_an_option_but_not_change_it(option):
    first, second = small()
    given = {option: OPTIONS[option]}
    lt.AdamW([{"params": first, **given}], **given)
    with pytest.raises(ValueError, match=f"AdamW: group 1 has {option}, which is an option of"):
        lt.AdamW([{"params": first}, {"params": second, **given}])


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_tied_weight_that_is_listed_twice_is_named():
    params = small()
    with pytest.raises(ValueError, match=r"Adam: params\[2\] is params\[0\] again"):
        train(lt.Adam([*params, params[0]]), [0])
    torch.testing.assert_close(params, small(), rtol=0, atol=0)


@pytest.mark.parametrize("before", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("after", [torch.float16, torch.bfloat16, torch.float32])
def test_a_checkpoint_loads_after_a_model_has_changed_its_dtype(before, after):
    optimizer = lt.AdamW(small(before), master_weights=True)
    for param in train(optimizer, [0, 1]):
        param.grad, param.data = None, param.data.to(after)
    resumed = lt.AdamW(through_a_file(train(optimizer, [2])), master_weights=True)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(train(resumed, [3]), train(optimizer, [3]), rtol=0, atol=0)


@pytest.mark.parametrize("saver", [lt, torch.optim])
def test_adagrad_loads_the_state_of_a_frozen_integer(saver):
    params = [*small(), torch.ones(2, dtype=torch.int8)]
    optimizer = lt.Adagrad(params)
    optimizer.load_state_dict(saver.Adagrad(params, initial_accumulator_value=2).state_dict())
    assert optimizer.state[params[0]]["sum"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_users_code_before_the_step_sees_unscaled_finite_gradients(torch_device, by_hook):
    param, seen = torch.ones((), device=torch_device, requires_grad=True), []

    class Watching(lt.SGD):
        def step(self):
            seen.append(param.grad.item())
            super().step()

    optimizer = (lt.SGD if by_hook else Watching)([param], 0.25)
    if by_hook:
        optimizer.register_step_pre_hook(lambda *_: seen.append(param.grad.item()))
    scaler, skipped = lt.GradScaler(torch.device(torch_device).type, 64.0), []
    for slope in 1, torch.inf, 2:
        optimizer.zero_grad()
        scaler.scale(param * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(optimizer.step_skipped.item())
    assert (seen, skipped, param.item(), scaler.get_scale()) == ([1, 2], [0, 1, 0], 0.25, 32)


def test_the_norm_may_first_be_read_in_inference_mode():
    optimizer = lt.SGD(small())
    with torch.inference_mode():
        assert optimizer.grad_norm.isnan()
    optimizer.step()
    assert optimizer.grad_norm == 0
