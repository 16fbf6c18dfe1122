"""Trains one model twice, with PyTorch alone and fused by lanewise, and compares the runs."""

import argparse
import dataclasses

import torch

import lanewise as lw
import lanewise.torch
from demo import report, steps, tasks
from demo.training import peak_bytes, train


def choose_task(model: str | None, on_gpu: bool) -> tasks.Task:
    if model is not None and on_gpu:
        return tasks.pretrained(model, context=256, batch=8, steps=100)
    if model is not None:
        return tasks.pretrained(model, context=64, batch=2, steps=20)
    if on_gpu:
        return tasks.small_llama(width=384, layers=6, context=256, batch=32, steps=300)
    return tasks.small_llama(width=128, layers=4, context=64, batch=8, steps=100)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, under float16 autocast"
    return f"the CPU ({lw.get_simd_target()}, {lw.get_num_threads()} threads)"


def main() -> None:
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    default = "cuda:0" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(prog="demo", description=__doc__)
    parser.add_argument(
        "--model", help="fine-tune this Hugging Face model instead of a small Llama"
    )
    parser.add_argument("--steps", type=int, help="iterations of each run")
    parser.add_argument("--device", choices=usable, default=default)
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}, but must be positive")

    device = torch.device(arguments.device)
    try:
        task = choose_task(arguments.model, device.type == "cuda")
    except (ImportError, OSError, ValueError) as error:
        parser.error(f"cannot load {arguments.model or 'the text'}: {error}")
    task = dataclasses.replace(task, steps=arguments.steps or task.steps)

    print(f"Training {task.name} on {len(task.tokens):,} tokens of this repository")
    print(f"on {describe(device)}; PyTorch {torch.__version__}\n")
    print(lanewise.torch.fuse(task.make_model()), end="\n\n")
    runs = (task, steps.pytorch_step), (tasks.fused(task), steps.lanewise_step)
    theirs = report.with_progress("PyTorch", train(*runs[0], device), task.steps)
    ours = report.with_progress("lanewise", train(*runs[1], device), task.steps)
    print()
    report.print_comparison(theirs, ours, [peak_bytes(*run, device) for run in runs])


if __name__ == "__main__":
    main()
