"""The generated source: the command that prints it, and samples for the vendors' compilers."""

import functools
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import _cli, _emit
from released import signature

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


@pytest.mark.parametrize("name", lw._core.built_in_rules())
def test_only_float64_parameters_need_float64(name):
    def uses_float64(dtype, **settings):
        sources = _emit.sources(name, "cuda", "", dtype, **settings)
        return any("f64" in source.partition("__global__")[2] for source in sources)

    assert uses_float64("float64")
    assert not uses_float64("float32")
    assert not uses_float64("bfloat16", rounding="stochastic")
    assert not uses_float64("float16", master_weights=True)


@lw.kernel
def reductions(x, *, flag):
    lw.raise_if(x < 0, flag)
    return lw.sum(x), lw.amax(x), lw.sum(x > 0, per_tensor=True)


@lw.kernel
def integers(a, b):
    return (a // b) ^ (a % b) ^ (a << b) ^ (a >> b) ^ lw.cast(lw.element_index(), a.dtype)


@lw.kernel
def groups(x, scales):
    y = x * lw.per_block(scales, 32) / lw.sum(x, axis=-1)
    return y, lw.sum(lw.index(-1), block=32), lw.sum(y, axis=0)


@lw.kernel
def weighted(x, weight):
    return x * lw.sum(x * weight, axis=-1), lw.sum(x, axis=0)


def empty(*shape, dtype="float32"):
    return lw.empty(shape, dtype)


def view(shape, strides, dtype="float32"):
    return empty(1 << 16, dtype=dtype).as_strided(shape, strides)


VARIANTS = {
    "strided": lambda: lw.gelu(view((8, 9, 10), (400, 40, 3), "float16")),
    "broadcast": lambda: lw.where(empty(64, 1, dtype="bool"), empty(64, 64), empty(64)),
    "transposed": lambda: lw.max(empty(128, 128), view((128, 128), (1, 128), "bfloat16")),
    "past 32 bits": lambda: lw.kernel(lambda a, b: lw.amax(a + b))(
        view((1 << 17, 1), (0, 0)), view((1 << 16,), (1,))
    ),
    "list": lambda: lw.silu([empty(5, dtype="bfloat16"), empty(7, 9, dtype="bfloat16")]),
    "strided list": lambda: lw.relu([view((8, 8), (32, 2)), empty(7)]),
    "reductions": lambda: reductions([empty(9), view((8, 8), (32, 2))], flag=empty(dtype="bool")),
    "rows and columns": lambda: groups(empty(64, 256), empty(64, 8)),
    "early loads": lambda: weighted(
        empty(16384, 2048, dtype="bfloat16"), empty(2048, dtype="bfloat16")
    ),
    "few registers": lambda: weighted(empty(64, 5120), empty(5120, dtype="bfloat16")),
    "long rows": lambda: groups(view((2, 20_000), (1, 2)), empty(2, 625)),
    "squares": lambda: lw.amax(empty(256, 256, dtype="bfloat16"), block=(16, 16)),
    "float64": lambda: lw.norm(empty(9, dtype="float64"), 3),
    "int8": lambda: integers(empty(9, dtype="int8"), empty(9, dtype="int8")),
    "uint64": lambda: integers(empty(9, dtype="uint64"), 3),
    "fp8": lambda: lw.tanh(empty(9, dtype="float8_e4m3fn")),
    "to fp8": lambda: lw.cast(empty(9, dtype="bfloat16"), "float8_e5m2", saturate=True),
    "to fp8, overflowing": lambda: lw.cast(empty(9, dtype="bfloat16"), "float8_e4m3fn"),
    "from fp8": lambda: lw.cast(empty(9, dtype="float8_e4m3fn"), "float32"),
    "stochastic": lambda: lw.cast(empty(9), "bfloat16", "stochastic"),
    "fp4 by blocks": lambda: lw.dequantize(lw.quantize_blocks(empty(8, 64), "nvfp4")),
    "one fp4 a row": lambda: lw.cast(empty(5, 1), "float4_e2m1fn"),
    "fp4 by words": lambda: lw.quantize_blocks(empty(8, 64, dtype="bfloat16"), "mxfp4"),
    "8-bit state": lambda: _emit.builtins()["adamw"].function(
        **_emit.builtins()["adamw"].arguments | {"params": empty(64, 256), "state_bits": 8}
    ),
    "quantized": lambda: lw.gelu(lw.Quantized(empty(9, dtype="int8"), 0.1, 3)),
}


@functools.cache
def every_source(backend, target=""):
    """The kernels of every operation, and of each variant."""
    launches = [_emit.sources(name, backend, target) for name in _emit.builtins()]
    launches += [lw._core.sources_of(call, backend, target) for call in VARIANTS.values()]
    assert all(launches)
    return list(dict.fromkeys(source for sources in launches for source in sources))


def one_unit(sources):
    """CUDA or HIP kernels as one source, since much of a compiler's time goes to starting up."""
    return "".join(
        f"namespace kernel{k} {{\n{source}}}\n".replace('extern "C" ', "")
        for k, source in enumerate(sources)
    )


def test_every_public_operation_can_be_emitted():
    def is_operation(name):
        function = getattr(lw, name)
        takes_out = not inspect.isclass(function) and "out=None" in signature(function)
        return takes_out or (name.endswith("_") and not hasattr(lw, name[:-1]))

    operations = set(filter(is_operation, lw.__all__))
    assert {"norm", "sqrt", "unscale_"} <= operations <= set(_emit.builtins())


def emit(capsys, line):
    status = _cli.main(["emit", *line.split()])
    printed = capsys.readouterr()
    assert status == (2 if printed.err else 0)
    return printed.out + printed.err


def test_each_option_reaches_the_source(capsys):
    options = "", "--dtype bfloat16", "--dtype bfloat16 --target sm_75", "--set approximate=tanh"
    sources = {emit(capsys, f"gelu --backend cuda {option}") for option in options}
    assert len(sources) == len(options)
    assert all("__global__" in source for source in sources)
    listing = emit(capsys, "gelu --backend cpu")
    assert "gelu" in listing and "__global__" not in listing
    assert "// Launch 2 of" in emit(capsys, "adamw --backend cuda --dtype float16")


def test_a_users_kernel_is_found_in_the_current_folder(capsys, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    line = "fused_chain:to_fp8 --backend cuda --set keep=bool --set largest=float32"
    assert "e4m3" in emit(capsys, line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("jelu --backend cuda", "one of abs, adadelta, "),
        ("gelu --backend abacus", "one of cpu, cuda"),
        ("gelu --backend cuda --dtype f16", "emit: --dtype is 'f16', but must be one of bool, "),
        ("join_words --backend cuda --dtype f16", "emit: --dtype is 'f16'"),
        ("where --backend cuda --set condition=b8", "emit: condition's dtype is 'b8'"),
        ("gelu --backend cuda --target volta", "like sm_75"),
        ("gelu --backend hip --target sm_90", "like gfx942"),
        ("gelu --backend vulkan --target rdna3", "one source serves every GPU"),
        ("gelu --backend metal --target m1", "one source serves every GPU"),
        ("gelu --backend metal --dtype float64", "needs float64 arithmetic"),
        ("no_such_module:f --backend cuda", "cannot import no_such_module"),
        ("math:sqrt --backend cuda", "no @lanewise.kernel named 'sqrt'"),
    ],
)
def test_refusals(capsys, line, message):
    assert message in emit(capsys, line)


def test_emit_follows_the_layout_and_writes_nothing():
    add = lw.kernel(lambda a, b: a + b)
    x = torch.ones(128, 128)
    dense = add.emit(x, x, out=x, backend="cuda")
    assert dense != add.emit(x, x.T, backend="cuda")
    assert x._version == 0
    assert np.all(add(x, x).numpy() == 2)
