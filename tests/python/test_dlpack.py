"""Tensors that come through DLPack: what may be written, versions, and kinds of memory."""

import ctypes
import sys

import numpy as np
import pytest
import torch

import dlpack_structs as dl
import lanewise as lw


class Producer:
    def __init__(self):
        self.array = np.float32([-1, 2])

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class WithoutCopyKeyword(Producer):
    def __dlpack__(self, max_version=None):
        return self.array.__dlpack__(max_version=max_version)


class LikeJax(Producer):
    """Takes every option, and gives a capsule without flags."""

    def __dlpack__(self, **options):
        return self.array.__dlpack__()


class FlagsItsCopy(Producer):
    def __dlpack__(self, max_version=None, **options):
        return self.array.__dlpack__(max_version=max_version, copy=True)


class CannotShare(Producer):
    def __dlpack__(self, max_version=None, copy=None):
        if copy is False:
            raise BufferError("this needs a copy")
        return self.array.copy().__dlpack__(max_version=max_version)


class Altered(Producer):
    def __init__(self, major=1, minor=0, **fields):
        super().__init__()
        self.version, self.fields = (major, minor), fields

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        managed = dl.content(capsule)
        managed.major, managed.minor = self.version
        for name, value in self.fields.items():
            setattr(managed.tensor, name, value)
        return capsule


def assert_only_read(x, values):
    assert np.asarray(lw.relu(x)).tolist() == [0, 2]
    first = np.float32([-1, 2])
    with pytest.raises(ValueError, match=r"relu_: \w+\[1\] is read-only"):
        lw.relu_([first, x])
    with pytest.raises(ValueError, match="abs: out is read-only"):
        lw.abs(first, out=x)
    assert first.tolist() == values.tolist() == [-1, 2]


@pytest.mark.parametrize("kind", [LikeJax, FlagsItsCopy, CannotShare])
def test_a_copy_or_an_immutable_array_is_only_read(kind):
    x = kind()
    assert_only_read(x, x.array)


def test_jaxs_own_array_is_only_read():
    jax = pytest.importorskip("jax", reason="the release checks install JAX")
    x = jax.device_put(np.float32([-1, 2]), jax.devices("cpu")[0])
    assert_only_read(x, x)


@pytest.mark.parametrize(
    "x",
    [
        Producer(),
        WithoutCopyKeyword(),
        Altered(minor=99),
        Altered(device_type=dl.CUDA_HOST),
        Altered(device_type=dl.ROCM_HOST),
    ],
    ids=["plain", "without copy=", "a later minor version", "pinned by CUDA", "pinned by ROCm"],
)
def test_shared_memory_is_written(x):
    lw.relu_(x)
    assert x.array.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"major": 2}, r"gave a capsule of DLPack 2\.0, but must give one of version 1"),
        ({"ndim": -1}, "has -1 dimensions"),
        ({"ndim": 65537}, "has 65537 dimensions"),
        ({"device_type": dl.CUDA, "device_id": 256}, "is on cuda:256, which does not exist"),
    ],
)
def test_a_capsule_that_cannot_be_understood_is_refused_and_released(fields, message):
    x = Altered(**fields)
    references = sys.getrefcount(x.array)
    with pytest.raises((TypeError, ValueError), match=rf"clip_grad_value_: grads\[0\] {message}"):
        lw.clip_grad_value_([x], 1)
    assert (x.array.tolist(), sys.getrefcount(x.array) - 1) == ([-1, 2], references - 1)


def test_an_exchange_of_a_later_version_leads_to_its_earlier_one():
    earlier = dl.content(torch.Tensor.__dlpack_c_exchange_api__, dl.Exchange)
    later = dl.Exchange(major=2, previous=ctypes.addressof(earlier))

    class Later(torch.Tensor):
        __dlpack_c_exchange_api__ = later.capsule()
        __dlpack__ = None

    assert lw.relu_(torch.tensor([-1, 2]).as_subclass(Later)).tolist() == [0, 2]


def test_managed_memory_is_its_gpus():
    assert lw.asarray(Altered(device_type=dl.CUDA_MANAGED, device_id=1)).device == "cuda:1"


def test_real_pinned_and_managed_memory(torch_device):
    if torch_device == "cpu":
        pytest.skip("needs a CUDA device")
    pinned = torch.tensor([-1.0, 2]).pin_memory()
    lw.relu_(Altered(data=pinned.data_ptr(), device_type=dl.CUDA_HOST))
    assert pinned.tolist() == [0, 2]

    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    index = torch.ones(1, device=torch_device).device.index  # which makes a context
    assert driver.cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(8), 1) == 0
    managed = (ctypes.c_float * 2).from_address(address.value)
    managed[:] = -1, 2
    x = Altered(data=address, device_type=dl.CUDA_MANAGED, device_id=index)
    lw.max(x, torch.zeros(2, device=torch_device), out=x)
    torch.cuda.synchronize(torch_device)
    assert list(managed) == [0, 2]
    driver.cuMemFree_v2(address)
