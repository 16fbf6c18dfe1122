"""A new optimizer: Lion, which steps by the sign of a running mean of the gradients."""

import torch

import lanewise as lw
from lanewise import Value


@lw.kernel
def lion(
    p: Value, g: Value, m: Value, *, lr: Value, beta1: Value, beta2: Value
) -> tuple[Value, Value]:
    return p - lr * lw.sign(lw.lerp(g, m, beta1)), lw.lerp(g, m, beta2)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1, device=device)
    x = torch.randn(256, 8, device=device)
    y = x @ torch.randn(8, 1, device=device) + 0.5
    params = list(model.parameters())
    moments = [torch.zeros_like(param) for param in params]

    steps = 1000
    for step in range(steps):
        loss = torch.nn.functional.mse_loss(model(x), y)
        grads = torch.autograd.grad(loss, params)
        lr = 0.02 * (1 - step / steps) ** 2
        with torch.no_grad():
            lion(params, grads, moments, lr=lr, beta1=0.9, beta2=0.99, out=(params, moments))

    print(f"loss {loss.item():.2e}, from {y.var().item():.2e}")
    assert loss < 1e-3 * y.var()


if __name__ == "__main__":
    main()
