"""lw.Tensor, and other libraries' tensors, odd ones included."""

import copy
import gc
import pickle
import unittest.mock
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from support import TRAINABLE, assert_same_bits, is_thinned, put, python


@pytest.mark.parametrize("dtype", [*TRAINABLE, np.bool_, np.int8, np.uint64])
def test_a_tensor_keeps_its_values_and_layout(device, dtype):
    values = np.arange(24).astype(dtype).reshape(2, 3, 4).transpose(2, 0, 1)
    tensor = lw.asarray(values, device=device)
    assert (tensor.shape, tensor.strides) == ((4, 2, 3), (1, 12, 4))
    assert (tensor.dtype, tensor.device) == (np.dtype(dtype).name, device)
    assert_same_bits(np.asarray(tensor), values)
    assert_same_bits(lw.asarray(values[::-2, :, 1], device=device).numpy(), values[::-2, :, 1])


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [(1.5, None, "float32"), ([[1, 2]], None, "int64"), ([1], torch.bfloat16, "bfloat16")],
)
def test_plain_data_takes_pytorchs_dtypes(data, dtype, expected):
    tensor = lw.asarray(data, dtype)
    assert (tensor.dtype, tensor.numpy().tolist()) == (expected, data)


def test_a_tensor_of_one_element_is_its_number(device):
    flag, total = (lw.asarray(x, device=device) for x in ([0.0], 2.5))
    assert (bool(flag), bool(total), int(total), float(total)) == (False, True, 2, 2.5)
    assert lw.asarray([2**53 + 1], device=device).item() == 2**53 + 1
    assert flag in {total, flag} and flag != total
    with pytest.raises(TypeError, match="has no operators"):
        assert flag == 0
    with pytest.raises(ValueError, match=r"shape \(2,\) is not one number"):
        bool(lw.asarray([0, 0], device=device))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_can_be_copied(device, duplicate):
    tensor = lw.asarray([-1, 2], "bfloat16", device)
    twin = duplicate(tensor)
    lw.relu_(tensor)
    assert (twin.dtype, twin.device, twin.numpy().tolist()) == ("bfloat16", device, [-1, 2])


def test_a_view_stays_within_its_memory(device):
    tensor = put(np.arange(6.0), device)
    assert tensor.as_strided([2, 2], [-3, 1], 3).numpy().tolist() == [[3, 4], [0, 1]]
    for view in [([7], [1]), ([2], [-1]), ([1], [1], 6), ([2, 2], [1]), ([3], [2**62])]:
        with pytest.raises(ValueError, match=r"as_strided|strides"):
            tensor.as_strided(*view)


def test_a_tensor_keeps_its_memory_alive_and_no_longer():
    array = np.ones(3)
    alive, view = weakref.ref(array), lw.asarray(array).as_strided([1], [1]).numpy()
    del array
    assert alive() is not None
    del view
    gc.collect()
    assert alive() is None


def test_a_tensor_outlives_a_change_of_pytorchs_data():
    param = torch.nn.Parameter(torch.ones(3))
    storage = torch.multiprocessing.reductions.StorageWeakRef(param.untyped_storage())
    tensor = lw.asarray(param)
    param.data = torch.zeros(3)
    assert not storage.expired()
    assert tensor.numpy().tolist() == [1, 1, 1]


class Foreign:
    """A library that has nothing but DLPack, of the oldest kind."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_dlpack_shares_memory_both_ways():
    array = np.float32([[3, 0], [4, 0]])
    lw.clip_grad_value_(Foreign(array[:, 0]), 3.5)
    torch.from_dlpack(lw.asarray(array))[0, 1] = 1
    assert np.shares_memory(np.from_dlpack(lw.asarray(array)), array)
    assert array.tolist() == [[3, 1], [3.5, 0]]


def test_read_only_memory_stays_read_only():
    tensor = lw.asarray(np.broadcast_to(np.ones(3), 3))
    assert not tensor.numpy().flags.writeable
    with pytest.raises(ValueError, match="grads is read-only"):
        lw.clip_grad_value_(tensor.as_strided([1], [1]), 1)


@pytest.mark.parametrize(
    ("make", "kind"),
    [(np.array, np.ndarray), (torch.tensor, torch.Tensor), (lw.asarray, lw.Tensor)],
)
def test_a_result_is_of_the_first_tensors_library(make, kind):
    total = lw.norm([make(2.0), np.float32([2]), torch.ones(8)])
    assert (type(total), np.asarray(total).tolist()) == (kind, 4)


ODD = {
    "byte-swapped": (lambda: np.ones(2, ">f4"), "has the unsupported dtype >f4"),
    "object": (lambda: np.ones(2, object), "has the unsupported dtype object"),
    "masked": (lambda: np.ma.array([1.0, 2], mask=[0, 1]), "is a masked array"),
    "field": (lambda: np.zeros(2, "f4,u1")["f0"], "has strides that are not whole"),
    "deep": (lambda: torch.ones([1] * 33), "has 33 dimensions"),
    "meta": (lambda: torch.ones(2, device="meta"), "is on the meta device"),
    "sparse": (lambda: torch.ones(2).to_sparse(), "has layout torch.sparse_coo"),
    "conjugated": (lambda: torch.tensor([1j]).conj(), "is complex"),
    "imaginary": (lambda: torch.tensor([1j]).conj().imag, "is a negated view"),
    "negated": (lambda: torch.ones(2)._neg_view(), "is a negated view"),
    "lazy zeros": (lambda: torch._efficientzerotensor(2), "has no memory"),
    "subclass": (lambda: Wrapper(2), "(has no memory|cannot be read)"),
}


class Wrapper(torch.Tensor):
    def __new__(cls, size):
        return torch.Tensor._make_wrapper_subclass(cls, (size,))

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        return NotImplemented


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_tensor_is_refused_by_name(kind):
    make, message = ODD[kind]
    first = torch.full((2,), 5.0)
    with pytest.raises((TypeError, ValueError), match=rf"clip_grad_value_: grads\[1\] {message}"):
        lw.clip_grad_value_([first, make()], 1)
    assert first.tolist() == [5, 5]


def test_asarray_refuses_a_negated_view():
    with pytest.raises(TypeError, match="asarray: x is a negated view"):
        lw.asarray(torch.tensor([1j]).conj().imag)


def test_a_norm_reaches_past_32_bit_sizes(device):
    if is_thinned(device):
        pytest.skip("2^32 elements are slow here")
    half = 2**31 + 8192
    values = put(np.float32([0, 1]), device).as_strided([2, half], [1, 0])
    assert lw.norm(values, 1).numpy() == half


def overwrite(tensor):
    """What torch.compile's CUDA graphs do to an earlier run's output."""
    storage = tensor.untyped_storage()
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "overwritten by a later run")


def test_a_storage_that_a_cuda_graph_has_overwritten_is_refused(torch_device):
    first, stale = (torch.full((2,), 5.0, device=torch_device) for _ in range(2))
    lw.norm([first, stale])  # from here on, such tensors are read without DLPack
    overwrite(stale)
    with pytest.raises(TypeError, match=r"clip_grad_value_: grads\[1\] .*overwritten by a later"):
        lw.clip_grad_value_([first, stale[1:]], 1)
    assert first.tolist() == [5, 5]


def test_a_step_refuses_an_overwritten_gradient(torch_device):
    param = torch.zeros(2, device=torch_device)
    param.grad = torch.ones_like(param)
    optimizer = lt.SGD([param], lr=1.0)
    for _ in range(2):
        optimizer.step()
    overwrite(param.grad)
    with pytest.raises(TypeError, match=r"grads\[0\] .*overwritten by a later run"):
        optimizer.step()
    assert param.tolist() == [-2, -2]


def test_plain_tensors_are_read_without_dlpack():
    """The short cut turns itself off if PyTorch's layout changes, which would only show as time."""
    param = torch.zeros(2)
    param.grad = torch.ones(2)
    optimizer = lt.SGD([param], lr=1.0)
    optimizer.step()
    with unittest.mock.patch.object(optimizer, "_step_in_general", side_effect=AssertionError):
        optimizer.step()
    assert param.tolist() == [-2, -2]


CHANGED_IN_A_TRACE = """
import sys, torch
import lanewise as lw

device, size = sys.argv[1], 1 << 24  # so large that freeing it unmaps it
changes = {
    "data": lambda x: setattr(x, "data", torch.full((size,), 3.0, device=device)),
    "shape": lambda x: setattr(x, "data", torch.full((size // 2, 1), 3.0, device=device)),
    "dtype": lambda x: setattr(x, "data", torch.full((2,), 3, device=device)),
    "resize_": lambda x: x.resize_(size + 1).fill_(3),
    "freed": lambda x: x.untyped_storage().resize_(0),
}
for name, change in changes.items():
    x = torch.empty(size, device=device)

    @lw.kernel
    def double(value):
        change(x)
        return 2 * value

    try:
        y = double(x)
        print(name, y.dtype == x.dtype and y.shape == x.shape and y.min() == y.max() == 6)
    except ValueError as error:
        print(name, error)
"""


def test_a_tensor_that_changes_while_its_kernel_is_traced_is_read_again(torch_device):
    *changed, freed = python("-c", CHANGED_IN_A_TRACE, torch_device).splitlines()
    assert [line.split()[0] for line in changed if "True" in line] == [
        "data",
        "shape",
        "dtype",
        "resize_",
    ]
    assert freed == "freed double: value has no memory"


def test_a_scalar_in_a_list_keeps_its_memory_while_its_kernel_is_traced():
    factor = torch.tensor(3.0)
    storage = torch.multiprocessing.reductions.StorageWeakRef(factor.untyped_storage())

    @lw.kernel
    def scale(x, *, by):
        factor.data = torch.tensor(3.0)
        assert not storage.expired()
        return x * by

    assert [y.item() for y in scale([torch.ones(1)] * 2, by=[2.0, factor])] == [2, 3]


SLICES = [np.s_[:, 2], np.s_[::-2, :, 1], np.s_[1:3, ::-1, ::2], np.s_[3, 1, 2, ...], np.s_[:0, 1]]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_a_slice_is_copied_without_its_gaps(device, dtype):
    size = np.dtype(dtype).itemsize
    values = np.random.default_rng(0).integers(0, 256, (4, 5, 6 * size), np.uint8).view(dtype)
    whole = put(values, device)
    for index in SLICES[1:2] if size > 1 else SLICES:
        part = values[index]
        offset = (part.ctypes.data - values.ctypes.data) // size if part.size else 0
        view = whole.as_strided(part.shape, [stride // size for stride in part.strides], offset)
        for moved in lw.asarray(part, device=device), lw.asarray(view, device="cpu"):
            assert moved.numpy().tobytes() == part.tobytes()
            if device != "cpu" and part.size:
                assert 1 + np.abs(moved.strides) @ (np.array(part.shape) - 1) == part.size


def test_a_copy_repeats_and_overlaps_as_its_source_does(device):
    values = np.arange(40, dtype=np.int8)
    repeated = np.broadcast_to(values[::10], (1000, 4))
    windows = np.lib.stride_tricks.sliding_window_view(values, 8)
    for x, strides in (repeated, (0, 1)), (windows, (1, 1)):
        moved = lw.asarray(x, device=device)
        assert device == "cpu" or moved.strides == strides
        assert_same_bits(moved.numpy(), x)
        assert_same_bits(lw.asarray(x).copy_to(lw.empty(x.shape, "int8", device)).numpy(), x)


@pytest.mark.parametrize("index", SLICES)
def test_a_copy_fills_a_slice_and_nothing_else(device, index):
    found, expected = np.zeros((2, 4, 5, 6), np.int8)
    values = np.arange(1, 121, dtype=np.int8).reshape(4, 5, 6)[index]
    expected[index] = values
    out = found[index]
    assert put(values, device).copy_to(out) is out
    assert_same_bits(found, expected)

    whole = put(np.zeros_like(found), device)
    offset = out.ctypes.data - found.ctypes.data if out.size else 0
    lw.asarray(values).copy_to(whole.as_strided(out.shape, out.strides, offset))
    assert_same_bits(whole.numpy(), expected)


@pytest.mark.parametrize("width", [1, 3, 4])
def test_slices_of_packed_elements_are_copied(device, width):
    codes = np.random.default_rng(0).integers(0, 16, (5, 12), np.uint8)
    host = lw.asarray(codes.view(ml_dtypes.float4_e2m1fn))
    layout = (3, width), (-24, 1), 50
    part = codes[::-2, 2 : 2 + width]
    there = lw.asarray(host.as_strided(*layout), device=device)
    back = lw.asarray(lw.asarray(host, device=device).as_strided(*layout), device="cpu")
    for moved in there, back:
        assert_same_bits(moved.numpy().view(np.uint8), part)
        assert device == "cpu" or moved.strides == (-width - width % 2, 1)

    whole = lw.cast(put(np.zeros((5, 12), np.float32), device), "float4_e2m1fn")
    host.as_strided(*layout).copy_to(whole.as_strided(*layout))
    found = whole.numpy().view(np.uint8)
    assert_same_bits(found[::-2, 2 : 2 + width], part)
    found[::-2, 2 : 2 + width + width % 2] = 0  # a row owns all of its last byte
    assert not found.any()


def test_autograd_learns_of_a_copy():
    x, out = lw.asarray([1.0, 2]), torch.zeros(2)
    assert x.copy_to(out).tolist() == [1, 2] and out._version > 0
    with pytest.raises(ValueError, match="copy_to: out requires grad"):
        x.copy_to(torch.zeros(2, requires_grad=True))
    with pytest.raises(TypeError, match="copy_to: out is a list"):
        x.copy_to([out])
    with pytest.raises(TypeError, match="copy_to: out is a NoneType, but must be a tensor"):
        x.copy_to(None)


@pytest.mark.parametrize(("shape", "last"), [([3], [0x21, 0x03]), ([], [0x01, 0xFF])])
def test_a_copy_of_an_odd_row_of_nibbles_leaves_its_neighbour_behind(device, shape, last):
    def nibbles(x):
        return lw.asarray(x.view(torch.float4_e2m1fn_x2)).as_strided(shape, [1] * len(shape))

    source = torch.tensor([0x21, 0x43], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    out = torch.full([2], 0xFF, dtype=torch.uint8)
    lw.asarray(source, device=device).as_strided(shape, [1] * len(shape)).copy_to(nibbles(out))
    assert out.tolist() == last
