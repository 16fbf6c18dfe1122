"""A user's kernel as an optimizer."""

import pickle
import runpy
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

import cloudpickle
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from torch_support import (
    assert_identical,
    parameters,
    parameters_of,
    snapshot,
    through_a_file,
    train,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"
CautiousAdamW = runpy.run_path(EXAMPLES / "cautious_adamw.py")["CautiousAdamW"]
ScheduleFree = runpy.run_path(EXAMPLES / "schedule_free.py")["ScheduleFree"]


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


@pytest.mark.parametrize(
    ("body", "attributes", "given"),
    [
        (lambda p, g, *, betas: p - betas * g, {}, {"betas": 0.5}),
        (lambda p, g, *, betas: p - betas * g, {}, {"betas": torch.tensor(0.5)}),
        (lambda p, g, *, betas: p - g / 2 if betas is None else p, {}, {"betas": None}),
        (lambda p, g, *, betas=0.5: p - betas * g, {}, {}),
        (lambda p, g, *, betas: p - betas[1] * g, {}, {"betas": (0.1, 0.5)}),
        (lambda p, g, *, betas=None: p - betas[1] * g, {}, {"betas": (0.1, 0.5)}),
        (lambda p, g, *, betas=[0.1, 0.5]: p - betas[1] * g, {}, {}),
        (
            lambda p, g, m, *, betas: (p - m * g, m),
            {"initial_state": {"m": "betas"}},
            {"betas": 0.5},
        ),
        (lambda p, g, *, betas: (p - (betas + 0.5) * g, betas), {"scalar_state": ["betas"]}, {}),
        (lambda p, g, *, state_bits=1: p - g / state_bits, {}, {"state_bits": 2}),
    ],
)
def test_a_name_with_a_meaning_may_still_be_a_plain_scalar(body, attributes, given):
    param = torch.ones(2, 3)
    optimizer = define(body, **attributes)([{"params": [param], **given}], **given)
    param.grad = torch.full((2, 3), 4.0)
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(param, torch.full((2, 3), -3.0))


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


MATRICES = [(), (7,), (3, 5), (1, 6), (6, 1), (2, 70, 40), (300, 2100)]


def follow(optimizer, formula, steps=4):
    """`formula(p, g, state, t)` gives the new parameter in float64, and changes its state."""
    params = parameters_of(optimizer)
    expected, states = [p.cpu().double() for p in params], [defaultdict(int) for _ in params]
    for step in range(steps):
        train(optimizer, [step])
        for k, param in enumerate(params):
            expected[k] = formula(expected[k], param.grad.cpu().double(), states[k], step + 1)
    close = {"rtol": 2e-5, "atol": 2e-6, "check_dtype": False, "check_device": False}
    torch.testing.assert_close(params, expected, **close)
    for param, state in zip(params, states, strict=True):
        shared = state.keys() & optimizer.state[param].keys()
        found, wanted = ({key: x[key] for key in shared} for x in (optimizer.state[param], state))
        assert shared
        torch.testing.assert_close(found, wanted, **close)


def test_the_cautious_example_follows_its_paper(torch_device):
    def formula(p, g, state, t):
        m = state["exp_avg"] = 0.5 * state["exp_avg"] + 0.5 * g
        v = state["exp_avg_sq"] = 0.75 * state["exp_avg_sq"] + 0.25 * g * g
        mask = (m * g > 0).double()
        update = m / (1 - 0.5**t) / ((v / (1 - 0.75**t)).sqrt() + 1e-8)
        return p - 0.1 * (0.01 * p + update * mask / mask.mean().clamp(min=1e-3))

    params = parameters(torch_device, shapes=MATRICES[:-1])
    follow(CautiousAdamW(params, lr=0.1, betas=[0.5, 0.75]), formula)


def test_the_schedule_free_example_follows_its_paper(torch_device):
    averages = []

    def formula(y, g, state, t):
        key, square = ("row_square", (g * g).mean(-1, True)) if g.dim() > 1 else ("square", g * g)
        v = state[key] = 0.999 * state[key] + 0.001 * square
        rate = 0.1 * min(t / 3, 1)
        z = state.get("z", y) - rate * (g / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + 0.2 * y)
        state.update(z=z, sum=state["sum"] + rate**2 * z, total=state["total"] + rate**2)
        averages.append(state["sum"] / state["total"])
        return 0.1 * z + 0.9 * averages[-1]

    params = parameters(torch_device, shapes=MATRICES)
    optimizer = ScheduleFree(params, lr=0.1, weight_decay=0.2, warmup_steps=3)
    follow(optimizer, formula)
    with optimizer.averaged():
        torch.testing.assert_close(
            params, [x.to(params[0]) for x in averages[-len(params) :]], rtol=2e-5, atol=2e-6
        )


@lw.kernel
def by_lines(p, g, m, peaks, sums, others, *, rates=(0.5, 0.25, 0.125)):
    """Each kind of value reaches each kind of state, and old values are read beside new ones."""
    m = m * rates[0] + g
    if peaks is None:
        return p - m, m, None, None, None
    new_peaks = lw.max(peaks * rates[1], lw.amax(abs(m + sums * 1e-3), axis=-1))
    new_sums = sums * rates[2] + lw.mean(p * m / new_peaks, axis=-2) + lw.mean(g, per_tensor=True)
    others = others + lw.amax(g + new_sums, axis=-2) * lw.mean(new_peaks, axis=-2) * 0.1
    return (
        p - (m / new_peaks + new_sums - sums + others + peaks) * 0.1,
        m,
        new_peaks,
        new_sums,
        others,
    )


class ByLines(lt.KernelOptimizer):
    kernel = by_lines
    row_state = ("peaks",)
    column_state = ("sums", "others")
    initial_state = {"peaks": 8}  # noqa: RUF012


@pytest.mark.parametrize("is_transposed", [False, True])
def test_state_for_each_row_and_column(torch_device, is_transposed):
    def formula(p, g, state, t):
        m = state["m"] = state["m"] * 0.5 + g
        if g.dim() < 2:
            return p - m
        peaks, sums = state.get("peaks", torch.tensor(8.0)), state["sums"]
        state["peaks"] = torch.maximum(peaks * 0.25, (m + sums * 1e-3).abs().amax(-1, True))
        state["sums"] = sums * 0.125 + (p * m / state["peaks"]).mean(-2, True) + g.mean()
        state["others"] += (g + state["sums"]).amax(-2, True) * state["peaks"].mean(-2, True) * 0.1
        return p - (m / state["peaks"] + state["sums"] - sums + state["others"] + peaks) * 0.1

    params = parameters(torch_device, shapes=MATRICES)
    params = [p.mT.contiguous().mT if is_transposed and p.dim() > 1 else p for p in params]
    optimizer = ByLines(params)
    follow(optimizer, formula, steps=3)
    resumed = ByLines([param.clone() for param in params])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(train(resumed, [4]), train(optimizer, [4]))


def by_column(body):
    return define(body, column_state=["c"])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: ByLines(p, rates=(1, 2)), r"rates is \(1, 2\), but must be a tuple of 3"),
        (lambda p: ByLines(p, rates=1), "rates is 1, but must be a tuple of 3"),
        (lambda p: define(lambda p, g, *, betas: p)(p, (1, 2, 3)), "must be a tuple of 2"),
        (
            lambda p: define(lambda p, g, *, lr=1: p)(p, (1, 2)),
            "lr is .1, 2., but must be a number",
        ),
        (lambda p: define(lambda p, g: p, row_state=["g"]), "row_state has 'g', which the kernel"),
        (lambda p: define(lambda p, g, m: p, row_state="m", vector_state="m"), "listed twice"),
        (lambda p: define(lambda p, g, r: (p - g, g), row_state=["r"])(p), "r.* for each row, but"),
        (lambda p: by_column(lambda p, g, c: (p - g, g))(p), "c.* for each column, but"),
        (lambda p: by_column(lambda p, g, c: (p - g, lw.sum(g, axis=-1)))(p), "for each column"),
        (lambda p: by_column(lambda p, g, c: (p - g, c * 2))(p), "must take a reduction down"),
        (lambda p: by_column(lambda p, g, c: (p - lw.sum(c), c))(p), "cannot be reduced again"),
    ],
)
def test_a_mistake_with_tuples_or_lines_is_named_and_nothing_is_written(misuse, message):
    params = parameters("cpu", shapes=[(3, 5)])
    with pytest.raises((TypeError, ValueError), match=message):
        train(misuse(params), [0])
    assert_identical(params, parameters("cpu", shapes=[(3, 5)]))
