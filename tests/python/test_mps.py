"""PyTorch's `mps` tensors run in place on Metal: real ones on a Mac, and elsewhere posing ones."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

import lanewise as lw
import lanewise.torch as lt
from lanewise.torch import _support
from support import description

pytestmark = pytest.mark.filterwarnings("error:.*PyTorch's own code runs instead")


@pytest.fixture
def gpu(device, monkeypatch):
    """The stand-in's side of the posing tensors, or None on a Mac."""
    if not device.startswith("metal"):
        pytest.skip("needs a Metal device")
    _support._why_no_backend.cache_clear()
    _support.warn_of_fallback.cache_clear()
    if "stand-in" not in description(device):
        yield None
        return
    from posing_mps import Gpu

    with Gpu() as posing:
        monkeypatch.setattr(torch.mps, "synchronize", posing.synchronize)
        yield posing


@pytest.fixture
def posing(gpu):
    return gpu or pytest.skip("needs the stand-in")


def values(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(found, expected):
    assert found.device.type == "mps"
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


def test_views_are_written_in_place_between_pytorchs_operations(gpu):
    def work(x):
        x.mul_(2)
        lw.gelu_([x[1:3, 1::2], x[4], x[0, :0], x[0, 5]])
        return x + 1

    assert_same(work(values(5, 6).to("mps")), work(values(5, 6)))


def test_results_are_mps_tensors(gpu):
    def work(x):
        cast = lw.cast(x.T[1:], "bfloat16")
        quantized = lw.quantize(x, x[0, 0].abs(), 0, "int8")
        return cast, lw.norm([x, x[2]]), lw.relu(x[:0]), quantized.codes

    for found, expected in zip(work(values(5, 6).to("mps")), work(values(5, 6)), strict=True):
        assert_same(found, expected)


def test_a_function_has_its_gradient(gpu):
    def gradient(x):
        # Given edges and not tensors, autograd leaves the posing mode on for the backward pass.
        y = lw.silu(x.requires_grad_())
        return torch.autograd.grad([get_gradient_edge(y)], [get_gradient_edge(x)], [y.detach()])[0]

    assert_same(gradient(values(7).to("mps")), gradient(values(7)))


def train(device, kind, dtype, unscales, **options):
    """Four steps, the third of which overflows."""
    params = [values(*shape, dtype=dtype).to(device) for shape in [(3, 5), (0,), (70,)]]
    optimizer = kind(params, lr=0.1, max_grad_norm=None if unscales else 1.0, **options)
    scaler = lt.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    scaler._device = device  # PyTorch's constructor would ask for the hardware
    scaler.scale(torch.ones((), device=device))
    for step in range(4):
        for param in params:
            grad = values(*param.shape, seed=step + 1, dtype=dtype)
            param.grad = (grad * (torch.inf if step == 2 else 8)).to(device)
        if unscales:
            scaler.unscale_(optimizer)
            lt.clip_grad_norm_(params, 1.0)
            lt.clip_grad_value_(params, 0.1)
        scaler.step(optimizer)
        scaler.update()
    state = [x for param in params for x in optimizer.state[param].values()]
    return [*params, *state, scaler._scale]


@pytest.mark.parametrize(
    ("kind", "dtype", "unscales", "options"),
    [
        (lt.AdamW, torch.float32, False, {}),
        (lt.SGD, torch.float32, True, {"momentum": 0.9}),
        (lt.LAMB, torch.float16, False, {"master_weights": True}),
    ],
)
def test_training_gives_the_bits_of_the_cpu(gpu, kind, dtype, unscales, options):
    found, expected = (train(each, kind, dtype, unscales, **options) for each in ("mps", "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


def test_asarray_shares_the_buffer_and_waits_before_it_lets_go(gpu):
    x = torch.tensor([-1.0, -2, 3], device="mps")
    shared = lw.asarray(x[1:])
    assert (shared.device, shared.numpy().tolist()) == ("metal:0", [-2, 3])
    lw.relu_(shared)
    del shared
    assert x.tolist() == [-1, 0, 3]


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="max: b is on cpu, but a is on metal:0"):
        lw.max(torch.ones(2, device="mps"), torch.ones(2))


def test_no_buffer_is_kept_after_a_call(posing):
    from posing_mps import send

    x = torch.ones(4, device="mps")
    lw.norm(lw.gelu([x, x[1:]]))
    assert [send(buffer, "retainCount") for _, buffer in posing.buffers.values()] == [1] * 4


def test_our_export_gives_the_buffer_and_an_offset(posing):
    import dlpack_structs as dl
    from posing_mps import send

    whole = lw.asarray([1.0, 2, 3], device="metal:0")
    capsule = whole.as_strided([1], [1], 2).__dlpack__(max_version=(1, 1))
    described = dl.content(capsule).tensor
    assert (send(described.data, "length"), described.byte_offset) == (12, 8)


@pytest.mark.parametrize(
    ("fault", "value", "reason"),
    [
        ("drops_offsets", True, "gave other results than PyTorch"),
        ("buffer_options", 1 << 8, r"failed \(.*untracked"),
    ],
)
def test_a_failed_trial_leaves_the_work_to_pytorch(posing, fault, value, reason):
    setattr(posing, fault, value)
    param = torch.zeros(3, device="mps")
    param.grad = torch.arange(4.0, device="mps")[1:]
    with pytest.warns(UserWarning, match=f"SGD: a trial on mps:0 {reason}"):
        lt.SGD([param], lr=1.0).step()
    assert param.tolist() == [-1, -2, -3]
