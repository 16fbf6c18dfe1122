"""A forward that lt.fuse compiles again, to add a residual within a norm, keeps its meaning."""

import copy
import importlib.util
import inspect
import itertools
import traceback

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lanewise.torch as lt
from tiny_models import steps_of
from torch_support import random


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.RMSNorm(8, 0.5), nn.Linear(8, 8)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = random(parameter.shape, seed)

    def forward(self, x, branch):
        x = x + branch
        residual = x
        x = self.norm(x)
        return residual * self.project(x)


class Extends(Block):
    def forward(self, x, branch):
        x = x + super().forward(x, branch)
        residual = x
        x = self.norm(x)
        return sum(residual * self.__shifted(*[x]) for _ in range(2))

    def __shifted(self, x):
        return x + 1


class Subtracts(Block):
    def forward(self, x, branch):
        x = x - branch
        residual = x
        x = self.norm(x)
        return residual * x


class KeepsAnother(Block):
    def forward(self, x, branch):
        x = x + branch
        residual = branch
        x = self.norm(x)
        return residual * x


class NormsAnother(Block):
    def forward(self, x, branch):
        x = x + branch
        residual = x
        x = self.norm(branch)
        return residual * x


class KeepsTheSum(Block):
    def forward(self, x, branch):
        x = x + branch
        residual = x
        y = self.norm(x)
        return residual * x * y


class ProjectsTheSum(Block):
    def forward(self, x, branch):
        x = x + branch
        residual = x
        x = self.project(x)
        return residual * self.norm(x)


class Counts(Block):
    def forward(self, x, branch):
        global calls
        calls += 1
        x = x + branch
        residual = x
        x = self.norm(x)
        return residual * x


class Scales(Block):
    def forward(self, x, branch):
        x = x + branch
        residual = x
        x = self.norm(x)
        return sum(gain * each for each in (residual, x))


calls, gain = 0, 1


def pair(make, device="cpu"):
    theirs = make().to(device)
    ours = copy.deepcopy(theirs)
    lt.fuse(ours)
    return ours, theirs


def inputs(device="cpu"):
    return [random((2, 3, 8), seed).to(device).requires_grad_() for seed in (5, 6)]


def outcome(module, given):
    y = module(*given)
    sources = [x for x in (*given, *module.parameters()) if isinstance(x, torch.Tensor)]
    return y, *torch.autograd.grad(y, sources, random(y.shape, 9).to(y), materialize_grads=True)


def assert_same(ours, theirs, is_joined, given=None, tolerance=1e-4):
    found, expected = (outcome(module, given or inputs()) for module in (ours, theirs))
    assert_close(found, expected, rtol=tolerance, atol=10 * tolerance)
    sums = [steps_of(each[0]).count("AddBackward0") for each in (found, expected)]
    assert sums[0] == sums[1] - is_joined


@pytest.mark.parametrize("make", [Block, Extends])
def test_a_residual_is_added_within_the_norm(make, torch_device):
    assert lt.fuse(make()).fused == {"rms_norm": ["norm"], "residual": [""]}
    assert_same(*pair(make, torch_device), is_joined=True, given=inputs(torch_device))


@pytest.mark.parametrize(
    "make", [Subtracts, KeepsAnother, NormsAnother, KeepsTheSum, ProjectsTheSum]
)
def test_other_statements_stay(make):
    assert "residual" not in lt.fuse(make()).fused
    assert_same(*pair(make), is_joined=False)


def test_a_branch_that_broadcasts_is_added_first():
    x, branch = inputs()
    for given in [x, branch[0]], [x[:1], branch], [x, 2.0], [2.0, branch]:
        assert_same(*pair(Block), is_joined=False, given=given)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_the_sum_has_its_unfused_bits_and_dtype(torch_device):
    ours, theirs = pair(Block, torch_device)
    for module in ours, theirs:
        del module.project
        module.project = torch.ones_like
    for dtypes in itertools.product([torch.float32, torch.bfloat16, torch.float16], repeat=2):
        given = [x.to(dtype) for x, dtype in zip(inputs(torch_device), dtypes, strict=True)]
        wide = torch.promote_types(*dtypes)
        found, expected = ours.to(wide)(*given), theirs.to(wide)(*given)
        assert_close(found, expected, rtol=0, atol=0)
        assert ("AddBackward0" in steps_of(found)) == (wide != dtypes[0])


def doubled_call(module):
    module.__class__ = type("Doubled", (type(module),), {"__call__": lambda m, x: 2 * m.forward(x)})


def wrap_forward(module):
    forward = module.forward
    module.forward = lambda x: forward(x).flip(-1)


CHANGES = {
    "a hook": lambda m: m.register_forward_hook(lambda m, x, y: y.flip(-1)),
    "a pre-hook": lambda m: m.register_forward_pre_hook(lambda m, x: x[0].flip(-1)),
    "a backward hook": lambda m: m.register_full_backward_hook(lambda m, g, _: (-g[0],)),
    "a backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda m, g: (-g[0],)),
    "a wrapped forward": wrap_forward,
    "another __call__": doubled_call,
    "another eps": lambda m: setattr(m, "eps", 3.0),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("child", ["norm", "project"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_child_that_is_changed_later_is_called(change, child):
    ours, theirs = pair(Block)
    ours(*inputs())
    for module in ours, theirs:
        CHANGES[change](module.get_submodule(child))
    assert_same(ours, theirs, is_joined=child == "project" or change == "another eps")


def test_a_hook_on_every_module_sees_every_child():
    (ours, _), seen = pair(Block), []
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(m)):
        ours(*inputs())
    assert seen == [ours.norm, ours.project, ours]


def test_a_patch_of_linear_is_called(monkeypatch):
    ours, theirs = pair(Block)
    monkeypatch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight)
    assert_same(ours, theirs, is_joined=True)


def test_globals_stay_those_of_the_file(monkeypatch):
    before = calls
    pair(Counts)[0](*inputs())
    assert calls == before + 1
    ours, theirs = pair(Scales)
    assert_same(ours, theirs, is_joined=True)
    monkeypatch.setitem(globals(), "gain", 3)
    assert_same(ours, theirs, is_joined=False)


def test_a_traceback_shows_the_models_own_line():
    with pytest.raises(RuntimeError, match="must match the size") as error:
        pair(Block)[0](torch.ones(8), torch.ones(7))
    assert "x = x + branch" in [frame.line for frame in traceback.extract_tb(error.tb)]


@pytest.mark.parametrize("now", ["the same", "edited", "no Python", "empty"])
def test_a_source_that_has_changed_since_its_import_is_not_used(now, tmp_path):
    text = inspect.getsource(Block).replace("return", f"return {len(now)} *")
    file = tmp_path / "block.py"
    file.write_text(text)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("own", file))
    vars(module).update(nn=nn, random=random)
    module.__spec__.loader.exec_module(module)
    edits = {"edited": text.replace("residual *", "residual /"), "no Python": "(", "empty": ""}
    file.write_text(edits.get(now, text))
    assert_same(*pair(module.Block), is_joined=now == "the same")
