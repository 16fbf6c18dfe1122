"""A language model's head and its loss together, a chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import lanewise as lw
from lanewise import _core, _cross_entropy, _interop, _operation
from lanewise._autograd import calls

# Products are slow with fewer rows than this, and more logits than this are a burden.
_FEWEST_ROWS = 2048
_MOST_LOGITS = 2**29
# So few roundings of the weight's gradient cost less than a sum in float32 would.
_FEW_CHUNKS = 4


@lw.kernel
def _scaled(x: Any, *, by: Any) -> Any:
    return x * by


def _gradient_of(
    function: _operation.Function,
    tensors: list[Any],
    scalars: list[Any],
    incoming: Sequence[Any],
    wanted: Sequence[int],
    out: Sequence[Any] = (),
) -> list[Any]:
    """Runs the backward kernel of one of the loss's steps, which autograd cannot do in place."""
    is_wanted = [place in wanted for place in range(len(tensors) + len(scalars))]
    backward = _core.derive(function._formula({"reduction": "none"}), [(len(incoming), is_wanted)])
    return calls.apply(backward, [*tensors, None, *incoming, *scalars], out)


@dataclass(frozen=True)
class _Options:
    chunk: int | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None

    def chunks(self, tokens: int, classes: int) -> list[slice]:
        most = self.chunk or max(_FEWEST_ROWS, _MOST_LOGITS // max(classes, 1))
        count = max(1, (tokens + most - 1) // most)
        if self.chunk is None:
            count = max(count, min(_FEW_CHUNKS, tokens // _FEWEST_ROWS))
        # Under a compiler only the count has to be known.
        count = int(count)
        rows = self.chunk or (tokens + count - 1) // count
        return [slice(k * rows, (k + 1) * rows) for k in range(count)]

    def losses(self, logits: torch.Tensor, target: torch.Tensor, incoming: Any) -> Any:
        """For each row. Given their `incoming` gradient, it overwrites the logits with theirs."""
        target = target[:, None]
        scalars: list[Any] = [self.ignore_index, self.label_smoothing or False]
        runs = _cross_entropy.summarize(logits, target, *scalars, self.softcap, "none")
        joined = [target, *runs, None, None][:6]
        losses = _cross_entropy.join(*joined, *scalars, "none")
        if incoming is not None:
            of_runs = _gradient_of(
                _cross_entropy.join, joined, scalars, [incoming[:, None]], range(1, 1 + len(runs))
            )
            scalars.append(self.softcap)
            _gradient_of(
                _cross_entropy.summarize, [logits, target], scalars, of_runs, [0], [logits]
            )
        return losses[:, 0]


def _by_chunks(
    options: _Options, inputs: Sequence[Any], incoming: Any, wanted: Sequence[bool]
) -> tuple[torch.Tensor, list[Any]]:
    """The rows' losses, and the gradients that are wanted, which may be in float32."""
    hidden, weight, bias, target = inputs
    chunks = options.chunks(hidden.shape[0], weight.shape[0])
    wide = torch.promote_types(weight.dtype, torch.float32)
    losses, of_hidden = [], []
    of_weight = of_bias = None
    for rows in chunks:
        logits = F.linear(hidden[rows], weight, bias)
        losses.append(options.losses(logits, target[rows], incoming[rows] if any(wanted) else None))
        if wanted[0]:
            of_hidden.append(logits @ weight)
        if wanted[1] and of_weight is None:
            of_weight = logits.T @ hidden[rows]
            of_weight = of_weight if len(chunks) <= _FEW_CHUNKS else of_weight.to(wide)
        elif of_weight is not None and of_weight.dtype == logits.dtype:
            of_weight.addmm_(logits.T, hidden[rows])
        elif of_weight is not None:
            of_weight += logits.T @ hidden[rows]
        if wanted[2]:
            own = logits.sum(0, dtype=wide)
            of_bias = own if of_bias is None else of_bias + own
        del logits  # before the next are made
    return torch.cat(losses), [torch.cat(of_hidden) if wanted[0] else None, of_weight, of_bias]


def _share_of_each_row(options: _Options, target: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What a row's loss counts for in the result."""
    if options.reduction != "mean":
        return target.new_ones((), dtype=dtype)
    return (target.long() != options.ignore_index).sum().to(dtype).reciprocal()


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, options: _Options, is_recorded: bool, *inputs: Any) -> torch.Tensor:
        hidden, _, _, target = inputs
        share = _share_of_each_row(
            options, target, torch.promote_types(hidden.dtype, torch.float32)
        )
        # One number scales all of a total's gradients, so they can be formed while the logits are
        # at hand. But in float16 they would underflow without the loss scale that it brings.
        context.is_early = options.reduction != "none" and hidden.dtype != torch.float16
        wanted = [is_recorded and context.is_early and x for x in context.needs_input_grad[2:5]]
        losses, gradients = _by_chunks(options, inputs, share.expand(target.shape), wanted)
        context.options = options
        context.save_for_backward(share, *inputs, *gradients)
        return losses if options.reduction == "none" else losses.sum() * share

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[Any, ...]:
        share, *saved = context.saved_tensors
        inputs, gradients, wanted = saved[:4], saved[4:], context.needs_input_grad[2:5]
        if context.is_early and not torch.is_grad_enabled():
            gradients = [
                None if g is None else _scaled(g, by=incoming, out=torch.empty_like(x))
                for x, g in zip(inputs, gradients, strict=False)
            ]
            return None, None, *gradients, None
        # The logits must come out as they did, under whatever autocast the backward pass runs.
        with torch.autocast(incoming.device.type, enabled=False):
            if torch.is_grad_enabled():
                gradients = _differentiable(context.options, inputs, incoming * share, wanted)
            else:
                of_rows = (incoming * share).expand(inputs[3].shape)
                gradients = _by_chunks(context.options, inputs, of_rows, wanted)[1]
        return None, None, *gradients, None


def _differentiable(
    options: _Options, inputs: Sequence[Any], incoming: torch.Tensor, wanted: Sequence[bool]
) -> list[Any]:
    """For create_graph=True. That graph has to hold all the logits."""
    # Views, so that each has a gradient of its own even if one was made from another.
    views: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
    hidden, weight, bias, target = views
    losses = options.losses(F.linear(hidden, weight, bias), target, None)
    sources = [x for x, is_wanted in zip((hidden, weight, bias), wanted, strict=True) if is_wanted]
    found = iter(
        torch.autograd.grad(losses, sources, incoming.expand_as(losses), create_graph=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _check(options: _Options, **tensors: Any) -> None:
    """What the loss's own kernels cannot see."""
    name = "linear_cross_entropy"
    for label, x in tensors.items():
        if x is None and label == "bias":
            continue
        if not isinstance(x, torch.Tensor) or _interop.is_sharded(x):
            raise TypeError(f"{name}: {label} is a {type(x).__name__}, but must be a plain tensor")
        if x.layout is not torch.strided:
            raise TypeError(f"{name}: {label} has layout {x.layout}, but must be dense")
        if x.device != tensors["hidden"].device:
            raise ValueError(
                f"{name}: {label} is on {x.device}, but hidden is on {tensors['hidden'].device}"
            )
    hidden, weight = tensors["hidden"], tensors["weight"]
    if hidden.ndim == 0 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{name}: weight has shape {tuple(weight.shape)}, but hidden has shape "
            f"{tuple(hidden.shape)}; it needs a row of that width for each class"
        )
    for label, shape in (("target", hidden.shape[:-1]), ("bias", weight.shape[:1])):
        if tensors[label] is not None and tensors[label].shape != shape:
            raise ValueError(
                f"{name}: {label} has shape {tuple(tensors[label].shape)}, but needs {tuple(shape)}"
            )
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(
            f"{name}: reduction is {options.reduction!r}, but must be 'mean' or 'sum' or 'none'"
        )
    if options.ignore_index is None:
        raise TypeError(f"{name}: ignore_index is None, but must be an integer")
    if weight.shape[0] == 0:
        raise ValueError(f"{name}: weight has shape {tuple(weight.shape)}, and so no classes")
    for label in "label_smoothing", "softcap":
        if getattr(getattr(options, label), "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError(
                f"{name}: {label} requires grad, but gets none here; detach it, or use "
                "lanewise.cross_entropy"
            )
    if options.chunk is not None and (not isinstance(options.chunk, int) or options.chunk < 1):
        raise ValueError(f"{name}: chunk is {options.chunk!r}, but must be a positive integer")


def _as_products_take(**tensors: Any) -> list[Any]:
    """The operands in the dtype of their product, which autocast may narrow."""
    device = tensors["hidden"].device.type
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        for label, x in tensors.items():
            if x is not None and x.is_floating_point() and x.dtype != torch.float64:
                tensors[label] = x.to(narrow)
    dtype = tensors["hidden"].dtype
    for label, x in tensors.items():
        if x is not None and (x.dtype != dtype or not x.is_floating_point() or dtype.itemsize < 2):
            raise TypeError(
                f"linear_cross_entropy: {label} has dtype {x.dtype}, but hidden, weight and bias "
                "must have one float dtype, of 16 bits or more"
            )
    return list(tensors.values())


def _linear_cross_entropy(hidden: Any, weight: Any, bias: Any, target: Any, *given: Any) -> Any:
    options = _Options(*given)
    _check(options, hidden=hidden, weight=weight, bias=bias, target=target)
    hidden, weight, bias = _as_products_take(hidden=hidden, weight=weight, bias=bias)
    rows = hidden.reshape(target.numel(), hidden.shape[-1])
    loss = _LinearCrossEntropy.apply(  # type: ignore[no-untyped-call]
        options, torch.is_grad_enabled(), rows, weight, bias, target.flatten()
    )
    return loss.view(target.shape) if options.reduction == "none" else loss


_KEY = _operation.register(_linear_cross_entropy)


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    chunk: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
    softcap: float | None = None,
) -> Any:
    """lanewise.cross_entropy of `hidden @ weight.T + bias`, with the logits of only `chunk` tokens
    in memory at a time."""
    given = hidden, weight, bias, target, chunk, ignore_index, reduction, label_smoothing, softcap
    if not _interop.is_compiling():
        return _linear_cross_entropy(*given)
    from lanewise._autograd.compiled import call_by_key

    return call_by_key(_KEY, given, {})
