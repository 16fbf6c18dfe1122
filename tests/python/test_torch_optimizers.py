"""Every optimizer, against PyTorch's own cases and classes, or against its formula."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
from torch.testing._internal import common_optimizers

import lanewise.torch as lt
from torch_support import (
    ALL,
    PYTORCHS,
    assert_identical,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

DATABASE = {info.name: info for info in common_optimizers.optim_db}
CLOSE = {"rtol": 2e-5, "atol": 5e-6, "check_device": False}


@pytest.mark.filterwarnings("ignore:.*own code runs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("name", PYTORCHS)
def test_pytorchs_inputs(torch_device, name, dtype):
    cases = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(
        torch_device, dtype, DATABASE[name]
    )
    assert cases
    for case in cases:
        shapes = [(), (7,), (3, 5)]
        ours = getattr(lt, name)(parameters(torch_device, dtype, shapes), **case.kwargs)
        # The reference is PyTorch's plainest path, on the CPU and with numbers.
        plain = {
            key: torch.utils._pytree.tree_map_only(torch.Tensor, float, value)
            for key, value in case.kwargs.items()
            if key not in ("foreach", "fused", "capturable", "differentiable")
        }
        theirs = getattr(torch.optim, name)(parameters("cpu", dtype, shapes), **plain)
        for optimizer in ours, theirs:
            train(optimizer, range(7))
        has_tensors = any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(case.kwargs)))
        # These keep a float32 scalar: a hyperparameter, their state, or PyTorch's step count.
        has_float32 = has_tensors or name in ("ASGD", "NAdam") or case.kwargs["differentiable"]
        is_wide = dtype == torch.float64 and not has_float32
        close = CLOSE | ({"rtol": 1e-11, "atol": 1e-12} if is_wide else {})
        message = functools.partial("{}: {}".format, case.kwargs)
        torch.testing.assert_close(snapshot(ours), snapshot(theirs), **close, msg=message)


@pytest.mark.parametrize("name", PYTORCHS)
def test_pytorchs_errors(torch_device, name):
    cases = DATABASE[name].optim_error_inputs_func(device=torch_device, dtype=torch.float32)
    assert cases or torch_device != "cpu"
    for case in cases:
        given = case.optimizer_error_input
        params = parameters(torch_device) if given.params is None else given.params
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            optimizer = getattr(lt, name)(params, **given.kwargs)
            if case.error_on == common_optimizers.OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()


@pytest.mark.parametrize("name", ALL)
def test_the_defaults_are_those_of_the_cpp_options(name):
    optimizer = getattr(lt, name)([torch.ones(1)])
    _, defaults = lt._optimizers._RULES["fused_adam" if name == "FusedAdam" else name.lower()]
    assert optimizer._hyperparameters(optimizer.param_groups[0]) == list(defaults.values())


@pytest.mark.parametrize("name", ALL)
def test_the_flags_of_any_of_pytorchs_classes_are_accepted(name):
    optimizer = getattr(lt, name)([torch.ones(1)], foreach=False, fused=True, capturable=True)
    assert optimizer._step_supports_amp_scaling


@pytest.mark.parametrize("name", ALL)
def test_the_step_unscales_clips_and_skips(torch_device, name):
    ours = getattr(lt, name)(parameters(torch_device), **ALL[name], max_grad_norm=30.0)
    theirs = getattr(torch.optim, name, getattr(lt, name))(parameters("cpu"), **ALL[name])
    scaler = lt.GradScaler(torch_device.split(":")[0], init_scale=64.0)
    scaler.scale(torch.ones((), device=torch_device))
    for step, size in enumerate([np.inf, 1, 0.1, np.nan, 2, 1, 1, 0.2, 1]):
        set_gradients(parameters_of(ours), step, size * scaler.get_scale())
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped.item() == (not np.isfinite(size))
        if np.isfinite(size):
            set_gradients(parameters_of(theirs), step, size)
            norm = torch.nn.utils.clip_grad_norm_(parameters_of(theirs), 30.0)
            theirs.step()
            assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), **CLOSE)


@pytest.mark.parametrize("name", ALL)
def test_a_steady_step_takes_the_short_way(torch_device, name, monkeypatch):
    mixed = parameters(torch_device) + parameters(torch_device, torch.bfloat16)
    for options in {}, {"master_weights": True, "rounding": "stochastic"}:
        optimizer = getattr(lt, name)(mixed, **options)
        train(optimizer, [0])
        monkeypatch.setattr(optimizer, "_step_in_general", pytest.fail)
        train(optimizer, [1])


@pytest.mark.parametrize("saved_after", [0, 3])
@pytest.mark.parametrize(("saver", "loader"), [(lt, torch.optim), (torch.optim, lt)])
@pytest.mark.parametrize("name", PYTORCHS)
def test_checkpoints_pass_both_ways(torch_device, name, saver, loader, saved_after):
    first = getattr(saver, name)(parameters(torch_device), **PYTORCHS[name])
    if saver is lt:  # a skipped step makes the state, which must still be as good as new
        first.found_inf = 1
        train(first, [9])
        first.found_inf = None
    copies = [param.clone() for param in train(first, range(saved_after))]
    # PyTorch's Adagrad reads this one in its constructor alone.
    second = getattr(loader, name)(copies, **(PYTORCHS[name] if name == "Adagrad" else {}))
    second.load_state_dict(through_a_file(first.state_dict()))
    torch.testing.assert_close(train(second, range(3, 8)), train(first, range(3, 8)), **CLOSE)


def test_sgd_follows_a_momentum_that_comes_and_goes(torch_device):
    pair = [kind(parameters(torch_device), lr=0.1) for kind in (lt.SGD, torch.optim.SGD)]
    for step, settings in enumerate([(0, 0), (0, 0), (0.9, 0), (0.9, 0.5), (0, 0.5), (0.5, 0.5)]):
        for optimizer in pair:
            optimizer.param_groups[0].update(zip(["momentum", "dampening"], settings, strict=True))
            train(optimizer, [step])
        torch.testing.assert_close(*map(snapshot, pair), **CLOSE)


def test_sgd_matches_a_transposed_gradient_by_index(torch_device):
    param = torch.zeros(2, 3, device=torch_device)
    param.grad = torch.arange(1.0, 7, device=torch_device).view(3, 2).t()
    lt.SGD([param], lr=1).step()
    assert param.tolist() == [[-1, -3, -5], [-2, -4, -6]]


@pytest.mark.parametrize("beta2", [0.0, 0.7, 0.9, 0.999, 0.99999])
def test_radam_rectifies_as_in_float64(torch_device, beta2):
    options = {"lr": 0.1, "betas": (0.9, beta2)}
    ours = lt.RAdam([torch.zeros(1, device=torch_device)], **options)
    theirs = torch.optim.RAdam([torch.zeros(1, dtype=torch.float64)], **options)
    for _ in range(30):
        updates = []
        for optimizer in ours, theirs:
            [param] = parameters_of(optimizer)
            param.zero_().grad = torch.full_like(param, 3)
            optimizer.step()
            updates.append(param.item())
        assert updates[0] == pytest.approx(updates[1], rel=1e-5)


def lion(p, g, state, t, lr, betas, weight_decay):
    m = state.get("exp_avg", 0)
    state["exp_avg"] = betas[1] * m + (1 - betas[1]) * g
    return p - lr * (np.sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * p)


def adam_direction(g, state, t, betas, eps, bias_correction):
    m = state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    v = state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g * g
    if bias_correction:
        m, v = m / (1 - betas[0] ** t), v / (1 - betas[1] ** t)
    return m / (np.sqrt(v) + eps)


def lamb(p, g, state, t, lr, weight_decay, adapt, **others):
    update = adam_direction(g, state, t, **others) + weight_decay * p
    sizes = np.linalg.norm(p), np.linalg.norm(update)
    return p - lr * update * (sizes[0] / sizes[1] if adapt and all(sizes) else 1)


def fused_adam(p, g, state, t, lr, weight_decay, adam_w_mode, amsgrad, **others):
    if adam_w_mode:
        return p - lr * (adam_direction(g, state, t, **others) + weight_decay * p)
    return p - lr * adam_direction(g + weight_decay * p, state, t, **others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "formula", "others"),
    [
        (lt.Lion, lion, {"betas": (0.5, 0.8)}),
        (lt.LAMB, lamb, {"bias_correction": False}),
        (lt.LAMB, lamb, {"adapt": False}),
        (lt.FusedAdam, fused_adam, {"bias_correction": False, "adam_w_mode": False}),
    ],
)
def test_the_others_follow_their_formulas(torch_device, kind, formula, others, dtype):
    params = parameters(torch_device, dtype, [(), (0,), (7,), (20000,), (5,), (3, 5), (9,)])
    params[4].zero_()
    second = {"params": params[5:], "maximize": True, "weight_decay": 0.2, **others}
    optimizer = kind([{"params": params[:5]}, second], lr=0.05)
    expected = [param.cpu().double().numpy().copy() for param in params]
    states, counts = [{} for _ in params], [0] * len(params)
    for step in range(5):
        set_gradients(params, step)
        params[step + 1].grad = None
        for k, param in enumerate(params):
            if param.grad is not None:
                group = dict(optimizer.param_groups[k >= 5])
                grad = param.grad.cpu().double().numpy() * (-1 if group.pop("maximize") else 1)
                del group["params"]
                counts[k] += 1
                expected[k] = formula(expected[k], grad, states[k], counts[k], **group)
        optimizer.step()
    tolerance = 100 * torch.finfo(dtype).eps
    for param, value, state in zip(params, expected, states, strict=True):
        np.testing.assert_allclose(param.cpu(), value, tolerance, tolerance)
        for key in state:
            np.testing.assert_allclose(optimizer.state[param][key].cpu(), state[key], 0, tolerance)


@pytest.mark.parametrize("kind", [lt.Lion, lt.LAMB, lt.FusedAdam])
@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"weight_decay": np.nan}])
def test_the_others_check_their_arguments(kind, bad):
    with pytest.raises(ValueError, match=f"{kind.__name__}: {min(bad)} is "):
        kind([torch.ones(1)], **bad)


@pytest.mark.filterwarnings("ignore:.*own code runs", "ignore:Sparse invariant")
def test_sparse_gradients_go_to_pytorch_if_it_can_take_them():
    def step(optimizer):
        [param] = parameters_of(optimizer)
        param.grad = torch.tensor([0.0, 2, 0]).to_sparse()
        optimizer.step()
        return param

    for name in "SGD", "Adagrad":
        found, expected = (step(getattr(m, name)([torch.ones(3)])) for m in (lt, torch.optim))
        assert torch.equal(found, expected) and found[1] < 1
    with pytest.raises(RuntimeError, match="Lion: a tensor is sparse, and PyTorch has no such"):
        step(lt.Lion([torch.ones(3)]))
    with pytest.raises(RuntimeError, match="SGD: a tensor is sparse, and PyTorch's own code has"):
        step(lt.SGD([torch.ones(3)], rounding="stochastic"))


@pytest.mark.parametrize("name", ALL)
def test_a_cuda_graph_replays_any_optimizer(torch_device, name):
    if torch_device == "cpu":
        pytest.skip("graphs are CUDA's")
    options = {**ALL[name], "max_grad_norm": 1.0, "rounding": "stochastic"}
    replayed = getattr(lt, name)(parameters(torch_device, torch.bfloat16), **options)
    train(replayed, [0])
    eager, graph = copy.deepcopy(replayed), torch.cuda.CUDAGraph()
    set_gradients(parameters_of(eager), 0)
    with torch.cuda.graph(graph):
        replayed.step()
    for _ in range(4):
        graph.replay()
        eager.step()
    assert_identical(snapshot(replayed), snapshot(eager))
