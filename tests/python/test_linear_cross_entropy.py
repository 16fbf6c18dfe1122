"""linear_cross_entropy against a product followed by PyTorch's loss."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lanewise as lw
import lanewise.torch as lt
from gradients import leaf


def inputs(device, dtype, tokens=(3, 11), width=8, classes=1100):
    shapes = (*tokens, width), (classes, width), (classes,)
    target = torch.randint(classes, tokens, generator=torch.Generator().manual_seed(0))
    target.view(-1)[::4] = -100
    return [leaf(s, device, dtype, k) for k, s in enumerate(shapes)], target.to(device)


def ours(hidden, weight, bias, target, **options):
    return lt.linear_cross_entropy(hidden, weight, target, bias=bias, **options)


def theirs(hidden, weight, bias, target, chunk=None, softcap=None, **options):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.ndim else loss


def with_gradients(function, tensors, target, scale=0.3, **options):
    loss = function(*tensors, target, **options)
    seed = scale * (1 + leaf(loss.shape, loss.device).detach().abs().to(loss.dtype))
    sources = [x for x in tensors if x is not None and x.requires_grad]
    first, second = (torch.autograd.grad(loss, sources, seed, retain_graph=True) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    return [loss, *first]


@pytest.mark.parametrize("chunk", [None, 1, 10, 1000])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 4.0}], ids=str)
def test_whatever_the_chunk_and_the_reduction(torch_device, chunk, reduction, options):
    given = inputs(torch_device, torch.float64)
    options = options | {"chunk": chunk, "reduction": reduction}
    assert_close(*(with_gradients(f, *given, **options) for f in (ours, theirs)))


@pytest.mark.parametrize("chunk", [None, 64, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_at_most_twice_pytorchs(torch_device, dtype, chunk):
    tensors, target = inputs(torch_device, dtype, (256,), classes=300)
    wide = [x.detach().double().requires_grad_() for x in tensors]
    found, eager, true = (
        with_gradients(f, x, target, 1024.0, chunk=chunk)
        for f, x in [(ours, tensors), (theirs, tensors), (theirs, wide)]
    )
    for a, b, exact in zip(found, eager, true, strict=True):
        assert a.dtype == b.dtype
        assert (a - exact).norm() <= 2 * (b - exact).norm()


def test_float16_keeps_what_only_the_loss_scale_lifts_from_zero(torch_device):
    (hidden, weight, _), target = inputs(torch_device, torch.float16, (4096,), 2, 20)
    # The last class has a probability of about 1e-5, and is never the target.
    bias = torch.zeros(20, dtype=torch.float16, device=torch_device)
    bias[-1] = -9
    given = [hidden.detach() / 8, weight.detach(), bias.requires_grad_()], target.clamp(max=18)
    found, expected = (with_gradients(f, *given, 4096.0)[1][-1] for f in (ours, theirs))
    assert expected > 0
    assert_close(found, expected, rtol=0.01, atol=0)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.count += "mm" in function.__name__
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(("frozen", "records", "each"), [(0, True, 3), (1, True, 2), (0, False, 1)])
def test_only_the_products_that_are_needed_and_a_chunk_of_logits(frozen, records, each):
    (hidden, weight, _), target = inputs("cpu", torch.float32, (60,))
    weight.requires_grad_(not frozen)
    with Products() as seen, torch.set_grad_enabled(records):
        loss = ours(hidden, weight, None, target, chunk=20)
        if records:
            loss.backward()
    assert (seen.count, seen.largest) == (3 * each, 20 * 1100)
    assert (weight.grad is not None) == (each == 3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_gradients(reduction):
    tensors, target = inputs("cpu", torch.float64, (5,), 3, 4)
    assert gradgradcheck(lambda *x: ours(*x, target, chunk=2, reduction=reduction), tensors)


def test_autocast_narrows_the_product(torch_device):
    given = inputs(torch_device, torch.float32)
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        found, expected = (with_gradients(f, *given) for f in (ours, theirs))
    assert_close(found[0], expected[0])
    for a, b in zip(found[1:], expected[1:], strict=True):
        assert a.dtype == torch.float32
        assert (a - b).norm() <= 2**-7 * b.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_autocast_around_the_backward_pass_alone_changes_nothing(torch_device, dtype):
    tensors, target = inputs(torch_device, dtype)
    loss = ours(*tensors, target, reduction="none", chunk=5).sum()
    expected = torch.autograd.grad(loss, tensors, retain_graph=True)
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        assert_close(torch.autograd.grad(loss, tensors), expected, rtol=0, atol=0)


def test_no_rows_and_no_targets(torch_device):
    tensors, target = inputs(torch_device, torch.float32)
    loss, *gradients = with_gradients(ours, tensors, torch.full_like(target, -100))
    assert loss.isnan()
    assert not any(g.any() for g in gradients)
    loss, *gradients = with_gradients(
        ours, [tensors[0][:0], *tensors[1:]], target[:0], reduction="sum"
    )
    assert not any(g.any() for g in [loss, *gradients])


def test_it_compiles_whole():
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for tokens in (7,), (12,), (11,):
        tensors, target = inputs("cpu", torch.float32, tokens)
        losses = [f(*tensors, target, chunk=5) for f in (compiled, theirs)]
        assert_close(*([loss, *torch.autograd.grad(loss, tensors)] for loss in losses))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(5, 7)}, r"weight has shape \(5, 7\), but hidden has shape"),
        ({"bias": torch.ones(1)}, r"bias has shape \(1,\), but needs \(1100,\)"),
        ({"target": torch.zeros(33).long()}, r"target has shape \(33,\), but needs \(3, 11\)"),
        ({"target": torch.zeros(3, 11)}, "target has dtype float32"),
        ({"weight": torch.ones(1100, 8).half()}, "weight has dtype torch.float16"),
        ({"weight": None}, "weight is a NoneType"),
        ({"chunk": 0}, "chunk is 0"),
        ({"reduction": "batchmean"}, "reduction is 'batchmean'"),
        ({"label_smoothing": -1}, "label_smoothing is -1"),
        ({"softcap": torch.ones((), requires_grad=True)}, "softcap requires grad"),
        ({"label_smoothing": torch.ones((), requires_grad=True)}, "label_smoothing requires grad"),
        ({"ignore_index": None}, "ignore_index is None"),
        ({"weight": torch.ones(1100, 8).to_sparse()}, "weight has layout torch.sparse_coo"),
        ({"hidden": torch.ones(3, 11, 8).to(torch.float8_e5m2)}, "hidden has dtype torch.float8"),
    ],
)
def test_bad_input_is_named(change, message):
    (hidden, weight, bias), target = inputs("cpu", torch.float32)
    given = {"hidden": hidden, "weight": weight, "bias": bias, "target": target} | change
    with pytest.raises((TypeError, ValueError), match=f"cross_entropy: {message}"):
        lt.linear_cross_entropy(**given)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_classes_are_refused(torch_device, reduction):
    hidden, weight = torch.ones(2, 4, device=torch_device), torch.ones(0, 4, device=torch_device)
    target = torch.tensor([-100, 0], device=torch_device)
    with pytest.raises(ValueError, match=r"linear_cross_entropy: weight .* no classes"):
        ours(hidden, weight, None, target, reduction=reduction)
    with pytest.raises(ValueError, match=r"cross_entropy: logits has shape \(2, 0\), but its rows"):
        lw.cross_entropy(hidden @ weight.T, target, reduction=reduction)
