"""At and past the limits: long lists, many steps and exhausted memory."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lanewise as lw
from support import is_on_the_host, put, python, scalar


def test_a_hundred_thousand_tensors(device):
    count = 100_000
    values = np.arange(-count, 2 * count, dtype=np.float32)
    buffer = put(values, device)
    lw.relu_([buffer.as_strided([3], [1], 3 * i) for i in range(count)])
    np.testing.assert_array_equal(buffer.numpy(), np.maximum(values, 0))


def test_each_of_many_columns_is_a_tensor():
    """Comparing every pair of them would take an hour."""
    matrix = np.full((3, 100_000), -1, np.float32)
    columns = list(matrix.T)
    with pytest.raises(ValueError, match=r"abs: out\[77777\] overlaps out\[100000\]"):
        lw.abs([np.ones(3, np.float32)] * 100_001, out=[*columns, columns[77_777]])
    with pytest.raises(ValueError, match=r"abs: out\[0\] overlaps x\[99999\]"):
        lw.abs([*columns[:-1], columns[0]], out=columns)
    assert (matrix == -1).all()
    lw.abs(columns, out=columns)
    assert (matrix == 1).all()


@pytest.mark.parametrize("count", [8000, 80_000])
def test_many_interleaved_views_change_in_place(device, count):
    """Each is a[:, i, ::2]. Comparing every pair of the most would take minutes."""
    a = put(np.full((2, count, 4), -1, np.float32), device)
    lw.relu_([a.as_strided((2, 2), (4 * count, 2), 4 * i) for i in range(count)])
    assert (a.numpy() == [0, -1, 0, -1]).all()


def test_too_long_a_list_is_refused():
    x = np.ones(1, np.float32)
    with pytest.raises(ValueError, match="relu: x has 16777217 items, but the limit is 16777216"):
        lw.relu([x] * (2**24 + 1))


@pytest.mark.parametrize("shape", [(2**31, 2**31), (2**62,), (2**40, 2**40, 2**40), (-1,)])
def test_a_size_out_of_range_is_refused(device, shape):
    with pytest.raises(ValueError, match="out of range"):
        lw.empty(shape, "float32", device)


def skip_if_any_allocation_succeeds(device):
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    refuses = overcommit.exists() and overcommit.read_text() != "1\n"
    if not refuses and (device == "cpu" or is_on_the_host(device)):
        pytest.skip("this system hands out terabytes that it lacks")


def test_the_library_goes_on_after_running_out_of_memory(device):
    skip_if_any_allocation_succeeds(device)
    x = put(np.float32([-1, 2]), device)
    with pytest.raises(MemoryError):
        lw.empty((2**50,), "uint8", device)
    with pytest.raises(MemoryError):
        lw.relu([x, x.as_strided([2**40], [0])])
    assert lw.relu([x, x])[1].numpy().tolist() == [0, 2]


def test_pytorchs_lack_of_memory_passes_through(torch_device):
    skip_if_any_allocation_succeeds(torch_device)
    x = torch.tensor([-1.0], device=torch_device)
    with pytest.raises(RuntimeError, match="memory"):
        lw.relu(x.expand(2**40))
    assert lw.relu(x).item() == 0


@pytest.mark.parametrize("offset", [0, 1, 2**20])
def test_a_view_of_freed_storage_is_refused(torch_device, offset):
    whole = torch.ones(2**20 + 8, device=torch_device)
    view = whole[offset : offset + 8]
    lw.relu(view)
    whole.untyped_storage().resize_(0)
    for call in lw.relu, lw.asarray:
        with pytest.raises(ValueError, match="x has no memory"):
            call(view)


@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_read_only_array_is_read(device, shape):
    x = np.broadcast_to(np.float32(-2), shape)
    assert (np.asarray(lw.abs(lw.asarray(x, device=device)).numpy()) == 2).all()
    assert lw.norm([lw.asarray(x, device=device), scalar(0, device)], 1).numpy() == 2 * x.size


STEPS = """
import ctypes, gc, sys, torch
import lanewise as lw, lanewise.torch as lt

class Usage(ctypes.Structure):
    _fields_ = [(str(k), ctypes.c_size_t) for k in range(10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Usage
device = sys.argv[1]
params = [torch.ones(size, device=device) for size in (3, 50)]
optimizer, scaler = lt.AdamW(params, max_grad_norm=1.0), lt.GradScaler(device)
scaler.scale(params[0])

def held_after(steps):
    for _ in range(steps):
        for param in params:
            param.grad = lw.tanh(param)
        scaler.step(optimizer)
        scaler.update()
    gc.collect()
    usage = mallinfo()
    on_gpu = 0 if device == "cpu" else torch.cuda.memory_allocated()
    heap = getattr(usage, "7") + getattr(usage, "4")  # in use, and mapped
    references = sys.getrefcount(params[0])
    return heap, sys.getallocatedblocks(), lw.scratch_bytes(device), on_gpu, references

before = held_after(1000)
print(*(b - a for a, b in zip(before, held_after(100_000))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc")
def test_a_hundred_thousand_steps_leak_nothing(torch_device):
    heap, objects, *others = map(int, python("-c", STEPS, torch_device).split())
    assert heap < 100_000  # a byte a step
    assert objects < 100
    assert others == [0, 0, 0]
