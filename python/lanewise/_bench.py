"""lanewise bench: operations timed from C++, against a copy on the same device."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from fnmatch import fnmatchcase

from lanewise import _core

# Timings that lie within this factor of each other count as equal.
_NOISE = 1.25


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    device: str
    bytes: int
    ms: float
    gb_per_s: float
    percent_of_limit: float | None


def _copy_seconds(device: _core.Device, size: int) -> float:
    return _core.bench(device, ["copy"], size)[0][1]


def _fastest_device() -> _core.Device:
    """Of equals the first, so that a GPU is not taken through another back end on each run."""
    devices = _core.bench_devices()
    if len(devices) == 1:
        return devices[0]
    seconds = [_copy_seconds(device, 2**24) for device in devices]
    return next(d for d, own in zip(devices, seconds, strict=True) if own <= _NOISE * min(seconds))


def _doubt(before: float, after: float, empty: float) -> str | None:
    """Why two timings of the copy are no limit. `empty` is that of a copy of next to nothing."""
    if min(before, after) < 4 * empty:
        return "at this size a copy's time is mostly that of the call; raise --size"
    if max(before, after) > _NOISE * min(before, after):
        return f"the copy took {before * 1e3:.3g} ms before the cases, {after * 1e3:.3g} ms after"
    return None


def _measure(device: _core.Device, names: list[str], size: int) -> list[Result]:
    (copied, before), *timings, (_, after) = _core.bench(device, ["copy", *names, "copy"], size)
    best = min(before, after)
    doubt = _doubt(before, after, _copy_seconds(device, 2))
    if doubt:
        print(f"lanewise: no limit was measured on {device}: {doubt}", file=sys.stderr)
    results = []
    for name, (moved, seconds) in zip(["copy", *names], [(copied, best), *timings], strict=True):
        rate = moved / seconds
        share = rate / (copied / best)
        # The copy is not the limit of a case that outruns it.
        percent = None if doubt or share > _NOISE else 100 * share
        results.append(Result(name, str(device), moved, seconds * 1e3, rate / 1e9, percent))
    return results


def _share(result: Result) -> str:
    return "-" if result.percent_of_limit is None else f"{result.percent_of_limit:.0f}%"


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
            f"{result.ms:14.4f}{result.gb_per_s:8.1f}{_share(result):>7}"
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
    devices = [_core.Device(name) for name in arguments.device or []] or [_fastest_device()]
    size, full = arguments.size, _core.bench_full_size
    if size is None:
        size = min(_core.bench_size(device) for device in devices)
    elif size.bit_length() > 63:  # the core checks those that it can take
        raise ValueError(f"bench: size is {size}, but must be a power of two up to {full}")
    columns = [_measure(device, chosen, size) for device in devices]
    if arguments.json:
        results = [dataclasses.asdict(result) for column in columns for result in column]
        print(json.dumps({"size": size, "results": results}, indent=2))
    else:
        shrunk = "" if size == full else f", and gpt2's at 1/{full // size:,} of their size"
        print(f"Tensors of {size:,} elements{shrunk}. The limit is the copy's rate.")
        print(_table(columns))
    return 0


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("bench", help="time operations against a copy")
    parser.add_argument("pattern", nargs="?", default="", help="part of a name, such as 'cast'")
    parser.add_argument(
        "--device",
        action="append",
        help="repeat it to compare devices; by default the fastest that is not emulated",
    )
    parser.add_argument(
        "--size",
        type=int,
        help="elements in a tensor, a power of two; by default it suits the slowest device",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_run)
