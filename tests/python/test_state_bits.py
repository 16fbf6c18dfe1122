"""8-bit state has the bits of a model of its format, on every device. This needs no PyTorch."""

import ml_dtypes
import numpy as np
import pytest

import coded_state
from lanewise import _core
from lanewise._state_layout import StateLayout
from support import assert_same_bits, is_on_the_host, put, scalar

RULES = _core.built_in_rules()
SHAPES = [(3, 97), (7,), (4, 3, 5, 3), (0, 5), (5, 0), (9, 1), (6, 64)]
SEED = 5 << 32 | 7
CHANGES = {"lr": 0.01, "momentum": 0.5, "dampening": 0.1, "weight_decay": 0.1}


class Run:
    """A rule's step, over state that can be read and replaced."""

    def __init__(self, name, device, bits, shapes=SHAPES, dtype=np.float32, amsgrad=False, **more):
        rule, defaults = RULES[name]
        options = "float32", more.get("rounding", "nearest_even"), SEED, "master" in more, bits
        self.layout, self.device = StateLayout(rule, options), device
        group = {key: CHANGES.get(key, value) for key, value in defaults.items()}
        self.keys = self.layout.keys(group | {"amsgrad": amsgrad, "centered": False})
        self.numbers = [(value,) for value in group.values()]
        self.stepper = _core.Stepper(rule)
        self.outcome = {"grad_norm": scalar(0, device), "skipped": scalar(0, device)}
        rng, precision = np.random.default_rng(0), self.layout.precision
        self.states = [{"param": rng.standard_normal(shape).astype(dtype)} for shape in shapes]
        for shape, state in zip(shapes, self.states, strict=True):
            for each, key in zip(self.layout.lists, self.keys, strict=True):
                kept = key and each.dtype_for(np.dtype(dtype), precision)
                if kept and each.suits_rank(len(shape), precision):
                    state[key] = np.full(each.shape_for(shape), each.first, kept)

    def step(self, gradients, max_grad_norm=None):
        """A step for each list of `gradients`."""
        states = [{key: put(x, self.device) for key, x in own.items()} for own in self.states]
        params, *rest = ([own.get(key) for own in states] for key in ("param", *self.keys))
        for grads in gradients:
            lists = _core.Lists([params, [put(x, self.device) for x in grads], *rest], [len(grads)])
            self.stepper.run(
                lists, self.numbers, self.layout.precision, max_grad_norm, **self.outcome
            )
        self.states = [{key: x.numpy().copy() for key, x in own.items()} for own in states]


def gradients(step, shapes=SHAPES, dtype=np.float32):
    """Their sizes differ by more than a block's range, and some are zero."""
    rng = np.random.default_rng(step + 1)
    sizes = [2.0 ** np.random.default_rng(0).integers(-24, 3, shape) for shape in shapes]
    return [(np.round(rng.standard_normal(x.shape), 1) * x).astype(dtype) for x in sizes]


def assert_same(found, expected):
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert_same_bits(*(np.where(np.isnan(x), 0, x).astype(x.dtype) for x in (found, expected)))


@pytest.mark.parametrize("is_square", [False, True])
def test_every_code_decodes_under_every_scale(device, is_square):
    coding = Run("adamw", device, 8).layout.codings[is_square].codes
    codes = np.tile(np.arange(256, dtype=np.uint8), (255, 1))
    scales = np.arange(1, 256, dtype=np.uint8)[:, None].repeat(8, 1)
    codes[-1] = 0
    if is_square:  # no root has a larger scale
        scales[200:-1] = 200
    values = put(np.zeros(codes.shape, np.float32), device)
    coding.decode(values, put(codes, device), put(scales, device))
    assert_same(values.numpy(), coded_state.decode(codes, scales, is_square))


@pytest.mark.parametrize("is_square", [False, True])
def test_values_of_every_size_encode_as_the_model_does(device, is_square):
    rng = np.random.default_rng(0)
    exponents = np.arange(-152, 128)[:, None] - rng.integers(0, 45 if is_square else 22, (280, 70))
    values = (rng.uniform(-1.99, 1.99, exponents.shape) * 2.0**exponents).astype(np.float32)
    largest = np.float32(496**2 if is_square else 448)
    edges = [0, -0.0, largest, largest * (1 + 2**-22), np.inf, np.nan, np.finfo(np.float32).max]
    values[: len(edges), :64] = 0
    values[: len(edges), 5] = edges
    values = abs(values) if is_square else values

    coding = Run("adamw", device, 8).layout.codings[is_square].codes
    codes, scales = (put(np.zeros((280, width), np.uint8), device) for width in (70, 3))
    coding.encode(put(values, device), codes, scales)
    assert scales.numpy()[:6, 0].tolist() == [1, 1, 127, 128, 255, 255]
    for found, expected in zip((codes, scales), coded_state.encode(values, is_square), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)


@pytest.mark.parametrize(
    "name",
    ["adamw", "adam", "sgd", "rmsprop", "adadelta", "adamax", "nadam", "radam", "lion", "lamb"],
)
def test_a_step_is_float32s_between_decoding_and_encoding(device, name):
    amsgrad = name == "adam"
    coded, wide = Run(name, device, 8, amsgrad=amsgrad), Run(name, "cpu", None, amsgrad=amsgrad)
    results = {each.name: k for k, each in enumerate(wide.layout.lists, 1)}
    for step in range(3):
        for run in coded, wide:
            run.step([gradients(step)])
        for place, (found, state) in enumerate(zip(coded.states, wide.states, strict=True)):
            expected = {"step": np.float32(step + 1)} | state
            for key in [key for key in state if key not in found]:
                is_square = key in coded_state.SQUARES
                noise = coded_state.noise(state[key].shape, SEED, place, step, results[key])
                made = coded_state.encode(expected.pop(key), is_square, noise)
                expected[f"{key}_codes"], expected[f"{key}_scales"] = made
                state[key] = coded_state.decode(*made, is_square)
            assert found.keys() == expected.keys()
            assert any(key.endswith("_codes") for key in found) == (len(SHAPES[place]) > 1)
            for key, value in expected.items():
                np.testing.assert_array_equal(found[key], value, f"{key} of {place} at {step}")


def test_a_large_tensor_with_rows_of_every_size_moves_as_with_float32_state(device):
    """A thread takes several rows of so large a one in turn."""
    shape = (16_389 if device == "cpu" or not is_on_the_host(device) else 201, 2048)
    sizes = 2.0 ** np.arange(-140, shape[0] - 140, dtype=np.float32).clip(max=60)
    grad = np.random.default_rng(0).standard_normal(shape, np.float32) * sizes[:, None]
    runs = Run("adamw", device, 8, [shape]), Run("adamw", "cpu", None, [shape])
    for run in runs:
        run.states[0]["param"][:] = 0  # so that every digit of the update shows
        run.step([[grad]])
    assert_same_bits(*(run.states[0]["param"] for run in runs))


def test_a_stochastic_parameter_takes_the_same_hash(device):
    shapes, bfloat16 = [(7,), (6, 70)], ml_dtypes.bfloat16
    coded = Run("adamw", device, 8, shapes, bfloat16, rounding="stochastic")
    wide = Run("adamw", "cpu", None, shapes)
    wide.states[1]["param"] = coded.states[1]["param"].astype(np.float32)
    grads = gradients(0, shapes, bfloat16)
    coded.step([grads])
    wide.step([[x.astype(np.float32) for x in grads]])
    noise = coded_state.noise(shapes[1], SEED, 1, 0, 0)
    expected = (wide.states[1]["param"].view(np.uint32) + (noise >> 16)) >> 16
    np.testing.assert_array_equal(coded.states[1]["param"].view(np.uint16), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ml_dtypes.bfloat16, "rounding": "stochastic"},
        {"dtype": ml_dtypes.bfloat16, "master": True},
        {"dtype": np.float16, "master": True},
    ],
    ids=["float32", "stochastic", "remainder", "master"],
)
def test_a_hundred_steps_agree_across_devices_threads_and_targets(device, options, cpu_settings):
    shapes = [(33,), (40, 4097), (16, 3, 7, 7), (300, 16)]
    if device != "cpu" and is_on_the_host(device):  # where each kernel takes seconds to compile
        shapes = [(33,), (4, 3, 43)]
    some = [gradients(step, shapes, options.get("dtype", np.float32)) for step in range(7)]
    some[3][1][2, 2] = np.inf

    def train(device):
        run = Run("adamw", device, 8, shapes, **options)
        run.step([some[step % 7] for step in range(100)], max_grad_norm=9.0)
        assert run.states[0]["step"] == 86
        return [x for state in run.states for x in state.values()]

    _core.set_num_threads(1)
    expected = train("cpu")
    assert all(np.isfinite(x.astype(np.float32)).all() for x in expected)
    settings = zip(_core.simd_targets(), [5, 3, 2], strict=False)
    for target, threads in settings if device == "cpu" else [next(settings)]:
        _core.set_simd_target(target)
        _core.set_num_threads(threads)
        for found, wanted in zip(train(device), expected, strict=True):
            assert_same_bits(found, wanted)
