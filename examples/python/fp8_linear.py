"""A linear layer in fp8. lanewise's codes and scales go straight into torch._scaled_mm.

That needs a Hopper GPU and CUDA 12.9. Without them, the product is taken of the dequantized values.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

import lanewise as lw

HAS_HOPPER = (
    torch.cuda.is_available()
    and torch.cuda.get_device_capability()[0] == 9
    and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
)

#: How the input and the weight are quantized.
RECIPES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "by rows": ({"block": "row"}, {"block": "row"}),
    "by blocks": ({"block": 128, "scale_layout": "column_major"}, {"block": (128, 128)}),
}


def linear(x: torch.Tensor, weight: lw.Blocks, **recipe: Any) -> Any:
    q = lw.quantize_blocks(x, "fp8", **recipe)
    if not HAS_HOPPER:
        return (lw.dequantize(q) @ lw.dequantize(weight).T).bfloat16()
    return torch._scaled_mm(
        q.codes, weight.codes.T, q.scales, weight.scales.T, out_dtype=torch.bfloat16
    )


def milliseconds(call: Callable[[], object], repeats: int = 20) -> float:
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def main() -> None:
    device, size = ("cuda", 8192) if HAS_HOPPER else ("cpu", 512)
    torch.manual_seed(0)
    x, weight = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    exact = x.float() @ weight.float().T

    layers: dict[str, Callable[[], Any]] = {"bfloat16": lambda: x @ weight.T}
    for name, (of_input, of_weight) in RECIPES.items():
        codes = lw.quantize_blocks(weight, "fp8", **of_weight)
        layers[f"fp8 {name}"] = functools.partial(linear, x, codes, **of_input)

    for name, layer in layers.items():
        error = ((layer() - exact).norm() / exact.norm()).item()
        assert error < 0.04  # each factor's three bits of mantissa cost 2.7%
        speed = f", {milliseconds(layer):.2f} ms" if HAS_HOPPER else ""
        print(f"{name}: relative error {error:.4f}{speed}")


if __name__ == "__main__":
    main()
