"""A missing or broken runtime removes only its own devices, and says what to install."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import lanewise as lw
from support import loaded, python

# The files that each back end looks for first.
RUNTIMES = {
    "cuda": ["libcuda.so.1"],
    "hip": ["libamdhip64.so.6", "libamdhip64.so.7"],
    "sycl": ["libsycl.so.8", "libsycl.so.9"],
    "vulkan": ["libvulkan.so.1", "libvulkan.so"],
}

EVERY_DEVICE_WORKS = """
import lanewise as lw

print(lw._core.describe_devices())
for device in lw.devices():
    print("ran on", device, lw.abs(lw.asarray([-3], device=device)).numpy())
"""


def assert_only_lost(backend):
    output = python("-c", EVERY_DEVICE_WORKS)
    assert re.search(f"^{backend} +no device: .*; install ", output, re.MULTILINE), output
    others = [str(device) for device in lw.devices() if not str(device).startswith(backend)]
    assert re.findall(r"ran on (\S+) \[3\]", output) == others
    return output


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize("fault", ["no library", "another library"])
def test_the_other_devices_remain(backend, fault, tmp_path, monkeypatch):
    if backend == "hip" and (torch.version.hip or Path("/opt/rocm").exists()):
        pytest.skip("another runtime would be found")
    monkeypatch.delenv("ROCM_PATH", raising=False)
    for name in RUNTIMES[backend]:
        if fault == "no library":
            Path(tmp_path, name).write_text(fault)
        else:
            shutil.copy(loaded("libm.so.6"), tmp_path / name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert_only_lost(backend)


def test_a_cuda_driver_that_does_not_start(tmp_path, monkeypatch):
    names = set(
        re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", Path(loaded("liblanewise_internal.so")).read_bytes())
    )
    source = b"".join(b"int %b(void) { return 999; }\n" % name for name in names)
    command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert "(error 999)" in assert_only_lost("cuda")


def test_a_vulkan_loader_without_a_driver(tmp_path, monkeypatch):
    for variable in "VK_DRIVER_FILES", "VK_ICD_FILENAMES":
        monkeypatch.setenv(variable, str(tmp_path / "missing.json"))
    assert_only_lost("vulkan")
