"""The training loop. Every run starts from the same weights and sees the same batches."""

import copy
import gc
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from demo.steps import MakeStep
from demo.tasks import Task

SEED = 0


@dataclass(frozen=True)
class Iteration:
    loss: float
    skipped: bool
    #: The time is that of the optimizer step, or else of the whole iteration.
    times_step: bool
    seconds: float


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def batches(task: Task) -> Iterator[torch.Tensor]:
    windows = task.tokens.unfold(0, task.context + 1, 1)
    generator = torch.Generator().manual_seed(SEED)
    for _ in range(task.steps):
        yield windows[torch.randint(len(windows), (task.batch,), generator=generator)]


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    with torch.autocast(batch.device.type, torch.float16, enabled=batch.is_cuda):
        if hasattr(model, "loss_function"):  # a Hugging Face model takes its own loss
            loss: torch.Tensor = model(batch, labels=batch).loss
            return loss
        logits = model(batch[:, :-1])
    # Most CPUs multiply float16 slowly, so there only the logits and their gradients have it.
    logits = logits.half().float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def train(task: Task, make_step: MakeStep, device: torch.device) -> Iterator[Iteration]:
    torch.manual_seed(SEED)
    model = task.make_model().to(device).train()
    # A logit's gradient reaches scale / tokens, so the first steps overflow float16.
    scale = 2.0**18 * task.batch * task.context
    scaler, step = make_step(list(model.parameters()), task.lr, scale)

    for index, batch in enumerate(batches(task)):
        # Timing the step alone stalls a GPU, so iterations take turns at the two measurements.
        times_step = index % 2 == 1
        scale = scaler.get_scale()
        start = now(device)
        model.zero_grad()
        loss = loss_of(model, batch.to(device))
        scaler.scale(loss).backward()
        if times_step:
            start = now(device)
        step()
        seconds = now(device) - start
        yield Iteration(loss.item(), scaler.get_scale() < scale, times_step, seconds)


def peak_bytes(task: Task, make_step: MakeStep, device: torch.device) -> int:
    """The most that PyTorch holds at once on the device, in a short run of its own."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops
    model = task.make_model()
    # A copy is allocated within the run, even if the weights were mapped from a file.
    short = replace(task, make_model=lambda: copy.deepcopy(model), steps=2)
    gc.collect()  # so that no earlier run's memory is freed during this one
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        list(train(short, make_step, device))
    changes = [
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    ]
    return int(max(itertools.accumulate(size for _, size in sorted(changes))))
