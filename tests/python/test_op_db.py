"""PyTorch's own samples for the functions and the layers, against PyTorch's results."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import lanewise as lw
import lanewise.torch as lt

FUNCTIONAL = "hardtanh threshold relu relu6 leaky_relu hardshrink hardswish hardsigmoid gelu silu"
FUNCTIONAL += " softplus elu mish logsigmoid"
PLAIN = "sin cos pow log1p log2 exp2 trunc copysign isinf"
OURS = {
    "abs": lw.abs,
    "clamp": lw.clamp,
    "clamp_min": lambda x, low: lw.clamp(x, min=low),
    "clamp_max": lambda x, high: lw.clamp(x, max=high),
    "sigmoid": lw.sigmoid,
    "tanh": lw.tanh,
    "where": lambda a, condition, b: lw.where(condition, a, b),
    "nan_to_num": lambda x, nan=None, **ends: lw.nan_to_num(x, nan or 0.0, **ends),
    **{name: getattr(lw, name) for name in PLAIN.split()},
    **{f"nn.functional.{name}": getattr(lw, name) for name in FUNCTIONAL.split()},
}
OPS = {op.name: op for op in op_db if op.name in OURS and not op.variant_test_name}


def samples(op, device, dtype):
    torch.manual_seed(0)
    for sample in op.reference_inputs(device, dtype):
        arguments = sample.input, *sample.args
        if not any(isinstance(x, complex) for x in arguments):
            yield arguments, sample.kwargs


def expected_of(op, arguments, keywords):
    """PyTorch's result, but for the differences that docs/operations.md lists."""
    name, x = op.name.rpartition(".")[2], arguments[0]
    if name == "hardshrink":
        return op(x, abs(keywords.get("lambd", 0.5)))
    if name in ("hardtanh", "threshold") and float in map(type, keywords.values()):
        return op(x.to(torch.result_type(x, 0.5)), **keywords)
    expected = op(*arguments, **keywords)
    if name in ("gelu", "silu", "hardswish", "mish"):
        return torch.where(x.isinf(), x.relu(), expected)
    return expected


@pytest.mark.parametrize("name", OURS)
def test_samples(torch_device, name):
    op, checked = OPS[name], 0
    for dtype in op.supported_dtypes(torch.device(torch_device).type):
        if dtype.is_complex:
            continue
        for arguments, keywords in samples(op, torch_device, dtype):
            torch.testing.assert_close(
                OURS[name](*arguments, **keywords),
                expected_of(op, arguments, keywords),
                equal_nan=True,
                msg=lambda problem, given=(arguments, keywords): f"{problem}\n{given}",
            )
            checked += 1
    assert checked > 0


@pytest.mark.parametrize("name", ["nn.functional.gelu", "nn.functional.hardtanh"])
def test_error_inputs(torch_device, name):
    cases = list(OPS[name].error_inputs(torch_device))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(ValueError, match=f"{name.rpartition('.')[2]}: "):
            OURS[name](sample.input, *sample.args, **sample.kwargs)


def along(layer):
    def call(x, dim, dtype=None):
        return layer(torch.atleast_1d(x.to(dtype)).movedim(dim, -1)).movedim(-1, dim).view(x.shape)

    return call


def logsumexp(x, dim, keepdim=False):
    axes = sorted(axis % max(x.ndim, 1) for axis in ([dim] if isinstance(dim, int) else dim))
    rows = torch.atleast_1d(x).movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    kept = [1 if k in axes else n for k, n in enumerate(x.shape) if keepdim or k not in axes]
    return lw.logsumexp(rows).reshape(kept)


def as_a_function(kind):
    def call(x, shape, weight=None, bias=None, **options):
        module = kind(shape, elementwise_affine=False, **options)
        del module.weight
        vars(module).update(weight=weight, bias=bias)
        return module(x)

    return call


def cross_entropy(logits, target, **options):
    return lw.cross_entropy(logits.movedim(min(1, logits.ndim - 1), -1), target, **options)


LAYERS = {
    "softmax": along(lw.softmax),
    "log_softmax": along(lw.log_softmax),
    "logsumexp": logsumexp,
    "nn.functional.rms_norm": as_a_function(lt.RMSNorm),
    "nn.functional.layer_norm": as_a_function(lt.LayerNorm),
    "nn.functional.cross_entropy": cross_entropy,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_samples(torch_device, name, dtype):
    """PyTorch's results are taken in float64, since its own narrow ones round many times."""
    op, checked = next(op for op in op_db if op.name == name), 0

    def wide(x):
        return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    for arguments, keywords in samples(op, torch_device, dtype):
        if "entropy" in name and ("weight" in keywords or arguments[1].is_floating_point()):
            continue  # docs/layers.md lists these
        found = LAYERS[name](*arguments, **keywords)
        if "rms" in name and keywords.get("eps") is None:
            keywords["eps"] = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        expected = op(*map(wide, arguments), **{key: wide(x) for key, x in keywords.items()})
        torch.testing.assert_close(found, expected.to(found.dtype), equal_nan=True)
        checked += 1
    assert checked > 0
