"""The shapes at which a GPU's kernel takes a shortcut, held to the CPU's bits."""

import functools
import math

import numpy as np
import pytest
import torch

import lanewise as lw
from support import assert_same_bits, put


@lw.kernel
def quantized_norm(x, weight):
    return lw.quantize_blocks(lw.rms_norm(x, weight), "fp8")


def codes_and_scales(x, weight):
    blocks = quantized_norm(x, weight)
    return blocks.codes.view(torch.uint8), blocks.scales


def forward(layer):
    return lambda x, weight: lambda: [layer(x, weight)]


def backward(layer):
    def prepare(x, weight):
        inputs = [x.requires_grad_(), weight.requires_grad_()]
        return functools.partial(torch.autograd.grad, layer(*inputs), inputs, x.detach().flip(0))

    return prepare


def layer_norm(x, weight):
    return lw.layer_norm(x, weight, weight)


# No count of rows fills its last band. The last entry shows the shortcut in CUDA's source.
LARGE = {
    "rows ahead": (forward(layer_norm), 1031, 4096, "< height - 512"),
    "rows ahead, idle lanes": (forward(lw.rms_norm), 1031, 3000, "PREFETCH(address0"),
    "tight, quantized": (lambda *x: lambda: codes_and_scales(*x), 1031, 4096, "FORGET(in0"),
    "tight": (backward(lw.rms_norm), 1031, 8192, "FORGET(in0"),
    "early loads": (backward(layer_norm), 4133, 4096, "next0["),
    "early loads, shared workgroups": (backward(lw.rms_norm), 8293, 2048, "next0["),
    "early loads, idle lanes": (backward(lw.rms_norm), 5003, 3584, "next0["),
}


def prepared(name, device, start=0):
    prepare, rows, width, _ = LARGE[name]
    generator = torch.Generator().manual_seed(0)
    memory = torch.randn(start + rows * width, generator=generator).bfloat16().to(device)
    weight = torch.randn(width, generator=generator).bfloat16().to(device)
    return prepare(memory[start:].view(rows, width), weight)


@pytest.mark.parametrize("name", LARGE)
def test_each_large_case_takes_its_shortcut(name):
    sources = lw._core.sources_of(prepared(name, "cpu"), "cuda", "sm_90")
    assert any(LARGE[name][-1] in source for source in sources)


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("name", LARGE)
def test_large_rows(torch_device, name, start):
    if torch_device == "cpu":
        pytest.skip("needs a CUDA device")
    found, expected = (prepared(name, device, start)() for device in (torch_device, "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.cpu().view(torch.uint8), theirs.view(torch.uint8))


@lw.kernel
def rows_and_columns(x):
    y = x - lw.mean(x, axis=-1)
    return y, lw.amax(y, axis=-1), lw.sum(y + 1, axis=0)


# Where every lane has a column, a row that is not there is all that must be kept out of a sum.
@pytest.mark.parametrize(("rows", "width"), [(37, 64), (5, 1024), (35, 2048), (3, 32768)])
def test_rows_that_fill_their_threads(device, rows, width):
    x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    for found, expected in zip(rows_and_columns(put(x, device)), rows_and_columns(x), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("width", [2048, 72, 37])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8_e5m2"])
def test_a_bad_block_leaves_the_words_beside_it_alone(device, format, width):
    x = np.random.default_rng(0).standard_normal((5, width)).astype(np.float16)
    x[1, 3], x[2, -1], x[3, 33], x[4, :8] = -math.nan, math.inf, -math.inf, -0.0
    found, expected = (lw.quantize_blocks(each, format) for each in (put(x, device), x))
    assert_same_bits(found.codes, expected.codes)
    assert_same_bits(found.scales, expected.scales)
