"""Intel's and Mesa's compilers build every kernel, without their GPUs: `make test-compilers`."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from test_emit import every_source


def ocloc(source, gpu, folder):
    folder.mkdir()
    (folder / "kernel.cl").write_text(source)
    options = "-w -cl-fp32-correctly-rounded-divide-sqrt"
    command = ["ocloc", "compile", "-file", "kernel.cl", "-device", gpu, "-options", options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}\n{source}"
    assert any(binary.stat().st_size for binary in folder.glob("*.bin"))


@pytest.mark.parametrize(("gpu", "has_float64"), [("tgllp", False), ("dg2", False), ("pvc", True)])
def test_ocloc_builds_every_kernel(gpu, has_float64, tmp_path):
    sources = every_source("sycl")
    if not has_float64:  # there the back end refuses these, or keeps a float64 as its bits
        sources = [source for source in sources if "f64" not in source.rpartition("#define")[2]]
    assert len(sources) > 0.9 * len(every_source("sycl"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda k: ocloc(sources[k], gpu, tmp_path / str(k)), range(len(sources))))


def test_ocloc_refuses_a_wrong_kernel(tmp_path):
    with pytest.raises(AssertionError, match="no_such_type"):
        ocloc("no_such_type x;", "pvc", tmp_path / "wrong")


@pytest.mark.parametrize("gpu", ["polaris10", "vega10", "navi21", "gfx1100"])
def test_radv_builds_every_kernel(gpu, monkeypatch):
    driver = min(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*.json"))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("RADV_FORCE_FAMILY", gpu)
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    sources = every_source("vulkan")
    program = Path(os.environ["LANEWISE_BUILD"], "tests/vulkan/vulkan_compile")
    done = subprocess.run(program, input="\0".join(sources), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert gpu in done.stdout.lower() and done.stdout.endswith(f": {len(sources)}\n")
