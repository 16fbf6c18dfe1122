"""Each optimizer gives the CPU's bits on every device. This needs no PyTorch there."""

import ml_dtypes
import numpy as np
import pytest

from lanewise import _core
from support import assert_same_bits, put, scalar

RULES = _core.built_in_rules()
SIZES = [9001, 0, 5]
CHANGES = {"lr": 0.01, "momentum": 0.5, "dampening": 0.1, "weight_decay": 0.1, "t0": 2.0}
FIRST_VALUES = {"eta": 0.01, "mu": 1, "mu_product": 1, "step_size": 0.01, "square_avg": 9}


def train(name, device, dtype=np.float32, master_weights=False):
    """The state is bfloat16, so that one kernel shows both the arithmetic and the noise."""
    rule, defaults = RULES[name]
    rng = np.random.default_rng(0)

    def random():
        return [put(rng.standard_normal(size).astype(dtype), device) for size in SIZES]

    precision = _core.Precision("bfloat16", "stochastic", 7, master_weights)

    def state_list(declared):
        kept = declared.dtype_for(np.dtype(dtype), precision)
        shapes = [() if declared.is_scalar else size for size in SIZES]
        first = FIRST_VALUES.get(declared.name, 0)
        return [kept and put(np.full(shape, first, kept), device) for shape in shapes]

    params, state = random(), list(map(state_list, rule.state_lists()))
    numbers = [(CHANGES.get(key, value),) for key, value in defaults.items()]
    stepper, norm, skipped = _core.Stepper(rule), scalar(0, device), scalar(0, device)
    for _ in range(7):
        lists = _core.Lists([params, random(), *state], [len(SIZES)])
        stepper.run(lists, numbers, precision, 50.0, grad_norm=norm, skipped=skipped)
    return [x.numpy() for tensors in [[norm], params, *state] for x in tensors if x is not None]


@pytest.mark.parametrize(
    "case",
    [
        *((name, {}) for name in RULES if name not in ("adam", "fused_adam")),
        ("lion", {"dtype": ml_dtypes.bfloat16, "master_weights": True}),
        ("lion", {"dtype": np.float16, "master_weights": True}),
    ],
    ids=lambda case: case[0],
)
def test_a_device_gives_the_bits_of_one_cpu_thread(device, case, cpu_settings):
    name, options = case
    found = train(name, device, **options)
    _core.set_num_threads(1)
    _core.set_simd_target(_core.simd_targets()[-1])
    for ours, expected in zip(found, train(name, "cpu", **options), strict=True):
        assert np.isfinite(expected).all()
        assert_same_bits(ours, expected)
