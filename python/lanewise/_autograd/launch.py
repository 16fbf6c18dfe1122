"""Adds a launch to a compiler's trace: PyTorch's own functions make its results, and one operator
fills them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise import _core, _interop
from lanewise._autograd import operator
from lanewise._autograd.arguments import entry, flatten
from lanewise._autograd.outline import item_shape, outline_of, result_shape


class Trace:
    """A checked call. `out` is empty, or has a place or None for each result."""

    def __init__(
        self,
        formula: _core.Formula,
        arguments: list[Any],
        out: Sequence[Any] = (),
        skip_if: Any = None,
    ) -> None:
        self._formula, self._arguments, self._out, self._skip_if = formula, arguments, out, skip_if
        self._device = next(
            x.device for x in flatten([*arguments, *out])[0] if isinstance(x, torch.Tensor)
        )
        self.outline = outline_of(formula, arguments, out, skip_if)

    def without_values(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float4_e2m1fn_x2:  # whose rows cannot repeat a byte
            return x
        return x.new_empty_strided(x.shape, (0,) * x.ndim)

    def layout(self, item: int) -> torch.Tensor:
        """A tensor in the memory order that the launch follows."""
        shape = item_shape(self.outline, self._arguments, item)
        return self._empty(shape, self.outline.leader_order(item), "uint8")

    def launch(self) -> list[Any]:
        """Gives a tensor, or a list, for each result."""
        results = list(self._out or [None] * self.outline.results)
        places = list(results)
        for k, given in enumerate(results):
            if given is not None:
                continue
            is_list = self.outline.is_list(k)
            recipes = [
                self.outline.recipe(k, i) for i in range(self.outline.items if is_list else 1)
            ]
            made = [self._new(recipe, item) for item, recipe in enumerate(recipes)]
            # Two gradients may be one tensor, which only the first has a place for.
            every = [
                entry(results[recipe["same_as"]], item) if "same_as" in recipe else x
                for item, (recipe, x) in enumerate(zip(recipes, made, strict=True))
            ]
            places[k], results[k] = (made, every) if is_list else (made[0], every[0])
        operator.add_to_trace(self._formula, self.outline, self._arguments, places, self._skip_if)
        return results

    def _empty(self, shape: Sequence[Any], order: Sequence[int], dtype: str) -> torch.Tensor:
        if dtype == _interop.FLOAT4:
            *outer, width = shape or (1,)
            shape, order = (*outer, (width + 1) // 2), range(len(outer) + 1)
        return torch.empty_permuted(
            shape, tuple(order), dtype=_interop.torch_dtype(dtype), device=self._device
        )

    def _new(self, recipe: dict[str, Any], item: int) -> Any:
        if "dtype" not in recipe:
            return None
        shape = result_shape(self.outline, self._arguments, item, recipe)
        return self._empty(shape, recipe["order"], recipe["dtype"])
