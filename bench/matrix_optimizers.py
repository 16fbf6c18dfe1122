"""Muon, Adafactor, a Joint and the weight average in float32, beside PyTorch's."""

import argparse
from collections.abc import Callable, Iterator

import torch
from torch.optim import swa_utils

import lanewise.torch as lt
from models import MODELS
from timing import describe, medians, print_header, print_row

Call = Callable[[], object]
MODEL_NAMES = ["llama-1b", "gpt2", "resnet50"]
#: How many of a transformer's first parameters are embeddings, which Muon leaves to AdamW.
EMBEDDINGS = {"llama-1b": 1, "gpt2": 2}


def jobs(params: list[torch.Tensor], embeddings: int | None) -> Iterator[tuple[str, Call, Call]]:
    """Each job's name, PyTorch's call and ours."""
    yield "Adafactor", torch.optim.Adafactor(params).step, lt.Adafactor(params).step
    if embeddings is None:  # Muon takes no convolutions
        return
    hidden = [param for param in params[embeddings:] if param.dim() == 2]
    rest = params[:embeddings] + [param for param in params if param.dim() != 2]

    muon = torch.optim.Muon(hidden)
    yield "Muon", muon.step, lt.Muon(hidden).step

    adamw = torch.optim.AdamW(rest, fused=True)
    yield (
        "Muon and AdamW, clipped",
        lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), muon.step(), adamw.step()),
        lt.Joint([lt.Muon(hidden), lt.AdamW(rest)], max_grad_norm=1.0).step,
    )

    averages = [param.clone() for param in params]
    theirs, ours = swa_utils.get_ema_multi_avg_fn(), lt.get_ema_multi_avg_fn()  # type: ignore[no-untyped-call]
    yield "weight average", lambda: theirs(averages, params, 1), lambda: ours(averages, params, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = arguments.device
    print(f"{describe(device)}; ms\n")
    print_header(["Model", "Job", "PyTorch", "lanewise", "Times"])
    for model in arguments.models or (["gpt2"] if device == "cpu" else MODEL_NAMES):
        params = [torch.randn(shape, device=device) for shape in MODELS[model]()]
        for param in params:
            param.grad = torch.randn_like(param)
        for name, *calls in jobs(params, EMBEDDINGS.get(model)):
            theirs, ours = medians(calls, device, budget=0.1)
            times = f"{theirs * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{theirs / ours:.2f}"
            print_row([model, name, *times])


if __name__ == "__main__":
    main()
