"""Packages that are too old are refused by name. tests/install/oldest.sh has the real ones."""

import re
import sys
from pathlib import Path

import accelerate
import pytest
import transformers

import lanewise.torch as lt
from lanewise import _versions
from support import python
from test_trainers import fresh_accelerate  # noqa: F401

ROOT = Path(__file__).parents[2]

# What lanewise can see of such a PyTorch: tensors with `__dlpack__`, but no C interface.
OLD_TORCH = """
import sys, types
import numpy as np

class Tensor:
    array = np.float32([-1])
    def detach(self): return self
    def __dlpack__(self, **options): return self.array.__dlpack__(**options)

torch = sys.modules["torch"] = types.ModuleType("torch")
torch.__version__, torch.Tensor = sys.argv[1], Tensor
x = Tensor()
"""


@pytest.mark.parametrize("version", ["1.13.1", "2.9.1+cu128", "2.10.0a0+b558c98"])
def test_an_old_pytorch_is_refused_but_numpy_is_not(version):
    script = (ROOT / "tests/install/too_old.py").read_text().replace("torch.ones(1)", "x")
    assert python("-c", OLD_TORCH + script, version) == f"PyTorch {version} is refused\n"


def test_an_old_accelerate_is_refused(monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate, "__version__", "0.25.0")
    with pytest.raises(ImportError, match=r"fuse_step: needs Accelerate 0\.26 .* found 0\.25"):
        lt.fuse_step(accelerator)


def test_fsdp_needs_a_newer_accelerate(monkeypatch):
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate, "__version__", "1.5.2")
    assert lt.fuse_step(accelerator) is accelerator
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", accelerate.DistributedType.FSDP)
    with pytest.raises(ImportError, match=r"fuse_step under FSDP: needs Accelerate 1\.6"):
        lt.fuse_step(accelerator)


def test_an_old_transformers_is_refused_only_for_a_trainer(monkeypatch):
    trainer = object.__new__(transformers.Trainer)
    trainer.accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.46.3")
    with pytest.raises(ImportError, match=r"fuse_step: needs Transformers 4\.47 .* found 4\.46\.3"):
        lt.fuse_step(trainer)
    assert lt.fuse_step(trainer.accelerator) is trainer.accelerator


def test_the_manual_and_the_package_state_the_same_versions():
    rows = dict(re.findall(r"^\| (\w+) \| ([\d.]+)", (ROOT / "docs/python.md").read_text(), re.M))
    stated = [rows[name] for name in ("PyTorch", "Transformers", "Accelerate")]
    assert stated == list(_versions.OLDEST.values())
    assert f'"torch>={stated[0]}"' in (ROOT / "pyproject.toml").read_text()
