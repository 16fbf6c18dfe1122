"""lanewise emit: the source that a back end would compile."""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import lanewise
from lanewise import _core
from lanewise._emit_step import steps
from lanewise._kernel import Kernel, join_sources
from lanewise._operation import FUNCTIONS


@dataclass(frozen=True)
class _Operand:
    """A sample tensor. Without a dtype it has the one that the user asks for."""

    dtype: str | None = None
    shape: tuple[int, ...] = (64, 1024)


@dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    #: A typical value, or an _Operand, for each parameter that needs one.
    arguments: Mapping[str, Any] = field(default_factory=lambda: {"x": _Operand()})


def _dequantize(codes: _core.Tensor, scale: float, zero_point: int) -> Any:
    return lanewise.dequantize(lanewise.Quantized(codes, scale, zero_point))


def _samples_of(function: _core.Function) -> Iterator[tuple[str, Any]]:
    for parameter in function._parameters:
        sample = parameter.get("sample")
        if sample is None and "default" in parameter:
            continue
        if parameter["kind"] == "tensor" and isinstance(sample, str | None):
            yield parameter["name"], _Operand(sample)
        elif sample is not None:
            yield parameter["name"], sample


def builtins() -> dict[str, _Operation]:
    x, one = _Operand(), _Operand("float32", ())
    samples: dict[str, dict[str, Any]] = {
        "clip_grad_norm_": {"grads": x, "max_norm": 1.0},
        "clip_grad_value_": {"grads": x, "clip_value": 1.0},
        "clip_grads_with_norm_": {"grads": x, "max_norm": 1.0, "total_norm": one},
        "cross_entropy": {"logits": x, "target": _Operand("int64", x.shape[:-1])},
        "norm": {"tensors": x},
        "quantize": {"x": x, "scale": 0.1, "zero_point": 0, "dtype": "int8"},
        "quantize_blocks": {"x": x, "format": "mxfp8"},
        "unscale_": {"grads": x, "found_inf": one, "inv_scale": one},
        "update_scale_": {
            "scale": _Operand(shape=()),
            "growth_tracker": _Operand("int32", ()),
            "found_inf": one,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": 2000,
        },
    }
    samples |= {name: {"x": x} for name in ("sum", "mean", "amax", "amin")}
    for name, function in FUNCTIONS.items():
        if not function._in_place:
            samples[name] = dict(_samples_of(function))
    table = {name: _Operation(getattr(lanewise, name), samples[name]) for name in samples}
    codes = {"codes": _Operand("int8"), "scale": 0.1, "zero_point": 0}
    table["dequantize"] = _Operation(_dequantize, codes)
    for name, step, defaults in steps():
        table[name] = _Operation(step, {"params": x, **defaults})
    return table


def _users_kernel(path: str, settings: Mapping[str, Any]) -> _Operation:
    module, _, name = path.partition(":")
    sys.path.insert(0, "")
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise ValueError(f"emit: cannot import {module}: {error}") from error
    finally:
        sys.path.remove("")
    if not isinstance(found, Kernel):
        raise ValueError(f"emit: {module} has no @lanewise.kernel named {name!r}")

    samples: dict[str, Any] = {}
    for parameter in inspect.signature(found).parameters.values():
        is_scalar = parameter.kind == parameter.KEYWORD_ONLY
        if isinstance(settings.get(parameter.name), str):
            samples[parameter.name] = _Operand(shape=()) if is_scalar else _Operand()
        elif parameter.default is parameter.empty:
            samples[parameter.name] = 0.5 if is_scalar else _Operand()
    return _Operation(found, samples)


def _find(name: str, settings: Mapping[str, Any]) -> _Operation:
    if ":" in name:
        return _users_kernel(name, settings)
    table = builtins()
    if name not in table:
        choices = ", ".join(sorted(table))
        raise ValueError(f"emit: OP is {name!r}, but must be module:kernel or one of {choices}")
    return table[name]


def sources(
    name: str, backend: str, target: str = "", dtype: str = "float32", /, **settings: Any
) -> list[str]:
    """The source of each launch. A setting replaces a sample, or names a sample tensor's dtype."""
    operation = _find(name, settings)
    _core.checked_dtype(dtype, "emit: --")
    arguments = {**operation.arguments, **settings}
    for key, sample in operation.arguments.items():
        if isinstance(sample, _Operand) and isinstance(settings.get(key, ""), str):
            given = settings.get(key, sample.dtype or dtype)
            arguments[key] = _core.empty(
                sample.shape, _core.checked_dtype(given, f"emit: {key}'s ")
            )
    return _core.sources_of(lambda: operation.function(**arguments), backend, target)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _run(given: argparse.Namespace) -> int:
    launches = sources(given.op, given.backend, given.target, given.dtype, **dict(given.set))
    print(join_sources(launches), end="")
    return 0


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("emit", help="print the source generated for an operation")
    parser.add_argument("op", metavar="OP", help="a built-in, or your own as module:kernel")
    parser.add_argument("--backend", required=True, help="such as cpu or cuda; needs no device")
    parser.add_argument("--target", default="", help="a generation of devices, such as sm_75")
    parser.add_argument("--dtype", default="float32", help="of the tensors (default: float32)")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_setting,
        metavar="NAME=VALUE",
        help="an argument's value, or its dtype if it is a tensor",
    )
    parser.set_defaults(run=_run)
