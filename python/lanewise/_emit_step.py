"""The optimizers for `lanewise emit`: one step of each, on sample tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lanewise import _core
from lanewise._state_layout import StateLayout


def _step(
    rule: _core.Rule,
    hyperparameters: Sequence[str],
    switches: Sequence[str],
    params: _core.Tensor,
    rounding: str,
    master_weights: bool,
    state_bits: int | None,
    **options: Any,
) -> None:
    """With a scaler and clipping, so that every phase shows."""
    if unknown := options.keys() - {*hyperparameters, *switches}:
        raise TypeError(f"emit: the optimizer has no option {min(unknown)!r}")
    layout = StateLayout(rule, (None, rounding, 0, bool(master_weights), state_bits))
    layout.check_state_bits([options])
    row: list[_core.Tensor | None] = [params, _core.empty(params.shape, params.dtype)]
    for each, key in zip(layout.lists, layout.keys(options), strict=True):
        dtype = key and each.dtype_for(params.dtype, layout.precision)
        suits = each.suits_rank(len(params.shape), layout.precision)
        row.append(_core.empty(each.shape_for(params.shape), dtype) if dtype and suits else None)
    _core.Stepper(rule).run(
        _core.Lists([[tensor] for tensor in row], [1]),
        [(options[name],) for name in hyperparameters],
        layout.precision,
        max_grad_norm=1.0,
        scale=_core.empty(()),
        grad_norm=_core.empty(()),
        skipped=_core.empty(()),
        skipped_steps=_core.empty((), "int32"),
    )


def steps() -> Iterator[tuple[str, Callable[..., None], dict[str, Any]]]:
    """Each optimizer's name, its step, and the defaults of the step's arguments but `params`."""
    for name, (rule, defaults) in _core.built_in_rules().items():
        needs = (option for each in rule.state_lists() for option in each.needs)
        switches = {option: False for option in needs if option not in defaults}
        step = functools.partial(_step, rule, list(defaults), list(switches))
        precision = {"rounding": "nearest_even", "master_weights": False, "state_bits": None}
        yield name, step, precision | switches | defaults
