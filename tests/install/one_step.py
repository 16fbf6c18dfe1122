"""One step with the installed package, beside PyTorch's."""

import sys

import torch

import lanewise as lw
import lanewise.torch as lt

assert lw.__file__.startswith(sys.prefix), lw.__file__
weights = []
for library, scaler in (torch.optim, torch.amp.GradScaler("cpu")), (lt, lt.GradScaler("cpu")):
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = library.AdamW(model.parameters(), lr=0.1)
    scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    weights.append(model.weight)
torch.testing.assert_close(*weights)
print(f"lanewise {lw.__version__} steps as PyTorch {torch.__version__} does")
