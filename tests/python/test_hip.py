"""AMD's runtime and compiler, as far as they go without a GPU, from LANEWISE_TEST_ROCM's folder."""

import importlib.util
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lanewise as lw
from test_emit import empty, every_source, one_unit

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("LANEWISE_BUILD", ROOT / "build"))
WAVEFRONTS = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}


@pytest.fixture
def rocm(monkeypatch):
    folder = os.environ.get("LANEWISE_TEST_ROCM") or pytest.skip("needs LANEWISE_TEST_ROCM")
    monkeypatch.setenv("ROCM_PATH", folder)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}/lib")  # conda-forge's needs its own libstdc++


def hiprtc(sources, target):
    """One code object for all the kernels."""
    command = [BUILD / "tests/hip/hip_compile", target]
    done = subprocess.run(command, input=one_unit(sources).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def section(elf, name):
    [table], (count, names) = struct.unpack_from("Q", elf, 40), struct.unpack_from("HH", elf, 60)
    headers = [struct.unpack_from("I20xQQ", elf, table + 64 * k) for k in range(count)]
    for label, start, size in headers:
        if elf.startswith(name + b"\0", headers[names][1] + label):
            return elf[start : start + size]
    raise KeyError(name)


@pytest.mark.parametrize("target", WAVEFRONTS)
def test_every_operation_compiles(rocm, target):
    sources = every_source("hip", target)
    # The kernel descriptors of LLVM's "User Guide for AMDGPU Backend".
    descriptors = list(
        struct.iter_unpack("4xI40xI4xH6x", section(hiprtc(sources, target), b".rodata"))
    )
    assert len(descriptors) == len(sources)
    for spilled_bytes, resources, properties in descriptors:
        assert spilled_bytes == 0
        assert resources >> 12 & 0xFF == 0xF0, "rounds to nearest, and keeps subnormals"
        assert (32 if properties >> 10 & 1 else 64) == WAVEFRONTS[target]


def test_nothing_is_contracted(rocm):
    source = lw.kernel(lambda a, b: a * b + a).emit(empty(9), empty(9), backend="hip")
    ours, apart, fused = (
        section(hiprtc([f"{pragma}\n{source}"], "gfx942"), b".text")
        for pragma in ("", "#pragma clang fp contract(off)", "#pragma clang fp contract(fast)")
    )
    assert ours == apart != fused


def test_a_refused_kernel_comes_with_the_compilers_words(rocm):
    with pytest.raises(AssertionError, match=r"(?s)hip: hipRTC refused a kernel: .*no_such_type"):
        hiprtc(["no_such_type x;"], "gfx942")


def test_our_declarations_match_amds_header(rocm):
    [triton] = importlib.util.find_spec("triton").submodule_search_locations  # comes with PyTorch
    folders = [f"-I{ROOT}/src", f"-I{triton}/backends/amd/include"]
    source = ROOT / "tests/hip/declarations.cpp"
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", *folders, source], check=True)


def hip_line():
    """What `lanewise devices` says of HIP in a new process."""
    lines = subprocess.check_output(
        [sys.executable, "-m", "lanewise", "devices"], cwd=Path(lw.__file__).parents[1], text=True
    ).splitlines()
    assert lines[0].startswith("cpu")
    return next(line for line in lines if line.startswith("hip"))


def test_amds_runtime_has_every_function(rocm):
    line = hip_line()
    assert "wavefronts of" in line or "found no GPU; it needs the amdgpu driver" in line


def test_a_broken_runtime_takes_only_its_own_devices(tmp_path, monkeypatch):
    if torch.version.hip or Path("/opt/rocm").exists():
        pytest.skip("another runtime would be found")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so.6").write_text("no library")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert "install ROCm 6 or later" in hip_line()
