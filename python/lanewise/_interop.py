"""What the native module needs to know about NumPy and PyTorch. Neither is imported early."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lanewise import _core, _versions

if TYPE_CHECKING:
    import numpy as np

    from lanewise._core import Tensor

Shape = tuple[int, ...]

#: Two to a byte. An element of PyTorch's is such a pair, and one of NumPy's has a byte to itself.
FLOAT4 = "float4_e2m1fn"


@functools.cache
def dtype_name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.").replace(f"{FLOAT4}_x2", FLOAT4)
    import numpy as np

    return "None" if dtype is None else str(np.dtype(dtype))


def torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], f"{name}_x2" if name == FLOAT4 else name)


@functools.cache
def numpy_dtype_name(dtype: np.dtype[Any]) -> str | None:
    return dtype.name if dtype.isnative and dtype.name in _core.DTYPES else None


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def numpy_empty(shape: Shape, strides: Shape, name: str) -> np.ndarray[Any, Any]:
    dtype = numpy_dtype(name)
    array: np.ndarray[Any, Any] = sys.modules["numpy"].ndarray(
        shape, dtype, strides=[stride * dtype.itemsize for stride in strides] or None
    )
    return array


def numpy_packed(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The bytes of a float4 array, with the even elements of each row in their low halves."""
    import numpy as np

    codes = np.atleast_1d(np.asarray(array)).view(np.uint8) & 15
    packed = codes[..., 0::2].copy(order="C")
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def _numpy_unpacked(tensor: Tensor, address: int) -> np.ndarray[Any, Any]:
    import numpy as np

    *outer, width = tensor.shape or (1,)
    strides = (*(stride // 2 for stride in tensor.strides[:-1]), 1)
    packed = _words_at(tensor, address, False, (*outer, (width + 1) // 2), strides, 1)
    codes = np.empty((*outer, width), np.uint8)
    codes[..., 0::2] = packed & 15
    codes[..., 1::2] = packed[..., : width // 2] >> 4
    return codes.reshape(tensor.shape)


def _words_at(
    owner: Tensor, address: int, writable: bool, shape: Shape, strides: Shape, size: int
) -> np.ndarray[Any, Any]:
    import numpy as np

    interface = {
        "version": 3,
        "shape": shape,
        "strides": tuple(stride * size for stride in strides),
        "typestr": f"<u{size}",
        "data": (address, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def numpy_view(tensor: Tensor, address: int, writable: bool) -> np.ndarray[Any, Any]:
    import numpy as np

    dtype = numpy_dtype(tensor.dtype)
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    if tensor.dtype == FLOAT4:
        return _numpy_unpacked(tensor, address).view(dtype)
    words = _words_at(tensor, address, writable, tensor.shape, tensor.strides, dtype.itemsize)
    return words.view(dtype)


def is_torch(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def why_refused(x: object) -> str | None:
    """For what only seems to be a DLPack tensor."""
    if isinstance(x, getattr(sys.modules.get("torch.fx"), "Proxy", ())):
        return (
            "is being traced by torch.fx, which cannot see a launch; use torch.compile or "
            "torch.export, or make the call a leaf with torch.fx.wrap"
        )
    # An old PyTorch's tensor would pass, without gradients or a stream.
    reason = _versions.why_too_old("torch") if is_torch(x) else None
    return reason and f"is a PyTorch tensor, for which lanewise {reason}"


def is_compiling() -> bool:
    """Whether torch.compile is reading the caller's bytecode."""
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_fake(x: Any) -> bool:
    """Whether a PyTorch tensor is a stand-in without memory, as in a compiler's trace."""
    torch = sys.modules["torch"]
    return type(x) is not torch.Tensor and bool(torch._subclasses.fake_tensor.is_fake(x))


def is_sharded(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and seldom needed
    return module is not None and isinstance(x, module.DTensor)


def is_fake_or_sharded(x: Any) -> bool:
    return is_sharded(x) or is_fake(x)


def zeros_in_memory(x: Any) -> Any:
    """For a gradient that PyTorch knows to be zero, and so has given no memory."""
    return sys.modules["torch"].zeros((), dtype=x.dtype, device=x.device).expand(x.shape)


def has_tangent(x: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(x).tangent is not None


def tracer_keys() -> tuple[int, list[int]]:
    """The address of PyTorch's test for a thread's dispatch key, or zero, and a tracer's keys."""
    import ctypes

    native = sys.modules["torch"]._C
    symbol = "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
    test = getattr(ctypes.CDLL(native.__file__), symbol, 0)
    keys = [int(native._dispatch_key_parse(name)) for name in ("Tracer", "Python", "PreDispatch")]
    return ctypes.cast(test, ctypes.c_void_p).value or 0, keys


def active_tracer() -> str | None:
    if sys.modules["torch"].jit.is_tracing():
        return "torch.jit.trace"
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return "make_fx" if proxies is not None and proxies.get_proxy_mode() is not None else None


def xpu_queue(index: int) -> int:
    """The address of PyTorch's current sycl::queue, or zero if it has none."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.xpu.is_initialized():
        return 0
    return int(torch.xpu.current_stream(index).sycl_queue)


def wait_for_mps() -> None:
    if (torch := sys.modules.get("torch")) is not None:
        torch.mps.synchronize()


def torch_probes() -> tuple[Any, ...]:
    """Tensors against which the native module checks its idea of PyTorch's layout."""
    torch = sys.modules["torch"]

    def plain(dtype: Any = torch.float32, device: str = "cpu") -> Any:
        return torch.empty(300, dtype=dtype, device=device)

    with torch.inference_mode(False):
        strided = plain().as_strided((3, 5), (70, 11), 13).detach().requires_grad_()
        strided.grad = torch.empty_like(strided)
        torch.autograd.graph.increment_version([strided] * 11)
        overwritten = plain()
        torch._C._set_storage_data_ptr_access_error_msg(overwritten.untyped_storage()._cdata, "")
        others = (
            plain(torch.int32),
            plain(device="meta"),
            plain()._neg_view(),
            plain()._lazy_clone(),
        )
        return strided, torch.nn.Parameter(plain()), overwritten, *others


def mark_written(written: Any) -> None:
    """Raises PyTorch's version counters, by which autograd notices a changed tensor."""
    if (torch := sys.modules.get("torch")) is not None:
        tensors = written if isinstance(written, (list, tuple)) else (written,)
        torch.autograd.graph.increment_version([t for t in tensors if isinstance(t, torch.Tensor)])


def _is_transformed(x: Any) -> bool:
    functorch = sys.modules["torch"]._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(x) or functorch.is_legacy_batchedtensor(x))


def why_unreadable(x: Any, cause: str) -> str:
    if is_torch(x) and _is_transformed(x):
        return "is batched or wrapped by vmap or torch.func, which cannot see a launch"
    if is_torch(x) and (layout := str(x.layout)) != "torch.strided":
        return f"has layout {layout}, but must be dense"
    if is_torch(x) and x.is_meta:
        return "is on the meta device, and has no memory"
    return f"cannot be read: {cause}"


def to_library_of(model: Any, tensor: Tensor) -> Any:
    """`tensor` as an array of the library that `model` is from, if that takes DLPack."""
    if tensor.dtype == FLOAT4:  # of which each library has its own idea
        is_numpy = isinstance(model, getattr(sys.modules.get("numpy"), "ndarray", ()))
        return tensor.numpy() if is_numpy else tensor
    if hasattr(model, "__array_namespace__"):
        library = model.__array_namespace__()
    else:
        library = sys.modules.get(type(model).__module__.partition(".")[0])
    return library.from_dlpack(tensor) if hasattr(library, "from_dlpack") else tensor
