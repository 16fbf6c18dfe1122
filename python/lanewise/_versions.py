"""The oldest versions that work, of the packages that lanewise does not itself require."""

from __future__ import annotations

import re
import sys

# PyTorch 2.10 brought DLPack's C interface, by which we know its tensors and its stream.
# tests/install/oldest.sh runs the suite with these.
OLDEST = {"torch": "2.10", "transformers": "4.47", "accelerate": "0.26"}
_TITLES = {"torch": "PyTorch", "transformers": "Transformers", "accelerate": "Accelerate"}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def why_too_old(package: str, oldest: str | None = None) -> str | None:
    """What is wrong with an imported package's version, if anything is."""
    module, oldest = sys.modules[package], oldest or OLDEST[package]
    needs = f"needs {_TITLES[package]} {oldest} or later, but found {module.__version__}"
    if _numbers(module.__version__) < _numbers(oldest):
        return needs
    if package == "torch" and not hasattr(module.Tensor, "__dlpack_c_exchange_api__"):
        return f"{needs}, an early build without DLPack's C interface"
    return None


def require(user: str, package: str, oldest: str | None = None) -> None:
    """Raises an ImportError that opens with `user`, if the package is too old."""
    if (reason := why_too_old(package, oldest)) is not None:
        raise ImportError(f"{user}: {reason}", name=package)
