"""Runs a kernel as a node of autograd. Its backward is a kernel too, so any order works."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise import _core, _interop
from lanewise._autograd.backward import Backward
from lanewise._autograd.launch import launch, run
from lanewise._autograd.outline import (
    AnyKernel,
    Derived,
    Outline,
    flatten,
    nest,
    outline_of,
    row_of,
)

_copy = Derived("copy", ["x"], [], lambda values: values[0])


def snapshot(x: torch.Tensor) -> Any:
    """A copy of what is about to be overwritten. Inductor would drop a clone, and save x itself."""
    return apply(_copy, [x])[0] if _interop.is_fake(x) else x.clone()


def requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch.is_grad_enabled()


def refuse_other_modes(name: str, leaves: list[Any]) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"{name}: does not work under torch.func; use torch.autograd")
    if torch.autograd.forward_ad._current_level >= 0 and any(
        isinstance(leaf, torch.Tensor) and _interop.has_tangent(leaf) for leaf in leaves
    ):
        raise NotImplementedError(f"{name}: has no forward-mode derivative")


def apply(
    kernel: AnyKernel, arguments: list[Any], out: Sequence[Any] = (), skip_if: Any = None
) -> list[Any]:
    """Gives a tensor, or a list, for each result."""
    leaves, lengths = flatten(arguments)
    places = flatten(out)[0] if out else []
    refuse_other_modes(kernel.__name__, leaves + places)
    if 0 in lengths:
        return _apply_to_nothing(kernel, arguments, out)
    outline = outline_of(kernel, leaves, lengths)
    wanted = tuple(
        {s: None for s, x in zip(outline.slots, leaves, strict=True) if requires_grad(x)}
    )
    if any(x is not None and (wanted or requires_grad(x)) for x in places):
        culprit = outline.names[wanted[0]] if wanted else "out"
        raise ValueError(
            f"{kernel.__name__}: {culprit} requires grad, but out= is not differentiable; "
            "leave out= away, or use no_grad"
        )
    if wanted and wanted not in outline.backwards:
        outline.backwards[wanted] = _backward_for(outline, wanted)
    if not wanted:
        return launch(outline, arguments, out, skip_if)
    if outline.backwards[wanted] is None or skip_if is not None:
        with torch.no_grad():  # with skip_if and no out=, a kernel that has results is refused
            return launch(outline, arguments, out, skip_if)
    return nest(Kernel.apply(outline.backwards[wanted], *leaves), outline.result_lengths)


def _apply_to_nothing(kernel: AnyKernel, arguments: list[Any], out: Sequence[Any]) -> list[Any]:
    """Empty lists give empty lists. A total of them would hang on the scalars alone."""
    with torch.no_grad():
        results = run(kernel, arguments, out=tuple(out) or None)
    if not all(isinstance(result, list) for result in results):
        raise ValueError(f"{kernel.__name__}: a reduction of empty lists is not differentiable")
    return results


def _backward_for(outline: Outline, wanted: tuple[int, ...]) -> Backward | None:
    """None if no result is a float."""
    name, names = outline.kernel.__name__, outline.names
    for target in outline.written:
        if target in wanted:
            raise ValueError(
                f"{name}: {names[target]} requires grad, but is assigned to; return its new "
                "value instead, or use no_grad"
            )
        for slot in wanted:
            if any(recording.assigns_from(target, slot) for recording in outline.recordings):
                raise ValueError(
                    f"{name}: {names[slot]} requires grad, but its gradient would be lost in "
                    f"{names[target]}, which is assigned to; return that value, or pass it "
                    "through lanewise.detach"
                )
    for slot in wanted:
        if any(recording.uses_bits_of(slot) for recording in outline.recordings):
            raise ValueError(
                f"{name}: {names[slot]} requires grad, but its gradient would be lost in bitcast "
                "or split_words; pass their argument through lanewise.detach"
            )
    dtypes = (dtype for recording in outline.recordings for _, dtype, _ in recording.results)
    return Backward(outline, wanted) if any("float" in dtype for dtype in dtypes) else None


def _apply_derived(kernel: AnyKernel, arguments: list[Any]) -> list[Any]:
    needs_pytorch = any(map(_core.needs_pytorch, arguments))
    return apply(kernel, arguments) if needs_pytorch else run(kernel, arguments)


class Kernel(torch.autograd.Function):
    """Its name shows in a result's grad_fn."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, *leaves: Any) -> tuple[torch.Tensor, ...]:
        outline = backward.outline
        kept: list[torch.Tensor | None] = []
        for slot, x in zip(outline.slots, leaves, strict=True):
            if not isinstance(x, torch.Tensor):
                kept.append(None)
            elif not backward.saves[slot]:  # only its shape and dtype matter
                kept.append(x.new_empty_strided(x.shape, (0,) * x.ndim))
            else:
                kept.append(snapshot(x) if slot in outline.written else x)
        ctx.save_for_backward(*kept)
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        ctx.derived = backward
        ctx.set_materialize_grads(False)
        return tuple(flatten(launch(outline, nest(leaves, outline.lengths)))[0])

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward: Backward = ctx.derived
        outline = backward.outline
        leaves = [
            n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        arguments = nest(leaves, outline.lengths)
        seeds = nest(
            (x if x is None else x.resolve_neg() for x in incoming), outline.result_lengths
        )
        unused = _unused_rows(backward, arguments, seeds) if outline.is_list else set()

        gradients = nest([None] * len(leaves), outline.lengths)
        values = backward.run(_apply_derived, arguments, seeds)
        for (slot, kind), value in zip(backward.terms, values, strict=True):
            x = arguments[slot]
            if isinstance(x, list):
                gradients[slot] = _by_row(x, kind, value, unused)
                continue
            if kind != "elements":
                value = (value if kind == "total" else value.sum()).reshape(x.shape)
            elif outline.is_list:
                value = sum(part.sum_to_size(x.shape) for part in value)
            gradients[slot] = value if gradients[slot] is None else gradients[slot] + value
        # Autograd sums over what was broadcast, and casts to each input's dtype.
        pairs = zip(flatten(gradients)[0], ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient if is_needed else None for gradient, is_needed in pairs)


def _by_row(tensors: list[Any], kind: str, value: Any, unused: set[int]) -> list[Any]:
    parts = value if isinstance(value, list) else [value] if kind == "elements" else value.unbind()
    return [
        None
        if row in unused or not isinstance(x, torch.Tensor)
        else (part if kind == "elements" else part.reshape(x.shape))
        for row, (x, part) in enumerate(zip(tensors, parts, strict=True))
    ]


def _unused_rows(backward: Backward, arguments: list[Any], seeds: list[Any]) -> set[int]:
    """The places of the lists that no gradient has reached."""
    rows = range(backward.outline.rows)
    unused = {row for row in rows if all(seed is None for seed in row_of(seeds, row))}
    if any(kind != "elements" for _, kind in backward.terms):
        # Every row must take part in the same sums, so these get zeros.
        like = next(x for x in flatten(arguments)[0] if isinstance(x, torch.Tensor))
        for k, seed in enumerate(seeds):
            if isinstance(seed, list) and any(x is not None for x in seed):
                seeds[k] = [
                    like.new_zeros((), dtype=torch.float32) if x is None else x for x in seed
                ]
    return unused
