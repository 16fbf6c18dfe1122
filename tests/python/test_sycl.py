"""What only SYCL has: its module, its drivers and PyTorch's XPU queues."""

import contextlib
import ctypes
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import _cli
from support import is_on_the_host, loaded, python


@pytest.fixture
def sycl(device):
    if not device.startswith("sycl"):
        pytest.skip("needs a SYCL device")
    return device


@pytest.fixture
def sycl_cpu(sycl):
    if not is_on_the_host(sycl):
        pytest.skip("needs Intel's CPU runtime")
    return sycl


def sycl_line(start=""):
    """What `lanewise devices` says of SYCL in a new process, whose CPU must still work."""
    script = "import lanewise as lw; print(lw._core.describe_devices(), lw.abs(lw.asarray([-3])))"
    output = python("-c", f"import ctypes; {start}\n{script}")
    assert output.startswith("cpu") and "Tensor(shape=(1,)" in output
    return re.search("^sycl.*", output, re.MULTILINE)[0]


def test_the_cpu_loads_nothing_of_sycl():
    script = "import lanewise as lw; lw.abs(lw.asarray([1])); print(open('/proc/self/maps').read())"
    assert not re.search("libsycl|lanewise_sycl", python("-c", script))


@pytest.mark.parametrize("is_broken", [False, True])
def test_without_its_module_the_rest_works(tmp_path, is_broken):
    library = shutil.copy(loaded("liblanewise_internal.so"), tmp_path)
    if is_broken:
        (tmp_path / "liblanewise_sycl.so").write_text("no library")
    assert re.search(
        "no device: .* install .*intel-sycl-rt", sycl_line(f"ctypes.CDLL({library!r})")
    )


def test_the_advice_on_a_missing_driver_works(sycl_cpu, tmp_path, monkeypatch):
    if not Path(loaded("libsycl.so")).with_name("libintelocl.so").exists():
        pytest.skip("the CPU's driver is not from PyPI")
    (tmp_path / "broken.so").write_text("no library")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("OCL_ICD_FILENAMES", str(tmp_path / "broken.so"))
    monkeypatch.setenv(*re.search(r"no device: .* set (\w+)=(\S+)", sycl_line()).groups())
    assert sycl_line().startswith("sycl:0")


def test_a_second_runtime_is_refused(sycl, tmp_path):
    other = shutil.copy(loaded("libm.so.6"), tmp_path / "libsycl.so.1")
    assert f"no device: this process has loaded {other} and" in sycl_line(f"ctypes.CDLL('{other}')")


def test_emit_needs_no_device(capsys):
    assert _cli.main(["emit", "gelu", "--backend", "sycl"]) == 0
    assert "__kernel" in capsys.readouterr().out
    assert _cli.main(["emit", "gelu", "--backend", "sycl", "--target", "pvc"]) == 2
    assert "target is 'pvc'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cases", ["cast/float32/float16/", "cast/float64/int8/", "pinned/*/float32"]
)
def test_intels_vectorizer_keeps_the_bits(sycl_cpu, cases, monkeypatch):
    monkeypatch.setenv("CL_CONFIG_USE_VECTORIZER", "true")
    output = python("-m", "lanewise", "verify", cases, "--quick", "--device", sycl_cpu)
    assert re.search(r"^0 of \d+ cases failed", output, re.MULTILINE)


def test_exhausted_memory(sycl):
    with pytest.raises(MemoryError, match=str(1 << 50)):
        lw.empty((1 << 50,), "uint8", sycl)


FLUSHING = """
import sys, numpy as np, torch, lanewise as lw

torch.set_flush_denormal(True)
values = lw.asarray(np.full(1 << 20, 6, np.uint32).view(np.float32), device=sys.argv[1])
print(np.unique(lw.kernel(lambda x: x * 0.5)(values).numpy().view(np.uint32)))
"""


def test_the_callers_flush_to_zero_does_not_reach_the_drivers_threads(sycl_cpu):
    assert python("-c", FLUSHING, sycl_cpu) == "[3]\n"


def posing_as_xpu(index):
    """A kind of host tensor that DLPack places on a SYCL device, and that has no stream there."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    describer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int32))
    name = b"dlpack_exchange_api"
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        torch.Tensor.__dlpack_c_exchange_api__, name
    )
    table = (ctypes.c_void_p * 7).from_buffer_copy(ctypes.string_at(address, 7 * 8))
    describe_on_host = describer(table[5])

    @describer
    def describe(tensor, description):
        status = describe_on_host(tensor, description)
        description[2], description[3] = 14, index
        return status

    table[5] = ctypes.cast(describe, ctypes.c_void_p)

    class Posing(torch.Tensor):
        kept = name, table, describe
        __dlpack_c_exchange_api__ = new_capsule(("PyCapsule_New", ctypes.pythonapi))(
            table, name, None
        )

    return Posing


def test_a_call_takes_pytorchs_current_queue(sycl_cpu, monkeypatch):
    import dpctl

    index = int(sycl_cpu.split(":")[1])
    device = dpctl.get_devices()[index]

    @contextlib.contextmanager
    def current(queue):
        # dpctl's reference to a queue is a sycl::queue*.
        streams = {index: SimpleNamespace(sycl_queue=queue.addressof_ref())}
        monkeypatch.setattr(torch.xpu, "current_stream", streams.get)
        yield
        queue.wait()

    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    x = torch.arange(-5000.0, 5000.0).as_subclass(posing_as_xpu(index))
    with current(dpctl.SyclQueue(device, property="in_order")):
        assert lw.asarray(x).device == sycl_cpu
        y = lw.relu(x)
    assert type(y) is type(x)
    assert y.tolist() == np.maximum(x.tolist(), 0).tolist()

    foreign = dpctl.SyclQueue(dpctl.SyclContext([device]), device)
    with current(foreign), pytest.raises(ValueError, match="another context"):
        lw.relu_(x)
    assert x[0] == -5000


@pytest.mark.skipif(not torch.xpu.is_available(), reason="needs PyTorch on an Intel GPU")
def test_a_step_on_an_xpu_stream_has_the_bits_of_the_cpu():
    import lanewise.torch as lt

    def trained(device):
        params = [torch.linspace(1, 2, n).to(device) for n in (1, 33, 70001)]
        optimizer = lt.AdamW(params, max_grad_norm=1.0)
        for _ in range(10):
            for param in params:
                param.grad = param * 0.5
            optimizer.step()
        return torch.cat(params).cpu()

    with torch.xpu.stream(torch.xpu.Stream()):
        assert torch.equal(trained("xpu"), trained("cpu"))
