"""The lanewise command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from lanewise import __version__, _bench, _core, _emit, _verify


def _devices(_: argparse.Namespace) -> int:
    print(_core.describe_devices(), end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lanewise")
    parser.add_argument("--version", action="version", version=f"lanewise {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    devices = commands.add_parser("devices", help="list each device, and why a back end has none")
    devices.set_defaults(run=_devices)
    _bench.add_command(commands)
    _emit.add_command(commands)
    _verify.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        print(f"lanewise: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
