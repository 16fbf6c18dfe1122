"""Every test that takes `device` runs on each device that this machine has.

LANEWISE_TEST_DEVICES, such as "cpu,cuda:0", names them instead; a missing one is then a failure.
On a thinned device (see support.is_thinned) every test runs, on at most MOST_CASES of its cases.
"""

import os
import random
import re
import tempfile
from collections import defaultdict

import pytest

import lanewise as lw
from support import is_thinned

MOST_CASES = 4

# A run and its child processes have a cache of kernels to themselves. It is removed at exit.
_cache = tempfile.TemporaryDirectory(prefix="lanewise-test-")
os.environ["LANEWISE_CACHE"] = _cache.name


def _names():
    given = os.environ.get("LANEWISE_TEST_DEVICES")
    return given.split(",") if given else [str(device) for device in lw.devices()]


def pytest_sessionstart():
    missing = set(_names()) - {str(device) for device in lw.devices()}
    if missing:
        raise pytest.UsageError(f"no such device: {sorted(missing)}\n{lw._core.describe_devices()}")


def pytest_collection_modifyitems(config, items):
    sweeps = defaultdict(list)
    for item in items:
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if device in _names() and is_thinned(device):
            sweeps[f"{item.originalname} {device}"].append(item)
    dropped = {
        item
        for seed, cases in sweeps.items()
        for item in random.Random(seed).sample(cases, max(len(cases) - MOST_CASES, 0))
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A device without float64 refuses arithmetic on such tensors, as test_float64.py checks."""
    try:
        return (yield)
    except TypeError as error:
        if re.search(r"is float64, but \S+ has no float64 arithmetic", str(error)):
            pytest.skip("needs float64 arithmetic")
        raise


@pytest.fixture(params=_names())
def device(request):
    return request.param


@pytest.fixture(params=[name for name in _names() if name.split(":")[0] in ("cpu", "cuda")])
def torch_device(request):
    """The devices that PyTorch has too."""
    return request.param


@pytest.fixture
def cpu_settings():
    """Puts the thread count and the SIMD target back afterwards."""
    yield
    lw.set_num_threads(0)
    lw.set_simd_target(lw.simd_targets()[0])
