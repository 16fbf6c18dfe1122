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


def train(name, device, dtype=np.float32, master=None):
    """The state is bfloat16, so that one kernel shows both the arithmetic and the noise."""
    rule, defaults = RULES[name]
    rng = np.random.default_rng(0)

    def random():
        return [put(rng.standard_normal(size).astype(dtype), device) for size in SIZES]

    def tensors(key, dtype):
        return [put(np.full(size, FIRST_VALUES.get(key, 0), dtype), device) for size in SIZES]

    def scalars(key):
        return [scalar(FIRST_VALUES.get(key, 0), device) for _ in SIZES]

    params, absent = random(), [None] * len(SIZES)
    state = [
        *(tensors(key, ml_dtypes.bfloat16) for key in rule.tensor_states),
        *map(scalars, rule.scalar_states),
        tensors("master", master) if master == np.float32 else absent,
        tensors("master_remainder", master) if master == np.int16 else absent,
        absent if "step" in rule.scalar_states else scalars("step"),
    ]
    numbers = [(CHANGES.get(key, value),) for key, value in defaults.items()]
    stepper, norm, skipped = _core.Stepper(rule), scalar(0, device), scalar(0, device)
    for _ in range(7):
        lists = _core.Lists([params, random(), *state], [len(SIZES)])
        stepper.run(lists, numbers, 50.0, None, None, norm, skipped, True, 7, master is not None)
    return [x.numpy() for tensors in [[norm], params, *state] for x in tensors if x is not None]


@pytest.mark.parametrize(
    "case",
    [
        *((name, {}) for name in RULES if name not in ("adam", "fused_adam")),
        ("lion", {"dtype": ml_dtypes.bfloat16, "master": np.int16}),
        ("lion", {"dtype": np.float16, "master": np.float32}),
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
