"""lanewise.torch.GradScaler, and either library's scaler with either library's optimizers."""

import copy
import functools
import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lanewise.torch as lt


def started(device, kind=lt.GradScaler, **options):
    scaler = kind(device.split(":")[0], **{"init_scale": 8.0, **options})
    scaler.scale(torch.ones((), device=device))
    return scaler


def with_gradient(value, device, dtype=torch.float32):
    param = torch.ones(3, dtype=dtype, device=device)
    param.grad = torch.full_like(param, value)
    return param


def train(device, scaler_kind, optimizer_kind, fused, clips):
    param = torch.nn.Parameter(torch.linspace(-1, 2, 20, device=device))
    optimizer = optimizer_kind([param], lr=0.1, eps=0.1, fused=fused)
    scaler = started(device, scaler_kind, growth_interval=2)
    scales = []
    for factor in [math.inf, 1, 2, 1, math.nan, math.inf, 3, 1, 1]:
        optimizer.zero_grad()
        scaler.scale(param.square().sum() * factor).backward()
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(param, 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return param, scales, float(optimizer.state[param]["step"]), scaler.state_dict()


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    "kinds",
    [
        (lt.GradScaler, lt.AdamW),
        (lt.GradScaler, torch.optim.AdamW),
        (torch.amp.GradScaler, lt.AdamW),
    ],
)
def test_any_scaler_works_with_any_optimizer(torch_device, kinds, fused, clips):
    expected = train(torch_device, torch.amp.GradScaler, torch.optim.AdamW, None, clips)
    found = train(torch_device, *kinds, fused, clips)
    torch.testing.assert_close(found[0], expected[0])
    assert found[1:] == expected[1:]


def test_the_scalers_may_take_turns_with_one_optimizer(torch_device):
    param = with_gradient(8, torch_device)
    optimizer = lt.Adam([param], fused=True)
    for kind in [lt.GradScaler, torch.amp.GradScaler] * 2:
        started(torch_device, kind).step(optimizer)
        assert optimizer.grad_norm.item() == pytest.approx(3**0.5)
    assert optimizer.state[param]["step"] == 4


def test_only_fused_true_asks_pytorchs_scaler_for_the_scale():
    assert not getattr(lt.AdamW([torch.ones(1)]), "_step_supports_amp_scaling", False)
    assert lt.AdamW([torch.ones(1)], fused=True)._step_supports_amp_scaling


@pytest.mark.parametrize(
    ("flag", "steps"), [(0, 2), (2.0, 0), (torch.zeros(1), 2), (torch.ones(1), 0)]
)
def test_found_inf_is_any_number_or_tensor(torch_device, flag, steps):
    param = with_gradient(1, torch_device)
    optimizer = lt.Adam([param], fused=True)
    optimizer.grad_scale, optimizer.found_inf = None, flag
    optimizer.step()
    optimizer.step()
    assert optimizer.state[param]["step"] == steps


@pytest.mark.parametrize("kind", [lt.GradScaler, torch.amp.GradScaler])
def test_a_divisor_set_by_the_user_multiplies_the_scale(torch_device, kind):
    optimizer = lt.Adam([with_gradient(32, torch_device)], fused=True)
    optimizer.grad_scale = torch.tensor(4.0, device=torch_device)
    started(torch_device, kind).step(optimizer)
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5)


def test_the_fused_step_takes_float16_and_leaves_gradients_scaled(torch_device):
    param = with_gradient(32768, torch_device, torch.float16)
    optimizer = lt.Adam([param], lr=0.25, eps=0)
    scaler = started(torch_device, init_scale=2.0**45)
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (param.tolist(), param.grad.tolist()) == ([0.75] * 3, [32768] * 3)
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5 * 2.0**-30)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("value", "scale"), [(3e38, 0.5), (math.inf, 8.0), (math.nan, 8.0)])
def test_a_skipped_step_changes_nothing_and_can_be_seen(torch_device, value, scale, unscales):
    params = [with_gradient(1, torch_device), with_gradient(1, torch_device)]
    optimizer, scaler = lt.AdamW(params), started(torch_device, init_scale=scale)
    optimizer.step()
    before = copy.deepcopy([params, optimizer.state_dict()["state"]])
    params[1].grad[2] = value
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close([params, optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    assert (optimizer.step_skipped.item(), scaler.get_scale()) == (1, scale / 2)


def test_clipping_alone_skips_a_bad_step_too(torch_device):
    param = with_gradient(math.inf, torch_device)
    optimizer = lt.AdamW([param], max_grad_norm=1.0)
    optimizer.step()
    assert (param.tolist(), optimizer.step_skipped.item()) == ([1] * 3, 1)
    param.grad.fill_(1e20)
    optimizer.step()
    assert optimizer.step_skipped.item() == 0
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5 * 1e20)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm.item() == 0


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_gradient_is_checked_after_coalescing(torch_device):
    param = torch.ones(3, dtype=torch.float16, device=torch_device)
    values = torch.tensor([40000, 40000]).to(param)
    param.grad = torch.sparse_coo_tensor([[0, 0]], values, (3,), device=torch_device)
    scaler = started(torch_device)
    flags = scaler._check_inf_per_device(torch.optim.SGD([param]))
    assert [flag.item() for flag in flags.values()] == [1]


@pytest.mark.parametrize("bad", [0, 1, 2, None])
def test_optimizers_skip_alone_and_share_one_update(torch_device, bad):
    params = [with_gradient(math.inf if k == bad else 1, torch_device) for k in range(3)]
    kinds = [lt.Adam, torch.optim.SGD, lt.AdamW]
    optimizers = [kind([param]) for kind, param in zip(kinds, params, strict=True)]
    scaler = started(torch_device, growth_interval=1)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert [param[0].item() == 1 for param in params] == [k == bad for k in range(3)]
    assert optimizers[0].step_skipped.item() == (bad == 0)
    assert scaler.get_scale() == (16 if bad is None else 4)


@pytest.mark.parametrize(
    ("calls", "error", "message"),
    [
        (["step", "step"], RuntimeError, r"step\(\) has already been called"),
        (["unscale_", "unscale_"], RuntimeError, r"unscale_\(\) has already been called"),
        (["step", "unscale_"], RuntimeError, r"unscale_\(\) is being called after step"),
        (["update"], AssertionError, "No inf checks were recorded prior to update"),
        (["zero_grad", "step"], AssertionError, "No inf checks were recorded for this optimizer"),
        (["closure"], RuntimeError, "Closure use is not currently supported"),
    ],
)
@pytest.mark.parametrize(
    "kinds", [(lt.GradScaler, lt.Adam), (torch.amp.GradScaler, torch.optim.Adam)]
)
def test_misuse_gets_pytorchs_errors(kinds, calls, error, message):
    scaler, optimizer = started("cpu", kinds[0]), kinds[1]([with_gradient(1, "cpu")])
    actions = {
        "step": lambda: scaler.step(optimizer),
        "unscale_": lambda: scaler.unscale_(optimizer),
        "update": scaler.update,
        "zero_grad": optimizer.zero_grad,
        "closure": lambda: scaler.step(optimizer, closure=float),
    }
    for call in calls[:-1]:
        actions[call]()
    with pytest.raises(error, match=message):
        actions[calls[-1]]()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_step_can_be_called_from_compiled_code():
    param, scaler = with_gradient(8, "cpu"), started("cpu")
    optimizer = lt.Adam([param], lr=0.125, max_grad_norm=1.0)

    @torch.compile(backend="eager")
    def step():
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        step()
    torch.compile(optimizer.step, backend="eager")()
    assert param.tolist() == pytest.approx([0.5] * 3)
    assert optimizer.state[param]["step"] == 4


def test_a_disabled_scaler_only_steps():
    param, scaler = with_gradient(1, "cpu"), lt.GradScaler("cpu", enabled=False)
    scaler.step(lt.Adam([param], lr=0.5))
    scaler.update()
    assert (param.tolist(), scaler.state_dict()) == (pytest.approx([0.5] * 3), {})


def test_the_scale_can_be_set_saved_and_copied(torch_device):
    scaler = started(torch_device, growth_interval=5)
    scaler.update(3.0)
    scaler.step(lt.Adam([with_gradient(1, torch_device)]))
    scaler.update()
    theirs = started(torch_device, torch.amp.GradScaler)
    theirs.load_state_dict(copy.deepcopy(scaler).state_dict())
    assert (theirs.get_scale(), theirs.state_dict()["_growth_tracker"]) == (3, 1)


def before(function, code):
    @functools.wraps(function)
    def layer(*args, **kwargs):
        code()
        return function(*args, **kwargs)

    return layer


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    "way", ["hook", "global hook", "instance", "class", "under a scheduler", "closure"]
)
def test_code_before_the_update_sees_unscaled_gradients(torch_device, way, fused, request):
    class Own(lt.SGD):
        pass

    def clip(*_):
        param.grad.clamp_(max=0.5)

    param = with_gradient(1024, torch_device)
    optimizer = Own([param], lr=1, fused=fused)
    if way == "class":
        Own.step = before(Own.step, clip)
    elif way == "under a scheduler":
        optimizer.step = before(Own.step, clip).__get__(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 9)
    if way == "hook":
        optimizer.register_step_pre_hook(clip)
    elif way == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(clip).remove)
    elif way == "instance":
        optimizer.step = before(optimizer.step, clip)
    started(torch_device, init_scale=1024.0).step(optimizer, *[clip] * (way == "closure"))
    assert param.tolist() == [0.5] * 3


def test_schedulers_and_post_hooks_keep_the_fused_step(torch_device):
    param = with_gradient(8, torch_device)
    optimizer = lt.SGD([param], lr=0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 9)
    optimizer.register_step_post_hook(lambda *_: None)
    started(torch_device).step(optimizer)
    assert (param.tolist(), param.grad.tolist()) == ([0.5] * 3, [8] * 3)


def test_a_closure_may_make_scaled_gradients(torch_device):
    param, scaler = torch.ones((), device=torch_device, requires_grad=True), started(torch_device)
    optimizer = lt.SGD([param], lr=0.25)

    def closure():
        optimizer.zero_grad()
        scaler.scale(param).backward()
        return 7

    for _ in range(2):
        assert scaler.step(optimizer, closure) == 7
        scaler.update()
    assert param.item() == 0.5


@pytest.mark.filterwarnings("ignore:.*own code runs")
@pytest.mark.parametrize("store", [torch.clone, torch.Tensor.to_sparse], ids=["dense", "sparse"])
def test_a_gradient_that_goes_bad_after_unscaling_skips_the_step(torch_device, store):
    param, scaler = with_gradient(8, torch_device), started(torch_device)
    optimizer = lt.SGD([param], lr=0.5)
    scaler.unscale_(optimizer)
    param.grad = store(param.grad * math.nan)
    scaler.step(optimizer)
    scaler.update()
    assert (param.tolist(), optimizer.step_skipped.item(), scaler.get_scale()) == ([1] * 3, 1, 4)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_fused_optimizer_may_have_no_gradients(torch_device, unscales, hooked):
    params = [with_gradient(8, torch_device), torch.ones(3, device=torch_device)]
    scaler = started(torch_device, growth_interval=1)
    for param in params:
        optimizer = lt.SGD([param], lr=0.5, fused=True)
        if hooked:
            optimizer.register_step_pre_hook(lambda *_: None)
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        param.optimizer = optimizer  # a scaler knows optimizers by their addresses
    scaler.update()
    assert ([param[0].item() for param in params], scaler.get_scale()) == ([0.5, 1], 16)


@pytest.mark.parametrize("interval", [2**31, 2**31 + 1, 2**32 + 1, 10**10, 2**63 - 1])
def test_a_growth_interval_may_be_too_long_to_end(torch_device, interval):
    scaler = started(torch_device, growth_interval=interval)
    optimizer = lt.SGD([with_gradient(8, torch_device)])
    for _ in range(3):
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (8, 3)


@pytest.mark.parametrize("kind", [lt.AdamW, lt.LAMB])
@pytest.mark.parametrize("way", ["fused", "unscaled", "hooked", "clipped", "PyTorch's"])
def test_skips_are_counted(torch_device, kind, way):
    low = torch.float64 if way == "PyTorch's" else torch.bfloat16  # which its CUDA kernel lacks
    dtypes = torch.float32, torch.float32, low, torch.float32
    params = [with_gradient(1, torch_device, dtype) for dtype in dtypes]
    params[0].grad = None
    optimizer = kind(params, fused=True, max_grad_norm=1.0 if way == "clipped" else None)
    if way == "hooked":
        optimizer.register_step_pre_hook(lambda *_: None)
    scaler_kind = torch.amp.GradScaler if way == "PyTorch's" else lt.GradScaler
    scaler = started(torch_device, scaler_kind, enabled=way != "clipped")
    count, counts = optimizer.skipped_steps, []
    for value in 1, math.inf, math.nan, 1, math.inf:
        params[1].grad.fill_(value)
        if way == "unscaled":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        counts.append(count.item())
    assert counts == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_a_closures_gradients_are_unscaled_once(torch_device, clips, hooked):
    ours, theirs = (torch.ones(4, device=torch_device, requires_grad=True) for _ in range(2))
    optimizer, reference = lt.SGD([ours], lr=0.1), torch.optim.SGD([theirs], lr=0.1)
    scaler = lt.GradScaler(ours.device.type, init_scale=1024.0)
    if hooked:
        optimizer.register_step_pre_hook(lambda *_: None)

    def closure(param, optimizer, scaler, slope):
        optimizer.zero_grad()
        scaler.scale(slope * param.square().sum()).backward()
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(param, 1.0)

    disabled = torch.amp.GradScaler("cpu", enabled=False)
    for slope in 1, 2, math.inf:
        scaler.scale(ours.sum()).backward()
        scaler.step(optimizer, functools.partial(closure, ours, optimizer, scaler, slope))
        scaler.update()
        if math.isfinite(slope):
            reference.step(functools.partial(closure, theirs, reference, disabled, slope))
        torch.testing.assert_close(ours, theirs)
    assert (scaler.get_scale(), optimizer.skipped_steps.item()) == (512, 1)
