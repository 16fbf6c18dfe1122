"""The block formats, from bfloat16, as a share of the memory limit and beside torchao's eager code.

python bench/blocks.py [--device cpu] [--side 16384]
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import lanewise as lw
from timing import copy_bandwidth, describe, median_seconds, print_header, print_row

TENSOR_SCALE = 8 / 2688


@lw.kernel
def rms_norm_to_fp8(x: lw.Value, weight: lw.Value) -> Any:
    return lw.quantize_blocks(lw.rms_norm(x, weight), "fp8")


@lw.kernel
def swiglu_to_fp8(gate: lw.Value, up: lw.Value) -> Any:
    return lw.quantize_blocks(lw.swiglu(gate, up), "fp8")


def torchao_mx(x: torch.Tensor, dtype: torch.dtype) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return to_mx(x, dtype, 32)


def torchao_nvfp4(x: torch.Tensor) -> Any:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return nvfp4_quantize(x, 16, x.new_full((), TENSOR_SCALE, dtype=torch.float32))


def torchao_fp8(x: torch.Tensor, *block: int) -> Any:
    from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

    return _quantize_affine_float8(x, _choose_scale_float8(x, list(block)))


class Case(NamedTuple):
    name: str
    lanewise: Callable[[], Any]
    torchao: Callable[[], Any] | None = None
    #: How many tensors like x must be read.
    reads: int = 1


def cases(x: torch.Tensor) -> list[Case]:
    def ours(format: str, source: torch.Tensor = x, **options: Any) -> Callable[[], Any]:
        return functools.partial(lw.quantize_blocks, source, format, **options)

    other, weight = torch.randn_like(x), torch.randn_like(x[0])
    return [
        Case("`mxfp8`", ours("mxfp8"), lambda: torchao_mx(x, torch.float8_e4m3fn)),
        Case(
            "`mxfp8`, rceil, swizzled", ours("mxfp8", scale_rule="rceil", scale_layout="swizzled")
        ),
        Case("`mxfp8`, stochastic", ours("mxfp8", rounding="stochastic")),
        Case("`mxfp8`, transposed", ours("mxfp8", x.T)),
        Case("`mxfp4`", ours("mxfp4"), lambda: torchao_mx(x, torch.float4_e2m1fn_x2)),
        Case("`nvfp4`", ours("nvfp4"), reads=2),
        Case(
            "`nvfp4`, given its tensor's scale",
            ours("nvfp4", tensor_scale=TENSOR_SCALE),
            lambda: torchao_nvfp4(x),
        ),
        Case("`fp8` by 128", ours("fp8"), lambda: torchao_fp8(x, 1, 128)),
        Case("`fp8` by square", ours("fp8", block=(128, 128)), lambda: torchao_fp8(x, 128, 128)),
        Case("`fp8` by row", ours("fp8", block="row"), lambda: torchao_fp8(x, 1, len(weight))),
        Case("`rms_norm` into `fp8`", lambda: rms_norm_to_fp8(x, weight)),
        Case("`swiglu` into `fp8`", lambda: swiglu_to_fp8(x, other), reads=2),
    ]


def seconds(call: Callable[[], Any], device: str, in_a_row: int) -> float:
    """With several calls in a row, the host's time hides behind the device's."""

    def calls() -> None:
        for _ in range(in_a_row):
            call()

    return median_seconds(calls, device, budget=0.1) / in_a_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--side", type=int, help="16,384 on a GPU, and 4,096 on the CPU")
    options = parser.parse_args()
    device = options.device
    side = options.side or (4096 if device == "cpu" else 16384)
    in_a_row = 1 if device == "cpu" else 20
    has_torchao = importlib.util.find_spec("torchao") is not None

    bandwidth = copy_bandwidth(device)
    print(f"{describe(device)}; {side} x {side}; copy: {bandwidth / 1e9:.0f} GB/s\n")
    print_header(
        ["Format", "ms", "% of the limit", "Times torchao", "`dequantize`, % of the limit"]
    )
    x = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    out = torch.empty_like(x)
    for case in cases(x):
        q = case.lanewise()
        stored = q.codes.nbytes + q.scales.nbytes
        time = seconds(case.lanewise, device, in_a_row)
        row = [case.name, f"{time * 1e3:.3f}"]
        row.append(f"{100 * (case.reads * x.nbytes + stored) / bandwidth / time:.0f}")
        if case.torchao is not None:
            row.append(f"{seconds(case.torchao, device, 1) / time:.1f}" if has_torchao else "")
            back = seconds(functools.partial(lw.dequantize, q, out=out), device, in_a_row)
            row.append(f"{100 * (x.nbytes + stored) / bandwidth / back:.0f}")
        print_row(row + [""] * (5 - len(row)))


if __name__ == "__main__":
    main()
