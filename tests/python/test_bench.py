import json

import pytest

import lanewise as lw
from lanewise import _core
from lanewise._cli import main
from support import is_on_the_host

SIZE = 2**16


def test_every_case_counts_the_bytes_that_it_must_move(capsys):
    assert main(["bench", "--device", "cpu", "--size", str(SIZE), "--json"]) == 0
    results = {row["name"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert results["copy"]["bytes"] == 8 * SIZE
    assert results["cast float32 to bfloat16"]["bytes"] == 6 * SIZE
    assert results["where transposed"]["bytes"] == 13 * SIZE
    assert results["where broadcast"]["bytes"] == 9 * SIZE + 4 * 256
    assert results["step gpt2"]["bytes"] == pytest.approx(32 * 124_439_808 / 4096, rel=0.01)


@pytest.mark.parametrize("size", [2, 1024])
def test_every_case_takes_a_small_size(size, capsys):
    assert main(["bench", "--device", "cpu", "--size", str(size), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [row["name"] for row in results] == _core.bench_names()
    assert results[0]["bytes"] == 8 * size


@pytest.mark.parametrize(
    ("before", "relu", "after", "empty", "shares", "reason"),
    [
        (11, 20, 10, 1, [100, 50], None),
        (10, 5, 10, 1, [100, None], None),
        (30, 20, 10, 1, [None, None], "30 ms before the cases, 10 ms after"),
        (10, 20, 10, 5, [None, None], "raise --size"),
    ],
)
def test_a_share_needs_a_measured_limit(
    before, relu, after, empty, shares, reason, monkeypatch, capsys
):
    def timings(device, names, size):
        return [(8 * size, ms / 1e3) for ms in ([before, relu, after] if size == SIZE else [empty])]

    monkeypatch.setattr(_core, "bench", timings)
    arguments = ["bench", "relu float32", "--device", "cpu", f"--size={SIZE}"]
    assert main([*arguments, "--json"]) == 0
    out, err = capsys.readouterr()
    assert [row["percent_of_limit"] for row in json.loads(out)["results"]] == pytest.approx(shares)
    assert reason in err if reason else not err
    assert main(arguments) == 0
    cells = [line.split()[-1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert cells == [f"{share}%" if share else "-" for share in shares]


def test_a_driver_on_the_cpu_is_never_the_default(device):
    if device.startswith("metal"):
        pytest.skip("Metal has no such driver, and the stand-in poses as a GPU")
    assert (lw.Device(device) in _core.bench_devices()) != is_on_the_host(device)


def test_the_default_is_the_first_of_the_fastest_devices(monkeypatch, capsys):
    seconds = {"cpu": 50, "cuda:0": 3, "cuda:1": 1.02, "vulkan:0": 1}
    monkeypatch.setattr(_core, "bench_devices", lambda: list(map(lw.Device, seconds)))
    monkeypatch.setattr(_core, "bench", lambda on, names, _: [(8, seconds[str(on)])] * len(names))
    assert main(["bench", "copy", f"--size={SIZE}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["device"] == "cuda:1"


def test_devices_stand_side_by_side(device, capsys):
    assert main(["bench", "relu f", "--device", "cpu", "--device", device, f"--size={SIZE}"]) == 0
    _, head, copy, relu = capsys.readouterr().out.splitlines()
    assert f"{device} ms" in head
    assert copy.startswith("copy")
    assert relu.startswith("relu float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "matches none"),
        (["--size=100"], "power of two"),
        ([f"--size={2**63}"], f"bench: size is {2**63}, but must be a power of two up to"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 2
    assert message in capsys.readouterr().err
