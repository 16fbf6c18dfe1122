"""DDP, FSDP2 and DTensor, over processes on this machine. The cases are in distributed_cases.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("gloo", 4), ("nccl", 1)])
def test_ranks_match_one_process(torch_device, backend, ranks, tmp_path):
    device = torch_device.split(":")[0]
    if (device, backend, ranks) in [("cpu", "nccl", 1), ("cuda", "gloo", 4)]:
        pytest.skip("NCCL needs a GPU, and meshes of two axes run on the CPU")
    script = Path(__file__).with_name("distributed_cases.py")
    done = subprocess.run(
        [sys.executable, script, device, backend, str(ranks), tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed fsdp2") == ranks
