"""Host tensors that pose as PyTorch's `mps` tensors, over the stand-in for Metal.

They copy what a Mac's PyTorch is known to do. Each storage has an MTLBuffer. DLPack's owning export
gives the buffer and an offset, while the other export adds the two. What PyTorch has written
reaches the buffers only at `torch.mps.synchronize()`, and it reads from them without waiting.
"""

import ctypes
from ctypes import c_char_p, c_size_t, c_void_p

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

import dlpack_structs as dl
from support import loaded

MPS = torch.device("mps:0")
_REAL = dl.content(torch.Tensor.__dlpack_c_exchange_api__, dl.Exchange)


def send(receiver, selector, *words):
    library = ctypes.CDLL(loaded("liblanewise_internal.so"))
    function = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p, *[c_size_t] * len(words))
    return function(("objc_msgSend", library))(receiver, selector.encode(), *words)


class Gpu(TorchFunctionMode):
    """While it is entered, `device="mps"` makes posing tensors."""

    current = None

    def __init__(self):
        super().__init__()
        all_devices = ctypes.CDLL(loaded("liblanewise_internal.so")).MTLCopyAllDevices
        all_devices.restype = c_void_p
        self.device = send(all_devices(), "objectAtIndex:", 0)
        #: By the address of its host memory: a storage, and its buffer.
        self.buffers = {}
        self.is_synchronized = False
        self.buffer_options, self.drops_offsets = 0, False
        Gpu.current = self

    def buffer_of(self, tensor):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
        self._take_back()
        if storage.nbytes() == 0:
            return None, 0
        if storage.data_ptr() not in self.buffers:
            options = storage.nbytes(), self.buffer_options
            buffer = send(self.device, "newBufferWithLength:options:", *options)
            self.buffers[storage.data_ptr()] = storage, buffer
        return self.buffers[storage.data_ptr()][1], storage.data_ptr()

    def synchronize(self):
        for address, (storage, buffer) in () if self.is_synchronized else self.buffers.items():
            ctypes.memmove(send(buffer, "contents"), address, storage.nbytes())
        self.is_synchronized = True

    def _take_back(self):
        for address, (storage, buffer) in self.buffers.items() if self.is_synchronized else ():
            ctypes.memmove(address, send(buffer, "contents"), storage.nbytes())
        self.is_synchronized = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self._take_back()
        given, layout = tree_flatten((args, kwargs or {}))
        named = {torch.device(x).type for x in given if _is_device(x)}
        is_posing = any(isinstance(x, Posing) for x in given)
        if function is torch.device or not (is_posing or "mps" in named):
            return function(*args, **(kwargs or {}))
        args, kwargs = layout.unflatten(["cpu" if _is_device(x) else x for x in given])
        result = function(*args, **kwargs)
        if function is torch.Tensor.cpu or named == {"cpu"}:
            return result.clone().as_subclass(torch.Tensor)
        return tree_map(lambda x: _pose(x, is_argument=any(x is y for y in given)), result)


def _is_device(x):
    return isinstance(x, torch.device) or (isinstance(x, str) and x in ("cpu", "mps", "mps:0"))


def _pose(x, is_argument):
    if type(x) is not torch.Tensor:
        return x
    posing = x.clone() if is_argument else x
    posing.__class__ = Posing
    return posing


@dl.Describe
def _describe(tensor, into):
    buffer, start = Gpu.current.buffer_of(tensor)
    _REAL.describe(tensor, into)
    into[0].data = buffer and buffer + (into[0].data or start) - start
    into[0].device_type = dl.METAL
    return 0


@dl.Export
def _export(tensor, into):
    buffer, start = Gpu.current.buffer_of(tensor)
    _REAL.export(tensor, into)
    described = into[0][0].tensor
    offset = (described.data or start) + described.byte_offset - start
    described.data, described.byte_offset = buffer, 0 if Gpu.current.drops_offsets else offset
    described.device_type = dl.METAL
    return 0


_EXCHANGE = dl.Exchange(major=1, minor=3, export=_export, describe=_describe)


class Posing(torch.Tensor):
    __dlpack_c_exchange_api__ = _EXCHANGE.capsule()
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_mps, is_cpu = MPS, True, False
