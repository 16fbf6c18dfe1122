"""What happens after the backward pass. The runs differ in this, and in the call of `fuse`."""

from collections.abc import Callable

import torch

import lanewise.torch

MAX_GRAD_NORM = 1.0

Step = Callable[[], None]
#: From parameters, a learning rate and a loss scale.
MakeStep = Callable[
    [list[torch.nn.Parameter], float, float], tuple[torch.amp.grad_scaler.GradScaler, Step]
]


def pytorch_step(
    params: list[torch.nn.Parameter], lr: float, scale: float
) -> tuple[torch.amp.grad_scaler.GradScaler, Step]:
    optimizer = torch.optim.AdamW(params, lr, fused=True)
    scaler = torch.amp.grad_scaler.GradScaler(params[0].device.type, scale)

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        scaler.step(optimizer)
        scaler.update()

    return scaler, step


def lanewise_step(
    params: list[torch.nn.Parameter], lr: float, scale: float
) -> tuple[torch.amp.grad_scaler.GradScaler, Step]:
    optimizer = lanewise.torch.AdamW(params, lr, max_grad_norm=MAX_GRAD_NORM)
    scaler = lanewise.torch.GradScaler(params[0].device.type, scale)

    def step() -> None:
        scaler.step(optimizer)
        scaler.update()

    return scaler, step
