"""An optimizer with a reduction: AdamW that drops each update which disagrees with its gradient."""

import torch

import lanewise as lw
import lanewise.torch as lt
from lanewise import Value


@lw.kernel
def cautious_adamw(
    p: Value,
    g: Value,
    exp_avg: Value,
    exp_avg_sq: Value,
    *,
    step: Value,
    lr: Value | float = 1e-3,
    betas: tuple[Value | float, Value | float] = (0.9, 0.999),
    eps: Value | float = 1e-8,
    weight_decay: Value | float = 0.01,
) -> tuple[Value, Value, Value]:
    exp_avg, exp_avg_sq = lw.lerp(g, exp_avg, betas[0]), lw.lerp(g * g, exp_avg_sq, betas[1])
    first, second = (-lw.expm1(step * lw.log(beta)) for beta in betas)  # 1 - beta ** step
    update = exp_avg / first / (lw.sqrt(exp_avg_sq / second) + eps)
    agrees = exp_avg * g > 0
    # The updates that are left make up for the others.
    share = lw.max(lw.mean(agrees, per_tensor=True), 1e-3)
    return (
        p * (1 - lr * weight_decay) - lw.where(agrees, update * lr / share, 0),
        exp_avg,
        exp_avg_sq,
    )


class CautiousAdamW(lt.KernelOptimizer):
    kernel = cautious_adamw


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 4, device=device)
    x = torch.randn(256, 8, device=device)
    y = x @ torch.randn(8, 4, device=device) + 0.5
    optimizer = CautiousAdamW(model.parameters(), lr=0.05, weight_decay=0, max_grad_norm=1.0)
    # It cycles the first of the betas too.
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=300)

    for _ in range(300):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()

    print(f"loss {loss.item():.2e}, from {y.var().item():.2e}")
    assert loss < 1e-3 * y.var()


if __name__ == "__main__":
    main()
