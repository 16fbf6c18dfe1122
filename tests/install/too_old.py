"""With a PyTorch that is too old, its tensors are refused by name, and NumPy's still work."""

import importlib

import numpy as np
import torch

import lanewise as lw

double = lw.kernel(lambda x: 2 * x)
array = np.float32([-3, 4])
assert lw.norm(double(lw.relu_(array))) == 8

for use in (
    lambda: importlib.import_module("lanewise.torch"),
    lambda: lw.relu_(torch.ones(1)),
    lambda: double([array, torch.ones(1)]),
    lambda: lw.asarray(torch.ones(1)),
):
    try:
        use()
    except (ImportError, TypeError) as error:
        assert f"needs PyTorch 2.10 or later, but found {torch.__version__}" in str(error), error
    else:
        raise AssertionError("not refused")
print(f"PyTorch {torch.__version__} is refused")
