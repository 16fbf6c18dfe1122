"""Comparing gradients with PyTorch's."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def leaf(shape, device, dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype).requires_grad_()


def flat(results):
    return tuple(tree_leaves(results))


def assert_same_gradients(ours, theirs, *inputs):
    """`theirs` runs in float64. Results and gradients must agree within the narrowest dtype."""
    wide = [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]
    found, expected = tree_leaves(ours(*inputs)), tree_leaves(theirs(*wide))
    seeds = [leaf(y.shape, y.device, y.dtype, 99 + k).detach() for k, y in enumerate(found)]
    inputs, wide = ([x for x in each if x.requires_grad] for each in (inputs, wide))
    found += torch.autograd.grad(found, inputs, seeds)
    expected += torch.autograd.grad(
        expected, wide, [s.double() for s in seeds], materialize_grads=True
    )

    # A 16-bit result is one rounding away, but a sum of such may cancel.
    epsilon = max(torch.finfo(x.dtype).eps for x in found)
    tolerance = epsilon * (2 if epsilon > 1e-6 else 16)
    assert_close([y.double() for y in found], expected, rtol=tolerance, atol=tolerance)
