"""lanewise bench: operations timed from C++, against a copy on the same device."""

from __future__ import annotations

import argparse
import dataclasses
import json
from fnmatch import fnmatchcase

from lanewise import _core


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    device: str
    bytes: int
    ms: float
    gb_per_s: float
    percent_of_limit: float


def _measure(device: _core.Device, names: list[str], size: int) -> list[Result]:
    timings = _core.bench(device, names, size)
    rates = [moved / seconds for moved, seconds in timings]
    return [
        Result(name, str(device), moved, seconds * 1e3, rate / 1e9, 100 * rate / rates[0])
        for name, (moved, seconds), rate in zip(names, timings, rates, strict=True)
    ]


def _table(columns: list[list[Result]]) -> str:
    first = columns[0][0].device
    width = max(len(result.name) for result in columns[0])
    heads = [
        f"{column[0].device + ' ms':>14}{'GB/s':>8}{'limit':>7}"
        + (f"{'of ' + first:>12}" if place else "")
        for place, column in enumerate(columns)
    ]
    lines = [" " * width + "".join(heads)]
    for row in zip(*columns, strict=True):
        cells = [
            f"{result.ms:14.3f}{result.gb_per_s:8.1f}{result.percent_of_limit:6.0f}%"
            + (f"{row[0].ms / result.ms:12.0%}" if place else "")
            for place, result in enumerate(row)
        ]
        lines.append(row[0].name.ljust(width) + "".join(cells))
    return "\n".join(lines)


def _run(arguments: argparse.Namespace) -> int:
    limit, *others = _core.bench_names()
    chosen = [name for name in others if fnmatchcase(name, f"*{arguments.pattern}*")]
    if not chosen and arguments.pattern != limit:
        raise ValueError(f"bench: '{arguments.pattern}' matches none of: {', '.join(others)}")
    devices = [_core.Device(name) for name in arguments.device or []]
    devices = devices or _core.devices()[1:2] or _core.devices()
    size = arguments.size
    if size is None:
        size = min(_core.bench_size(device) for device in devices)
    columns = [_measure(device, [limit, *chosen], size) for device in devices]
    if arguments.json:
        results = [dataclasses.asdict(result) for column in columns for result in column]
        print(json.dumps({"size": size, "results": results}, indent=2))
    else:
        shrunk = "" if size == 2**28 else f", and gpt2's at 1/{2**28 // size} of their size"
        print(f"Tensors of {size:,} elements{shrunk}. The limit is the copy's rate.")
        print(_table(columns))
    return 0


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("bench", help="time operations against a copy")
    parser.add_argument("pattern", nargs="?", default="", help="part of a name, such as 'cast'")
    parser.add_argument(
        "--device",
        action="append",
        help="repeat it to compare devices; by default the first after the CPU, if there is one",
    )
    parser.add_argument(
        "--size", type=int, help="elements in a tensor; by default it suits the slowest device"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_run)
