"""The verify command."""

import contextlib
import json
import os
import platform
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import lanewise as lw
from lanewise import _verify
from lanewise._cli import main
from support import description, has_float64, is_thinned

ROOT = Path(__file__).parents[2]
# Each kind of cast, the CPU's bits for every function, and some groups.
THINNED_SWEEP = [
    "cast/float32/*float16/",
    "cast/float32/float8_e4m3fn/",
    "cast/float32/float8_e8m0fnu/",
    "cast/float32/float4_e2m1fn/",
    "cast/float4_e2m1fn/bfloat16/",
    "cast/float32/int8/",
    "cast/float16/float32/",
    "cast/float8_e5m2/bfloat16/",
    "cast/float64/float32/",
    "cast/float64/uint64/",
    "cast/int64/float32/",
    "pinned/*/float32",
    "group/row/*/float32/unaligned",
    "group/gradient/",
    "blocks/*fp4/",
]


@pytest.fixture
def verify(capsys, cpu_settings):
    def run(*arguments, status=0):
        found = main(["verify", *arguments])
        out, err = capsys.readouterr()
        assert found == status, err + out[-4000:]
        return json.loads(out) if "--json" in arguments else out + err

    return run


def test_the_quick_sweep_passes(verify, device):
    if is_thinned(device):
        for pattern in THINNED_SWEEP:
            verify(pattern, "--quick", "--device", device)
        return
    reports = verify("--quick", "--json", "--device", device)
    by_name = {report["name"]: report for report in reports}
    assert len(by_name) == len(reports)
    assert sum(name.startswith("cast/") for name in by_name) == 19 * 19 * 5 * 2
    assert sum(name.startswith("group/") for name in by_name) == 14
    assert sum(name.startswith("blocks/") for name in by_name) == 24
    assert all(report["passed"] for report in reports)
    for name, report in by_name.items():
        assert report["checked"] >= (16 if name.startswith("cast/float4") else 256)
    coverage = [by_name[f"relu/float{bits}"]["coverage"] for bits in (16, 32, 64)]
    assert coverage == ["exhaustive", "thinned", "sampled"]
    assert ("gelu/float64" in by_name) == has_float64(device)
    assert 0.5 < by_name["exp/float32"]["worst"][0]["error"] <= 3
    assert {"sqrt/float32", "pinned/sqrt/float32/thinned"} <= by_name.keys()
    assert by_name["pinned/gelu/bfloat16"]["digest"] is not None
    assert by_name["cast/int32/float32/nearest_even"]["implementation"] == "hardware"
    assert by_name["cast/int32/float32/stochastic"]["implementation"] == "portable"
    assert by_name["cast/float8_e5m2fnuz/int8/up"]["implementation"] == "table"


@pytest.mark.parametrize("target", lw.simd_targets()[1:])
def test_other_simd_targets_give_the_same_bits(verify, target):
    for pattern in ("pinned/", "cast/float32/float16", "cast/float16/float8_e4m3fn/"):
        verify(pattern, "--quick", "--simd", target)
    assert lw.get_simd_target() == target


def test_a_full_sweep_is_judged_by_its_digest(verify, device):
    if is_thinned(device):
        pytest.skip("2^32 inputs take minutes here")
    (report,) = verify("cast/float32/bfloat16/stochastic/", "--json", "--device", device)
    assert report["checked"] == 2**32
    assert report["digest"]["result"] == report["digest"]["expected"]


def test_groups_pass_in_every_dtype_and_layout(verify):
    reports = verify("group/", "--json")
    assert len(reports) == 14 * 3 * 4
    for report in reports:
        assert report["by_class"]["subnormal"]["checked"] > 0
        assert report["by_class"]["nan"]["checked"] + report["by_class"]["out_of_range"]["checked"]


def test_options_reach_the_sweep(verify):
    def checked(*options):
        return verify("cast/int64/float16/up/", "--json", *options)[0]["checked"]

    edges = checked("--samples", "0")
    assert checked("--samples", "5000", "--memory", "1", "--threads", "3") == edges + 5000
    assert checked("--samples", "4000", "--fraction", "0.25") == edges + 1000

    def worst(seed):
        return verify("exp/float32", "--json", "--fraction", "1e-4", "--seed", seed)[0]["worst"]

    assert worst("1") == worst("1") != worst("2")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 gives the lowest integer for NaN")
def test_native_conversions_show_their_own_answers(verify):
    table = verify("cast/float32/int32", "--native", "--quick", status=1)
    assert "gave -2147483648 (0x80000000), expected 2147483647 (0x7fffffff)" in table
    assert "0 subnormal, 0 ordinary" in table
    assert "1 of 1 cases failed" in table


def test_native_conversions_are_right_unless_the_probe_found_that_they_flush(device, capsys):
    reports = []
    wide = ["cast/float64/float32", "cast/float32/float64", "cast/int64/float64"]
    for pattern in wide if has_float64(device) else ["cast/int64/float32"]:
        main(["verify", pattern, "--native", "--quick", "--json", "--device", device])
        reports += json.loads(capsys.readouterr().out)
    assert {report["implementation"] for report in reports} == {"native"}
    wrong = {name for r in reports for name, tally in r["by_class"].items() if tally["mismatches"]}
    flushes = re.search(r"flushed by \S*convert", description(device))
    assert wrong == ({"subnormal"} if flushes else set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "gelu_tanh/"),
        (["gelu", "--native"], "matches no case"),
        (["--device", "tpu"], "must be one of cpu"),
        (["--simd", "mmx"], "portable"),
        (["--fraction", "0"], "fraction is 0"),
        (["--fraction", "nan"], "fraction is nan"),
        (["relu/float16", "--memory", "0"], "memory_limit is 0"),
    ],
)
def test_bad_arguments_list_the_choices(verify, arguments, message):
    assert message in verify(*arguments, status=2)


def test_list(verify):
    assert verify("/gelu/*16", "--list").split() == ["pinned/gelu/float16", "pinned/gelu/bfloat16"]


def test_a_summary_stands_for_the_cases_that_passed(verify):
    # The function, its pinned bits and nothing else, on each of 2^16 inputs.
    *kinds, verdict = verify("hardswish/float16").splitlines()
    assert [line.split() for line in kinds] == [
        ["functions", "1", "of", "1", "passed", "65,536", "results"],
        ["pinned", "functions", "1", "of", "1", "passed", "65,536", "results"],
    ]
    assert verdict.startswith("0 of 2 cases failed on cpu; 131,072 results")
    assert re.search(r"^hardswish/float16 .* ok$", verify("hardswish/float16", "-v"), re.M)


def test_an_interrupted_run_shows_its_finished_cases(monkeypatch, capsys, cpu_settings):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(_verify, "_progress_bar", lambda: contextlib.nullcontext(interrupt))
    arguments = ["verify", "pinned/*/float16", "--threads", "1"]
    assert main([*arguments, "--list"]) == 0
    names = capsys.readouterr().out.split()
    assert main([*arguments, "--json"]) == 130
    out, err = capsys.readouterr()
    finished = json.loads(out)
    assert set() < {report["name"] for report in finished} < set(names)
    assert "interrupted" in err
    assert main(arguments) == 130
    assert f"0 of {len(finished)} cases failed" in capsys.readouterr().out


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_stops_the_work():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "PYTHONPATH": str(Path(lw.__file__).parents[1])}
    command = [sys.executable, "-m", "lanewise", "verify", "cast/"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(theirs)
        try:
            assert b"%" in os.read(ours, 1000)
            process.send_signal(signal.SIGINT)
            assert re.search(rb"^0 of \d+ cases failed", process.communicate(timeout=60)[0], re.M)
            assert process.returncode == 130
        finally:
            process.kill()
            os.close(ours)


def test_regenerated_digests_are_the_stored_ones(capsys):
    assert main(["digests", "functions", "float16"]) == 0
    assert capsys.readouterr().out == (ROOT / "src/tools/catalogue/pinned.inc").read_text()
    assert main(["digests", "casts", "nothing"]) == 2
    assert "cast/float32/float16/up" in capsys.readouterr().err
