"""A call on DTensors, as a call on their local shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from lanewise import _core, _interop
from lanewise._autograd import calls
from lanewise._autograd.arguments import flatten
from lanewise._autograd.outline import result_shape
from lanewise._autograd.placements import ShardedCall, local_shape


class _Layout(NamedTuple):
    """Of a DTensor, and of its gradient."""

    mesh: Any
    shape: torch.Size
    strides: tuple[int, ...]
    placements: tuple[Any, ...]
    gradient_placements: tuple[Any, ...]

    def of_gradient(self) -> _Layout:
        return self._replace(
            placements=self.gradient_placements, gradient_placements=self.placements
        )


# PyTorch's to_local and from_local differ by version in what they make of partial sums and of
# second derivatives, and do not notice an input that changes before the backward pass.


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, layout: _Layout) -> Any:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        return _shard_of(x).detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if incoming[0] is None:
            return None, None
        return _FromLocal.apply(incoming[0], ctx.layout.of_gradient(), []), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Any, layout: _Layout, inputs: list[Any]) -> Any:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        mesh, shape, strides, placements, _ = layout
        return DTensor.from_local(shard.detach(), mesh, placements, shape=shape, stride=strides)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if incoming[0] is None:
            return None, None, None
        # A write to a DTensor does not raise its shard's version, so the kernel's node misses it.
        ctx.saved_tensors  # noqa: B018
        gradient, layout = incoming[0], ctx.layout.of_gradient()
        if gradient.placements != layout.placements:
            gradient = gradient.redistribute(placements=layout.placements)
        return _ToLocal.apply(gradient, layout), None, None


def _shard_of(x: Any) -> Any:
    with torch.no_grad():
        shard = x.to_local()
    if hasattr(shard, "wait"):  # a collective's result
        shard = shard.wait()
    # PyTorch gives empty shards several shapes.
    return shard.reshape(local_shape(x)) if shard.numel() == 0 else shard


def _refuse_float4(name: str, outline: _core.Outline, leaves: list[Any]) -> None:
    """Its elements are pairs, and a shard might end inside one."""
    dtypes = [_interop.dtype_name(x.dtype) for x in leaves if isinstance(x, torch.Tensor)]
    dtypes += [
        outline.recipe(result, item).get("dtype", "")
        for result in range(outline.results)
        for item in range(outline.items if outline.is_list(result) else 1)
    ]
    if _interop.FLOAT4 in dtypes:
        raise TypeError(f"{name}: takes no {_interop.FLOAT4} with DTensors; call it on to_local()")


def apply(
    formula: _core.Formula, arguments: list[Any], out: Sequence[Any], skip_if: Any
) -> list[Any]:
    """As `calls.apply`."""
    call = ShardedCall(formula, arguments, out, skip_if)
    _refuse_float4(formula.name, call.outline, flatten([*arguments, *out])[0])

    def local(x: Any, slot: int, item: int | None) -> Any:
        if isinstance(x, (list, tuple)):
            return [local(each, slot, place) for place, each in enumerate(x)]
        if not _interop.is_sharded(x):
            return x
        if not calls.requires_grad(x):
            return _shard_of(x)
        placements = x.placements, call.gradient_placements(slot, item)
        return _ToLocal.apply(x, _Layout(call.mesh, x.shape, x.stride(), *placements))

    slots, count = [*arguments, skip_if, *out], len(arguments)
    shards = [local(x, slot, None) for slot, x in enumerate(slots)]
    results = calls.apply(formula, shards[:count], shards[count + 1 :], shards[count])

    written = flatten(x for slot, x in enumerate(slots) if call.is_written(slot))[0]
    _interop.mark_written(written)
    read = flatten(x for slot, x in enumerate(arguments) if not call.is_written(slot))[0]
    inputs = [x for x in read if _interop.is_sharded(x) and not x.is_inference()]

    def whole(shard: Any, result: int, item: int = 0) -> Any:
        if isinstance(shard, list):
            return [whole(each, result, place) for place, each in enumerate(shard)]
        recipe = call.outline.recipe(result, item)
        shape = result_shape(call.outline, arguments, item, recipe)
        model = torch.empty_permuted(shape, tuple(recipe["order"]), device="meta")
        placements = call.result_placements(item, recipe)
        layout = _Layout(call.mesh, model.shape, model.stride(), placements, placements)
        return _FromLocal.apply(shard, layout, inputs)

    return [
        out[k] if out and out[k] is not None else whole(shard, k) for k, shard in enumerate(results)
    ]
