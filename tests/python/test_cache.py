"""Kernels on disk, from one process to the next. disk_cache_test.cpp has the folder's mishaps."""

import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import description, python
from test_hip import hiprtc, rocm  # noqa: F401
from test_nvrtc import machine, run_on, stub_driver  # noqa: F401

ADD = """
import sys, numpy as np, lanewise as lw

x = lw.asarray(np.arange(3, dtype=np.int32), device=sys.argv[1])
for constant in map(int, sys.argv[2:]):
    print(*lw.kernel(lambda x: x + constant)(x).numpy())
"""


def add(device, *constants, before=""):
    """A new process runs a kernel for each constant."""
    return python("-c", before + ADD, device, *map(str, constants)).splitlines()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / f"cache/lanewise-{os.geteuid()}"


@pytest.fixture
def gpu(device):
    if device.startswith(("cpu", "metal")) or "Level Zero" in description(device):
        pytest.skip("lanewise keeps no kernels of this device")
    return device


def entries(folder):
    """Whatever is compiled is written again, and so gets another inode."""
    return {file: file.stat().st_ino for file in folder.glob("kernel-*")}


def entries_of(constant, folder):
    forms = [form.format(constant).encode() for form in ("{}", "{:#x}")]
    return [file for file in entries(folder) if any(form in file.read_bytes() for form in forms)]


def entry_of(constant, folder):
    [file] = entries_of(constant, folder)
    return file


def split(file):
    """An entry's key and binary."""
    entry = file.read_bytes()
    at = entry.index(b"\n") + 1
    for _ in "compiler", "variables at first", "variables now", "input":
        end = entry.index(b"\n", at)
        at = end + int(entry[at:end]) + 2
    return entry[:at], entry[at:-8]


def put_binary(file, binary):
    """Leaves the entry sound, with the checksum of libstdc++'s std::hash."""
    hash_bytes = ctypes.CDLL("libstdc++.so.6")._ZSt11_Hash_bytesPKvmm
    hash_bytes.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t
    hash_bytes.restype = ctypes.c_size_t
    content = split(file)[0] + binary
    file.write_bytes(content + struct.pack("N", hash_bytes(content, len(content), 0xC70F6907)))


A, B = 123400000, 567800000
SUMS = ["123400000 123400001 123400002", "567800000 567800001 567800002"]


def test_a_second_process_compiles_nothing(gpu, folder):
    assert add(gpu, A, B) == SUMS
    written = entries(folder)
    assert add(gpu, A, B) == SUMS
    assert entries(folder) == written
    # It is the stored binary that runs.
    put_binary(entry_of(A, folder), split(entry_of(B, folder))[1])
    assert add(gpu, A) == SUMS[1:]


def test_damaged_entries_are_compiled_again(gpu, folder):
    add(gpu, A, B, A + 1, A + 2)
    first, second, third, fourth = files = [entry_of(c, folder) for c in (A, B, A + 1, A + 2)]
    sound = entries(folder)
    fourth.write_bytes(first.read_bytes())
    first.write_bytes(split(first)[0] + split(second)[1] + first.read_bytes()[-8:])
    os.truncate(second, second.stat().st_size - 100)
    os.truncate(third, 0)
    assert add(gpu, A, B, A + 1, A + 2) == [f"{c} {c + 1} {c + 2}" for c in (A, B, A + 1, A + 2)]
    assert {file for file, inode in entries(folder).items() if inode != sound[file]} == set(files)


def test_a_full_disk_costs_only_time(gpu, folder, monkeypatch):
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    # A driver may need files of its own to open a device.
    before = f"import lanewise; lanewise.empty((1,), 'int32', '{gpu}'); {full}"
    assert add(gpu, A, before=before) == SUMS[:1]
    assert (folder / "tally").exists()
    assert not entries_of(A, folder) and not list(folder.glob("*.*")), "not even a draft is left"


def test_ranks_start_at_once(gpu, folder):
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: add(gpu, A, B), range(3))) == [SUMS] * 3
    written = entries(folder)
    assert add(gpu, A, B) == SUMS
    assert written and entries(folder) == written


def test_a_device_that_keeps_nothing_writes_nothing(device, folder):
    if not device.startswith(("cpu", "metal")):
        pytest.skip("lanewise keeps this device's kernels")
    assert add(device, A) == SUMS[:1]
    assert not folder.exists()


@pytest.fixture
def opencl(gpu):
    return gpu if "OpenCL" in description(gpu) else pytest.skip("needs an OpenCL device")


def test_a_binary_that_opencl_refuses_is_compiled_again(opencl, folder):
    add(opencl, A)
    put_binary(entry_of(A, folder), b"no program" * 100)
    assert add(opencl, A) == SUMS[:1]
    assert b"no program" not in entry_of(A, folder).read_bytes()


def test_intels_settings_are_in_the_key(opencl, folder, monkeypatch):
    counts = []
    for vectorizes in "false", "true", "false":
        monkeypatch.setenv("CL_CONFIG_USE_VECTORIZER", vectorizes)
        assert add(opencl, A) == SUMS[:1]
        counts.append(len(entries(folder)))
    assert counts == [2, 4, 4]  # the probe, and the kernel


def test_nvrtc_compiles_once_for_each_version_target_and_setting(machine, folder, monkeypatch):  # noqa: F811
    path = os.environ.get("PYTHONPATH", "")

    def compiles(gpu, version, target):
        monkeypatch.setenv("PYTHONPATH", path)
        machine(12080, [gpu], [version])
        before = entries(folder)
        assert run_on("cuda:0").startswith(f"loaded {target}\n")
        # Listing the devices also compiles the others' probes.
        new = entries(folder).items() - before.items()
        return sum(b"NVRTC" in split(file)[0] for file, _ in new)

    machines = [
        (90, "12.6", "sm_90"),
        (89, "12.6", "sm_89"),
        (120, "12.6", "compute_90"),
        (90, "12.8", "sm_90"),
    ]
    assert [compiles(*each) for each in machines * 2] == [1] * 4 + [0] * 4
    monkeypatch.setenv("NVRTC_APPEND_FLAGS", "--ftz=true")
    assert compiles(*machines[0]) == 1


def test_hiprtc_compiles_once_for_each_target_and_setting(rocm, folder, monkeypatch):  # noqa: F811
    source = 'extern "C" __global__ void run(float* x) { x[0] = x[1] / x[2]; }'
    codes = [hiprtc([source], target) for target in ("gfx90a", "gfx942")]
    written = entries(folder)
    assert [hiprtc([source], target) for target in ("gfx90a", "gfx942")] == codes
    assert len(written) == 2 and entries(folder) == written
    assert all(b"libamd_comgr" in split(file)[0] for file in written)
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-O0")
    assert hiprtc([source], "gfx942") not in codes
