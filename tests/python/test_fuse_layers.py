"""lt.fuse on plain modules: what it recognizes, what it must leave, and its checks at each call."""

import copy
import itertools
import math
import pickle
import types

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lanewise.torch as lt
from tiny_models import steps_of
from torch_support import random

WIDTH = 24
OURS = {"rms_norm", "layer_norm", "swiglu", "geglu", "gated", "rope", "gelu", "silu"}
OURS |= {"quick_gelu", "squared_relu", "softplus", "elu", "mish", "logsigmoid"}


class Formula(nn.Module):
    def __init__(self, formula, *names):
        super().__init__()
        self.formula, self.eps = formula, 0.25
        for seed, name in enumerate(names):
            self.register_parameter(name, nn.Parameter(random(WIDTH, seed)))

    def forward(self, x):
        return self.formula(self, x)


class MLP(nn.Module):
    def __init__(self, formula=None, act=nn.SiLU):
        super().__init__()
        torch.manual_seed(0)
        self.formula = formula or (lambda m, x: m.down(m.act(m.gate(x)) * m.up(x)))
        self.gate, self.up = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40)
        self.down, self.act, self.drop = nn.Linear(40, WIDTH), act(), nn.Dropout(0.5)

    def forward(self, x):
        return self.formula(self, x)


class Joint(nn.Module):
    def __init__(self, gate_first=True):
        super().__init__()
        self.both, self.down = nn.Linear(WIDTH, 80), nn.Linear(40, WIDTH)
        self.gate_first = gate_first

    def forward(self, x):
        first, second = self.both(x).split([40, 40], -1)
        return self.down(F.silu(first) * second if self.gate_first else first * F.silu(second))


def unit(x, eps=0.25):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def llamas(m, x):
    return m.w * unit(x.float(), m.eps).to(x.dtype)


def gemmas(m, x):
    return (unit(x.float(), m.eps) * (1 + m.w.float())).type_as(x)


def by_hand(m, x):
    variance = x.var(-1, keepdim=True, unbiased=False)
    return m.b + m.w * (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 0.5)


def scattered(module):
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = random(parameter.shape, seed)
    return module


def tanh_gelu(m, x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))


KNOWN = {
    "Llama's": ("rms_norm", lambda: Formula(llamas, "w")),
    "Gemma's": ("rms_norm", lambda: Formula(gemmas, "w")),
    "no weight": ("rms_norm", lambda: Formula(lambda m, x: x / (x * x).mean(2, True).sqrt())),
    "nn.RMSNorm": ("rms_norm", lambda: scattered(nn.RMSNorm(WIDTH, 0.5))),
    "nn.RMSNorm, no eps": ("rms_norm", lambda: scattered(nn.RMSNorm(WIDTH))),
    "nn.LayerNorm": ("layer_norm", lambda: scattered(nn.LayerNorm(WIDTH, 0.5))),
    "no bias": ("layer_norm", lambda: scattered(nn.LayerNorm(WIDTH, bias=False))),
    "no affine": ("layer_norm", lambda: nn.LayerNorm(WIDTH, elementwise_affine=False)),
    "by hand": ("layer_norm", lambda: Formula(by_hand, "b", "w")),
    "one plus": (
        "layer_norm",
        lambda: Formula(lambda m, x: F.layer_norm(x, [WIDTH], m.w + 1, m.b, 0.5), "w", "b"),
    ),
    "gelu": ("activation", nn.GELU),
    "silu": ("activation", nn.SiLU),
    "tanh gelu": ("activation", lambda: Formula(tanh_gelu)),
    "quick gelu": ("activation", lambda: Formula(lambda m, x: torch.sigmoid(x * 1.702) * x)),
    "squared relu": ("activation", lambda: Formula(lambda m, x: x.relu().square())),
    "softplus": ("activation", nn.Softplus),
    "elu": ("activation", nn.ELU),
    "mish": ("activation", nn.Mish),
    "mish by hand": ("activation", lambda: Formula(lambda m, x: F.softplus(x).tanh() * x)),
    "logsigmoid": ("activation", nn.LogSigmoid),
    "gated by mish": ("gated activation", lambda: MLP(act=nn.Mish)),
    "swiglu": ("gated activation", MLP),
    "geglu": ("gated activation", lambda: MLP(act=nn.GELU)),
    "reglu": ("gated activation", lambda: MLP(act=nn.ReLU)),
    "up first, then dropout": (
        "gated activation",
        lambda: MLP(lambda m, x: m.down(m.drop(m.up(x) * F.silu(m.gate(x))))),
    ),
    "joint": ("gated activation", Joint),
    "halves": (
        "gated activation",
        lambda: Formula(lambda m, x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
    ),
}


class DoubledSlope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def keeps_its_input(m, x):
    m.last = x
    return unit(x)


def hooks_its_result(m, x):
    y = unit(x)
    y.register_hook(lambda gradient: -gradient)
    return y


def checks_its_input(m, x):
    return unit(x) if x.sum() < 1e9 else x


#: Most of these give the numbers of a known layer on ordinary inputs.
UNKNOWN = {
    "a far clamp": lambda: Formula(lambda m, x: unit(x).clamp(-1e4, 1e4)),
    "a far soft cap": lambda: Formula(lambda m, x: 1e4 * torch.tanh(unit(x) / 1e4)),
    "a rare dropout": lambda: Formula(lambda m, x: F.dropout(unit(x), 1e-9, m.training)),
    "a step in evaluation": lambda: Formula(lambda m, x: unit(x) if m.training else unit(x) * 2),
    "eps outside": lambda: Formula(lambda m, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-9)),
    "another axis": lambda: Formula(lambda m, x: x * (x * x).mean(1, True).rsqrt()),
    "two axes": lambda: nn.LayerNorm([5, WIDTH]),
    "unbiased": lambda: Formula(lambda m, x: (x - x.mean(-1, True)) / x.var(-1, True, True).sqrt()),
    "a detached scale": lambda: Formula(lambda m, x: x * (x * x).mean(-1, True).rsqrt().detach()),
    "a Function": lambda: Formula(lambda m, x: unit(DoubledSlope.apply(x))),
    "a gradient's hook": lambda: Formula(hooks_its_result),
    "rounds to half": lambda: Formula(lambda m, x: unit(x).half().float()),
    "keeps its input": lambda: Formula(keeps_its_input),
    "reads values": lambda: Formula(checks_its_input),
    "another constant": lambda: Formula(lambda m, x: x * torch.sigmoid(1.7021 * x)),
    "another threshold": lambda: nn.Softplus(threshold=15),
    "another alpha": lambda: nn.ELU(1.00001),
    "selu": nn.SELU,
    "a clamped gate": lambda: MLP(lambda m, x: m.down(F.silu(m.gate(x).clamp(max=99)) * m.up(x))),
    "a residual": lambda: MLP(lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x))),
    "the gate second": lambda: Joint(gate_first=False),
}


def outcome(module, x, call=None):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = (call or module)(x)
    inputs = [x, *module.parameters()]
    return y, *torch.autograd.grad(y, inputs, random(y.shape, 9).to(y), materialize_grads=True)


def is_ours(y):
    return any(name.removesuffix("Backward") in OURS for name in steps_of(y))


def fused_pair(make, device="cpu"):
    theirs = make().to(device)
    ours = copy.deepcopy(theirs)
    lt.fuse(ours)
    return ours, theirs, random((2, 5, WIDTH), 3).to(device)


def assert_same(ours, theirs, x, is_fused):
    found = outcome(ours, x)
    assert is_ours(found[0]) == is_fused
    assert_close(found, outcome(theirs, x), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_formula_is_fused(name, torch_device):
    kind, make = KNOWN[name]
    assert lt.fuse(make()).fused == {kind: [""]}
    assert_same(*fused_pair(make, torch_device), is_fused=True)


@pytest.mark.parametrize("name", UNKNOWN)
def test_any_further_step_leaves_a_layer_alone(name):
    module = UNKNOWN[name]()
    assert "" not in itertools.chain(*lt.fuse(module).fused.values())
    ours, theirs, x = fused_pair(UNKNOWN[name])
    assert_close(outcome(ours, x), outcome(theirs, x))


def test_an_activation_in_place_still_overwrites_its_argument():
    module, x = nn.SiLU(inplace=True), torch.ones(3)
    assert "it writes in place, with silu_" in str(lt.fuse(module))
    assert module(x) is x


@pytest.mark.parametrize("name", ["Llama's", "Gemma's", "nn.LayerNorm", "tanh gelu", "swiglu"])
def test_a_result_has_the_unfused_dtype(name, torch_device):
    ours, theirs, x = fused_pair(KNOWN[name][1], torch_device)
    floats = torch.float32, torch.bfloat16
    for weights, given, autocast in itertools.product(floats, floats, [False, True]):
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            try:
                expected = theirs.to(weights)(x.to(given))
            except RuntimeError:  # PyTorch does not mix these
                with pytest.raises(RuntimeError):
                    ours.to(weights)(x.to(given))
                continue
            found = ours.to(weights)(x.to(given).requires_grad_())
        assert is_ours(found)
        assert_close(found, expected, rtol=0.03, atol=0.03)


def test_a_branch_on_the_dtype_is_found_at_the_call():
    def formula(m, x):
        return unit(x).clamp(-1, 1) if x.dtype == torch.bfloat16 else unit(x)

    ours, theirs, x = fused_pair(lambda: Formula(formula))
    assert_same(ours, theirs, x, is_fused=True)
    assert_same(ours, theirs, x.bfloat16(), is_fused=False)


def test_changed_attributes_are_followed():
    ours, theirs, x = fused_pair(KNOWN["Llama's"][1])
    assert_same(ours, theirs, x, is_fused=True)
    ours.eps = theirs.eps = 3.0
    assert_same(ours, theirs, x, is_fused=True)
    ours.w = theirs.w = nn.Parameter(random(WIDTH, 7))
    assert_same(ours, theirs, x, is_fused=True)
    ours.eps = theirs.eps = torch.full([WIDTH], 2.0)
    assert_same(ours, theirs, x, is_fused=False)


class Settable(nn.Module):
    eps = 0.25

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", None)
        self.table, self.list, self.options = {"eps": 0}, [], types.SimpleNamespace(eps=0)

    def forward(self, x):
        y = unit(x, self.eps + self.table["eps"] + sum(self.list) + self.options.eps)
        return y if self.mask is None else y * self.mask


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda m: setattr(m, "mask", random(WIDTH, 7)), False),
        (lambda m: m.table.update(eps=3), True),
        (lambda m: m.list.append(3), True),
        (lambda m: setattr(m.options, "eps", 3), True),
        (lambda m: setattr(type(m), "eps", 3), True),
        (lambda m: setattr(type(m), "forward", lambda _, x: x.sin()), False),
        (lambda m: setattr(m, "__class__", nn.Tanh), False),
    ],
)
def test_a_change_within_an_attribute_or_the_class_is_followed(change, is_fused):
    ours, theirs, x = fused_pair(type("Own", (Settable,), {}))
    assert_same(ours, theirs, x, is_fused=True)
    change(ours), change(theirs)
    assert_same(ours, theirs, x, is_fused)


class InSlots:
    __slots__ = ("eps",)


class CallableOptions:
    def __call__(self):
        pass


class TableOptions(dict):
    pass


class Configured(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return unit(x, self.options.eps)


@pytest.mark.parametrize("kind", [InSlots, CallableOptions, TableOptions, "on its class"])
def test_a_setting_is_followed_wherever_its_object_keeps_it(kind):
    holder = type("Options", (), {}) if isinstance(kind, str) else kind()
    holder.eps = 0.25
    options = holder() if isinstance(kind, str) else holder
    ours, theirs, x = Configured(options), Configured(options), random((2, 5, WIDTH), 3)
    lt.fuse(ours)
    assert_same(ours, theirs, x, is_fused=True)
    holder.eps = 3.0
    assert_same(ours, theirs, x, is_fused=True)


class Multiplied(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up.multiplier = 1

    def forward(self, x):
        y = F.silu(self.gate(x)) * self.up(x)
        return y if self.up.multiplier == 1 else y * self.up.multiplier


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda m: setattr(m.up, "multiplier", 5), False),
        (lambda m: vars(m.gate).update(weight=m.gate.weight.detach() * 3), True),
        (lambda m: m.gate.register_forward_hook(lambda _, __, y: y._neg_view()), False),
    ],
)
def test_a_change_to_a_projection_is_followed(change, is_fused):
    ours, theirs, x = fused_pair(Multiplied)
    assert_same(ours, theirs, x, is_fused=True)
    change(ours), change(theirs)
    assert is_ours(ours(x)) == is_fused
    assert_close(ours(x), theirs(x), rtol=1e-4, atol=2e-5)


def test_a_layer_that_leaves_its_result_in_an_object_still_does():
    def formula(m, x):
        m.store.last = unit(x)
        return m.store.last

    module = Formula(formula)
    module.store = types.SimpleNamespace()
    assert not lt.fuse(module).fused
    assert module(random((5, WIDTH), 3)) is module.store.last


def test_a_hook_on_a_gradient_stays():
    def formula(m, x):
        y = unit(x)
        y.register_hook(lambda g: g.clamp(-100, 100))
        return y

    assert not lt.fuse(Formula(formula)).fused


def test_an_mlp_that_turns_autocast_off_keeps_its_precision():
    def formula(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.down(m.act(m.gate(x)) * m.up(x))

    ours, theirs, x = fused_pair(lambda: MLP(formula))
    with torch.autocast("cpu"):
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["Llama's", "nn.LayerNorm", "tanh gelu", "swiglu"])
def test_a_result_has_the_unfused_strides(name, torch_device):
    ours, theirs, x = fused_pair(KNOWN[name][1], torch_device)
    for given in x, x.mT.contiguous().mT, x[:, ::2]:
        assert_same(ours, theirs, given, is_fused=True)
        assert ours(given).stride() == theirs(given).stride()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, x):
        x = x + x.sin()
        residual = x
        x = self.norm(x)
        return x * GAIN + residual  # noqa: F821


def test_a_global_may_be_defined_after_fusing(monkeypatch):
    ours, theirs, x = fused_pair(Block)
    assert "residual" in lt.fuse(ours).fused
    monkeypatch.setitem(globals(), "GAIN", 2)
    assert_close(outcome(ours, x), outcome(theirs, x))


@pytest.mark.parametrize("child", ["act", "gate", "down"])
def test_a_hook_added_later_runs(child):
    ours, theirs, x = fused_pair(MLP)
    assert_same(ours, theirs, x, is_fused=True)
    hooks = [getattr(m, child).register_forward_hook(lambda *a: a[2] + 1) for m in (ours, theirs)]
    assert_same(ours, theirs, x, is_fused=child != "act")
    for hook in hooks:
        hook.remove()
    assert_same(ours, theirs, x, is_fused=True)


def test_a_replaced_activation_is_followed():
    ours, theirs, x = fused_pair(MLP)
    assert_same(ours, theirs, x, is_fused=True)
    for act, is_fused in (nn.GELU(), True), (nn.Softsign(), False):
        ours.act = theirs.act = act
        assert_same(ours, theirs, x, is_fused)


def test_a_forward_that_someone_has_replaced_stays():
    module = nn.LayerNorm(WIDTH)
    module.forward = torch.neg
    assert "replaced its forward" in lt.fuse(module).unfused[""]
    lt.unfuse(module)
    assert module.forward is torch.neg


def test_unusual_calls_run_the_original():
    ours, theirs, x = fused_pair(KNOWN["Llama's"][1])
    assert_close(ours(x=x), theirs(x))
    assert_close(ours(x[:0]), theirs(x[:0]))
    assert_close(torch.vmap(ours)(x), theirs(x))
    assert_close(torch.func.jvp(ours, (x,), (x,)), torch.func.jvp(theirs, (x,), (x,)))
    assert_close(make_fx(ours)(x)(x + 1), theirs(x + 1))
    assert_close(torch.export.export(ours, (x,)).module()(x + 1), theirs(x + 1))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert ours(x).shape == x.shape
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(x[..., :7])
    assert_same(ours.double(), theirs.double(), x.double(), is_fused=False)
    assert ours.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fusing_and_a_first_call_need_no_gradients(mode):
    theirs, x = MLP(), random((2, 5, WIDTH), 3)
    ours = copy.deepcopy(theirs)
    with mode():
        lt.fuse(ours)
        assert_close(ours(x), theirs(x))
    assert_same(ours, theirs, x, is_fused=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_may_be_checkpointed(reentrant):
    ours, theirs, x = fused_pair(lambda: nn.Sequential(nn.LayerNorm(WIDTH), MLP()))
    checkpoint(ours, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(theirs(x).sum(), x)[0])


def test_fusing_draws_no_random_number_and_changes_no_weight():
    model = nn.ModuleList(make() for make in [*UNKNOWN.values(), *(v[1] for v in KNOWN.values())])
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    lt.fuse(model)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_may_be_fused_before_it_has_weights():
    with torch.device("meta"):
        ours = nn.Sequential(nn.LayerNorm(WIDTH), MLP())
        lt.fuse(ours)
    theirs = nn.Sequential(nn.LayerNorm(WIDTH), MLP())
    ours.load_state_dict(theirs.state_dict(), assign=True)
    assert_same(ours, theirs, random((2, 5, WIDTH), 3), is_fused=True)


def test_a_pickle_does_not_need_lanewise_and_can_be_fused_again():
    ours, theirs, x = fused_pair(KNOWN["nn.LayerNorm"][1])
    ours(x)
    data = pickle.dumps(ours)
    assert b"lanewise." not in data
    loaded = pickle.loads(data)
    assert_same(loaded, theirs, x, is_fused=False)
    lt.fuse(loaded)
    assert_same(loaded, theirs, x, is_fused=True)


def test_a_replica_of_data_parallel_uses_its_own_weights():
    ours, theirs, x = fused_pair(KNOWN["Llama's"][1])
    replica = ours._replicate_for_data_parallel()
    replica.w = 2 * ours.w
    assert_close(replica(x), 2 * theirs(x))


def test_bad_arguments_are_named():
    for function in lt.fuse, lt.unfuse:
        with pytest.raises(TypeError, match=f"^{function.__name__}: model is a dict, but must be"):
            function({})
    with pytest.raises(TypeError, match="fuse: keep_logits is a str"):
        lt.fuse(MLP(), "no")
