"""`state_bits=8` from PyTorch: its state, its checkpoints and others', and what it refuses."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import coded_state
import lanewise as lw
import lanewise.torch as lt
from lanewise.torch import _coded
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

DATA = Path(__file__).with_name("data")
SHAPES = [(3, 4097), (7,), (4, 3, 5, 3), (), (0, 3), (2, 0)]
OPTIONS = {name: x for name, x in ALL.items() if name not in ("ASGD", "Adagrad", "Rprop")}
OPTIONS["RMSprop"] = {"momentum": 0.5, "eps": 0.01}


def make(name, device, dtype=torch.float32, shapes=SHAPES, **options):
    options = OPTIONS[name] | {"state_bits": 8} | options
    return getattr(lt, name)(parameters(device, dtype, shapes), **options)


def decoded(state, key):
    codes, scales = (state[f"{key}_{part}"].cpu().numpy() for part in ("codes", "scales"))
    return torch.from_numpy(coded_state.decode(codes, scales, key in coded_state.SQUARES))


def assert_coded(state, key, values):
    expected = coded_state.encode(values.float().cpu().numpy(), key in coded_state.SQUARES)
    assert key not in state
    for part, wanted in zip(("codes", "scales"), expected, strict=True):
        assert_identical(state[f"{key}_{part}"], torch.from_numpy(wanted))


def resume(fresh, saved):
    params, checkpoint = through_a_file(saved)
    for param, value in zip(parameters_of(fresh), params, strict=True):
        param.copy_(value)
    fresh.load_state_dict(checkpoint)
    return fresh


def save(optimizer):
    return [parameters_of(optimizer), optimizer.state_dict()]


def test_the_state_has_the_documented_keys_and_size(torch_device):
    optimizer = make("AdamW", torch_device, torch.bfloat16, [(64, 4096), (9, 3, 11), (5,)])
    matrix, cube, vector = (optimizer.state[param] for param in train(optimizer, [0]))
    assert {key: (x.dtype, x.shape) for key, x in cube.items()} == {
        "step": (torch.float32, ()),
        **{f"{key}_codes": (torch.uint8, (9, 3, 11)) for key in ("exp_avg", "exp_avg_sq")},
        **{f"{key}_scales": (torch.uint8, (9, 2)) for key in ("exp_avg", "exp_avg_sq")},
    }
    assert list(vector) == ["step", "exp_avg", "exp_avg_sq"]
    assert vector["exp_avg"].dtype == torch.bfloat16
    assert sum(x.nbytes for x in matrix.values()) == 64 * 4096 * 2.0625 + 4


@pytest.mark.parametrize("name", [*(x for x in OPTIONS if hasattr(torch.optim, x)), "Muon"])
def test_it_follows_pytorch(torch_device, name):
    options, shapes = OPTIONS.get(name, {}), [(40, 50), (3, 70)]
    start, found, expected = (parameters(torch_device, shapes=shapes) for _ in range(3))
    ours = getattr(lt, name)(found, **options, state_bits=8)
    train(ours, range(8))
    train(getattr(torch.optim, name)(expected, **options), range(8))
    for first, param, wanted in zip(start, found, expected, strict=True):
        assert any(key.endswith("_codes") for key in ours.state[param])
        assert (param - wanted).norm() < 0.08 * (wanted - first).norm()


def test_a_slow_average_does_not_stall(torch_device):
    param = torch.zeros(64, 64, device=torch_device)
    optimizer = lt.Adam([param], betas=(0.999, 0.999), state_bits=8)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.grad = torch.zeros_like(param)
    for _ in range(500):
        optimizer.step()
    for key in "exp_avg", "exp_avg_sq":
        mean = decoded(optimizer.state[param], key).mean()
        assert mean == pytest.approx(0.001 * 0.999**500, rel=0.03)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, torch.float32, {}) for name in OPTIONS),
        ("AdamW", torch.bfloat16, {"rounding": "stochastic", "max_grad_norm": 9.0}),
        ("AdamW", torch.bfloat16, {"master_weights": True}),
        ("Lion", torch.float16, {"master_weights": True}),
        ("AdamW", torch.float64, {}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(torch_device, name, dtype, options):
    unbroken, first, second = (make(name, torch_device, dtype, **options) for _ in range(3))
    train(unbroken, range(6))
    train(first, range(3))
    for resumed in resume(second, save(first)), copy.deepcopy(first):
        train(resumed, range(3, 6))
        assert_identical(snapshot(resumed), snapshot(unbroken))


def sample_run(device):
    shapes = [(3, 70), (5,), (2, 3, 4, 4)]
    params = [
        torch.linspace(-1, 1, math.prod(x)).view(x).to(device, torch.bfloat16) for x in shapes
    ]
    return lt.AdamW(params, lr=0.01, rounding="stochastic", seed=3, state_bits=8)


def sample_steps(optimizer, steps):
    for step in steps:
        for param in parameters_of(optimizer):
            whole_numbers = (torch.arange(param.numel()) * (7 + step) % 23 - 11) ** 3
            param.grad = (whole_numbers / 1024).view(param.shape).to(param)
        optimizer.step()


def test_a_saved_sample_resumes_to_its_saved_end(torch_device):
    sample = torch.load(DATA / "adamw_8_bits.pt", weights_only=True)
    resumed, unbroken = resume(sample_run(torch_device), sample["saved"]), sample_run(torch_device)
    sample_steps(resumed, range(3, 6))
    sample_steps(unbroken, range(6))
    assert_identical([snapshot(resumed), snapshot(unbroken)], [sample["end"]] * 2)


@pytest.mark.parametrize("layout", ["channels_last", "transposed", "gradient", "sliced"])
def test_the_layout_does_not_change_the_bits(torch_device, layout):
    shape = (9, 70) if layout in ("transposed", "sliced") else (4, 5, 3, 3)
    plain = random(shape, 0).to(torch_device, torch.bfloat16)
    arrange = {
        "transposed": lambda x: x.T.contiguous().T,
        "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    }.get(layout, lambda x: x.clone(memory_format=torch.channels_last))
    other = plain.clone() if layout == "gradient" else arrange(plain)
    ones = [lt.AdamW([x], lr=0.1, rounding="stochastic", state_bits=8) for x in (plain, other)]
    for step in range(3):
        set_gradients([plain], step)
        other.grad = arrange(plain.grad)
        for optimizer in ones:
            optimizer.step()
    assert_identical(*map(snapshot, ones))


def test_a_skipped_step_changes_nothing(torch_device):
    plain, scaled = (make("AdamW", torch_device, max_grad_norm=9.0) for _ in range(2))
    scaler = lt.GradScaler(torch_device.split(":")[0], init_scale=64.0)
    scaler.scale(torch.ones((), device=torch_device))
    for step in None, 0, None, 1:
        set_gradients(parameters_of(scaled), step or 0, scaler.get_scale())
        if step is None:
            parameters_of(scaled)[0].grad[1, 1] = math.nan
        scaler.step(scaled)
        scaler.update()
    train(plain, range(2))
    assert_identical(snapshot(scaled), snapshot(plain))


def test_a_block_that_is_not_finite_stays_marked_and_spares_the_others(torch_device):
    param = torch.ones(2, 64, device=torch_device)
    optimizer = lt.AdamW([param], state_bits=8)
    for value in math.inf, 1:
        param.grad = torch.ones_like(param)
        param.grad[1, 40] = value
        optimizer.step()
        state = optimizer.state[param]
        assert (state["exp_avg_scales"] == 255).tolist() == [[False, False], [False, True]]
        assert not state["exp_avg_codes"][1, 32:].any()
    assert param.isnan().nonzero().tolist() == [[1, k] for k in range(32, 64)]


def test_a_graph_replays_the_step(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs CUDA")
    eager, captured = (make("AdamW", torch_device, max_grad_norm=9.0) for _ in range(2))
    train(eager, [0] * 5)
    train(captured, [0] * 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        graph.replay()
    assert_identical(snapshot(captured), snapshot(eager))


class LargestFloats(TorchDispatchMode):
    """The most bytes of floats that one of PyTorch's operations has allocated."""

    bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if (
            isinstance(result, torch.Tensor)
            and result.is_floating_point()
            and not operation.is_view
        ):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_no_state_of_full_size_is_made(torch_device, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 256)
    wide = torch.optim.AdamW(parameters("cpu", shapes=[(64, 100)]))
    train(wide, [0])
    checkpoints = wide.state_dict(), bitsandbytes_checkpoint([(64, 100)])[0]
    optimizer = make("AdamW", torch_device, shapes=[(64, 100)])
    set_gradients(parameters_of(optimizer), 0)
    with LargestFloats() as largest:
        optimizer.step()
        for checkpoint in checkpoints:
            optimizer.load_state_dict(checkpoint)
    assert 0 < largest.bytes <= 4 * 1024


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop"])
def test_pytorchs_checkpoint_is_coded_and_ours_is_decoded(torch_device, name, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 100)
    theirs = getattr(torch.optim, name)(parameters("cpu", shapes=SHAPES), **OPTIONS[name])
    train(theirs, range(3))
    ours = resume(make(name, torch_device), save(theirs))
    wider = resume(make(name, torch_device, state_bits=None), save(ours))
    for given, coded, wide in zip(*(x.state.values() for x in (theirs, ours, wider)), strict=True):
        for key, value in given.items():
            if value.dim() > 1:
                assert_coded(coded, key, value)
            assert_identical(wide[key], decoded(coded, key) if value.dim() > 1 else value)
    assert_identical(train(ours, [3]), train(wider, [3]))


def test_the_option_can_change_between_steps(torch_device):
    changed = make("AdamW", torch_device, state_bits=None)
    train(changed, range(2))
    for bits in 8, None:
        loaded = resume(make("AdamW", torch_device, state_bits=bits), save(changed))
        changed.state_bits = bits
        train(changed, range(2, 4))
        train(loaded, range(2, 4))
        assert_identical(snapshot(changed), snapshot(loaded))


def bitsandbytes_checkpoint(shapes, is_flat=False):
    """One of its AdamW8bit with random codes, and the values that they stand for."""
    rng, states, values = np.random.default_rng(0), {}, []
    for place, shape in enumerate(shapes):
        own, size = {}, math.prod(shape)
        values.append({})
        for n, key in (1, "exp_avg"), (2, "exp_avg_sq"):
            table = np.linspace(-1 if n == 1 else 0, 1, 256, dtype=np.float32) ** 3
            codes = rng.integers(0, 256, size, np.uint8)
            absmax = rng.random(-(-size // 256), np.float32)
            value = (table[codes] * absmax[np.arange(size) // 256]).reshape(shape)
            values[-1][key] = torch.from_numpy(value)
            coded = {f"state{n}": codes.reshape(shape), f"qmap{n}": table, f"absmax{n}": absmax}
            own |= coded if size >= 4096 else {f"state{n}": value}
        own = {key: torch.from_numpy(x) for key, x in own.items()}
        states[place] = {"step": 5} | (own if is_flat else {"__bnb_optimizer_quant_state__": own})
    group = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0.1, "alpha": 0.0}
    return {"state": states, "param_groups": [group | {"params": list(states)}]}, values


@pytest.mark.parametrize(("is_flat", "bits"), [(False, 8), (True, 8), (False, None)])
def test_a_checkpoint_of_bitsandbytes_loads(torch_device, is_flat, bits, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 700)
    shapes = [(50, 99), (4100,), (3, 5), (20, 7, 33)]
    checkpoint, values = bitsandbytes_checkpoint(shapes, is_flat)
    optimizer = make("AdamW", torch_device, shapes=shapes, state_bits=bits)
    optimizer.load_state_dict(checkpoint)
    for state, expected in zip(optimizer.state.values(), values, strict=True):
        assert state["step"] == 5
        for key, value in expected.items():
            if bits and value.dim() > 1:
                assert_coded(state, key, value)
            else:
                assert_identical(state[key], value)
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    assert all(param.isfinite().all() for param in train(optimizer, [0]))


@pytest.mark.parametrize("name", ["AdamW", "Lion", "RMSprop", "SGD"])
def test_a_file_that_bitsandbytes_wrote_resumes_as_it_did(torch_device, name):
    """From version 0.51: the parameters and its state, its next gradients, and their result."""
    sample = torch.load(DATA / "bitsandbytes.pt", weights_only=True)[name]
    params = [x.to(torch_device, torch.float32, copy=True) for x in sample["params"]]
    optimizer = getattr(lt, name)(
        params, state_bits=8, **{"momentum": 0.1} if name == "SGD" else {}
    )
    optimizer.load_state_dict(sample["checkpoint"])
    for param, grad in zip(params, sample["grads"], strict=True):
        param.grad = grad.to(param)
    optimizer.step()
    for param, before, move in zip(params, sample["params"], sample["moves"], strict=True):
        error = param.cpu() - before - move
        assert error.norm() < (0.2 if name == "Lion" else 0.04) * move.float().norm()


@pytest.mark.parametrize("momenta", [(0.9, 0, 0, 0.9), (0, 0, 0, 0.9), (0, 0.9, 0.9, 0.9)])
def test_sgd_resumes_wherever_a_schedule_has_taken_its_momentum(torch_device, momenta):
    whole, fresh = (make("SGD", torch_device, nesterov=False) for _ in range(2))
    for step, momentum in enumerate(momenta):
        whole.param_groups[0]["momentum"] = momentum
        if step == 1:
            resume(fresh, save(whole))
        elif step > 1:
            fresh.param_groups[0]["momentum"] = momentum
        for optimizer in [whole, fresh][: step + 1]:
            train(optimizer, [step])
    assert_identical(parameters_of(fresh), parameters_of(whole))


def edited(key, change):
    return lambda state: state.update({key: change(state[key])})


@pytest.mark.parametrize("bits", [8, None])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), "lacks 'exp_avg_scales'"),
        (lambda state: state.pop("exp_avg_sq_codes"), "lacks 'exp_avg_sq_codes'"),
        (lambda state: [state.pop(f"exp_avg_{x}") for x in ("codes", "scales")], "lacks 'exp_avg"),
        (lambda state: state.update(exp_avg=torch.zeros(3, 4097)), "has both 'exp_avg' and"),
        (edited("exp_avg_codes", torch.Tensor.float), "'exp_avg_codes'. has dtype torch.float32"),
        (edited("exp_avg_codes", lambda x: x[:2]), r"'exp_avg_codes'. has shape \(2, 4097\)"),
        (edited("exp_avg_scales", lambda x: x[:, 1:]), r"has shape \(3, 128\).*needs \(3, 129\)"),
        (edited("exp_avg_scales", torch.Tensor.tolist), "'exp_avg_scales'. is a list"),
        (edited("exp_avg_sq_scales", torch.zeros_like), "'exp_avg_sq_scales'. holds a byte of 0"),
        (edited("exp_avg_codes", lambda x: x | 0x7F), "'exp_avg_codes'. holds a NaN"),
        (edited("exp_avg_codes", torch.Tensor.to_sparse), "'exp_avg_codes'. is sparse"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, bits):
    saver, loader = make("AdamW", "cpu"), make("AdamW", "cpu", state_bits=bits)
    train(saver, range(2))
    train(loader, [5])
    before, checkpoint = snapshot(loader), through_a_file(saver.state_dict())
    damage(checkpoint["state"][0])
    with pytest.raises(ValueError, match=rf"AdamW.load_state_dict: state\[0\].*{message}"):
        loader.load_state_dict(checkpoint)
    assert_identical(snapshot(loader), before)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("AdamW", lambda state: state.pop("qmap2"), "lacks 'qmap2'"),
        ("AdamW", lambda state: state.pop("state2"), "cannot use"),
        ("AdamW", edited("absmax1", lambda x: x[:3]), r"'absmax1'. is .* of shape \(3,\)"),
        ("AdamW", edited("state1", torch.Tensor.flatten), r"'state1'. is .* of shape \(6400,\)"),
        ("Lion", lambda state: None, "'state2'. is state that this optimizer cannot use"),
    ],
)
def test_a_checkpoint_of_bitsandbytes_that_does_not_fit_is_refused(name, damage, message):
    loader = make(name, "cpu", shapes=[(64, 100)])
    train(loader, [0])
    before, checkpoint = snapshot(loader), bitsandbytes_checkpoint([(64, 100)], is_flat=True)[0]
    damage(checkpoint["state"][0])
    with pytest.raises(ValueError, match=rf"{name}.load_state_dict: state\[0\].*{message}"):
        loader.load_state_dict(checkpoint)
    assert_identical(snapshot(loader), before)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {"state_bits": 4}, "state_bits is 4, but the only choice is 8"),
        ("AdamW", {"state_bits": "8"}, "state_bits is '8', but must be 8 or None"),
        ("RMSprop", {"centered": True}, "a centered variance cannot be coded"),
        *((x, {}, "nothing to code") for x in ("SGD", "ASGD", "Adagrad", "Rprop", "Adafactor")),
    ],
)
def test_what_cannot_be_coded_is_refused(name, options, message):
    with pytest.raises(ValueError, match=f"(?i){name}: .*{message}"):
        getattr(lt, name)([torch.zeros(2, 2)], **{"state_bits": 8} | options)


def test_a_step_that_cannot_be_coded_writes_nothing():
    with pytest.raises(ValueError, match=r"AdamW: params\[1\] is complex"):
        lt.AdamW([torch.zeros(2), torch.zeros(2, 2, dtype=torch.complex64)], state_bits=8)
    optimizer = make("RMSprop", "cpu")
    train(optimizer, range(2))
    before = snapshot(optimizer)
    optimizer.param_groups[0]["centered"] = True
    with pytest.raises(ValueError, match="a centered variance cannot be coded"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("old", "new"), [(None, 8), (8, None)])
def test_a_refused_step_does_not_convert_the_state(old, new):
    optimizer = make("AdamW", "cpu", state_bits=old)
    train(optimizer, range(2))
    before = snapshot(optimizer)
    optimizer.state_bits, optimizer.param_groups[0]["lr"] = new, -1
    with pytest.raises(ValueError, match="lr of group 0 is -1"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda x: [x.transpose(1, 2), x], r"params\[1\] overlaps params\[2\]"),
        (lambda x: [x, x[:, :1].clone().expand(x.shape)], r"params\[2\] overlaps itself"),
    ],
)
def test_parameters_that_overlap_are_refused_though_copies_would_not(torch_device, views, message):
    params = views(random((2, 3, 4), 0).to(torch_device))
    optimizer = lt.AdamW([torch.ones(1, device=torch_device), *params], state_bits=8)
    before = snapshot(optimizer)
    for param in params:
        param.grad = torch.ones(param.shape, device=torch_device)
    with pytest.raises(ValueError, match=f"AdamW: {message}"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@lw.kernel
def halves(p, g, mean, square, total, *, lr=0.25):
    mean, square = (mean + g) / 2, (square + g * g) / 2
    return p - lr * mean / lw.sqrt(square), mean, square, total + g


def test_a_users_optimizer_names_the_kinds_of_its_state(torch_device):
    class Halves(lt.KernelOptimizer):
        kernel = halves
        state_kinds = {"mean": "average", "square": "average_of_squares"}  # noqa: RUF012
        initial_state = {"square": 4}  # noqa: RUF012

    param = torch.zeros(3, 5, 9, device=torch_device)
    optimizer = Halves([param], seed=4, state_bits=8)
    train(optimizer, [0])
    grad, state = param.grad.cpu(), optimizer.state[param]
    for result, (key, value) in enumerate(
        {"mean": grad / 2, "square": (4 + grad**2) / 2}.items(), 1
    ):
        noise = coded_state.noise(param.shape, 4, 0, 0, result)
        codes, scales = coded_state.encode(value.numpy(), key == "square", noise)
        assert_identical(state[f"{key}_codes"], torch.from_numpy(codes))
        assert_identical(state[f"{key}_scales"], torch.from_numpy(scales))
    assert_identical(state["total"], grad)


@pytest.mark.parametrize(
    ("kinds", "message"), [({"mean": "mean"}, "must be one of"), ({"g": "average"}, "kernel lacks")]
)
def test_a_wrong_kind_is_refused(kinds, message):
    with pytest.raises(TypeError, match=f"Wrong: state_kinds.*{message}"):
        type("Wrong", (lt.KernelOptimizer,), {"kernel": halves, "state_kinds": kinds})


@pytest.mark.parametrize("over", ["tensor", "row", "row_state"])
def test_a_users_reduction_sees_the_parameters_own_axes_or_is_refused(torch_device, over):
    def normed(p, g, mean, last):
        span = {"per_tensor": True} if over == "tensor" else {"axis": -1}
        largest = lw.amax(abs(g), **span)
        return p - (mean + g) / largest, mean + g, largest

    class Normed(lt.KernelOptimizer):
        kernel = lw.kernel(normed)
        state_kinds = {"mean": "average"}  # noqa: RUF012
        row_state = ("last",) if over == "row_state" else ()

    for shape in (6, 70), (3, 4, 10):
        param = torch.zeros(shape, device=torch_device)
        optimizer = Normed([param], state_bits=8)
        if len(shape) > 2 and over != "tensor":
            with pytest.raises(ValueError, match=r"normed: .*over two dimensions"):
                train(optimizer, [0])
            assert not param.any()
            continue
        train(optimizer, [0])
        largest = param.grad.abs().amax(() if over == "tensor" else -1, keepdim=True)
        torch.testing.assert_close(param, -param.grad / largest)


def test_a_joint_takes_optimizers_with_codes(torch_device):
    def make_both():
        matrix, *others = parameters(torch_device)[3:] + parameters(torch_device)[:3]
        return lt.Muon([matrix], state_bits=8), lt.AdamW(others, state_bits=8, seed=1)

    apart, joint = make_both(), lt.Joint(make_both())
    for step in range(4):
        if step == 2:
            joint = resume(lt.Joint(make_both()), save(joint))
        train(joint, [step])
        set_gradients([x for each in apart for x in parameters_of(each)], step)
        for each in apart:
            each.step()
    assert_identical(list(map(snapshot, joint.optimizers)), list(map(snapshot, apart)))
