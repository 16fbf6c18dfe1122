import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from support import TRAINABLE, Guarded, assert_same_bits, has_float64, put, scalar


def unscaled(values, inv_scale):
    wide = np.float64 if values.dtype == np.float64 else np.float32
    return (values.astype(wide) * wide(inv_scale)).astype(values.dtype)


@pytest.mark.parametrize("dtype", TRAINABLE)
def test_unscale_multiplies_lists_of_any_sizes(device, dtype):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 3, 0, 31, 32, 33, 511, 2048, 8191, 8193, 70001, 0]
    values = [rng.normal(0, 100, size).astype(dtype) for size in sizes]
    grads = [Guarded(x, device, rng, dense=True) for x in values]
    found = scalar(0, device)
    lw.unscale_([g.tensor for g in grads], found, scalar(0.3, device))
    for grad, x in zip(grads, values, strict=True):
        assert_same_bits(grad.read(), unscaled(x, np.float32(0.3)))
    assert found.numpy() == 0


@pytest.mark.parametrize("seed", range(6))
def test_unscale_takes_any_strides_and_mixed_dtypes(device, seed):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.choice([1, 2, 4, 7, 20], rng.integers(0, 5))) for _ in range(12)]
    kinds = 4 if has_float64(device) else 3
    values = [rng.normal(0, 9, shape).astype(TRAINABLE[rng.integers(kinds)]) for shape in shapes]
    grads = [Guarded(x, device, rng) for x in values]
    lw.unscale_([g.tensor for g in grads], scalar(0, device), 0.25)
    for grad, x in zip(grads, values, strict=True):
        assert_same_bits(grad.read(), unscaled(x, 0.25))


@pytest.mark.parametrize("dtype", TRAINABLE)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 4097, 9000])
def test_unscale_finds_one_bad_value(device, dtype, bad, place):
    values = np.ones(9001, dtype)
    values[place] = bad
    found = scalar(0, device)
    lw.unscale_([put(np.ones(5, dtype), device), put(values, device)], found, 0.5)
    assert found.numpy() == 1


@pytest.mark.parametrize("flag", [np.float32, np.int32, np.bool_])
def test_the_flag_is_raised_and_never_cleared(device, flag):
    found = scalar(0, device, flag)
    lw.unscale_(put(np.float32([np.inf]), device), found, 1.0)
    lw.unscale_(put(np.float32([1]), device), found, 1.0)
    assert_same_bits(found.numpy(), np.array(1, flag))


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 3e38), (np.float16, 60000)])
def test_an_overflow_in_the_multiplication_is_found(device, dtype, value):
    found = scalar(0, device)
    lw.unscale_(put(np.array([value], dtype), device), found, scalar(2, device))
    assert found.numpy() == 1


@pytest.mark.parametrize(
    ("dtype", "value", "inv_scale", "expected"),
    [(ml_dtypes.bfloat16, 4, 0.5, 2), (np.float16, 32768, 2.0**-26, 2.0**-11)],
)
def test_the_scale_is_not_read_in_the_gradients_type(device, dtype, value, inv_scale, expected):
    grad = put(np.array([value], dtype), device)
    lw.unscale_(grad, scalar(0, device), scalar(inv_scale, device))
    assert float(grad.numpy()[0]) == expected


@pytest.mark.parametrize("dtype", TRAINABLE)
def test_a_scale_of_one_leaves_every_bit(device, dtype):
    noise = np.random.default_rng(1).integers(0, 256, 1 << 17, dtype=np.uint8)
    grad = put(noise.view(dtype), device)
    lw.unscale_(grad, scalar(0, device), scalar(1, device))
    assert grad.numpy().tobytes() == noise.tobytes()


def test_empty_tensors_and_lists_do_nothing(device):
    found = scalar(0, device)
    lw.unscale_([put(np.zeros(0, np.float32), device) for _ in range(1000)], found, 2.0)
    lw.unscale_([], found, 2.0)
    assert found.numpy() == 0


def test_views_at_odd_offsets_of_one_buffer(device):
    values = np.arange(30000, dtype=np.float32)
    buffer = put(values, device)
    spans = [(1, 5), (7, 9001), (9011, 4096), (13109, 1), (13111, 16385)]
    lw.unscale_([buffer.as_strided([n], [1], at) for at, n in spans], scalar(0, device), 2.0)
    for at, n in spans:
        values[at : at + n] *= 2
    assert_same_bits(buffer.numpy(), values)


def update(device, scale, flags, dtype=np.float32, growth=2.0, backoff=0.5, interval=3):
    scale, tracker = scalar(scale, device, dtype), scalar(0, device, np.int32)
    history = []
    for flag in flags:
        lw.update_scale_(scale, tracker, scalar(flag, device), growth, backoff, interval)
        history.append((float(scale.numpy()), int(tracker.numpy())))
    return history


@pytest.mark.parametrize("dtype", TRAINABLE)
def test_the_scale_grows_and_backs_off(device, dtype):
    history = update(device, 8, [0, 0, 0, 0, 2, 0, 0, 0], dtype)
    assert history == [(8, 1), (8, 2), (16, 0), (16, 1), (8, 0), (8, 1), (8, 2), (16, 0)]


@pytest.mark.parametrize(("dtype", "top"), [(np.float32, 2.0**127), (np.float16, 2.0**15)])
def test_the_scale_never_reaches_infinity(device, dtype, top):
    assert update(device, top, [0, 0], dtype, interval=1) == [(top, 0), (top, 0)]


@pytest.mark.parametrize(("dtype", "least"), [(np.float32, 2.0**-126), (np.float16, 2.0**-14)])
def test_the_scale_never_reaches_zero(device, dtype, least):
    assert update(device, 32768, [1] * 200, dtype)[-1] == (least, 0)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"growth": 0.5}, "growth_factor is 0.5, but must be finite and at least 1"),
        ({"backoff": 0.0}, r"backoff_factor is 0, but must be in \(0, 1\]"),
        ({"backoff": float("nan")}, "backoff_factor is nan"),
        ({"interval": 0}, "growth_interval is 0, but must be positive"),
    ],
)
def test_update_scale_refuses_bad_numbers(device, bad, message):
    with pytest.raises(ValueError, match="update_scale_: " + message):
        update(device, 8, [0], **bad)
