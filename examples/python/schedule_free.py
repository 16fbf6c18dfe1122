"""An optimizer without a schedule: AdamW's steps, averaged, with one variance for each row.

`z` takes plain steps, and `x` is their running average. The parameter lies between the two, since
that is where gradients are taken, so `x` needs no memory of its own.
"""

import contextlib
from collections.abc import Iterator

import torch

import lanewise as lw
import lanewise.torch as lt
from lanewise import Value


@lw.kernel
def schedule_free(
    p: Value,
    g: Value,
    z: Value,
    row_square: Value | None,
    square: Value | None,
    *,
    step: Value,
    weights: Value,
    lr: Value | float = 2.5e-3,
    betas: tuple[Value | float, Value | float] = (0.9, 0.999),
    eps: Value | float = 1e-8,
    weight_decay: Value | float = 0.0,
    warmup_steps: Value | int = 1,
) -> tuple[Value | None, ...]:
    if row_square is not None:
        variance = row_square = lw.lerp(lw.mean(g * g, axis=-1), row_square, betas[1])
    else:
        variance = square = lw.lerp(g * g, square, betas[1])
    spread = lw.sqrt(variance / -lw.expm1(step * lw.log(betas[1]))) + eps
    rate = lr * lw.min(step / warmup_steps, 1)
    move = rate * (g / spread + weight_decay * p)

    # A step counts in the average by the square of its rate.
    weights = weights + rate * rate
    share = lw.where(weights > 0, rate * rate / weights, 0)
    z = lw.where(step == 1, p, z)
    p = lw.lerp(p, z, share) - (1 - betas[0] * (1 - share)) * move
    return p, z - move, row_square, square, weights


class ScheduleFree(lt.KernelOptimizer):
    kernel = schedule_free
    row_state = ("row_square",)
    vector_state = ("square",)
    scalar_state = ("weights",)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Makes the parameters `x`, to evaluate or to save the model."""
        self._move_toward_z(undo=False)
        try:
            yield
        finally:
            self._move_toward_z(undo=True)

    @torch.no_grad()
    def _move_toward_z(self, undo: bool) -> None:
        for group in self.param_groups:
            beta = group["betas"][0]
            for param in filter(self.state.get, group["params"]):
                param.lerp_(self.state[param]["z"].to(param), 1 - (beta if undo else 1 / beta))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4, device=device)
    x = torch.randn(256, 8, device=device)
    y = x @ torch.randn(8, 4, device=device) + 0.5
    optimizer = ScheduleFree(model.parameters(), lr=0.2, warmup_steps=10)

    for _ in range(300):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    with optimizer.averaged():
        loss = torch.nn.functional.mse_loss(model(x), y)
    print(f"loss {loss.item():.2e}, from {y.var().item():.2e}")
    assert loss < 1e-3 * y.var()


if __name__ == "__main__":
    main()
