"""split and concat, against NumPy's and PyTorch's slices."""

import random
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lanewise as lw
from gradients import flat, leaf
from groups import by_blocks, largest, tree
from support import Guarded, assert_same_bits, put


def torch_split(x, parts, interleaved=False):
    if interleaved:
        return [x[..., k::parts] for k in range(parts)]
    return x.split(x.shape[-1] // parts if isinstance(parts, int) else parts, -1)


def torch_concat(parts, interleaved=False):
    leading = torch.broadcast_shapes(*(x.shape[:-1] for x in parts))
    parts = [x.expand(*leading, -1) for x in parts]
    return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)


OURS = SimpleNamespace(
    split=lw.split,
    concat=lw.concat,
    sin=lambda x: x * lw.rsqrt(1 + x * x),
    sum=lambda x: lw.sum(x, axis=-1),
    mean=lambda x: lw.mean(x, axis=-1),
    amax=lambda x: lw.amax(x, axis=-1),
    total=lambda x: lw.sum(x, per_tensor=True),
    index=lambda x: lw.index(-1),
)
THEIRS = SimpleNamespace(
    split=torch_split,
    concat=torch_concat,
    sin=lambda x: x * torch.rsqrt(1 + x * x),
    sum=lambda x: x.sum(-1, keepdim=True),
    mean=lambda x: x.mean(-1, keepdim=True),
    amax=lambda x: x.amax(-1, keepdim=True),
    total=lambda x: x.sum(),
    index=lambda x: torch.arange(x.shape[-1], device=x.device),
)


def random_body(seed, width, do):
    """A formula of x, a weight as wide, a tensor half as wide, a gain for each row and a scalar."""

    def body(x, weight, half, gain, *, scale):
        rng = random.Random(seed)
        # Each has all of the leading axes, as a kernel's values do.
        pool = [(x * weight, width), (half * gain, width // 2), (x, width)]
        for _ in range(rng.randint(3, 8)):
            a, n = rng.choice(pool[-4:])
            b = rng.choice([value for value, size in pool if size in (n, 1)])
            count = rng.choice([k for k in (1, 2, 2, 3, 4) if n % k == 0])
            cut = rng.randint(1, n)
            other, m = rng.choice(pool)
            match rng.randrange(10):
                case 0 | 1:
                    pool += [(p, n // count) for p in do.split(a, count, rng.random() < 0.4)]
                case 2 if cut < n:
                    pool += zip(do.split(a, [cut, n - cut]), (cut, n - cut), strict=True)
                case 3:
                    pool.append((do.concat([a, other]), n + m))
                case 4:
                    pool.append((do.concat([a, a * b], rng.random() < 0.6), 2 * n))
                case 5:
                    pool.append((other * do.sin(rng.choice([do.sum, do.mean, do.amax])(a)), m))
                case 6:
                    pool.append((do.concat([do.sin(do.sum(a)), other]), m + 1))
                case 7:
                    pool.append((a * scale + b * do.sin(do.total(other)), n))
                case 8:
                    pool.append((a * do.sin(0.25 * (do.index(a) + 0 * a)) + b, n))
                case _:
                    pool.append((do.sin(a) * b, n))
        return pool[-1][0], do.concat([pool[-2][0], pool[1][0]]), do.sum(pool[-3][0])

    return body


def random_inputs(seed, device, dtype):
    rng = random.Random(-seed)
    width = rng.choice([2, 6, 24, 24, 96, 2400])
    rows = rng.choice([(), (1,), (5,), (3, 37)] if width < 100 else [(), (3,)])
    shapes = (*rows, width), (width,), (*rows, width // 2), (*rows, 1), ()
    return width, [leaf(shape, device, dtype, seed + k) for k, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas_and_their_first_two_gradients(torch_device, seed):
    width, inputs = random_inputs(seed, torch_device, torch.float64)

    def everything(function):
        found = flat(function(*inputs[:4], scale=inputs[4]))
        for order in (1, 2):
            loss = sum(
                (y * y * leaf(y.shape, y.device, y.dtype, order).detach()).sum() for y in found
            )
            yield found
            found = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        yield found

    ours, theirs = lw.kernel(random_body(seed, width, OURS)), random_body(seed, width, THEIRS)
    for found, expected in zip(everything(ours), everything(theirs), strict=True):
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b, rtol=1e-9, atol=1e-10 * (1 + b.abs().max().item()))


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_have_the_cpus_bits_in_any_layout(device, seed):
    width, inputs = random_inputs(seed, "cpu", torch.float32)
    arrays = [x.detach().numpy() for x in inputs[:4]]
    do = SimpleNamespace(**vars(OURS) | {"total": OURS.mean})  # a total follows the memory order
    kernel, rng = lw.kernel(random_body(seed, width, do)), np.random.default_rng(seed)
    expected = kernel(*arrays, scale=0.5)
    out = [Guarded(np.zeros_like(y), device, rng) for y in expected]
    given = [Guarded(x, device, rng).tensor for x in arrays]
    kernel(*given, scale=0.5, out=tuple(y.tensor for y in out))
    for found, wanted in zip(out, expected, strict=True):
        assert_same_bits(found.read(), wanted)


@lw.kernel
def turn(x, weight):
    a, b = lw.split(x * weight, 2)
    return lw.concat([-b, a])


def turned(x, weight):
    a, b = np.split(x * weight, 2, -1)
    return np.concatenate([-b, a], -1)


def launches(function):
    return len(lw._core.sources_of(function, "cpu"))


def test_parts_of_one_width_are_one_launch_for_a_list():
    xs, weight = [leaf((n, 16), "cpu") for n in (3, 40)], leaf(16, "cpu")
    ys = turn(xs, weight)
    assert launches(lambda: turn(xs, weight)) == 1
    assert launches(lambda: torch.autograd.backward(ys, ys)) == 2


def test_a_list_of_many_widths_and_a_weight_that_it_shares(torch_device):
    xs = [leaf(shape, torch_device, torch.float64) for shape in [(3, 8), (0, 4), (2, 2, 6), (2,)]]
    weights = [leaf(x.shape[-1], torch_device, torch.float64, 1) for x in xs]
    assert torch.autograd.gradcheck(lambda *all: flat(turn(all[:4], all[4:])), [*xs, *weights])
    xs = [leaf((n, 8), torch_device, torch.float64, n) for n in (3, 1, 5)]
    assert torch.autograd.gradcheck(lambda w, *xs: torch.cat(turn(xs, w)), [weights[0], *xs])
    with pytest.raises(TypeError, match="other kinds of results or totals"):
        turn(xs, weights[0])[0].sum().backward()
    assert turn([], []) == []


def test_a_row_is_summed_whole_before_it_is_split(device):
    @lw.kernel
    def kernel(x):
        a, b = lw.split(x / lw.sum(x, axis=-1), [3, -1])
        return a, b, lw.amax(b, block=4)

    x = np.random.default_rng(0).standard_normal((5, 14), np.float32)
    y = x / tree(x)
    for found, expected in zip(
        kernel(put(x, device)), (y[:, :3], y[:, 3:], by_blocks(largest, y[:, 3:], 4)), strict=True
    ):
        assert_same_bits(found, expected)


def test_a_layer_of_a_part_or_of_a_narrower_input_has_that_ones_width(device):
    @lw.kernel
    def kernel(x, narrow, target):
        return tuple(
            result
            for each in (lw.split(x, 2)[1], narrow)
            for result in (
                lw.layer_norm(each),
                lw.cross_entropy(narrow, target, reduction="none", label_smoothing=0.5),
            )
        )

    x, target = np.random.default_rng(0).standard_normal((2, 10), np.float32), np.array([4, 5])
    half = x[:, 5:]
    loss = lw.cross_entropy(half, target, reduction="none", label_smoothing=0.5)[:, None]
    found = kernel(*(put(each, device) for each in (x, half, target[:, None])))
    for a, b in zip(found, [lw.layer_norm(half), loss] * 2, strict=True):
        assert_same_bits(a, b)


def test_a_part_can_be_as_wide_as_a_tensor_or_empty(device):
    kernel = lw.kernel(lambda x, table: lw.split(x, [table, -1]))
    x = np.arange(12, dtype=np.int16).reshape(2, 6)
    for width in 0, 2, 6:
        a, b = kernel(put(x, device), put(np.zeros(width), device))
        assert_same_bits(a, x[:, :width])
        assert_same_bits(b, x[:, width:])


def test_parts_promote_and_keep_their_noise(device):
    @lw.kernel
    def kernel(x, flag):
        noisy = x + lw.uniform(7) + (lw.random_bits(3) >> 28)
        return noisy, lw.concat(lw.split(noisy, 3, True)), lw.concat([flag, x > 0])

    x = np.ones((4, 6), ml_dtypes.bfloat16)
    whole, shuffled, flags = map(np.asarray, kernel(put(x, device), put([[False]] * 4, device)))
    assert_same_bits(shuffled, whole[:, [0, 3, 1, 4, 2, 5]])
    assert flags.tolist() == [[False] + [True] * 6] * 4


def test_in_place_only_where_no_other_thread_reads(device):
    x, weight = np.arange(2400, dtype=np.float32).reshape(3, 800), np.float32([2] * 800)
    place = put(x, device)
    turn(place, put(weight, device), out=place)
    assert_same_bits(place, turned(x, weight))

    shuffle = lw.kernel(lambda x: lw.concat(lw.split(x, 2), interleaved=True))
    with pytest.raises(ValueError, match="overlaps"):
        shuffle(place, out=place)
    with pytest.raises(ValueError, match="x would be written before other parts have read it"):
        lw.kernel(lambda x: lw.assign(x, lw.concat(lw.split(x, 2), interleaved=True)))(place)
    assert_same_bits(place, turned(x, weight))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y: lw.split(x, 4), "x is 6 wide, which does not split into 4 equal parts"),
        (lambda x, y: lw.split(x, [2, 3]), r"does not split into parts of widths \(2, 3\)"),
        (lambda x, y: lw.split(y, [x, -1]), r"y is 4 wide, which does not split"),
        (lambda x, y: lw.split(x, 0), "split has 0 parts"),
        (lambda x, y: lw.split(x, [-2, 8]), "each of split's widths must be"),
        (lambda x, y: lw.split(x, [2, 4], True), "they must be equal"),
        (lambda x, y: lw.concat([x, y], True), "they must be equal"),
        (lambda x, y: lw.concat([]), "concat has 0 parts"),
        (lambda x, y: lw.concat([x, 1.0]), "a value is a scalar"),
        (lambda x, y: lw.split(x, 2)[0] + y, "y is 4 wide, but meets a value that is 3 wide"),
        (lambda x, y: lw.assign(y, lw.split(x, 2)[0]), "y is 4 wide, but its new value is 3 wide"),
        (lambda x, y: lw.split(lw.sum(x, axis=0), 2), "of blocks or columns"),
        (lambda x, y: lw.split(x / lw.amax(x, block=2), 2), "blocks cannot span"),
        (lambda x, y: lw.amax(lw.concat([x, y]), block=4), "blocks cannot span"),
    ],
)
def test_a_wrong_partition_is_named_and_nothing_is_written(body, message):
    x, y = np.ones((2, 6), np.float32), np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=f"^<lambda>: .*{message}"):
        lw.kernel(body)(x, y)
    assert (y == 1).all()


def test_out_must_have_the_results_width():
    x = np.ones((2, 6), np.float32)
    with pytest.raises(
        ValueError, match=r"out has shape \(2, 6\), but the result has shape \(2, 3"
    ):
        lw.swiglu(x, out=np.empty_like(x))
    with pytest.raises(TypeError, match="split"):
        lw.split(x, 2)


def test_a_compiler_follows_the_widths():
    function = torch.compile(
        lambda x, w: lw.swiglu(turn(x, w)) + 1, backend="aot_eager", dynamic=True, fullgraph=True
    )
    for shape in (3, 8), (5, 8), (5, 12):
        x, weight = leaf(shape, "cpu"), leaf(shape[-1], "cpu")
        a, b = torch_split(x * weight, 2)
        found, expected = function(x, weight), torch.nn.functional.silu(-b) * a + 1
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (found, expected)))
