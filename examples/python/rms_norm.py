"""RMSNorm as a module. Its backward pass is derived from the one line of its forward."""

import torch

import lanewise as lw


@lw.kernel
def rms_norm(x: lw.Value, weight: lw.Value, *, eps: lw.Value) -> lw.Value:
    y: lw.Value = x * lw.rsqrt(lw.mean(x * x, axis=-1) + eps) * weight
    return y


class RMSNorm(torch.nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = rms_norm(x, self.weight, eps=self.eps)
        return y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(8, 50, 384, device=device, requires_grad=True)
    gradient = torch.randn_like(x)

    results = []
    for norm in RMSNorm(384), torch.nn.RMSNorm(384, eps=1e-6):
        y = norm.to(device)(x)
        results.append([y, *torch.autograd.grad(y, [x, norm.weight], gradient)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("RMSNorm and both of its gradients agree with PyTorch's")


if __name__ == "__main__":
    main()
