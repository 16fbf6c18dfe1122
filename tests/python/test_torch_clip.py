"""The clipping functions of lanewise.torch, against PyTorch's."""

import math

import pytest
import torch

import lanewise.torch as lt

pytestmark = pytest.mark.filterwarnings("ignore:.*own code runs")


def parameters(device, dtypes=(torch.float32, torch.float64)):
    generator = torch.Generator().manual_seed(0)
    params = [torch.zeros(n, dtype=t, device=device) for n in (5, 300) for t in dtypes]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator, dtype=param.dtype).to(device)
    return [*params, torch.zeros(2, device=device)]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, check_device=False)


def grads(params):
    return [param.grad for param in params]


@pytest.mark.parametrize("order", [2, 1, "inf", 3.5, 0, -math.inf])
@pytest.mark.parametrize("max_norm", [0.01, 1e6])
def test_clipping_by_norm_is_pytorchs(torch_device, order, max_norm):
    ours, theirs = parameters(torch_device), parameters("cpu")
    found = lt.clip_grad_norm_(iter(ours), max_norm, order)
    assert_close(found, torch.nn.utils.clip_grad_norm_(theirs, max_norm, order))
    assert_close(grads(ours), grads(theirs))


@pytest.mark.parametrize("order", [2, 1])
def test_complex_conjugated_and_negated_gradients(torch_device, order):
    ours, theirs = (parameters(d, [torch.complex64] * 2) for d in (torch_device, "cpu"))
    for params in (ours, theirs):
        params[0].grad = params[0].grad.conj()
        params[-1].grad = params[1].grad[:2].clone().conj().imag
    for param in theirs:
        param.grad = param.grad.resolve_conj().resolve_neg()
    expected = torch.nn.utils.clip_grad_norm_(theirs, 1.0, order)
    assert_close(lt.clip_grad_norm_(ours, 1.0, order), expected)
    assert_close(grads(ours), grads(theirs))


def test_the_companions_are_pytorchs(torch_device):
    ours, theirs = parameters(torch_device), parameters("cpu")
    for library, params in [(lt, ours), (torch.nn.utils, theirs)]:
        library.clip_grads_with_norm_(params, 9.0, library.get_total_norm(params[2].grad))
        library.clip_grad_value_(params[3], 0.25)
    assert_close(grads(ours), grads(theirs))


def test_the_norm_of_float16_is_float32(torch_device):
    param = torch.zeros(4, dtype=torch.float16, device=torch_device)
    param.grad = torch.full_like(param, 60000)
    assert_close(lt.clip_grad_norm_(param, 2.0), torch.tensor(120000.0))
    assert param.grad.tolist() == [1] * 4


def test_no_gradient_has_norm_zero():
    assert lt.clip_grad_norm_([], 1.0) == lt.clip_grad_norm_(torch.ones(2), 1.0) == 0


def test_a_norm_that_is_not_finite_can_be_an_error(torch_device):
    params = parameters(torch_device)
    params[0].grad[0] = math.inf
    with pytest.raises(RuntimeError, match=r"order 2\.0 for gradients .* is non-finite"):
        lt.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert_close(grads(params)[1:], grads(parameters("cpu"))[1:])


def test_clipping_raises_the_version_counter(torch_device):
    params = parameters(torch_device)
    before = params[0].grad._version
    lt.clip_grad_norm_(params, 1.0)
    assert params[0].grad._version > before
