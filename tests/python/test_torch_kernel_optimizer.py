"""A user's kernel as an optimizer."""

import pickle
from typing import ClassVar

import cloudpickle
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from torch_support import assert_identical, parameters, snapshot, through_a_file, train


@lw.kernel
def lion(p, g, exp_avg, *, lr, beta1=0.9, beta2=0.99):
    return p - lr * lw.sign(exp_avg * beta1 + g * (1 - beta1)), exp_avg * beta2 + g * (1 - beta2)


class Lion(lt.KernelOptimizer):
    kernel = lion


@lw.kernel
def adagrad(p, g, total, *, lr=0.1, start=0.5, step, shrink, maximize=False):
    total = total + g * g
    rate = lr / (1 + (step - 1) * 0.25)
    return p - rate * (-g if maximize else g) / lw.sqrt(total), total, shrink * 0.5


class Adagrad(lt.KernelOptimizer):
    kernel = adagrad
    scalar_state = ("shrink",)
    initial_state = {"total": "start", "shrink": 8}  # noqa: RUF012


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic"}, {"master_weights": True}])
def test_it_has_everything_that_a_built_in_has(torch_device, options):
    def make(kind, params):
        return kind(params, 0.01, max_grad_norm=1.0, **options)

    built_in, own = (make(k, parameters(torch_device, torch.bfloat16)) for k in (lt.Lion, Lion))
    resumed = make(Lion, [param.clone() for param in train(own, range(3))])
    resumed.load_state_dict(through_a_file(own.state_dict()))
    train(built_in, range(6))
    for optimizer in pickle.loads(pickle.dumps(own)), own, resumed:
        train(optimizer, range(3, 6))
        assert_identical(snapshot(optimizer), snapshot(built_in))


def test_steps_scalar_state_first_values_groups_and_schedulers(torch_device):
    def run(kind, **options):
        params = parameters(torch_device)
        groups = [{"params": params[:3]}, {"params": params[3:], "maximize": True, "lr": 0.3}]
        optimizer = kind(groups, lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            train(optimizer, [step])
            scheduler.step()
        return params, optimizer.state[params[2]]

    found, state = run(Adagrad)
    expected, _ = run(torch.optim.Adagrad, lr_decay=0.25, initial_accumulator_value=0.5)
    torch.testing.assert_close(found, expected)
    assert (state["step"].item(), state["shrink"].item()) == (4, 0.5)


def define(body, **attributes):
    return type("Mine", (lt.KernelOptimizer,), {"kernel": lw.kernel(body), **attributes})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: lt.KernelOptimizer(p), "KernelOptimizer: has no kernel"),
        (lambda p: Lion(p), "Lion: lr is missing"),
        (lambda p: Lion(p, 1, lr=1), "Lion: lr is given twice"),
        (lambda p: Lion(p, 1, 1, 1, 1), "Lion: takes 3 hyperparameters"),
        (lambda p: Lion(p, 1, beta3=1), "beta3"),
        (lambda p: define(lambda p: p), "Mine: kernel must be"),
        (lambda p: define(lambda p, g, *, seed: p), "Mine: seed is the optimizer's own name"),
        (lambda p: define(lambda p, g, step: p), "Mine: step is the optimizer's own name"),
        (lambda p: define(lambda p, g: p, scalar_state=["x"]), "Mine: scalar_state has 'x'"),
        (lambda p: define(lambda p, g: p, initial_state={"x": 1}), "Mine: initial_state has x"),
        (lambda p: train(define(lambda p, g, m: p)(p), [0]), "returns 1 values, but must return 2"),
        (lambda p: train(define(lambda p, g: p if g > 0 else g)(p), [0]), "cannot steer an `if`"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(misuse, message):
    params = parameters("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(params)
    assert_identical(params, parameters("cpu"))


def test_cloudpickle_sends_a_class_that_cannot_be_imported():
    @lw.kernel
    def adagrad(p, g, total, *, lr=0.1, start=0.5):
        total = total + g * g
        return p - lr * g / lw.sqrt(total), total

    class Local(lt.KernelOptimizer):
        kernel = adagrad
        initial_state: ClassVar = {"total": "start"}

    ours, theirs = torch.ones(3), torch.ones(3)
    param, optimizer = pickle.loads(cloudpickle.dumps((ours, Local([ours]))))
    reference = torch.optim.Adagrad([theirs], lr=0.1, initial_accumulator_value=0.5, eps=0)
    param.grad = theirs.grad = torch.arange(3.0)
    optimizer.step()
    reference.step()
    torch.testing.assert_close(param, theirs)
