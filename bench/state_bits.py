"""AdamW's step with 8-bit state, beside PyTorch's fused one and those of the 8-bit libraries."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any

import torch

import lanewise.torch as lt
from models import MODELS
from timing import copy_bandwidth, describe, installed, median_seconds, print_header, print_row

Make = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

#: By its name: the module, and the class there.
PEERS = {
    "FlashOptim": ("flashoptim", "FlashAdamW"),
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit"),
    "torchao": ("torchao.optim", "AdamW8bit"),
}


def contestants(device: str, dtype: torch.dtype, peers: list[str]) -> dict[str, Make]:
    found: dict[str, Make] = {
        "lanewise, 8 bits": lambda params: lt.AdamW(params, state_bits=8),
        "lanewise": lt.AdamW,
        "PyTorch fused": lambda params: torch.optim.AdamW(params, fused=True),
    }
    if dtype == torch.bfloat16:
        stochastic = "lanewise, 8 bits, stochastic"
        found = {stochastic: lambda x: lt.AdamW(x, state_bits=8, rounding="stochastic")} | found
    for name in peers:
        module, kind = PEERS[name]
        if installed(module.partition(".")[0], device):
            found[name] = getattr(importlib.import_module(module), kind)
    return found


def bytes_in(x: Any) -> int:
    """Of the tensors that it holds, however a library wraps them."""
    if isinstance(x, dict):
        return sum(map(bytes_in, x.values()))
    if type(x) is torch.Tensor:
        return x.nbytes if x.dim() > 0 else 0
    return bytes_in(vars(x)) if hasattr(x, "__dict__") else 0


def cell(make: Make, params: list[torch.Tensor], device: str, bandwidth: float) -> str:
    optimizer = make(params)
    seconds = median_seconds(optimizer.step, device, budget=0.2)
    weights = sum(x.nbytes for x in params)
    # Tables that all the parameters share are counted for each, but are small.
    state = sum(map(bytes_in, optimizer.state.values()))
    size = (2 * weights + state) / sum(x.numel() for x in params)
    return (
        f"{seconds * 1e3:.3f} ({(3 * weights + 2 * state) / bandwidth / seconds:.0%}, {size:.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    device, is_cpu = given.device, given.device == "cpu"
    models = given.models or ["gpt2", "lora-8b-r16", "resnet50" if is_cpu else "llama-1b"]
    dtype = getattr(torch, given.dtype or ("float32" if is_cpu else "bfloat16"))
    makers, bandwidth = contestants(device, dtype, given.peers), copy_bandwidth(device)

    lists = [[torch.randn(x, dtype=dtype, device=device) for x in MODELS[m]()] for m in models]
    for param in (param for params in lists for param in params):
        param.requires_grad_().grad = torch.randn_like(param)
    print(f"{describe(device)}; copy {bandwidth / 1e9:.0f} GB/s; {dtype}")
    print("ms (share of its own memory limit, bytes a parameter with the weight and gradient)\n")
    print_header(["AdamW", *models])
    for name, make in makers.items():
        # torchao compiles for each shape, so it has only the last list, as that takes long.
        skipped = len(lists) - 1 if name == "torchao" else 0
        cells = [cell(make, params, device, bandwidth) for params in lists[skipped:]]
        print_row([name, *[""] * skipped, *cells])


if __name__ == "__main__":
    main()
