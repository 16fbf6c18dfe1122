"""What each process runs for test_graphs.py: a function of this file, and its arguments."""

import json
import sys
from pathlib import Path

import pytest
import torch

import lanewise as lw

X = torch.linspace(-3, 3, 12).view(3, 4)


def act_with(gain):
    @lw.kernel
    def act(x, *, shift):
        return lw.tanh(x - lw.mean(x, axis=-1)) * gain + shift

    return act


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def built_ins(x):
    narrow = lw.cast(x / 7, torch.bfloat16, rounding="toward_zero")
    clamped = lw.clamp_(lw.gelu(x, "tanh"), -0.0, float("inf"))
    return narrow, clamped, lw.amax([x, -2 * x], block=2), lw.sum(x, axis=(0, 1))


def save(folder):
    act = act_with(2)
    for name, function in {"act": lambda x: act(x, shift=0.5), "built_ins": built_ins}.items():
        torch.export.save(torch.export.export(Calls(function), (X,)), Path(folder, f"{name}.pt2"))


def load(folder):
    def run(name):
        return torch.export.load(Path(folder, f"{name}.pt2")).module()(X)

    torch.export.export(Calls(lambda x: lw.cast(x, torch.bfloat16)), (X,))
    torch.testing.assert_close(run("built_ins"), built_ins(X), rtol=0, atol=0)
    with pytest.raises(
        RuntimeError, match=r"act: the graph was made with .* has none of that name"
    ):
        run("act")
    other = act_with(3)
    torch.export.export(Calls(lambda x: other(x, shift=0.5)), (X,))
    with pytest.raises(RuntimeError, match=r"act: the graph was made with .* something else"):
        run("act")
    same, _newer = act_with(2), act_with(4)
    assert torch.equal(run("act"), same(X, shift=0.5))


def compile_each(*gains):
    """Prints the hits and misses of Inductor's cache for each kernel, forward and backward."""
    torch._inductor.config.cpp.vec_isa_ok = True  # the graphs need no C++ of Inductor's
    counts = []
    for gain in gains:
        act, x = act_with(float(gain)), X.clone().requires_grad_()
        torch.compiler.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        found, expected = torch.compile(act, fullgraph=True)(x, shift=1), act(x, shift=1)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y, x, X)[0] for y in (found, expected)))
        counts.append([counters["inductor"][f"fxgraph_cache_{end}"] for end in ("hit", "miss")])
    print(json.dumps(counts))


def first(folder):
    save(folder)
    compile_each(2)


def second(folder):
    load(folder)
    compile_each(3, 2)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
