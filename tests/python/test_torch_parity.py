"""The scaler and the clipping functions beside PyTorch's, over what PyTorch tests of its own.

Its wheels do not hold those tests. Each case here runs with both libraries and compares what a user
could see, errors and warnings included. The last tests pin the differences in docs/pytorch.md.
"""

import copy
import inspect
import math
import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch

import lanewise.torch as lt
from torch_support import random

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")

OURS = SimpleNamespace(GradScaler=lt.GradScaler, optim=lt, utils=lt)
THEIRS = SimpleNamespace(GradScaler=torch.amp.GradScaler, optim=torch.optim, utils=torch.nn.utils)


def outcome(case, library):
    """The result, the kind of error, and the kinds of warning but for our notice of a fallback."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, error = case(library), None
        except (AssertionError, RuntimeError, TypeError, ValueError) as raised:
            result, error = None, type(raised)
    return result, (error, [w.category for w in caught if "own code runs" not in str(w.message)])


def assert_alike(case, raises=None, warns=(), **tolerance):
    (found, noise), (expected, expected_noise) = outcome(case, OURS), outcome(case, THEIRS)
    assert noise == expected_noise == (raises, list(warns))
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)


def started(library, device, **options):
    scaler = library.GradScaler(torch.device(device).type, **{"init_scale": 4.0, **options})
    scaler.scale(torch.ones((), device=device))
    return scaler


def holding(*grads):
    params = [torch.ones(g.shape, dtype=g.dtype, device=g.device) for g in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def step_with(scaler, optimizer, value):
    optimizer.param_groups[0]["params"][0].grad.fill_(value)
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale(), scaler.state_dict()["_growth_tracker"]


VIEWS = {"dense": lambda x: x, "transposed": torch.t, "gaps": lambda x: x[:, :3]}


@pytest.mark.parametrize("bad", [None, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("view", [*VIEWS.values(), torch.Tensor.to_sparse], ids=[*VIEWS, "sparse"])
def test_unscaling_finds_what_is_not_finite_in_any_layout(torch_device, view, bad):
    def case(library):
        dtypes = torch.float32, torch.float64, torch.float32
        grads = [random((4, 5), k, dtype).to(torch_device) for k, dtype in enumerate(dtypes)]
        grads[1][2, 2] = bad or 1
        grads[2][0, 4] = math.inf if view is VIEWS["gaps"] else 1  # which no gradient holds
        params, scaler = holding(*map(view, grads)), started(library, torch_device)
        optimizer = library.optim.SGD(params)
        scaler.unscale_(optimizer)
        flags = list(scaler._found_inf_per_device(optimizer).values())
        return [param.grad.to_dense() for param in params], flags

    assert_alike(case, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"growth_interval": 2, "growth_factor": 4.0, "backoff_factor": 0.25},
        {"growth_interval": 1, "growth_factor": 1.5, "backoff_factor": 0.75},
        {"growth_interval": 1, "init_scale": 2.0**126},  # which must not grow to infinity
    ],
    ids=str,
)
def test_the_scale_grows_and_backs_off(torch_device, options):
    def case(library):
        scaler = started(library, torch_device, **options)
        optimizer = library.optim.SGD(holding(torch.ones(2, device=torch_device)))
        return [step_with(scaler, optimizer, x) for x in (1, 1, 1, math.inf, 1, math.nan, 1, 1)]

    assert_alike(case, rtol=0, atol=0)


@pytest.mark.parametrize("is_started", [False, True])
@pytest.mark.parametrize(
    "carry", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_settings_and_progress_are_saved_and_loaded(torch_device, is_started, carry):
    def case(library):
        kind = torch.device(torch_device).type
        first = started(library, torch_device, growth_factor=3.0, growth_interval=2)
        optimizer = library.optim.SGD(holding(torch.ones(2, device=torch_device)))
        step_with(first, optimizer, 1)
        second = started(library, torch_device) if is_started else library.GradScaler(kind)
        second.load_state_dict(carry(first).state_dict())
        second = carry(second)
        scaled = second.scale([torch.ones(1, device=torch_device)] * 2)
        return scaled, step_with(second, optimizer, 1), second.state_dict()

    assert_alike(case, rtol=0, atol=0)


def plain(library, scaler, models, optimizers, loss_of):
    scaler.scale(loss_of(models[0])).backward()


def autocast(library, scaler, models, optimizers, loss_of):
    with torch.autocast(scaler._device, torch.float16):
        loss = loss_of(models[0])
    scaler.scale(loss).backward()


def clipped_while_scaled(library, scaler, models, optimizers, loss_of):
    scaler.scale(loss_of(models[0])).backward()
    library.utils.clip_grad_norm_(models[0].parameters(), 0.2 * scaler.get_scale())


def clipped_after_unscaling(library, scaler, models, optimizers, loss_of):
    scaler.scale(loss_of(models[0])).backward()
    scaler.unscale_(optimizers[0])
    library.utils.clip_grad_norm_(models[0].parameters(), 0.2)


def with_a_gradient_penalty(library, scaler, models, optimizers, loss_of):
    loss, params = loss_of(models[0]), list(models[0].parameters())
    grads = torch.autograd.grad(scaler.scale(loss), params, create_graph=True)
    penalty = sum((grad / scaler.get_scale()).square().sum() for grad in grads).sqrt()
    scaler.scale(loss + penalty).backward()


def accumulated(library, scaler, models, optimizers, loss_of):
    for _ in range(2):
        scaler.scale(loss_of(models[0]) / 2).backward()


def two_models(library, scaler, models, optimizers, loss_of):
    first, second = map(loss_of, models)
    torch.autograd.backward(scaler.scale((0.3 * first + 0.7 * second, 0.6 * first - 0.4 * second)))
    scaler.unscale_(optimizers[1])


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize(
    "backward",
    [
        plain,
        autocast,
        clipped_while_scaled,
        clipped_after_unscaling,
        with_a_gradient_penalty,
        accumulated,
        two_models,
    ],
)
def test_the_recipes_of_pytorchs_manual(torch_device, backward, name, enabled):
    def case(library):
        torch.manual_seed(0)
        count = 2 if backward is two_models else 1
        models = [torch.nn.Linear(8, 8).to(torch_device) for _ in range(count)]
        optimizers = [getattr(library.optim, name)(m.parameters(), lr=0.01) for m in models]
        scaler = started(library, torch_device, growth_interval=2, enabled=enabled)
        for step in range(5):
            x = random((4, 8), step).to(torch_device)
            for optimizer in optimizers:
                optimizer.zero_grad()
            backward(
                library, scaler, models, optimizers, lambda m, x=x: m(x).float().square().mean()
            )
            if step == 2 and enabled and backward is not clipped_after_unscaling:
                models[0].weight.grad[0, 0] = math.inf
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return [list(model.parameters()) for model in models], scaler.state_dict()

    assert_alike(case)


def test_a_step_that_asks_for_the_scaler_gets_it_with_a_warning():
    def case(library):
        class Own(library.optim.SGD):
            def step(self, closure=None, grad_scaler=None):
                return grad_scaler.get_scale()

        return started(library, "cpu").step(Own(holding(torch.ones(2)), fused=True))

    assert_alike(case, warns=[FutureWarning])


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda make, _: make("cpu", growth_factor=1.0), AssertionError),
        (lambda make, _: make("cpu", backoff_factor=1.0), AssertionError),
        (lambda make, optimizer: make("cpu").step(optimizer), AssertionError),
        (lambda make, optimizer: make("cpu").unscale_(optimizer), AssertionError),
        (lambda make, _: make("cpu").update(), AssertionError),
        (lambda make, _: make("cpu").scale(1.0), ValueError),
        (lambda make, _: make("cpu").load_state_dict({}), RuntimeError),
    ],
)
def test_misuse_of_a_new_scaler(misuse, error):
    assert_alike(lambda x: misuse(x.GradScaler, x.optim.SGD(holding(torch.ones(2)))), error)


CLIPS = ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]


@pytest.mark.parametrize("name", CLIPS)
def test_the_clipping_functions_take_pytorchs_arguments(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(x.utils, name)).parameters.values()]
        for x in (OURS, THEIRS)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("order", [0.5, 1.5, 2, 4, "inf"])
@pytest.mark.parametrize("form", [list, iter, lambda params: params[0]])
def test_clipping_by_any_norm(torch_device, form, order, foreach):
    def case(library):
        params = holding(*(random((n, 10), n).to(torch_device) for n in (10, 1)))
        first, again = (
            library.utils.clip_grad_norm_(form(params), limit, order, foreach=foreach)
            for limit in (2, 3)
        )
        library.utils.clip_grad_value_(form(params), 0.125, foreach=foreach)
        return first, again, [param.grad for param in params]

    assert_alike(case, rtol=1e-5, atol=0)


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.parametrize("order", [0.1, 1, 2, 3.5, math.inf, 0, -1, -math.inf])
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_norms_that_are_not_finite(torch_device, bad, everywhere, order, is_error):
    def case(library, is_error=is_error):
        params = holding(*torch.ones(2, 3, device=torch_device))
        for param in params if everywhere else params[:1]:
            param.grad[: 3 if everywhere else 1] = bad
        norm = library.utils.clip_grad_norm_(params, 1, order, is_error)
        return norm, [param.grad for param in params]

    is_finite = case(THEIRS, False)[0].isfinite()
    assert_alike(case, RuntimeError if is_error and not is_finite else None)


def test_a_generator_that_is_used_up_is_warned_of():
    def case(library):
        params = torch.nn.Linear(1, 1).parameters()
        return [library.utils.clip_grad_norm_(given, 1) for given in (params, params, [])]

    assert_alike(case, warns=[UserWarning])


def test_a_norm_can_be_asked_for_in_a_dtype(torch_device):
    tensors = [torch.tensor([1, 2.0**-20], device=torch_device)]
    assert lt.get_total_norm(tensors, 1, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert lt.get_total_norm(tensors, dtype=torch.float64).item() == math.hypot(1, 2.0**-20)


def differing(case):
    return [outcome(case, library)[0] for library in (OURS, THEIRS)]


@pytest.mark.parametrize(
    "bad", [{"backoff_factor": 0.0}, {"growth_interval": 0}, {"growth_factor": math.inf}], ids=str
)
def test_only_our_scaler_refuses_factors_that_make_no_sense(bad):
    def case(library):
        return step_with(started(library, "cpu", **bad), lt.SGD(holding(torch.ones(2))), 1)

    assert case(THEIRS)[0] == 4
    with pytest.raises(ValueError, match=f"update_scale_: {min(bad)} is .*, but must be"):
        case(OURS)


def test_only_pytorchs_scale_falls_below_the_normal_numbers():
    def case(library):
        scaler = started(library, "cpu", init_scale=2.0**-126)
        return step_with(scaler, library.optim.SGD(holding(torch.ones(2))), math.inf)[0]

    assert differing(case) == [2.0**-126, 2.0**-127]


def test_only_our_factors_are_rounded_to_float32():
    def case(library):
        scaler = started(library, "cpu", init_scale=9.0, backoff_factor=0.1)
        return step_with(scaler, library.optim.SGD(holding(torch.ones(2))), math.inf)[0]

    ours, theirs = differing(case)
    assert ours == (torch.tensor(9.0) * torch.tensor(0.1)).item()
    assert ours != theirs == torch.tensor(0.9).item()


def test_only_our_scale_grows_after_the_interval_is_lowered():
    def case(library):
        scaler, optimizer = started(library, "cpu"), library.optim.SGD(holding(torch.ones(2)))
        step_with(scaler, optimizer, 1)
        scaler.set_growth_interval(1)
        return step_with(scaler, optimizer, 1)[0]

    assert differing(case) == [8, 4]


def test_only_our_scaler_notices_an_overflow_in_unscaling():
    def case(library):
        scaler = started(library, "cpu", init_scale=0.5)
        return step_with(scaler, torch.optim.SGD(holding(torch.ones(2))), 3e38)[0]

    assert differing(case) == [0.25, 0.5]


def test_only_our_norm_survives_large_squares():
    norms = differing(lambda x: x.utils.get_total_norm([torch.full((4,), 2.0**100)]).item())
    assert norms == [2.0**101, math.inf]


@pytest.mark.parametrize("limit", [-1, math.nan])
@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_only_we_refuse_a_limit_that_makes_no_sense(name, limit):
    getattr(torch.nn.utils, name)(holding(torch.ones(2)), limit)
    with pytest.raises(ValueError, match="but must not be negative"):
        getattr(lt, name)(holding(torch.ones(2)), limit)
