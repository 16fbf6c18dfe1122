"""The results, checkpoints and names of version 0.1.0 stay as they were. See released.py."""

import ast
import copy
import io
import json
import lzma

import pytest
import torch

import lanewise.torch as lt
import released
from released import AFTER_SAVING, BEFORE_SAVING, DATA, Run, digest, gradients
from torch_support import ALL

DIGESTS = json.loads((DATA / "digests.json").read_text())
SIGNATURES = json.loads((DATA / "signatures.json").read_text())


@pytest.fixture(scope="module")
def saved():
    file = io.BytesIO(lzma.decompress((DATA / "tensors.pt.xz").read_bytes()))
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", released.FUNCTION_RESULTS)
def test_a_function_keeps_its_bits(name, device):
    assert digest(released.FUNCTION_RESULTS[name](device)) == DIGESTS[name]


@pytest.mark.parametrize("name", released.KERNEL_RESULTS)
def test_a_kernel_keeps_its_bits(name, device):
    assert digest(released.KERNEL_RESULTS[name](device)) == DIGESTS[name]


@pytest.mark.parametrize("dtype", released.GRADIENT_DTYPES)
@pytest.mark.parametrize("name", released.GRADIENTS)
def test_a_gradient_keeps_its_bits(name, dtype, torch_device):
    found = gradients(released.GRADIENTS[name], dtype, torch_device)
    assert digest(found) == DIGESTS[f"gradient-{name}-{dtype}"]


@pytest.mark.parametrize("dtype", released.GRADIENT_DTYPES)
@pytest.mark.parametrize("name", released.SUMMED_GRADIENTS)
def test_a_summed_gradient_keeps_its_value(name, dtype, torch_device, saved):
    found = gradients(released.SUMMED_GRADIENTS[name], dtype, torch_device)
    for ours, expected in zip(found, saved[f"gradient-{name}-{dtype}"], strict=True):
        # The release rounded each term before it summed them.
        largest = 0 if expected is None else expected.abs().max().item()
        bound = 2 * torch.finfo(getattr(torch, dtype)).eps * largest
        torch.testing.assert_close(ours, expected, rtol=0, atol=bound, check_device=False)


@pytest.mark.parametrize("mode", released.MODES)
@pytest.mark.parametrize("name", ALL)
def test_an_optimizer_keeps_its_bits_and_resumes_its_checkpoint(name, mode, torch_device, saved):
    unbroken = Run(name, mode, torch_device).train(BEFORE_SAVING)
    resumed = Run(name, mode, torch_device).load(copy.deepcopy(saved[f"{name}-{mode}"]))
    for run in unbroken, resumed:
        assert run.train(AFTER_SAVING).digest() == DIGESTS[f"{name}-{mode}"]


def parameters(signature):
    """For each name: its place or None, whether it may be a keyword, and its default or None."""
    found = ast.parse(f"def f({signature}): ...").body[0].args
    positional = found.posonlyargs + found.args
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    rows = zip(positional + found.kwonlyargs, defaults + found.kw_defaults, strict=True)
    return {
        x.arg: (place if x in positional else None, x not in found.posonlyargs, default)
        for place, (x, default) in enumerate(rows)
    }


def test_every_name_is_still_there():
    names, optimizer = set(released.public_names()), lt.Lion([torch.zeros(1)])
    for path in SIGNATURES.keys() - names:
        owner, _, member = path.rpartition(".")
        # An optimizer's attribute may move from its class to its instances.
        assert issubclass(released.look_up(owner), torch.optim.Optimizer), path
        assert hasattr(optimizer, member), path


def test_every_function_takes_what_it_took():
    """A signature may gain parameters that have defaults."""
    for path, signature in SIGNATURES.items():
        if signature is None:
            continue
        now = parameters(released.signature(released.look_up(path)))
        for name, (place, is_keyword, default) in parameters(signature).items():
            new_place, is_still_keyword, new_default = now.pop(name)
            assert place in (None, new_place) and is_still_keyword >= is_keyword, (path, name)
            if default is not None:
                assert ast.literal_eval(new_default) == ast.literal_eval(default), (path, name)
        assert all(default is not None for _, _, default in now.values()), path
