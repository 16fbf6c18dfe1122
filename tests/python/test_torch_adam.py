"""lanewise.torch.Adam and AdamW, against PyTorch's and against the formula."""

import copy
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import lanewise.torch as lt
from lanewise.torch._support import warn_of_fallback
from torch_support import SHAPES, random

OPTIONS = [
    {},
    {"lr": 0.03, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.2},
    {"betas": (0.0, 0.0), "weight_decay": 0},
    {"lr": 0.01, "betas": (0.8, 0.5), "amsgrad": True, "maximize": True, "weight_decay": 0.1},
]


class Twins:
    """Our optimizer on a device and PyTorch's on the CPU, given the same gradients."""

    def __init__(self, device, name="AdamW", groups=lambda p: p, dtype=torch.float32, **options):
        self.expected = [random(shape, k, dtype) for k, shape in enumerate(SHAPES)]
        self.found = [param.to(device, copy=True) for param in self.expected]
        self.theirs = getattr(torch.optim, name)(groups(self.expected), **options)
        self.ours = getattr(lt, name)(groups(self.found), **options)
        self.seed = 100

    def both(self):
        return (self.theirs, self.expected), (self.ours, self.found)

    def step(self, times=1, missing=()):
        for _ in range(times):
            for k, (expected, found) in enumerate(zip(self.expected, self.found, strict=True)):
                self.seed += 1
                grad = random(expected.shape, self.seed, expected.dtype)
                expected.grad = None if k in missing else grad
                found.grad = None if k in missing else grad.to(found.device, copy=True)
            self.theirs.step()
            self.ours.step()
        self.check()

    def check(self):
        close = {"check_device": False, "rtol": 1e-5, "atol": 2e-6}
        torch.testing.assert_close(self.found, self.expected, **close)
        states = [optimizer.state_dict()["state"] for optimizer in (self.ours, self.theirs)]
        torch.testing.assert_close(*states, **close)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_steps_state_and_groups_are_pytorchs(torch_device, name, options):
    twins = Twins(torch_device, name, **options)
    twins.step(6)
    assert twins.ours.state_dict()["param_groups"] == twins.theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("flag", ["foreach", "fused", "decoupled_weight_decay"])
def test_pytorchs_flags_are_accepted(torch_device, flag):
    Twins(torch_device, "Adam", weight_decay=0.5, **{flag: True}).step(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_each_step_is_the_formula_rounded_once(torch_device, dtype):
    lr, beta1, beta2, eps, decay, max_norm = 0.05, 0.9, 0.999, 1e-8, 0.1, 20.0
    param = random(3000, 0).to(torch_device, dtype)
    optimizer = lt.AdamW([param], lr, (beta1, beta2), eps, decay, max_grad_norm=max_norm)
    state_dtype = torch.float32 if dtype == torch.float16 else dtype
    arithmetic = 8 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps

    def wide(tensor):
        return tensor.cpu().double().numpy().copy()

    m = v = 0
    for t in range(1, 6):
        param.grad = (random(3000, t) * t / 8).to(param)
        p, g = wide(param), wide(param.grad)
        g *= min(1, max_norm / (np.sqrt(np.sum(g * g)) + 1e-6))
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        p = p * (1 - lr * decay) - lr * m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
        optimizer.step()
        state = optimizer.state[param]
        assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (state_dtype, state_dtype)
        for found, exact in [(param, p), (state["exp_avg"], m), (state["exp_avg_sq"], v)]:
            rounding = torch.finfo(found.dtype).eps / 2
            np.testing.assert_allclose(wide(found), exact, rounding, arithmetic * abs(exact).max())
        m, v = wide(state["exp_avg"]), wide(state["exp_avg_sq"])


def test_groups_differ_in_every_option_and_may_be_empty(torch_device):
    def groups(params):
        parts = [params[:2], params[2:3], params[3:4], params[4:]]
        filled = [{"params": part, **more} for part, more in zip(parts, OPTIONS, strict=True)]
        return [{"params": []}, *filled, {"params": []}]

    Twins(torch_device, groups=groups).step(3)


def test_a_group_can_be_added_at_any_time(torch_device):
    twins = Twins(torch_device, groups=lambda params: params[:3])
    twins.step(2)
    for optimizer, params in twins.both():
        optimizer.add_param_group({"params": params[3:], "lr": 0.1})
    twins.step(2)


def test_a_parameter_without_a_gradient_is_left_alone(torch_device):
    twins = Twins(torch_device, lr=0.1)
    for missing in [range(5), (0, 4), (0, 4), (2,), range(5), (), (3, 4), (0, 1, 2, 3)]:
        twins.step(missing=missing)


def test_a_scheduler_changes_the_rate_and_the_momentum(torch_device):
    twins = Twins(torch_device)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10) for o, _ in twins.both()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(8):
            twins.step()
            for scheduler in schedulers:
                scheduler.step()


@pytest.mark.parametrize("on_host", [True, False])
def test_tensor_hyperparameters_are_read_at_every_step(torch_device, on_host):
    twins = Twins(torch_device)
    lr, *betas = (torch.tensor(0.5, device="cpu" if on_host else torch_device) for _ in range(3))
    twins.ours = lt.AdamW(twins.found, lr=lr, betas=tuple(betas), capturable=True)
    for value in [0.125, 0.0, 0.5]:
        lr.fill_(value)
        twins.theirs.param_groups[0].update(lr=value, betas=(0.5, 0.5))
        twins.step()


def test_parameters_their_data_and_their_state_can_be_replaced(torch_device):
    twins = Twins(torch_device, lr=0.1)
    twins.step(2)
    for _, params in twins.both():
        params[3].data = params[3].data.t().contiguous().t() * 2
    twins.step()
    for optimizer, params in twins.both():
        optimizer.state[params[2]]["exp_avg"] = torch.ones_like(params[2])
    twins.step()
    for optimizer, params in twins.both():
        del optimizer.state[params[0]]
    twins.step()
    for optimizer, params in twins.both():
        del optimizer.state[params[4]]
        params[4] = optimizer.param_groups[0]["params"][4] = params[4][:100].clone()
    twins.step(2)


def test_complex_numbers_are_pairs_of_reals(torch_device):
    twins = Twins(torch_device, dtype=torch.complex64, **OPTIONS[3])
    twins.step(3)
    for optimizer, params in twins.both():
        for param in params:
            param.grad = (
                param.grad.conj() if optimizer is twins.ours else param.grad.conj_physical()
            )
        optimizer.step()
    twins.check()


def test_a_negated_view_of_a_gradient_keeps_its_sign(torch_device):
    twins = Twins(torch_device, lr=0.1)
    for _ in range(2):
        for optimizer, params in twins.both():
            params[2].grad = torch.complex(params[2], params[2]).conj().imag
            optimizer.step()
        twins.check()


def test_layouts_are_matched_by_index_and_state_takes_the_parameters(torch_device):
    param = random((4, 3, 5, 5), 0).to(torch_device, memory_format=torch.channels_last)
    plain = param.contiguous()
    optimizers = lt.Adam([param], lr=0.1), lt.Adam([plain], lr=0.1)
    for step, order in enumerate([(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)]):
        plain.grad = random(plain.shape, step + 1).to(torch_device)
        param.grad = torch.empty_permuted(plain.shape, order, device=torch_device).copy_(plain.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(param, plain)
    assert optimizers[0].state[param]["exp_avg"].stride() == param.stride()


def test_a_transposed_gradient_is_not_walked_as_raw_memory(torch_device):
    param = torch.zeros(2, 3, device=torch_device)
    param.grad = torch.arange(1.0, 7, device=torch_device).view(3, 2).t()
    lt.Adam([param], lr=1, eps=1).step()
    grad = np.array([[1, 3, 5], [2, 4, 6]])
    np.testing.assert_allclose(param.cpu(), -grad / (grad + 1), rtol=1e-6)


def test_a_last_empty_tensor_does_not_lose_the_launch(torch_device):
    params = [torch.ones(size, device=torch_device) for size in (4, 0)]
    for param in params:
        param.grad = torch.ones_like(param)
    lt.Adam(params, lr=0.1).step()
    assert params[0].tolist() == pytest.approx([0.9] * 4)


def stepped(device, **options):
    param = torch.nn.Parameter(torch.ones(3, device=device))
    param.grad = torch.ones_like(param)
    optimizer = lt.AdamW([param], **options)
    optimizer.step()
    return param, optimizer


def test_the_closure_runs_once_and_first_and_hooks_fire_once(torch_device):
    param, optimizer = stepped(torch_device)
    events = []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        events.append("closure")
        param.sum().backward()
        return 7

    optimizer.zero_grad()
    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert events == ["before", "closure", "after"]
    assert optimizer.state[param]["step"] == 2


def test_autograd_notices_a_step(torch_device):
    param, optimizer = stepped(torch_device)
    loss = (param * param).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_keeps_no_gradient_alive(torch_device):
    param, optimizer = stepped(torch_device, max_grad_norm=1.0)
    optimizer.step()
    storage = torch.multiprocessing.reductions.StorageWeakRef(param.grad.untyped_storage())
    optimizer.zero_grad()
    assert storage.expired()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(torch_device, clone):
    param, optimizer = stepped(torch_device, max_grad_norm=0.5, fused=True)
    other = clone(optimizer)
    assert (other.max_grad_norm, other._step_supports_amp_scaling) == (0.5, True)
    [twin] = other.param_groups[0]["params"]
    twin.grad = param.grad.clone()
    other.step()
    assert not torch.equal(twin, param)
    optimizer.step()
    assert torch.equal(twin, param)


def test_threads_may_share_an_optimizer():
    param = torch.ones(200_000)
    param.grad = torch.ones_like(param)
    optimizer = lt.Adam([param], max_grad_norm=1.0)
    threads = [
        threading.Thread(target=lambda: [optimizer.step() for _ in range(30)]) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert optimizer.state[param]["step"] == 90
    assert param.min() == param.max() == pytest.approx(0.91, rel=1e-4)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"lr": -1.0}, "lr of group 1 is -1, but must be finite and not negative"),
        ({"lr": float("nan")}, "lr of group 1 is nan"),
        ({"betas": (1.0, 0.9)}, r"beta1 of group 1 is 1, but must be in \[0, 1\)"),
        ({"betas": (0.9, -0.5)}, "beta2 of group 1 is -0.5"),
        ({"eps": -1.0}, "eps of group 1 is -1"),
        ({"weight_decay": float("inf")}, "weight_decay of group 1 is inf"),
    ],
)
def test_a_bad_hyperparameter_is_named_and_nothing_is_written(torch_device, bad, message):
    twins = Twins(torch_device, groups=lambda p: [{"params": p[:3]}, {"params": p[3:]}])
    twins.step(2)
    good = dict(twins.ours.param_groups[1])
    twins.ours.param_groups[1].update(bad)
    with pytest.raises(ValueError, match="adamw: " + message):
        twins.ours.step()
    twins.check()
    twins.ours.param_groups[1].update(good)
    twins.step()


@pytest.mark.parametrize(
    ("key", "make", "message"),
    [
        ("exp_avg", lambda p: p[:1].clone(), r"exp_avg\[3\] has shape \(1, 5\), but params\[3\]"),
        ("exp_avg", lambda p: p, r"params\[3\] overlaps exp_avg\[3\]"),
        ("exp_avg", lambda p: p.grad.view(5, 3).t(), r"exp_avg\[3\] overlaps grads\[3\]"),
        ("exp_avg_sq", lambda p: p.new_ones(5).expand(3, 5), r"exp_avg_sq\[3\] overlaps itself"),
        ("exp_avg_sq", lambda p: p.int(), r"exp_avg_sq\[3\] has dtype int32"),
        ("step", lambda p: p.new_ones(2), r"step\[3\] has shape \(2,\)"),
    ],
)
def test_bad_state_is_named_and_nothing_is_written(torch_device, key, make, message):
    twins = Twins(torch_device)
    twins.step(2)
    state = twins.ours.state[twins.found[3]]
    good, state[key] = state[key], make(twins.found[3])
    with pytest.raises((ValueError, TypeError), match="adamw: " + message):
        twins.ours.step()
    state[key] = good
    twins.check()
    twins.step()


@pytest.mark.parametrize("value", [0, -1.0, float("nan")])
def test_max_grad_norm_is_positive(value):
    with pytest.raises(ValueError, match=r"Adam: max_grad_norm is .*, but must be positive"):
        lt.Adam([torch.ones(1)], max_grad_norm=value)


@pytest.mark.parametrize(("device", "differentiable"), [("meta", False), ("cpu", True)])
def test_a_fallback_warns_once_and_fires_hooks_once(device, differentiable):
    warn_of_fallback.cache_clear()
    torch.optim.Adam([torch.ones(1)])  # from now on PyTorch's own step fires hooks too
    param = torch.ones(3, device=device)
    param.grad = torch.ones_like(param)
    optimizer = lt.Adam([param], lr=0.1, differentiable=differentiable)
    events = []
    optimizer.register_step_post_hook(lambda *_: events.append("step"))
    with pytest.warns(UserWarning, match="PyTorch's own code runs") as caught:
        optimizer.step()
        optimizer.step()
    assert (len(caught), len(events), optimizer.state[param]["step"]) == (1, 2, 2)
    assert param.is_meta or param.tolist() == pytest.approx([0.8] * 3, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*own code runs")
def test_a_sparse_gradient_gets_pytorchs_error():
    param, optimizer = stepped("cpu")
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()


def test_the_profiler_and_global_hooks_see_the_step():
    param = torch.ones(2)
    param.grad = torch.ones(2)
    optimizer, seen = lt.AdamW([param]), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]
    for register in register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer, optimizer]


def test_a_fault_in_a_long_list_is_named_and_nothing_is_written(torch_device):
    params = [torch.ones(2, device=torch_device) for _ in range(2500)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = lt.AdamW(params, lr=0.25, weight_decay=0, eps=0)
    for _ in range(2):
        optimizer.step()
    state = optimizer.state[params[2100]]
    for wrong in torch.ones(3, device=torch_device), state["exp_avg"]._neg_view():
        state["exp_avg"] = wrong
        with pytest.raises((TypeError, ValueError), match=r"exp_avg\[2100\]"):
            optimizer.step()
    torch.testing.assert_close(torch.stack(params).cpu(), torch.full((2500, 2), 0.5))
