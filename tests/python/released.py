"""What version 0.1.0 gave, for test_released.py. With that version on the path, this saves it:

    PYTHONPATH=<a build of 0.1.0>/python python tests/python/released.py

The cases use public names alone. Their inputs come from integer arithmetic, so they depend on no
library's generator or math functions.
"""

import ast
import functools
import hashlib
import inspect
import io
import json
import lzma
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import lanewise as lw
import lanewise.torch as lt
from support import bits, put, scalar
from torch_support import ALL, parameters_of

DATA = Path(__file__).parent / "data" / "released"
BF16 = ml_dtypes.bfloat16
#: Longer than one chunk of a sum, and no multiple of a vector.
LONG = 9001


def values(shape, seed, dtype=np.float32):
    """Numbers of 24 bits in [-4, 4), rounded to `dtype`."""
    state = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(seed << 32 | 1)
    for _ in range(3):
        state = (state ^ state >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    exact = (state >> np.uint64(40)).astype(np.float32) / np.float32(2**21) - np.float32(4)
    return exact.astype(dtype).reshape(shape)


def with_specials(array):
    specials = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 3, -3, 6, 1e-40, 90, -90, 6e4]
    return np.concatenate([np.array(specials).astype(array.dtype), array])


def digest(result):
    """Of the dtypes, shapes and bits in any nest of tensors. All NaNs count as one."""

    def describe(x):
        if isinstance(x, dict):
            return sorted((str(key), describe(item)) for key, item in x.items())
        if isinstance(x, list | tuple):
            return list(map(describe, x))
        if isinstance(x, lw.Quantized):
            return describe([x.codes, x.scale, x.zero_point])
        if x is None or isinstance(x, int | float):
            return x
        array = (lw.asarray(x) if isinstance(x, torch.Tensor) else x).numpy()
        return array.dtype.name, array.shape, bits(array).tobytes().hex()

    return hashlib.sha256(json.dumps(describe(result)).encode()).hexdigest()[:16]


# Results. A case takes a device's name.

UNARY = """abs ceil erf exp expm1 floor gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    log relu relu6 round rsqrt sigmoid sign silu sqrt tanh""".split()  # noqa: SIM905
#: Each takes three tensors of one shape.
FUNCTIONS = {
    **{name: lambda x, y, z, name=name: getattr(lw, name)(x) for name in UNARY},
    "gelu_tanh": lambda x, y, z: lw.gelu(x, "tanh"),
    "threshold": lambda x, y, z: lw.threshold(x, 0.1, 7),
    "clamp_numbers": lambda x, y, z: lw.clamp(x, -0.3, 1.7),
    "clamp": lambda x, y, z: lw.clamp(x, y, z),
    "min": lambda x, y, z: lw.min(x, y),
    "max": lambda x, y, z: lw.max(x, y),
    "fma": lambda x, y, z: lw.fma(x, y, z),
    "lerp": lambda x, y, z: lw.lerp(x, y, z),
    "where": lambda x, y, z: lw.where(lw.isfinite(lw.log(x)), y, z),
    "cast": lambda x, y, z: lw.cast(x, "float16", saturate=True),
}


def function_case(name, dtype, device):
    inputs = [np.roll(with_specials(values([200], k, dtype)), k) for k in range(3)]
    return FUNCTIONS[name](*(put(x, device) for x in inputs))


def mixed_list(device, seed):
    """Tensors of several sizes, dtypes and layouts."""
    return [
        put(values([LONG], seed), device),
        put(values([0], seed), device),
        put(values([], seed + 1), device),
        put(values([70, 67], seed + 2).T, device),
        put(values([9, 40], seed + 3), device).as_strided([9, 13], [40, 3], 1),
        put(values([33], seed + 4, BF16), device),
    ]


@lw.kernel
def reductions(x, y):
    total = lw.sum(x * y)
    return total, lw.amax(x), lw.sqrt(abs(total)), lw.sum(x, True), lw.amax(abs(y), True)


@lw.kernel
def effects(p, g, *, step, lr, overflow, largest):
    lw.require(lr > 0, lr, "must be positive")
    lw.assign(step, step + 1)
    lw.raise_if(g > 3.99, overflow)
    lw.assign(p, p - lr / lw.sqrt(step + 1) * g)
    lw.assign(largest, lw.max(largest, lw.amax(abs(g))))
    return lw.sum(g * g, per_tensor=True)


@lw.kernel
def noise(x, *, seed):
    dropped = lw.where(lw.random_bits(seed) % 4 == 0, 0, x)
    return dropped, lw.element_index(), lw.cast(x, "uint32") * 0 + lw.tensor_index()


@lw.kernel
def integers(a, b):
    return a // b, a % b, (a << 3 ^ b) >> 1, a * b - 7, a < b, lw.sum(a), lw.amax(b)


@lw.kernel
def to_fp8(x, bias, keep):
    return lw.cast(lw.where(keep, lw.gelu(x + bias), 0), "float8_e4m3fn")


def reductions_case(device):
    return reductions(mixed_list(device, 0), mixed_list(device, 10))


def effects_case(device):
    params, grads = mixed_list(device, 0), mixed_list(device, 10)
    steps = [scalar(k, device) for k in range(len(params))]
    flags = {"overflow": scalar(0, device, np.int32), "largest": scalar(1, device)}
    return effects(params, grads, step=steps, lr=0.1, **flags), params, steps, flags


def noise_case(device):
    rounded = lw.cast(mixed_list(device, 0), "float8_e5m2", "stochastic", seed=5)
    return noise(mixed_list(device, 0), seed=2**40 + 3), rounded


def integers_case(device):
    return integers(*(put((values([200], k) * 30).astype(np.int32), device) for k in range(2)))


def broadcast_case(device):
    x, bias, keep = values([5, 3, 70], 0, BF16), values([70], 1), values([5, 1, 1], 2) > -1
    return to_fp8(*(put(array, device) for array in (x, bias, keep)))


def casts_case(device):
    x = put(with_specials(values([200], 0) * 100), device)
    targets = "bfloat16", "float8_e4m3fn", "int8"
    modes = "nearest_even", "toward_zero", "up", "down"
    return [lw.cast(x, to, mode, mode == "up") for to in targets for mode in modes], lw.isnan(x)


def quantized_case(device):
    q = lw.quantize(put(values([200], 0), device), 0.03, 5, "int8")
    return q, lw.dequantize(q), lw.hardswish(q), lw.sigmoid(q), lw.tanh(q), lw.clamp(q, -1, 1)


def norm_case(order, device):
    tensors = mixed_list(device, 0)
    return lw.norm(tensors, order), lw.norm(tensors, order, per_tensor=True)


def extreme_norm_case(device):
    return [lw.norm(put(values([LONG], 0) * np.float32(2.0**k), device)) for k in (-100, 100)]


def clipping_case(device):
    grads, flag = mixed_list(device, 0), scalar(0, device)
    lw.unscale_(grads, flag, 0.3)
    norm = lw.clip_grad_norm_(grads, 20.0)
    lw.clip_grad_value_(grads, 0.2)
    return grads, flag, norm


FUNCTION_RESULTS = {
    f"{name}-{np.dtype(dtype).name}": functools.partial(function_case, name, dtype)
    for name in FUNCTIONS
    for dtype in (np.float32, BF16, np.float16, np.float64)
}
KERNEL_RESULTS = {
    **{f"norm-{order}": functools.partial(norm_case, order) for order in (1, 2, 3, math.inf)},
    "extreme_norm": extreme_norm_case,
    "reductions": reductions_case,
    "effects": effects_case,
    "noise": noise_case,
    "integers": integers_case,
    "broadcast": broadcast_case,
    "casts": casts_case,
    "quantized": quantized_case,
    "clipping": clipping_case,
}


# Gradients. A case is a function and its inputs' shapes.


@lw.kernel
def swiglu(gate, up, residual):
    return lw.silu(gate) * up + residual


@lw.kernel
def geglu(gate, up, residual):
    return lw.gelu(gate, "tanh") * up, lw.tanh(gate * 0.5) / (1 + up * up) - residual


@lw.kernel
def dropout(x, y, z):
    return lw.where(lw.random_bits(7) % 2 == 0, x * y, 0) + z**2


@lw.kernel
def loss(x, y, z):
    return lw.sqrt(lw.sum((x - y) ** 2)) + lw.amax(z)


@lw.kernel
def bias_gelu(x, bias, *, gain):
    return lw.gelu(x + bias) * gain


def second_order(x, y, z):
    return torch.autograd.grad(swiglu(x, y, z), x, z.detach(), create_graph=True)


CHAINS = {
    "swiglu": swiglu,
    "geglu": geglu,
    "dropout": dropout,
    "loss": loss,
    "list": lambda x, y, z: lw.silu([x, y.t(), z[:, ::2]]),
    "in_place": lambda x, y, z: lw.hardswish_(x.clone()),
    "norm": lambda x, y, z: lw.norm([x, y, z]),
}
GRADIENTS = {name: (function, [[7, 31]] * 3) for name, function in (FUNCTIONS | CHAINS).items()}
#: The order in which these are summed is not promised, so their values are saved and not a digest.
SUMMED_GRADIENTS = {
    "row": (lambda x, bias, gain: bias_gelu(x, bias, gain=gain), [[9, 7], [7], []]),
    "column": (lw.fma, [[9, 7], [9, 1], []]),
    "shared": (lambda x, y, bias: bias_gelu([x, y], bias, gain=2), [[7], [7], [7]]),
    "second_order": (second_order, [[9, 7]] * 3),
}
GRADIENT_DTYPES = ["float32", "bfloat16"]


def torch_values(shape, seed, dtype, device):
    return torch.from_numpy(values(shape, seed)).to(getattr(torch, dtype)).to(device)


def gradients(case, dtype, device):
    function, shapes = case
    inputs = [torch_values(s, k, dtype, device).requires_grad_() for k, s in enumerate(shapes)]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else results
    seeds = [torch_values(y.shape, 9 + k, dtype, device).to(y) for k, y in enumerate(results)]
    return torch.autograd.grad(results, inputs, seeds, allow_unused=True)


# Optimizers.

#: The parameters' dtype, and the options.
MODES = {
    "float32": ("float32", {}),
    "float64": ("float64", {}),
    "float16": ("float16", {}),
    "bfloat16": ("bfloat16", {}),
    "stochastic": ("bfloat16", {"rounding": "stochastic", "seed": 11}),
    "float16_master": ("float16", {"master_weights": True}),
    "bfloat16_master": ("bfloat16", {"master_weights": True}),
    "narrow_state": (
        "bfloat16",
        {"master_weights": True, "state_dtype": "bfloat16", "rounding": "stochastic"},
    ),
}
BEFORE_SAVING, AFTER_SAVING = range(4), range(4, 9)


class Run:
    """An optimizer that clips, and its scaler. Steps 1 and 6 overflow."""

    def __init__(self, name, mode, device):
        self.dtype, options = MODES[mode]
        params = [torch_values(s, k, self.dtype, device) for k, s in enumerate([[], [3, 7]])]
        self.optimizer = getattr(lt, name)(params, **ALL[name], **options, max_grad_norm=9.0)
        self.scaler = lt.GradScaler(device.split(":")[0], init_scale=16.0, growth_interval=3)
        self.device = device

    def train(self, steps):
        self.scaler.scale(torch.ones((), device=self.device))
        for step in steps:
            for k, param in enumerate(parameters_of(self.optimizer)):
                grad = torch_values(param.shape, 10 + 2 * step + k, self.dtype, self.device)
                param.grad = grad * (math.inf if step in (1, 6) else 8 << step % 2)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def checkpoint(self):
        return {
            "params": parameters_of(self.optimizer),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load(self, checkpoint):
        for param, saved in zip(parameters_of(self.optimizer), checkpoint["params"], strict=True):
            param.copy_(saved)
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.scaler.load_state_dict(checkpoint["scaler"])
        return self

    def digest(self):
        saved = self.checkpoint()
        return digest([saved["params"], saved["optimizer"]["state"], self.scaler.get_scale()])


# Names.


def signature(function):
    """Without annotations, or None if it is not known. A native function's is in its help."""
    if type(function).__module__ == "nanobind":
        header = function.__nb_signature__[0][0]
        for place, default in enumerate(function.__nb_signature__[0][2] or []):
            header = header.replace(f"\\{place}", repr(default))
        arguments = ast.parse(f"{header}: ...").body[0].args
        for argument in ast.walk(arguments):
            argument.annotation = None
        return ast.unparse(arguments)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]


def public_names():
    """With the members that lanewise gives its classes."""
    for module in lw, lt:
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            for base in getattr(getattr(module, name), "__mro__", []):
                if base.__module__.startswith("lanewise"):
                    members = (x for x in vars(base) if x[0] != "_" or x == "__init__")
                    yield from (f"{module.__name__}.{name}.{member}" for member in members)


def look_up(path):
    return functools.reduce(getattr, path.split(".")[1:], lw)


def released_signature(path):
    """Most optimizers take theirs from the installed PyTorch, so it is not ours to promise."""
    name = path.split(".")[2] if path.startswith("lanewise.torch.") else ""
    is_pytorchs = name == "GradScaler" or hasattr(torch.optim, name)
    return None if is_pytorchs or inspect.isclass(look_up(path)) else signature(look_up(path))


def save():
    results = FUNCTION_RESULTS | KERNEL_RESULTS
    digests = {name: digest(case("cpu")) for name, case in results.items()}
    tensors = {}
    for dtype in GRADIENT_DTYPES:
        for name, case in GRADIENTS.items():
            digests[f"gradient-{name}-{dtype}"] = digest(gradients(case, dtype, "cpu"))
        for name, case in SUMMED_GRADIENTS.items():
            tensors[f"gradient-{name}-{dtype}"] = gradients(case, dtype, "cpu")
    for name in ALL:
        for mode in MODES:
            checkpoint = Run(name, mode, "cpu").train(BEFORE_SAVING).checkpoint()
            tensors[f"{name}-{mode}"] = checkpoint
            unbroken = Run(name, mode, "cpu").train(BEFORE_SAVING).train(AFTER_SAVING)
            assert all(param.isfinite().all() for param in parameters_of(unbroken.optimizer))
            digests[f"{name}-{mode}"] = unbroken.digest()
    signatures = {path: released_signature(path) for path in sorted(public_names())}

    torch.save(tensors, file := io.BytesIO())
    (DATA / "tensors.pt.xz").write_bytes(lzma.compress(file.getvalue()))
    (DATA / "digests.json").write_text(json.dumps(digests, indent=0) + "\n")
    (DATA / "signatures.json").write_text(json.dumps(signatures, indent=0) + "\n")


if __name__ == "__main__":
    save()
