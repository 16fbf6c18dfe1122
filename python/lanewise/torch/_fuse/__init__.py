"""`fuse` and `unfuse`. docs/fuse.md says how a layer is recognized."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from torch import nn

from lanewise.torch._fuse import layer, patch, recompiled
from lanewise.torch._fuse.language_model import LanguageModel, is_language_model
from lanewise.torch._fuse.loss import Head
from lanewise.torch._fuse.recording import Unrecognized
from lanewise.torch._fuse.report import Report
from lanewise.torch._fuse.rope import Rope
from lanewise.torch._fuse.trial import is_opaque, widths

#: Classes that a reader expects to find in the report. No name decides what is fused.
_EXPECTED = re.compile(r"(Norm|NormGated|ELU|SiLU|GLU|Mish|Softplus|Activation|MLP|Experts)$")


def _require_module(operation: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model is a {type(model).__name__}, but must be an nn.Module")


class _Fusion:
    """One pass over a model."""

    def __init__(self, keep_logits: bool) -> None:
        self.report = Report()
        self._keep_logits = keep_logits
        self._ropes: dict[Any, Rope] = {}
        self._seen: set[nn.Module] = set()
        self._rms_norms: set[nn.Module] = set()

    def visit(self, name: str, module: nn.Module) -> None:
        if module in self._seen or type(module).__module__.startswith("lanewise."):
            return
        self._seen.add(module)
        reason = None
        try:
            self._fuse(name, module)
        except Unrecognized as error:
            reason = f"{type(module).__name__}: {error}"
        is_layer = isinstance(patch.patch_of(module), layer.Layer)
        for key, child in module.named_children():
            if not is_layer or is_opaque(child):
                self.visit(f"{name}.{key}" if name else key, child)
        if patch.patch_of(module) is None and not patch.has_foreign_forward(module):
            self._fuse_residual(name, module)
        if reason is not None and self._is_worth_telling(module):
            self.report.unfused[name] = reason

    @staticmethod
    def _is_worth_telling(module: nn.Module) -> bool:
        if is_language_model(module) or recompiled.rope_functions(module):
            return True
        # An MLP without a gate has only its activation to fuse, and that speaks for itself.
        linear = [shape for shape in map(widths, module.children()) if shape]
        has_no_gate = len(linear) == 2 and linear[0][1] == linear[1][0]
        return bool(_EXPECTED.search(type(module).__name__)) and not has_no_gate

    def _apply(self, kind: str, name: str, module: nn.Module, made: patch.Patch) -> None:
        patch.apply(module, made)
        self.report.fused.setdefault(kind, []).append(name)
        if kind == "rms_norm":
            self._rms_norms.add(module)

    def _fuse(self, name: str, module: nn.Module) -> None:
        if patch.has_foreign_forward(module):
            raise Unrecognized("something else has replaced its forward")
        if is_language_model(module):
            self._fuse_loss(name, module)
        elif functions := recompiled.rope_functions(module):
            self._apply("rope", name, module, recompiled.Recompiled(module, self._rope(functions)))
        elif (width := layer.width_to_try(module)) is not None:
            self._apply(layer.recognize(module, width), name, module, layer.Layer())
        else:
            raise Unrecognized("its arguments or its weights are those of no known layer")

    def _fuse_residual(self, name: str, module: nn.Module) -> None:
        norms = {key for key, child in module.named_children() if child in self._rms_norms}
        if norms and norms & recompiled.children_after_sums(module):
            with contextlib.suppress(Unrecognized):
                self._apply("residual", name, module, recompiled.Recompiled(module, {}))

    def _rope(self, functions: dict[str, Any]) -> dict[str, Rope]:
        ropes, reason = {}, ""
        for name, function in functions.items():
            try:
                if function not in self._ropes:
                    self._ropes[function] = Rope(function)
                ropes[name] = self._ropes[function]
            except Unrecognized as error:
                reason = f"of its {name}, {error}"
        if not ropes:
            raise Unrecognized(reason)
        return ropes

    def _fuse_loss(self, name: str, model: Any) -> None:
        made = LanguageModel(model, self._keep_logits)
        if made.head is None:
            self._apply("cross_entropy", name, model, made)
            self.report.notes.append(f"All the logits are computed, since {made.why_logits}.")
        else:
            self._apply("linear_cross_entropy", name, model, made)
            patch.apply(model._modules[made.head], Head())
            self.report.notes.append(
                "In training mode with labels, outputs.logits is None. keep_logits=True keeps them."
            )


def fuse(model: nn.Module, keep_logits: bool = False) -> Report:
    """Replaces this one model's norms, activations, RoPE and language-model loss with lanewise's.

    Parameters and checkpoints stay as they are, and so does any layer that is not recognized. In
    training mode with labels, `outputs.logits` is None unless `keep_logits`. Print the result to
    see what was fused, what was not, and why.
    """
    _require_module("fuse", model)
    if not isinstance(keep_logits, bool):
        raise TypeError(f"fuse: keep_logits is a {type(keep_logits).__name__}, but must be a bool")
    unfuse(model)
    fusion = _Fusion(keep_logits)
    fusion.visit("", model)
    return fusion.report


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`."""
    _require_module("unfuse", model)
    for module in model.modules():
        patch.remove(module)
