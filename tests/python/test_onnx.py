"""ONNX's node tests, through the equivalents that docs/operations.md and layers.md give."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_cases

import lanewise as lw
from support import put


@lw.kernel
def hard_sigmoid(x, *, alpha=0.2, beta=0.5):
    return lw.clamp(alpha * x + beta, 0, 1)


@lw.kernel
def shrink(x, *, lambd=0.5, bias=0.0):
    return lw.hardshrink(x, lambd) - lw.where(abs(x) > lambd, bias * lw.sign(x), 0)


@lw.kernel
def is_inf(x, *, detect_negative=1, detect_positive=1):
    return lw.isinf(x) & (lw.where(x < 0, detect_negative, detect_positive) == 1)


@lw.kernel
def power(x, y):
    # No integer type holds both a uint64 and a signed base.
    return lw.cast(x ** (lw.cast(y, "int64") if y.dtype == "uint64" else y), x.dtype)


@lw.kernel
def swish_gate(a, b, alpha):
    return a * lw.sigmoid(alpha * a) * b


def clip(x, low=None, high=None):
    return x if low is None and high is None else lw.clamp(x, low, high)


def swish(x, alpha=1.0):
    assert alpha == 1
    return lw.silu(x)


def split_axis(x, axis, size):
    """A view with runs of `size` along `axis` as a dimension of their own."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis : axis + 1] = shape[axis] // size, size
    strides[axis : axis + 1] = strides[axis] * size, strides[axis]
    return x.as_strided(shape, strides)


def broadcasting(x, parameters, axis=1, block_size=0):
    """ONNX names an axis, and lanewise broadcasts."""
    if block_size:
        return split_axis(x, axis, block_size), *(split_axis(p, axis, 1) for p in parameters)
    ones = (1,) * (len(x.shape) - 1 - axis)
    return x, *(p.as_strided(p.shape + ones, p.strides + ones) for p in parameters)


def quantize_linear(x, scale, zero_point, **attributes):
    return lw.quantize(*broadcasting(x, (scale, zero_point), **attributes), zero_point.dtype).codes


def dequantize_linear(codes, scale, zero_point, **attributes):
    return lw.dequantize(lw.Quantized(*broadcasting(codes, (scale, zero_point), **attributes)))


OURS = {
    "Abs": lw.abs,
    "Clip": clip,
    "Cos": lw.cos,
    "DequantizeLinear": dequantize_linear,
    "Elu": lw.elu,
    "GeGLU": lambda a, b, approximate=b"none": lw.geglu(a, b, approximate.decode()),
    "Gelu": lambda x, approximate=b"none": lw.gelu(x, approximate.decode()),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lw.hardswish,
    "IsInf": is_inf,
    "LeakyRelu": lambda x, alpha=0.01: lw.leaky_relu(x, alpha),
    "Mish": lw.mish,
    "Pow": power,
    "QuantizeLinear": quantize_linear,
    "Relu": lw.relu,
    "Shrink": shrink,
    "Sigmoid": lw.sigmoid,
    "Sin": lw.sin,
    "Softplus": lw.softplus,
    "SwiGLU": lambda a, b, alpha=1.0: lw.swiglu(a, b) if alpha == 1 else swish_gate(a, b, alpha),
    "Swish": swish,
    "Tanh": lw.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: lw.threshold(x, alpha, 0),
    "Where": lw.where,
}


def on_a_device(layer):
    """The layer for NumPy's arrays, which makes ONNX's axes easy to bring into place."""

    def call(device, *arrays, **options):
        return layer(*(x if x is None else put(x, device) for x in arrays), **options).numpy()

    return call


def along(layer):
    def call(device, x, axis=-1):
        return np.moveaxis(on_a_device(layer)(device, np.moveaxis(x, axis, -1)), -1, axis)

    return call


def from_axis_on(layer):
    def call(device, x, *weights, axis=-1, epsilon=1e-5):
        rows, weights = x.reshape(*x.shape[:axis], -1), map(np.ravel, weights)
        return on_a_device(layer)(device, rows, *weights, eps=epsilon).reshape(x.shape)

    return call


def reduce_log_sum_exp(device, x, axes, keepdims=1):
    axes = tuple(axes) or tuple(range(x.ndim))
    y = x
    for axis in axes:
        y = along(lw.logsumexp)(device, y, axis)
    return y if keepdims else y.squeeze(axes)


def rotary_embedding(device, x, cos, sin, positions=None, *, interleaved=0, num_heads=0, **_):
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, -1)
    halves = (table if positions is None else table[positions] for table in (cos, sin))
    tables = ((t.repeat(2, -1) if interleaved else np.tile(t, 2))[:, :, None] for t in halves)
    y = on_a_device(lw.rope)(device, heads, *tables, interleaved=bool(interleaved))
    return y.swapaxes(1, 2) if x.ndim == 4 else y.reshape(x.shape)


def loss(device, logits, target, reduction=b"mean", **options):
    return on_a_device(lw.cross_entropy)(
        device, np.moveaxis(logits, 1, -1), target, reduction=reduction.decode(), **options
    )


LAYERS = {
    "LayerNormalization": from_axis_on(lw.layer_norm),
    "LogSoftmax": along(lw.log_softmax),
    "RMSNormalization": from_axis_on(lw.rms_norm),
    "ReduceLogSumExp": reduce_log_sum_exp,
    "RotaryEmbedding": rotary_embedding,
    "Softmax": along(lw.softmax),
    "SoftmaxCrossEntropyLoss": loss,
}
MODULES = {
    "ReduceLogSumExp": "reduce_log_sum_exp",
    "SoftmaxCrossEntropyLoss": "softmax_cross_entropy_loss",
}


def to_numpy(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def attributes_of(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def cases_of(operator):
    # Each module adds its cases when imported. ONNX's own collector would import hundreds.
    importlib.import_module(f"{node_cases.__name__}.{MODULES.get(operator, operator.lower())}")
    for case in node_cases._NodeTestCases:
        node = case.model.graph.node[0]
        if node.op_type != operator or "_expanded" in case.name:
            continue
        inputs, [output, *_] = ([to_numpy(x) for x in part] for part in case.data_sets[0])
        codes = {"QuantizeLinear": output, "DequantizeLinear": inputs[0]}.get(operator)
        if codes is None or codes.dtype in (np.int8, np.uint8):
            yield case, node, inputs, output


@pytest.mark.parametrize("operator", OURS)
def test_node_cases(device, operator):
    cases = list(cases_of(operator))
    assert cases
    for case, node, inputs, expected in cases:
        given = (put(x, device) for x in inputs)
        arguments = [next(given) if name else None for name in node.input]
        attributes = attributes_of(node)
        found = OURS[operator](*arguments, **attributes).numpy()
        if "block_size" in attributes:
            found = found.reshape(expected.shape)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
        rtol = case.rtol if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, expected, rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("operator", LAYERS)
def test_the_layers_node_cases(device, operator):
    cases = list(cases_of(operator))
    assert cases
    for case, node, inputs, expected in cases:
        if operator == "SoftmaxCrossEntropyLoss" and len(inputs) > 2:
            continue  # class weights
        if "small_log_probability" in case.name and expected.dtype != np.float16:
            expected = torch.tensor(inputs[0]).log_softmax(attributes_of(node)["axis"]).numpy()
        found = LAYERS[operator](device, *inputs, **attributes_of(node))
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
        np.testing.assert_allclose(found, expected, case.rtol, case.atol, err_msg=case.name)
