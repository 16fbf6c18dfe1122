"""The kernels that are derived from a kernel's graph.

One launch gives every gradient. It computes the forward values again from the inputs. Only where a
gradient needs the value of a reduction does an earlier launch make that, and another count the
ties of a maximum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import lanewise as lw
from lanewise import _core
from lanewise._autograd.launch import empty_for
from lanewise._autograd.outline import AnyKernel, Derived, Outline, row_of


class Term(NamedTuple):
    """A part of a parameter's gradient, and one result of the backward kernel."""

    slot: int
    #: "elements", "total" or "per_tensor".
    kind: str


class Parts(NamedTuple):
    """A derived kernel's arguments. `layout` is only there to set the order of the elements."""

    layout: Any
    arguments: list[Any]
    seeds: list[Any]
    totals: list[Any]
    ties: list[Any]


class Backward:
    def __init__(self, outline: Outline, wanted: tuple[int, ...]) -> None:
        self.outline, self.wanted = outline, wanted
        self._reductions = outline.recordings[0].reductions
        self._uses_position = any(recording.uses_position for recording in outline.recordings)
        self._place_parameters()
        self.terms = [term for slot in wanted for term in self._terms_of(slot)]

        # A trial shows what is read, and which terms are one, as for x and bias in f(x + bias).
        trial = Outline(self._derive(self._gradients, self.terms), self._join(self._kinds()))
        nodes = list(
            zip(*([node for *_, node in r.results] for r in trial.recordings), strict=True)
        )
        distinct = dict(zip(nodes, self.terms, strict=True))
        self._result_of = [list(distinct).index(node) for node in nodes]
        self._kernel = self._derive(self._gradients, list(distinct.values()))
        read = self._split([any(r.reads(s) for r in trial.recordings) for s in self._order])
        self._needs_ties = any(read.ties)
        self._needs_totals = self._needs_ties or any(read.totals)
        #: Whether each parameter's values must be kept.
        self.saves = [x or self._needs_totals or self._uses_position for x in read.arguments]

    def _place_parameters(self) -> None:
        """A kernel takes its tensors first. Its name keeps each order's parameters apart."""
        outline, reductions = self.outline, range(len(self._reductions))
        tensors, own = len(outline.kernel._tensors), f"{outline.kernel.__name__}'s"
        parameters = [
            (f"{own} layout", True),
            *((name, slot < tensors) for slot, name in enumerate(outline.names)),
            *((f"{own} gradient {k}", x == "elements") for k, x in enumerate(outline.results)),
            *((f"{own} {what} {k}", False) for what in ("total", "ties") for k in reductions),
        ]
        self._tensors = [name for name, is_tensor in parameters if is_tensor]
        self._scalars = [name for name, is_tensor in parameters if not is_tensor]
        names = self._tensors + self._scalars
        self._order = [names.index(name) for name, _ in parameters]
        self._reverse = sorted(range(len(names)), key=self._order.__getitem__)

    def _split(self, flat: list[Any]) -> Parts:
        seeds = 1 + len(self.outline.names)
        totals = seeds + len(self.outline.results)
        ties = totals + len(self._reductions)
        return Parts(flat[0], flat[1:seeds], flat[seeds:totals], flat[totals:ties], flat[ties:])

    def _join(self, parts: Parts) -> list[Any]:
        flat = [parts.layout, *parts.arguments, *parts.seeds, *parts.totals, *parts.ties]
        return [flat[place] for place in self._reverse]

    def _kinds(self) -> Parts:
        outline = self.outline
        rows = [(outline.dtypes(row), outline.has_dimensions(row)) for row in range(outline.rows)]
        seeds: list[Any] = []
        for k in range(len(outline.results)):
            kinds = [(d[k], sized) if d[k].is_floating_point else None for d, sized in rows]
            seeds.append(kinds if outline.is_list else kinds[0])
        numbers = ["float64"] * len(self._reductions)
        return Parts(None, outline.kinds, seeds, numbers, numbers)

    def _terms_of(self, slot: int) -> list[Term]:
        outline = self.outline
        is_list = outline.lengths[slot] is not None
        if slot < len(outline.kernel._tensors):
            kinds = outline.kinds[slot] if is_list else [outline.kinds[slot]]
            if any(isinstance(k, tuple) and k[1] for k in kinds) or not outline.has_dimensions(0):
                return [Term(slot, "elements")]
        if is_list:
            return [Term(slot, "per_tensor")]
        also = ["per_tensor"] if "per_tensor" in outline.results else []
        return [Term(slot, kind) for kind in ("total", *also)]

    def _derive(self, body: Callable[..., list[Any]], *rest: Any) -> Derived:
        def run_body(values: list[Any]) -> tuple[Any, ...]:
            parts = self._split([values[place] for place in self._order])
            recording = next(r for r in self.outline.recordings if r.fits(parts.arguments))
            return tuple(body(parts, *recording.replay(parts.arguments, parts.totals), *rest))

        name = f"{self.outline.kernel.__name__}_backward"
        return Derived(name, self._tensors, self._scalars, run_body)

    def _gradients(
        self, parts: Parts, results: list[Any], reduced: list[Any], totals: list[Any], terms: Any
    ) -> list[Any]:
        def seeds(kind: str) -> list[Any]:
            pairs = zip(parts.seeds, self.outline.results, strict=True)
            return [seed if own == kind else None for seed, own in pairs]

        # First through the scalar arithmetic after the reductions, and then through the elements.
        inputs = [x if isinstance(x, _core.Value) else 0 for x in parts.arguments]
        after = {
            kind: _core.gradients(results, seeds(kind), inputs + totals)
            for kind in ("total", "per_tensor")
        }
        spread = []
        for k, (is_maximum, per_tensor) in enumerate(self._reductions):
            share = after["per_tensor" if per_tensor else "total"][len(inputs) + k]
            if share is not None and is_maximum:
                share = lw.where(reduced[k] == totals[k], share / parts.ties[k], 0)
            spread.append(share)
        by_element = _core.gradients(results + reduced, seeds("elements") + spread, inputs)

        def cast(gradient: Any, dtype: str) -> Any:
            return lw.cast(0.0 if gradient is None else gradient, dtype)

        found = []
        for slot, kind in terms:
            if kind == "elements":
                # PyTorch sums over what was broadcast, and cannot add 8-bit floats.
                dtype = getattr(inputs[slot], "dtype", None)
                is_summable = dtype in ("float16", "bfloat16", "float64")
                found.append(cast(by_element[slot], str(dtype) if is_summable else "float32"))
                continue
            has_elements = (kind == "total") == (self.outline.lengths[slot] is None)
            elements = cast(by_element[slot] if has_elements else None, self.outline.accumulator)
            total = _core.sum(elements, kind == "per_tensor")
            found.append(total + cast(after[kind][slot], total.dtype))
        return found

    @functools.cached_property
    def _totals_kernel(self) -> Derived:
        def body(_parts: Parts, _results: Any, reduced: list[Any], _totals: Any) -> list[Any]:
            pairs = zip(reduced, self._reductions, strict=True)
            return [(_core.amax if most else _core.sum)(x, each) for x, (most, each) in pairs]

        return self._derive(body)

    @functools.cached_property
    def _ties_kernel(self) -> Derived:
        def body(_parts: Parts, _results: Any, reduced: list[Any], totals: list[Any]) -> list[Any]:
            triples = zip(reduced, totals, self._reductions, strict=True)
            return [_core.sum(x == total, each) for x, total, (_, each) in triples]

        return self._derive(body)

    def _layout(self, arguments: list[Any]) -> Any:
        """Noise follows the memory order of what the forward pass wrote, or else read, first."""
        outline = self.outline
        inputs = arguments[: len(outline.kernel._tensors)]
        models = [x for slot, x in enumerate(inputs) if slot in outline.written][:1]
        present = [x for x in inputs if isinstance(x, (list, torch.Tensor))]
        models = models or (present if "elements" in outline.results else present[:1])
        rows = range(outline.rows)
        made = [empty_for(row_of(inputs, i), row_of(models, i), torch.uint8) for i in rows]
        return made if outline.is_list else made[0]

    def _as_scalar(self, reduced: torch.Tensor | None) -> Any:
        is_split = reduced is not None and reduced.ndim > 0 and self.outline.is_list
        return list(reduced.unbind()) if reduced is not None and is_split else reduced

    def run(
        self,
        apply: Callable[[AnyKernel, list[Any]], list[Any]],
        arguments: list[Any],
        seeds: list[Any],
    ) -> list[Any]:
        """The value of each term. `apply` runs a kernel, under autograd if that is on."""
        count = len(self._reductions)
        layout = self._layout(arguments) if self._uses_position else None
        parts = Parts(layout, arguments, [None] * len(seeds), [0.0] * count, [1] * count)
        reduced = [k for k, kind in enumerate(self.outline.results) if kind != "elements"]
        if self._needs_totals and any(seeds[k] is not None for k in reduced):
            totals = apply(self._totals_kernel, self._join(parts))
            parts = parts._replace(totals=list(map(self._as_scalar, totals)))
            if self._needs_ties:
                ties = apply(self._ties_kernel, self._join(parts))
                parts = parts._replace(ties=list(map(self._as_scalar, ties)))
        parts.seeds[:] = (self._as_scalar(x) if k in reduced else x for k, x in enumerate(seeds))
        results = apply(self._kernel, self._join(parts))
        return [results[k] for k in self._result_of]
