"""State belongs to the steps that have happened, and to the parameters as they are then."""

import copy
import math

import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from torch_support import ALL, assert_identical, parameters, snapshot, through_a_file, train


class Fixed(lt.KernelOptimizer):
    """Keeps to the rate of its first step, and has no step count."""

    kernel = lw.kernel(lambda p, g, rate, *, lr: (p - rate * g, rate))
    initial_state = {"rate": "lr"}  # noqa: RUF012


def one(device, grad=1.0):
    param = torch.ones(1, device=device)
    param.grad = torch.full_like(param, grad)
    return param


def test_a_refused_first_step_leaves_no_state(torch_device):
    param = one(torch_device)
    optimizer = lt.ASGD([param], lambd=0)
    optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="asgd: lr of group 0 is nan"):
        optimizer.step()
    assert not optimizer.state
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert param.item() == pytest.approx(0.9)


def resumed(optimizer):
    other = type(optimizer)(optimizer.param_groups[0]["params"], lr=1, max_grad_norm=9.0)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    return other


@pytest.mark.parametrize("carry_on", [lambda optimizer: optimizer, copy.deepcopy, resumed])
@pytest.mark.parametrize("kind", [lt.Rprop, lt.ASGD, Fixed])
def test_first_values_are_those_of_the_first_step_that_counts(torch_device, kind, carry_on):
    optimizer = kind([one(torch_device, math.inf)], lr=0.1, max_grad_norm=9.0)
    for _ in range(2):
        optimizer.step()
    optimizer = carry_on(optimizer)
    optimizer.param_groups[0]["lr"] = 0.01
    [param] = optimizer.param_groups[0]["params"]
    param.grad.fill_(1)
    optimizer.step()
    assert param.item() == pytest.approx(0.99, rel=1e-5)

    before = snapshot(optimizer)
    param.grad.fill_(math.inf)
    for _ in range(2):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_graph_captured_after_a_skipped_step_keeps_its_state(torch_device):
    if torch_device == "cpu":
        pytest.skip("graphs are CUDA's")
    param, graph = one(torch_device, math.inf), torch.cuda.CUDAGraph()
    optimizer = lt.Rprop([param], lr=0.1, max_grad_norm=9.0)
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    graph.replay()
    param.grad.fill_(1)
    graph.replay()
    graph.replay()
    assert (param.item(), optimizer.skipped_steps.item()) == (pytest.approx(0.78), 3)


@pytest.mark.parametrize(
    "form", [{"device": "meta"}, {"device": "cpu"}, {"dtype": torch.bfloat16}], ids=str
)
def test_adagrads_parameters_may_be_materialized_after_the_constructor(torch_device, form):
    params = [param.to(**form) for param in parameters(torch_device)]
    early = lt.Adagrad(params, **ALL["Adagrad"])
    for param, real in zip(params, parameters(torch_device), strict=True):
        torch.utils.swap_tensors(param, real)
    late = lt.Adagrad(parameters(torch_device), **ALL["Adagrad"])
    for optimizer in early, late:
        train(optimizer, range(2))
    assert_identical(snapshot(early), snapshot(late))


def test_a_bad_group_on_a_second_device_leaves_the_first_alone(torch_device, monkeypatch):
    params = [one("cpu"), one(torch_device)]
    if torch_device == "cpu":  # which then plays both devices
        split = "lanewise.torch._optimizer._split_by_device"
        monkeypatch.setattr(split, lambda grads: [{p: grad} for p, grad in grads.items()])
    optimizer = lt.Adam([{"params": [param]} for param in params], lr=0.25, max_grad_norm=9.0)
    optimizer.step()
    before = snapshot(optimizer), optimizer.grad_norm.clone()
    params[0].grad.fill_(2)
    optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(ValueError, match="adam: lr of group 1 is -1"):
        optimizer.step()
    assert_identical((snapshot(optimizer), optimizer.grad_norm), before)

    optimizer.param_groups[1]["lr"] = 0.25
    params[1].grad.fill_(math.inf)
    optimizer.step()
    assert [param.item() for param in params] == pytest.approx([0.75, 0.75])
    assert (optimizer.step_skipped.item(), optimizer.skipped_steps.item()) == (1, 1)


def test_ctrl_c_while_the_state_is_looked_up_is_raised(monkeypatch):
    params = [one("cpu"), one("cpu")]
    optimizer = lt.Adam(params)
    optimizer.step()
    optimizer.state[params[0]] = optimizer.state.pop(params[0])  # now out of order
    before = snapshot(optimizer)

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.Tensor, "__hash__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
