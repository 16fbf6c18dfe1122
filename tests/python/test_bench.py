import json

import pytest

from lanewise._cli import main

SIZE = 2**16


def test_every_case_counts_the_bytes_that_it_must_move(capsys):
    assert main(["bench", "--device", "cpu", "--size", str(SIZE), "--json"]) == 0
    results = {row["name"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    assert results["copy"]["bytes"] == 8 * SIZE
    assert results["copy"]["percent_of_limit"] == pytest.approx(100)
    assert results["cast float32 to bfloat16"]["bytes"] == 6 * SIZE
    assert results["where transposed"]["bytes"] == 13 * SIZE
    assert results["where broadcast"]["bytes"] == 9 * SIZE + 4 * 256
    assert results["step gpt2"]["bytes"] == pytest.approx(32 * 124_439_808 / 4096, rel=0.01)


def test_devices_stand_side_by_side(device, capsys):
    assert main(["bench", "relu f", "--device", "cpu", "--device", device, f"--size={SIZE}"]) == 0
    _, head, copy, relu = capsys.readouterr().out.splitlines()
    assert f"{device} ms" in head
    assert copy.startswith("copy")
    assert relu.startswith("relu float32")


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nothing"], "matches none"), (["--size=100"], "power of two")]
)
def test_bad_arguments_are_named(arguments, message, capsys):
    assert main(["bench", "--device", "cpu", *arguments]) == 2
    assert message in capsys.readouterr().err
