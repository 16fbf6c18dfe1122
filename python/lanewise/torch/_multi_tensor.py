"""The calling convention of apex and DeepSpeed, and their most used operations."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import lanewise as lw
from lanewise import _core
from lanewise.torch._optimizer import number
from lanewise.torch._support import in_memory_order

TensorLists = Sequence[Sequence[torch.Tensor]]
Flag = torch.Tensor | None


def _lists(name: str, given: TensorLists, count: int) -> list[list[torch.Tensor]]:
    if len(given) != count:
        raise ValueError(f"{name}: tensor_lists has {len(given)} lists, but needs {count}")
    lists = [list(tensors) for tensors in given]
    # A step would take an empty list for one that was left out.
    for k, tensors in enumerate(lists):
        if len(tensors) != len(lists[0]):
            raise ValueError(
                f"{name}: tensor_lists[{k}] has {len(tensors)} tensors, "
                f"but tensor_lists[0] has {len(lists[0])}"
            )
    return lists


def _full_lists(name: str, given: TensorLists, count: int) -> list[list[torch.Tensor]]:
    lists = _lists(name, given, count)
    for k, tensors in enumerate(lists):
        for i, x in enumerate(tensors):
            if x is None:
                raise TypeError(f"{name}: tensor_lists[{k}][{i}] is None, but must be a tensor")
    return lists


@contextlib.contextmanager
def _naming_places(name: str, labels: Sequence[str]) -> Iterator[None]:
    """Rewords the refusals of matching by size, which know the lists by a kernel's `labels`."""
    try:
        yield
    except ValueError as error:
        message = str(error).partition(": ")[2]
        if not re.search("elements, but|its place must have one shape", message):
            raise
        places = {label: f"tensor_lists[{k}]" for k, label in enumerate(labels)}
        message = re.sub(r"(\S+)(?=\[\d+\] )", lambda x: places.get(x[1], x[1]), message)
        raise ValueError(f"{name}: {message}") from None


def _apply(kernel: lw.Kernel, noop_flag: Flag, lists: TensorLists, *args: Any, **named: Any) -> Any:
    name, inputs = kernel.__name__, len(kernel._tensors)
    if len(args) > len(kernel._scalars):
        raise TypeError(f"{name}: takes {len(kernel._scalars)} scalars, but got {len(args)}")
    lists = _lists(name, lists, max(len(lists), inputs))
    scalars = dict(zip(kernel._scalars, args, strict=False))
    out = tuple(lists[inputs:]) or None
    count = len(lists) - inputs
    outs = ["out"] if count == 1 else [f"out[{k}]" for k in range(count)]
    with _naming_places(name, [*kernel._tensors, *outs]):
        results = kernel._call_by_size(
            *lists[:inputs], **scalars, **named, out=out, skip_if=noop_flag
        )
    # Here, unlike with `by_size`, a result of tensors that differ in shape is flat.
    differs = [len({x.shape for x in item}) > 1 for item in zip(*lists, strict=True)]

    def flattened(result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(flattened, result))
        if not isinstance(result, list):
            return result
        pairs = zip(result, differs, strict=True)
        return [in_memory_order(x).view(-1) if is_flat else x for x, is_flat in pairs]

    return flattened(results) if any(differs) else results


class MultiTensorApply:
    """`multi_tensor_applier(op, noop_flag, tensor_lists, *args)`. The chunk size has no effect.

    `op` is a function of (chunk_size, noop_flag, tensor_lists, *args), or a @lanewise.kernel. A
    kernel's tensors are the first lists, its results go to the others, and the flag skips it.
    """

    available = True

    def __init__(self, chunk_size: int = 65536) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self,
        op: Callable[..., Any],
        noop_flag: Flag,
        tensor_lists: TensorLists,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with torch.no_grad():
            if isinstance(op, lw.Kernel):
                return _apply(op, noop_flag, tensor_lists, *args, **kwargs)
            return op(self.chunk_size, noop_flag, tensor_lists, *args, **kwargs)


multi_tensor_applier = MultiTensorApply()


def _kernel(body: Callable[..., Any]) -> lw.Kernel:
    """Its errors have the name of the public function."""
    body.__name__ = "multi_tensor" + body.__name__
    return lw.kernel(body, by_size=True)


def _flag_unless_finite(x: lw.Value, flag: lw.Value | None) -> None:
    if flag is not None:
        lw.raise_if(~lw.isfinite(x), flag)


@_kernel
def _scale(x: Any, *, scale: Any, noop_flag: Any) -> Any:
    _flag_unless_finite(x, noop_flag)
    return x * scale


@_kernel
def _axpby(
    x: Any, y: Any, *, a: Any, b: Any, checks_x: bool, checks_y: bool, noop_flag: Any
) -> Any:
    _flag_unless_finite(x, noop_flag if checks_x else None)
    _flag_unless_finite(y, noop_flag if checks_y else None)
    return x * a + y * b


def multi_tensor_scale(
    chunk_size: int, noop_flag: Flag, tensor_lists: TensorLists, scale: float | torch.Tensor
) -> None:
    """[x, out]: out = x * scale. Sets the flag if an x is not finite."""
    x, out = _full_lists("multi_tensor_scale", tensor_lists, 2)
    with _naming_places("multi_tensor_scale", ("x", "out")):
        _scale(x, scale=number(scale), noop_flag=noop_flag, out=out)


def multi_tensor_axpby(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: TensorLists,
    a: float | torch.Tensor,
    b: float | torch.Tensor,
    arg_to_check: int,
) -> None:
    """[x, y, out]: out = a * x + b * y. Flags what is not finite in x (0), y (1) or both (-1)."""
    if arg_to_check not in (-1, 0, 1):
        raise ValueError(f"multi_tensor_axpby: arg_to_check is {arg_to_check}, not -1, 0 or 1")
    x, y, out = _full_lists("multi_tensor_axpby", tensor_lists, 3)
    checks = {"checks_x": arg_to_check != 1, "checks_y": arg_to_check != 0}
    with _naming_places("multi_tensor_axpby", ("x", "y", "out")):
        _axpby(x, y, a=number(a), b=number(b), **checks, noop_flag=noop_flag, out=out)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Flag, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """[x]: the norm, of shape (1,), and each tensor's or none. Flags a norm that is not finite."""
    [x] = _lists("multi_tensor_l2norm", tensor_lists, 1)
    if not x:
        total = torch.zeros(1, device=None if noop_flag is None else noop_flag.device)
        return total, total.new_empty(0)
    norms = lw.norm(x, per_tensor=bool(per_tensor))
    total = _scale(lw.norm(norms) if per_tensor else norms, scale=1.0, noop_flag=noop_flag)
    return total.reshape(1), norms if per_tensor else total.new_empty(0)


_threads = threading.local()
_PLAIN = _core.Precision()


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Flag,
    tensor_lists: TensorLists,
    lr: float | torch.Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """[grads, params, exp_avg, exp_avg_sq]: step number `step` of Adam (mode 0) or AdamW (1)."""
    if not step >= 1:
        raise ValueError(f"multi_tensor_adam: step is {step}, but must be at least 1")
    grads, params, mean, square = _lists("multi_tensor_adam", tensor_lists, 4)
    if not params:
        return
    if not hasattr(_threads, "adam"):
        _threads.adam = _core.Stepper(_core.built_in_rules()["fused_adam"][0].by_size())
    numbers = map(number, (lr, beta1, beta2, epsilon, weight_decay))
    scalars = float(step) - 1, *numbers, bool(mode), False, bool(bias_correction)
    # The count is a number here, so it goes with the hyperparameters. The other state is absent.
    lists = _core.Lists([params, grads, mean, square, [], [], [], []], [len(params)])
    with _naming_places("multi_tensor_adam", ("grads", "params", "exp_avg", "exp_avg_sq")):
        _threads.adam.run(lists, [(x,) for x in scalars], _PLAIN, found_inf=noop_flag)
    torch.autograd.graph.increment_version([*params, *mean, *square])
