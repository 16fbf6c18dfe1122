"""A refused call names its tensor and writes nothing."""

import itertools
import re

import numpy as np
import pytest

import lanewise as lw
from support import assert_same_bits, put, scalar

VALUES = np.arange(1, 257, dtype=np.float32)


def read_only(size):
    return np.broadcast_to(np.ones(size, np.float32), size)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ([([8], [1], 0), ([3, 4], [0, 1], 20)], "grads[1] overlaps itself"),
        ([([8], [1], 0), ([3, 4], [2, 1], 20)], "grads[1] overlaps itself"),
        ([([8], [1], 0), ([8], [1], 0)], "grads[0] overlaps grads[1]"),
        ([([8], [1], 0), ([8], [1], 50), ([8], [-1], 14)], "grads[0] overlaps grads[2]"),
        ([([8], [1], 0), ([8], [1], 195)], "grads[1] overlaps inv_scale"),
        ([([8], [1], 0), ([8], [1], 248)], "grads[1] overlaps found_inf"),
    ],
)
def test_overlaps_are_refused(device, views, message):
    buffer = put(VALUES, device)
    flag, factor = buffer.as_strided([], [], 255), buffer.as_strided([], [], 200)
    with pytest.raises(ValueError, match=re.escape("unscale_: " + message)):
        lw.unscale_([buffer.as_strided(*view) for view in views], flag, factor)
    assert_same_bits(buffer.numpy(), VALUES)


def test_interleaved_views_are_fine(device):
    buffer = put(VALUES, device)
    lw.unscale_([buffer.as_strided([64], [4], k) for k in range(4)], scalar(0, device), 2.0)
    assert_same_bits(buffer.numpy(), 2 * VALUES)


def test_a_kept_plan_checks_tensors_that_have_moved(device):
    flag = scalar(0, device)
    expected = VALUES.copy()
    expected[200] = 2

    def unscale(first, second, factor=200):
        grads = [buffer.as_strided([8], [1], at) for at in (first, second)]
        lw.unscale_(grads, flag, buffer.as_strided([], [], factor))

    buffer = put(expected, device)
    for bad, message in [
        ((0, 7), r"grads\[1\]"),
        ((0, 193), "inv_scale"),
        ((0, 8, 3), "inv_scale"),
    ]:
        unscale(0, 8)
        expected[:16] *= 2
        for _ in range(2):
            with pytest.raises(ValueError, match="overlaps " + message):
                unscale(*bad)
    assert_same_bits(buffer.numpy(), expected)


def test_the_overlap_verdict_is_that_of_brute_force():
    rng = np.random.default_rng(0)
    memory, flag = np.zeros(512, np.float64), np.zeros((), np.float32)

    def random_view():
        flat = memory.view(rng.choice(["f2", "f4", "f8"]))
        shape = rng.integers(1, 5, rng.integers(0, 4)).tolist()
        strides = [int(rng.integers(-13, 14)) * flat.itemsize for _ in shape]
        start = len(flat) // 2 + int(rng.integers(-6, 7))
        starts = (
            start * flat.itemsize + sum(map(int.__mul__, index, strides))
            for index in itertools.product(*map(range, shape))
        )
        touched = [at + byte for at in starts for byte in range(flat.itemsize)]
        return np.lib.stride_tricks.as_strided(flat[start:], shape, strides), touched

    refusals = 0
    for _ in range(2000):
        views, touched = zip(*(random_view() for _ in range(rng.integers(1, 4))), strict=True)
        every_byte = list(itertools.chain(*touched))
        if len(set(every_byte)) == len(every_byte):
            lw.unscale_(views, flag, 2.0)
            continue
        refusals += 1
        with pytest.raises(ValueError, match=r"grads\[\d\] overlaps"):
            lw.unscale_(views, flag, 2.0)
    assert 400 < refusals < 1600


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g, f: lw.unscale_([g, read_only(2)], f, 2.0), ValueError, "grads[1] is read-only"),
        (lambda g, f: lw.unscale_(g, read_only(1), 2.0), ValueError, "found_inf is read-only"),
        (lambda g, f: lw.unscale_([g, np.ones(2, "i4")], f, 2.0), TypeError, "grads[1] has dtype"),
        (lambda g, f: lw.unscale_([g, None], f, 2.0), TypeError, "grads[1] is missing"),
        (lambda g, f: lw.unscale_([g, "text"], f, 2.0), TypeError, "grads[1] is a str"),
        (lambda g, f: lw.unscale_([g], [None], 2.0), TypeError, "found_inf[0] is missing"),
        (lambda g, f: lw.unscale_(g, f, np.ones(2)), ValueError, "inv_scale has shape (2,), but"),
        (lambda g, f: lw.unscale_([g], f, [2.0, 3.0]), ValueError, "inv_scale has 2 numbers, but"),
        (lambda g, f: lw.unscale_([g], f, [f, f]), ValueError, "inv_scale has 2 tensors, but"),
        (lambda g, f: lw.clip_grad_norm_([g], -1.0), ValueError, "max_norm is -1, but"),
        (lambda g, f: lw.clip_grad_norm_([g, read_only(2)], 1.0), ValueError, "grads[1] is read-"),
        (lambda g, f: lw.clip_grad_value_([g], np.nan), ValueError, "clip_value is nan, but"),
        (lambda g, f: lw.norm([f, f], out=g), ValueError, "out takes a reduction"),
        (lambda g, f: lw.norm([g, None]), TypeError, "tensors[1] is missing"),
        (lambda g, f: lw.update_scale_(f, f, f, 2, 0.5, 1), TypeError, "growth_tracker has dtype"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    grad, flag = VALUES.copy(), np.zeros((), np.float32)
    with pytest.raises(error, match=r"^\w+: " + re.escape(message)):
        call(grad, flag)
    assert_same_bits(grad, VALUES)
    assert flag == 0


def test_a_kept_plan_follows_any_change_of_its_arguments(device):
    """Each call differs from the last in one thing, and some of them are refused."""
    rng = np.random.default_rng(1)
    host = rng.normal(size=4000).astype(np.float32)
    buffer, flag = put(host, device), scalar(0, device)
    views, factor, refusals = [[5, 1, 0]], 2.0, 0
    for _ in range(400):
        change, view = rng.integers(6), views[rng.integers(len(views))]
        if change == 0:
            view[0] = int(rng.choice([0, 1, 5, 300]))
        elif change == 1:
            view[1] = int(rng.choice([1, 2]))
        elif change == 2:
            view[2] = int(rng.integers(3400))
        elif change == 3:
            factor = 1 / factor
        else:
            views = [*views, [300, 1, int(rng.integers(3400))]] if change == 4 else views[-2:]
        places = np.concatenate([at + step * np.arange(size) for size, step, at in views])
        grads = [buffer.as_strided([size], [step], at) for size, step, at in views]
        if len(set(places)) == len(places):
            lw.unscale_(grads, flag, factor)
            host[places] *= np.float32(factor)
        else:
            refusals += 1
            with pytest.raises(ValueError, match="overlaps"):
                lw.unscale_(grads, flag, factor)
        assert_same_bits(buffer.numpy(), host)
    assert 40 < refusals < 360


UNREADABLE = {
    "exp: x: the integer": lambda x: lw.exp(2**70),
    "max: b: is a str": lambda x: lw.max([x, x], [1, "2"]),
    "clamp: min: the integer": lambda x: lw.clamp(x, 2**70),
    "cast: seed: the integer": lambda x: lw.cast(x, "float16", "stochastic", seed=2**70),
    "join_words: low: the integer": lambda x: lw.join_words(1, 2**70),
    "unscale_: inv_scale: the integer": lambda x: lw.unscale_(x, x[:1].copy(), 2**70),
    "clip_grad_norm_: max_norm: the integer": lambda x: lw.clip_grad_norm_(x, 2**70),
    "clip_grad_value_: clip_value: the integer": lambda x: lw.clip_grad_value_(x, 2**70),
    "quantize: dtype is 'float'": lambda x: lw.quantize(x, 1, 0, "float"),
    "empty: dtype is 'float'": lambda x: lw.empty([1], "float"),
    "asarray: dtype is 'float'": lambda x: lw.asarray([1], "float"),
    "asarray: dtype is 'complex128'": lambda x: lw.asarray([1], complex),
}


@pytest.mark.parametrize("opening", UNREADABLE)
def test_an_argument_that_cannot_be_read_is_named(opening):
    with pytest.raises((TypeError, ValueError), match=f"^{opening}"):
        UNREADABLE[opening](np.ones(2, np.float32))
