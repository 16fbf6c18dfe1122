"""Every kernel under each NVRTC, and which of them a machine gets. No GPU is needed.

LANEWISE_TEST_NVRTC names a folder with a `pip install --target` of each version.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lanewise import _emit
from support import loaded, python
from test_emit import every_source, one_unit

# From the T4 to Blackwell. sm_86 has the source of sm_80, and is what 12.0 compiles for sm_89.
ARCHITECTURES = {
    "12.0": [75, 80, 90],
    "12.6": [75, 80, 89, 90],
    "12.8": [75, 80, 89, 90, 100, 120],
    "newest": [75, 80, 89, 90, 103, 120],
}


def package(version):
    folder = os.environ.get("LANEWISE_TEST_NVRTC") or pytest.skip("needs LANEWISE_TEST_NVRTC")
    return Path(folder, version)


def nvrtc(packages, sources, architecture):
    """The finished process of the first NVRTC in these folders of packages."""
    found = [path for each in packages for path in Path(each).glob("nvidia/*/lib/libnvrtc.so.*")]
    assert found, f"there is no NVRTC in {packages}"
    script = Path(__file__).with_name("nvrtc_compile.py")
    command = [sys.executable, script, found[0].parent, f"sm_{architecture}"]
    return subprocess.run(command, input=one_unit(sources).encode(), capture_output=True)


def assert_every_kernel_compiles(packages, architecture):
    sources = every_source("cuda", f"sm_{architecture}")
    done = nvrtc(packages, sources, architecture)
    assert done.returncode == 0, done.stderr.decode()
    assert len(set(re.findall(rb"\.text\._ZN\d+kernel(\d+)3run", done.stdout))) == len(sources)


def test_pytorchs_nvrtc_compiles_every_kernel():
    assert_every_kernel_compiles(sys.path, 90)


@pytest.mark.parametrize(
    ("version", "architecture"), [(v, each) for v in ARCHITECTURES for each in ARCHITECTURES[v]]
)
def test_every_kernel_compiles(version, architecture):
    assert_every_kernel_compiles([package(version)], architecture)


def test_nvrtc_refuses_what_an_architecture_lacks():
    done = nvrtc(sys.path, _emit.sources("cast", "cuda", "sm_90", dtype="float8_e4m3fn"), 75)
    assert done.returncode > 0 and b"e4m3x2" in done.stderr


# A driver that reports a version and some GPUs, and prints the architecture of each module that
# it is given. Each other function does nothing, and succeeds.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuDriverGetVersion(int* version) { *version = atoi(getenv("STUB_VERSION")); return 0; }
int cuDeviceGetCount(int* count) { *count = (strlen(getenv("STUB_GPUS")) + 1) / 4; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  const int architecture = atoi(getenv("STUB_GPUS") + 4 * device);
  *value = which == 75 ? architecture / 10 : which == 76 ? architecture % 10 : 0;
  return 0;
}
int cuGetExportTable(void** table, void* id) { return 500; }  // NVRTC 13 asks for its cache
int cuMemAlloc_v2(void** memory, size_t bytes) { *memory = malloc(bytes); return 0; }
int cuModuleLoadData(void** module, const unsigned char* image) {
  if (memcmp(image, "\177ELF", 4) == 0) {
    printf("loaded sm_%d\n", image[8] < 8 ? image[48] : image[49]);  // in e_flags, by ABI version
  } else {
    printf("loaded compute_%d\n", atoi(strstr((const char*)image, ".target sm_") + 11));
  }
  return fflush(stdout);
}
"""

TO_FP8 = """
import sys
import lanewise as lw

for device in sys.argv[1:]:
    try:
        lw.cast(lw.empty((64,), "bfloat16", device), "float8_e4m3fn")
    except RuntimeError as error:
        print("refused:", error, flush=True)
print(lw._core.describe_devices(), *lw.devices())
"""


@pytest.fixture(scope="module")
def stub_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    names = set(
        re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", Path(loaded("liblanewise_internal.so")).read_bytes())
    )
    others = [name for name in map(bytes.decode, names) if f" {name}(" not in DRIVER]
    source = DRIVER + "".join(f"int {name}(void) {{ return 0; }}\n" for name in others)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source.encode(), check=True)
    return folder


@pytest.fixture
def machine(stub_driver, monkeypatch):
    """Gives new processes a driver's version, GPUs, and versions of NVRTC."""
    if (torch.version.cuda or "").startswith("12") or any(Path("/usr/local").glob("cuda-12*")):
        pytest.skip("another NVRTC 12 would be found")

    def set_up(driver, gpus, versions):
        monkeypatch.setenv("STUB_VERSION", str(driver))
        monkeypatch.setenv("STUB_GPUS", ",".join(f"{gpu:03}" for gpu in gpus))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(stub_driver), prepend=os.pathsep)
        for version in reversed(versions):
            monkeypatch.setenv("PYTHONPATH", str(package(version)), prepend=os.pathsep)

    return set_up


run_on = functools.partial(python, "-c", TO_FP8)


@pytest.mark.parametrize(
    ("driver", "gpu", "installed", "version", "target"),
    [
        (12060, 89, ["12.6"], "12.6", "sm_89"),
        (12060, 90, ["12.6"], "12.6", "sm_90"),
        (12090, 103, ["12.8"], "12.8", "sm_100"),
        (12090, 121, ["12.6", "12.8"], "12.8", "sm_120"),
        (12080, 120, ["12.6"], "12.6", "compute_90"),
        (12000, 89, ["12.0"], "12.0", "sm_86"),
        (12060, 89, ["12.0", "12.6"], "12.6", "sm_89"),
        (12080, 90, ["newest", "12.8"], "12.8", "sm_90"),
        (13000, 70, ["newest", "12.8"], "12.8", "sm_70"),
        (13000, 103, ["12.8", "newest"], "13", "sm_103"),
    ],
)
def test_a_gpu_gets_the_best_that_some_nvrtc_has(machine, driver, gpu, installed, version, target):
    machine(driver, [gpu], installed)
    output = run_on("cuda:0")
    assert output.startswith(f"loaded {target}\n"), output
    instead = "" if target == f"sm_{gpu}" else f" for {target}"
    assert re.search(rf"^cuda:0 .* sm_{gpu}, .* NVRTC {version}[.\d]*{instead}$", output, re.M)


@pytest.mark.parametrize(
    ("driver", "gpu", "installed", "cause"),
    [
        (12040, 90, [], "libnvrtc.so.12 was not found"),
        (12040, 90, ["newest"], "libnvrtc.so.12 was not found"),
        (13000, 70, ["newest"], r"NVRTC 13\.\d+ cannot compile for sm_70"),
    ],
)
def test_the_advice_names_a_package_that_helps(machine, driver, gpu, installed, cause):
    machine(driver, [gpu], installed)
    output = run_on("cuda:0")
    for start in "refused:", "cuda +no device:":
        assert re.search(f"^{start} {cause}; .* nvidia-cuda-nvrtc-cu12,", output, re.M), output
    assert "cuda:0" not in output


def test_a_gpu_without_a_compiler_does_not_hide_another(machine):
    machine(13000, [70, 90], ["newest"])
    output = run_on("cuda:0", "cuda:1")
    assert re.match("refused: .* sm_70; .*\nloaded sm_90\n", output), output
    assert re.search("^cuda:0 +does not open", output, re.M)


def test_an_nvrtc_that_is_loaded_already_is_taken(machine):
    machine(13000, [90], ["newest", "12.8"])
    [library] = package("12.8").glob("nvidia/*/lib/libnvrtc.so.12")
    assert "NVRTC 12.8" in python("-c", f"import ctypes; ctypes.CDLL('{library}'){TO_FP8}")


OTHER_DRIVERS = "libvulkan|libLLVM|libsycl|liblanewise_sycl|libamdhip"

ASK_FOR_CUDA = """
import torch
from lanewise.torch._support import why_unsupported

class OnCuda(torch.Tensor):
    device = torch.device("cuda:0")

print(why_unsupported([OnCuda()]), open("/proc/self/maps").read())
"""


def test_asking_for_cuda_loads_no_other_back_end(machine):
    machine(13000, [90], [])
    output = python("-c", ASK_FOR_CUDA)
    assert output.startswith("None ") and "libcuda" in output
    assert not re.search(OTHER_DRIVERS, output)


FIRST_STEP = """
import sys, torch
import lanewise.torch as lt

param = torch.ones(3, device=sys.argv[1])
param.grad = torch.ones_like(param)
lt.SGD([param], lr=1.0).step()
print(param.sum().item(), open("/proc/self/maps").read())
"""


def test_the_first_step_loads_no_other_back_end(torch_device):
    output = python("-W", "error:SGD", "-c", FIRST_STEP, torch_device)
    assert output.startswith("0.0 ") and not re.search(OTHER_DRIVERS, output)
