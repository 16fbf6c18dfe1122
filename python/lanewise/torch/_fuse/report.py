"""What `fuse` did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    #: For each kind of layer, the names of the modules in which it is fused.
    fused: dict[str, list[str]] = field(default_factory=dict)
    #: For the name of each module that keeps a layer unfused, its class and the reason.
    unfused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(names)} {kind}" for kind, names in self.fused.items())
        lines = [f"Fused: {counts or 'nothing'}"]
        lines += [f"Not fused: {n} {why}" for why, n in Counter(self.unfused.values()).items()]
        return "\n".join(lines + self.notes)
