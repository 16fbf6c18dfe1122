"""Living in someone else's process: imports, threads, fork and memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lanewise as lw
from support import assert_same_bits, put, python, scalar, tree_sum


def test_the_command_lists_every_device():
    output = python("-m", "lanewise", "devices")
    assert output.startswith("cpu")
    assert all(str(device) in output for device in lw.devices())
    assert "cuda" in output  # a device, or the reason why there is none


PYTORCH_COMES_LATE = """
import os
import numpy as np
import lanewise as lw

ones = np.ones(1 << 22, np.float32)
lw.relu(ones)
import torch

torch.set_num_threads(os.cpu_count() + 3)
torch.ones(1 << 22).sum()
before = len(os.listdir("/proc/self/task"))
lw.set_num_threads(torch.get_num_threads())
lw.tanh(ones)
lw.set_num_threads(0)
print(len(os.listdir("/proc/self/task")) - before, lw.get_num_threads() - os.cpu_count())
"""


def test_pytorchs_threads_are_found_after_the_first_call():
    assert python("-c", PYTORCH_COMES_LATE).split() == ["0", "3"]


FORK = """
import os, signal
import numpy as np
import lanewise as lw

lw.set_num_threads(2)
ones = np.ones(1 << 22, np.float32)
print(lw.norm(ones), flush=True)
if os.fork() == 0:
    signal.alarm(100)
    print(lw.norm(ones), flush=True)
    os._exit(0)
print(os.wait()[1], lw.norm(ones))
"""


@pytest.mark.parametrize(
    "start",
    [
        "import sys; sys.modules['torch'] = None",
        "import torch; torch.set_num_threads(2); torch.ones(1 << 22).sum()",
    ],
    ids=["without PyTorch", "after PyTorch's threads ran"],
)
def test_both_sides_of_a_fork_go_on(start):
    assert python("-c", start + FORK).split() == ["2048.0", "2048.0", "0", "2048.0"]


FORK_WITH_A_DEVICE = """
import os, signal, sys
import lanewise as lw

x = lw.asarray([-2.0], device=sys.argv[1])
lw.abs_(x).item()
if os.fork() == 0:
    signal.alarm(100)
    try:
        lw.abs(x).item()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
print(os.wait()[1], lw.abs(x).item())
"""


def test_a_forked_child_is_refused_its_parents_device(device):
    *refusal, parent = python("-c", FORK_WITH_A_DEVICE, device).splitlines()
    assert parent == "0 2.0"
    assert ("before this process was forked" in "".join(refusal)) == (device != "cpu")


def test_threads_call_at_once(device):
    def work(seed):
        values = np.random.default_rng(seed).normal(size=60_000 + seed).astype(np.float32)
        grad, flag = put(values, device), scalar(0, device)
        for _ in range(20):
            lw.unscale_([grad], flag, 2.0)
            values *= 2
            assert_same_bits(lw.norm([grad], 1).numpy(), tree_sum([abs(values)]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_the_callers_flush_to_zero_is_ignored_and_kept():
    values = np.full(1 << 20, 6, np.uint32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        lw.unscale_(values.view(np.float32), np.zeros((), np.float32), 0.5)
        still_flushes = (torch.tensor([2.0**-126]) / 2).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes
    assert (values == 3).all()


SCRATCH = """
import sys, torch
import lanewise as lw, lanewise.torch as lt

device = sys.argv[1]
for sizes in [1] * 3000, [1 << 22]:
    params = [torch.ones(size, device=device) for size in sizes]
    optimizer = lt.AdamW(params, max_grad_norm=1.0)
    for step in range(3):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    print(lw.scratch_bytes(device))
"""


def test_scratch_is_under_a_hundredth_of_the_data_and_256_bytes_a_tensor(torch_device):
    many_small, one_large = map(int, python("-c", SCRATCH, torch_device).split())
    assert 0 < many_small < 3000 * (0.04 + 256)
    assert one_large <= max(many_small, (4 << 22) / 100 + 256)


TEMPORARIES = """
import sys
import numpy as np
import lanewise as lw

@lw.kernel
def chain(x, bias, keep):
    y = lw.where(keep, lw.gelu(x + bias), 0)
    return y, lw.amax(abs(y))

def peak_bytes():
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

device, side = sys.argv[1], 2048
lw.set_num_threads(2)
arrays = [np.ones((side, side), dtype) for dtype in (np.float32, np.float32, bool)]
x, out, mask = (lw.asarray(array, device=device) for array in arrays)
for n in 64, side:
    before = peak_bytes()
    across, row = x.as_strided((n, n), (1, n)), x.as_strided((n,), (1,))
    place, keep = (each.as_strided((n, n), (n, 1)) for each in (out, mask))
    lw.where(keep, across, row, out=place)
    chain(across, row, keep, out=(place, None))
    lw.silu_(place)
# A device's compiler takes memory of the host too.
print(lw.scratch_bytes(device) + (peak_bytes() - before if device == "cpu" else 0))
"""


def test_broadcast_and_transposed_operands_are_not_copied(device):
    assert int(python("-c", TEMPORARIES, device)) < 2048 * 2048 / 2  # half of the smallest operand


FORK_DURING_A_STEP = """
import os, signal, threading, torch
import lanewise.torch as lt

torch.set_num_threads(1)
param = torch.zeros(1 << 22)
param.grad = torch.ones_like(param)
optimizer, stop = lt.SGD([param], lr=1.0), threading.Event()
optimizer.step()

def train():
    while not stop.is_set():
        optimizer.step()

thread = threading.Thread(target=train)
thread.start()
for _ in range(5):
    stop.wait(0.01)
    if os.fork() == 0:
        signal.alarm(10)
        param.zero_()
        optimizer.step()
        os._exit(0 if (param == -1).all() else 1)
    if status := os.wait()[1]:
        break
stop.set()
thread.join()
print(status)
"""


def test_a_child_steps_although_another_thread_was_stepping_at_the_fork():
    assert python("-c", FORK_DURING_A_STEP) == "0\n"


DAEMON = """
import sys, threading, time, types
import numpy as np
import lanewise as lw

small, large = np.ones(3, np.float32), np.ones(1 << 22, np.float32)
started = threading.Event()

def spin(*_, **__):
    while True:
        started.set()

def work():
    while True:
        eval(sys.argv[1])
        started.set()

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)  # the daemon asks for the lock after the shutdown has begun

sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].kept = SlowToGo()
threading.Thread(target=work, daemon=True).start()
print(started.wait(60))
"""


@pytest.mark.parametrize(
    "call",
    [
        "lw.gelu_(large)",
        "lw.gelu(small)",
        "lw.kernel(lambda x: spin())(small)",
        "lw.gelu(types.SimpleNamespace(__dlpack__=spin))",
        "lw.cast(small, type('Slow', (), {'dtype': property(spin)})())",
    ],
    ids=["a launch", "small calls", "a trace", "a producer", "other Python code"],
)
def test_the_process_ends_well_with_a_daemon_thread_in_a_call(call):
    assert python("-c", DAEMON, call) == "True\n"
