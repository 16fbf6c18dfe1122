"""The single-tensor jobs, each in lanewise's words and in its peers'."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import lanewise as lw
import xnnpack

Call = Callable[[], object]
FP8 = torch.float8_e4m3fn


@dataclass
class Job:
    name: str
    inputs: list[torch.Tensor]
    out: torch.Tensor
    ours: Call
    #: A function of the inputs, for torch.compile; None where PyTorch has no such operation.
    formula: Callable[..., torch.Tensor] | None = None
    #: PyTorch's fastest eager call, if that is not the formula.
    eager: Call | None = None
    xnnpack: Call | None = None

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in [*self.inputs, self.out])


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def into(name: str, out: torch.Tensor, *arguments: object, **options: object) -> Call:
    """ATen's form that writes to `out`, so that PyTorch allocates nothing either."""
    return partial(getattr(torch.ops.aten, name).out, *arguments, **options, out=out)


def activations(values: torch.Tensor) -> Iterator[Job]:
    table: list[tuple[str, tuple[float, ...], dict[str, Any]]] = [
        ("clamp", (-1.0, 1.0), {}),
        ("leaky_relu", (0.01,), {}),
        ("hardswish", (), {}),
        ("sigmoid", (), {}),
        ("tanh", (), {}),
        ("silu", (), {}),
        ("gelu", (), {}),
        ("gelu", (), {"approximate": "tanh"}),
    ]
    for dtype in torch.float32, torch.bfloat16:
        x = values.to(dtype)
        out = torch.empty_like(x)
        for name, numbers, options in table:
            theirs = getattr(torch.ops.aten, name)
            yield Job(
                " ".join([name, *options.values(), short(dtype)]),
                [x],
                out,
                partial(getattr(lw, name), x, *numbers, **options, out=out),
                lambda x, f=theirs, numbers=numbers, options=options: f(x, *numbers, **options),
                into(name, out, x, *numbers, **options),
                None if options else xnnpack.unary(name, x, out, *numbers),
            )


def quantized(values: torch.Tensor) -> Iterator[Job]:
    scale = 1 / 32
    x = (values / scale).clamp_(-128, 127).to(torch.int8)
    out = torch.empty_like(x)
    ours = partial(lw.clamp, x, -32, 32, out=out)
    eager = partial(torch.clamp, x, -32, 32, out=out)
    peer = xnnpack.unary("clamp", x, out, -32, 32)
    yield Job("clamp int8", [x], out, ours, lambda x: x.clamp(-32, 32), eager, peer)
    for name in "hardswish", "gelu":
        codes, result = lw.Quantized(x, scale, 0), lw.Quantized(out, scale, 0)
        ours = partial(getattr(lw, name), codes, out=result)
        peer = xnnpack.unary(name, x, out, scale=scale)
        yield Job(f"{name} quantized", [x], out, ours, xnnpack=peer)


def casts(values: torch.Tensor) -> Iterator[Job]:
    pairs = [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.int8),
        (torch.bfloat16, FP8),
    ]
    for source, target in pairs:
        x = (values * 16).to(source)
        out = torch.empty_like(x, dtype=target)
        name = f"cast {short(source)} to {short(target)}"
        yield Job(
            name,
            [x],
            out,
            partial(lw.cast, x, target, out=out),
            partial(torch.Tensor.to, dtype=target),
            partial(out.copy_, x),
            None if target == torch.int8 else xnnpack.unary("convert", x, out),
        )
        other = "nearest_even" if target == torch.int8 else "toward_zero"
        for mode in [other, "up", "down", "stochastic"] if target != torch.float32 else []:
            yield Job(f"{name}, {mode}", [x], out, partial(lw.cast, x, target, mode, out=out))


def selections(values: torch.Tensor) -> Iterator[Job]:
    def job(name: str, mask: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Job:
        out = torch.empty_like(a)
        ours, eager = (partial(each.where, mask, a, b, out=out) for each in (lw, torch))
        return Job(f"where {name} {short(a.dtype)}", [mask, a, b], out, ours, torch.where, eager)

    rows = 1 << (values.numel().bit_length() // 2)
    for dtype in torch.float32, torch.bfloat16:
        a = values.to(dtype).view(rows, -1)
        b, mask = a.flip(0), a.flip(1) > 0
        yield job("dense", mask, a, b)
        yield job("broadcast row", mask, a, b[0].clone())
        yield job("transposed", mask, a, b.view(-1, rows).T)
        heads = (-1, 4, 4, 64, 64)
        yield job("5-d mask", mask.view(heads)[:, :1, :, :1].clone(), a.view(heads), b.view(heads))
        images = (-1, 64, 32, 32)
        last = torch.channels_last
        nhwc = [each.view(images).contiguous(memory_format=last) for each in (mask, a)]
        yield job("NCHW to NHWC", nhwc[0], nhwc[1], b.view(images))


@lw.kernel
def chain(x: lw.Value, bias: lw.Value, keep: lw.Value) -> lw.Value:
    codes: lw.Value = lw.cast(lw.where(keep, lw.gelu(x + bias), 0), "float8_e4m3fn")
    return codes


@lw.kernel
def own_silu(x: lw.Value) -> lw.Value:
    y: lw.Value = lw.silu(x)
    return y


def kernels(values: torch.Tensor) -> Iterator[Job]:
    def formula(x: torch.Tensor, bias: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        return torch.where(keep, F.gelu(x + bias), 0).to(FP8)

    for dtype in torch.float32, torch.bfloat16:
        x = values.to(dtype).view(-1, 4096)
        inputs = [x, x[0].clone(), x.flip(1) > -1]
        out = torch.empty_like(x, dtype=FP8)
        yield Job(f"chain {short(dtype)}", inputs, out, partial(chain, *inputs, out=out), formula)
    out = torch.empty_like(values)
    ours = partial(own_silu, values, out=out)
    yield Job("silu in a kernel float32", [values], out, ours, F.silu, into("silu", out, values))


def all_jobs(count: int, device: str) -> Iterator[Job]:
    values = torch.randn(count, device=device)
    for family in activations, quantized, casts, selections, kernels:
        yield from family(values)
