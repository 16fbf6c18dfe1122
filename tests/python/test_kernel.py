"""@lw.kernel: its calls, its effects and its errors."""

import copy
import gc
import inspect
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from support import assert_same_bits, is_thinned, put, python, scalar

X = np.array([1, -2, 3, -4, 5], np.float32)


@lw.kernel
def axpy(x, y=None, *, a=2, negate=False):
    """a * x + y"""
    result = a * x if y is None else a * x + y
    return -result if negate else result


@lw.kernel
def both(x, y):
    return x + y, x - y


def test_it_keeps_the_functions_name_and_signature():
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "a * x + y")
    assert list(inspect.signature(axpy).parameters) == ["x", "y", "a", "negate"]


def test_defaults_keywords_and_python_values(device):
    x = put(X, device)
    assert_same_bits(axpy(x), 2 * X)
    assert_same_bits(axpy(y=x, x=x, a=0.5, negate=True), -1.5 * X)
    assert_same_bits(axpy(x, 1, **{"".join(["neg", "ate"]): np.True_}), -2 * X - 1)


def test_every_form_of_scalar(device):
    xs = [put(X, device), put(X[:2], device)]
    two, three = scalar(2, device), scalar([3], device)
    forms = [(3, 3, 3), (three, 3, 3), ([2, 3.0], 2, 3), ((two, three), 2, 3), ([two, 3], 2, 3)]
    for a, first, second in forms:
        found = axpy(xs, a=a)
        assert_same_bits(found[0], first * X)
        assert_same_bits(found[1], second * X[:2])


def test_only_a_new_dtype_or_bool_traces_again(device):
    traces = []

    @lw.kernel
    def scale(x, *, by, flag=False):
        traces.append((x.dtype, flag))
        return x * by

    for by in 1.0, 2.5, -3.0:
        assert_same_bits(scale(put(X, device), by=by), X * by)
    scale(put(X[:3], device), by=1.0, flag=True)
    scale(put(X.astype(np.float16), device), by=1.0)
    assert traces == [("float32", False), ("float32", True), ("float16", False)]


def test_calls_of_many_forms_in_any_order_find_their_own_plans(device):
    @lw.kernel
    def shift(x, other, *, by, negates=False):
        y = x - lw.amax(x, axis=-1) + by + (0 if other is None else other)
        return -y if negates else y

    rng = np.random.default_rng(0)
    forms = [
        (rng.choice([1, 2, 20], p=[0.6, 0.3, 0.1]), rng.integers(2, 4, 2), *(rng.random(3) < 0.5))
        for _ in range(12)
    ]
    for by in range(150):
        count, shape, has_other, negates, has_out = forms[rng.integers(4 + by // 18)]
        xs = [np.float32(rng.integers(-9, 9, shape)) for _ in range(count)]
        given = [put(x, device) for x in xs]
        other, out = given if has_other else None, given if has_out else None
        if has_out and count > 1 and by % 3 == 0:
            with pytest.raises(ValueError, match="overlaps"):
                shift(given, other, by=by, negates=bool(negates), out=given[::-1])
        found = shift(given, other, by=by, negates=bool(negates), out=out)
        for x, y in zip(xs, found, strict=True):
            expected = x - x.max(-1, keepdims=True) + by + (x if has_other else 0)
            np.testing.assert_array_equal(y, -expected if negates else expected)


def test_numbers_alone_are_evaluated_in_float64(device):
    found = lw.kernel(lambda x, *, beta: x * lw.sqrt(1 - beta))(put(X, device), beta=1 - 2.0**-40)
    assert_same_bits(found, X * 2.0**-20)


def test_several_results(device):
    x, y = put(X, device), put(X[::-1].copy(), device)
    total, difference = both(x, y, out=(None, y))
    assert difference is y
    assert_same_bits(total, X + X[::-1])
    assert_same_bits(y, X - X[::-1])
    out = [x], [y]
    assert both([x], [y], out=out) is out
    assert_same_bits(y, X[::-1])


def test_a_kernel_inside_a_kernel_is_part_of_it(device):
    outer = lw.kernel(lambda x: axpy(*both(x, 1), negate=True) * axpy(lw.sqrt(4.0)))
    assert_same_bits(outer(put(X, device)), -(2 * (X + 1) + (X - 1)) * 4)
    assert "Launch" not in outer.emit(X, backend="cuda")


def test_pythons_operators_and_numpy_scalars(device):
    @lw.kernel
    def spelled(x):
        rounded = round(x / 2), math.floor(x / 2), math.ceil(x / 2)
        return np.float64(3) - x, np.int8(2) < x, 6 / +x, x**3, x**-2, x**0, abs(x) ** 0.5, *rounded

    rounded = np.round(X / 2), np.floor(X / 2), np.ceil(X / 2)
    expected = 3 - X, X > 2, 6 / X, X * X * X, 1 / (X * X), X**0, np.sqrt(abs(X)), *rounded
    for found, wanted in zip(spelled(put(X, device)), expected, strict=True):
        assert_same_bits(found, wanted)


def test_functions_take_tensors_and_lists(device):
    x = put(X, device)
    assert_same_bits(lw.max(x, 0), np.maximum(X, 0))
    assert_same_bits(lw.lerp([x], 1, weight=[0.25])[0], X + 0.25 * (1 - X))
    assert lw.fma(x, x, 1, out=x) is x
    assert_same_bits(x, X * X + 1)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "erf", "rsqrt", "sqrt", "sign", "round", "floor", "ceil"]
)
def test_each_name_is_its_function(name, device):
    x = np.linspace(-5, 5, 41, dtype=np.float32)
    expected = getattr(torch, name)(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(getattr(lw, name)(put(x, device)).numpy(), expected, rtol=3 * 2**-23)


def test_positions(device):
    place = lw.kernel(lambda x: (lw.element_index(), lw.tensor_index(), 7))
    indices, tensors, sevens = place([put(X, device), put(np.zeros((3, 7000), "f").T, device)])
    assert_same_bits(indices[1], np.arange(21000, dtype=np.uint64).reshape(3, 7000).T)
    assert_same_bits(tensors[1], np.ones((7000, 3), np.uint32))
    assert_same_bits(sevens[0], np.full(5, 7))


def test_random_bits_follow_the_seed_the_tensor_and_the_element(device):
    noise = lw.kernel(lambda x, *, seed: lw.random_bits(seed))
    xs = [put(np.zeros(4096, "f"), device)] * 2
    draws = np.array([x.numpy() for seed in (1, 2, 1) for x in noise(xs, seed=seed)])
    assert np.array_equal(draws[:2], draws[4:])
    assert len(np.unique(draws)) > 4 * 4096 - 4
    assert abs(np.unpackbits(draws[:4].view(np.uint8)).mean() - 0.5) < 0.003


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
def test_a_flag_is_raised_and_never_cleared(dtype, device):
    check = lw.kernel(lambda x, *, flag, limit: lw.raise_if(x > limit, flag))
    flag, xs = (
        scalar(0, device, dtype),
        [put(X, device), put(np.arange(20000.0, dtype="f"), device)],
    )
    for limit, expected in (19999, 0), (19998, 1), (19999, 1):
        assert check(xs, flag=flag, limit=limit) is None
        assert flag.numpy() == expected


@pytest.mark.parametrize("skip", [0, 1, np.nan])
def test_a_prologue_runs_once_for_each_tensor_unless_skipped(skip, device):
    @lw.kernel
    def count(x, *, step, total):
        lw.assign(step, step + 1)
        lw.assign(x, x * (step + 1))
        lw.assign(total, total + lw.sum(x))

    arrays = [np.ones(size, "f") for size in (30000, 0, 3)]
    xs, total = [put(x, device) for x in arrays], scalar(1, device)
    steps = [scalar(k, device, np.int32) for k in (1, 2, 3)]
    count(xs, step=steps, total=total, skip_if=scalar(skip, device))
    assert [step.numpy() for step in steps] == ([1, 2, 3] if skip else [2, 3, 4])
    assert total.numpy() == (1 if skip else 30004)
    for x, before, factor in zip(xs, arrays, (2, 3, 4), strict=True):
        assert_same_bits(x, before if skip else before * factor)


@pytest.mark.parametrize("stop", [0, 1])
def test_skip_if_is_an_early_return(stop, device):
    @lw.kernel
    def guarded(x, *, stop, reached):
        lw.assign(reached, 1)
        lw.skip_if(stop)
        lw.assign(reached, 2)
        lw.assign(x, -x)

    for given in stop, scalar(stop, device):
        x, reached = put(X, device), scalar(0, device)
        guarded(x, stop=given, reached=reached)
        assert reached.numpy() == 2 - stop
        assert_same_bits(x, X if stop else -X)


def test_empty_lists_and_tensors(device):
    assert both([], []) == ([], [])
    assert lw.kernel(lambda x: x << 1)([]) == []
    totals = lw.kernel(lambda x: (lw.sum(x), lw.amax(x), lw.amax(abs(x))))
    for nothing in [], put(X[:0], device):
        assert [total.numpy() for total in totals(nothing)] == [0, -np.inf, 0]


def test_what_is_written_gets_a_new_version(torch_device):
    @lw.kernel
    def write(x, y, *, count, factor):
        lw.assign(x, y * factor)
        lw.assign(count, count + 1)
        return y

    x, y, count, factor, out = tensors = [torch.ones(1, device=torch_device) for _ in range(5)]
    write([x], [y], count=count, factor=factor, out=([out],))
    assert [tensor._version for tensor in tensors] == [1, 0, 1, 0, 1]


def test_threads_trace_one_kernel_at_once():
    square = lw.kernel(lambda x: sum(x for _ in range(300)))
    arrays = [X.astype(dtype) for dtype in ("f4", "f8", "i4", "i8")] * 4
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(pool.map(square, arrays), arrays, strict=True):
            assert_same_bits(found, x * 300)


def test_a_kernel_is_collected():
    def make():
        itself = lw.kernel(lambda x: x if itself else None)
        itself(X)
        return weakref.ref(itself)

    reference = make()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("kind", [KeyError, TypeError, KeyboardInterrupt])
def test_an_exception_of_the_body_passes_intact(kind):
    error = kind("mine")

    @lw.kernel
    def broken(x):
        raise error

    with pytest.raises(kind) as caught:
        broken(X)
    assert caught.value is error
    assert caught.traceback[-1].name == "broken"
    assert_same_bits(axpy(X), 2 * X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda *xs: 0, r"cannot take \*xs"),
        (lambda x, **rest: 0, r"cannot take \*\*rest"),
        (lambda *, a: 0, "needs a tensor"),
        (lambda x, out: 0, "out is a call's own keyword"),
        (3, "takes a function"),
    ],
)
def test_bad_definitions(body, message):
    with pytest.raises(TypeError, match=message):
        lw.kernel(body)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x, s: x if x > 0 else -x, TypeError, r"use where\(condition, a, b\)"),
        (lambda x, s: 0 < x < 1, TypeError, "use where"),
        (lambda x, s: math.exp(x), TypeError, "not a Python number"),
        (lambda x, s: [x, x], TypeError, "returned a list"),
        (lambda x, s: (x, None), TypeError, "NoneType in its tuple"),
        (lambda x, s: x + X, TypeError, "pass it as an argument"),
        (lambda x, s: x + None, TypeError, "missing"),
        (lambda x, s: x**None, TypeError, "missing"),
        (lambda x, s: lw.cast(x, "int32") ** -1, TypeError, "needs a float"),
        (lambda x, s: x & 1, TypeError, "x has dtype float32, but a bit operation needs integers"),
        (lambda x, s: x % 2, TypeError, "a remainder needs integers"),
        (lambda x, s: (x > 0) - (x > 1), TypeError, "bools do not subtract"),
        (lambda x, s: lw.cast(x, "uint8") + 256, ValueError, "must fit uint8"),
        (lambda x, s: lw.sum(lw.sum(x)), ValueError, "reduced again"),
        (lambda x, s: lw.assign(x + 1, x), TypeError, "computed value"),
        (lambda x, s: lw.assign(s, x), ValueError, "s is a scalar, but its new value varies"),
        (lambda x, s: lw.raise_if(x > 0, x), TypeError, "x is a flag"),
        (lambda x, s: lw.skip_if(x), ValueError, "skip_if takes a scalar"),
        (lambda x, s: (lw.assign(x, 0), lw.skip_if(s)), ValueError, "must come before"),
        (lambda x, s: lw.sqrt(x, out=x), TypeError, "no out= inside a kernel"),
        (lambda x, s: axpy(x, out=x), TypeError, "no out= or skip_if= inside a kernel"),
    ],
)
def test_bad_bodies(body, error, message):
    x = X.copy()
    with pytest.raises(error, match=message):
        lw.kernel(lambda x, *, s: body(x, s))(x, s=np.zeros((), "f"))
    assert_same_bits(x, X)


@lw.kernel
def count_up(x, *, step, lr=1):
    lw.require(lr > 0, lr, "must be positive")
    lw.assign(step, step + 1)
    lw.assign(x, x * lr)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, s: axpy(), TypeError, "axpy: x is missing"),
        (lambda x, s: axpy(x, x, 2), TypeError, "scalars go by keyword"),
        (lambda x, s: axpy(x, x=x), TypeError, "x is given twice"),
        (lambda x, s: axpy(x, b=1), TypeError, "no parameter named b"),
        (lambda x, s: axpy([x, "x"]), TypeError, r"axpy: x\[1\] "),
        (lambda x, s: axpy([x, x], a=[1, "2"]), TypeError, "axpy: an entry of a "),
        (lambda x, s: axpy(x, a=2**64), ValueError, "axpy: a: .* does not fit 64 bits"),
        (lambda x, s: axpy(x, a=x), ValueError, "a has shape .*one element"),
        (lambda x, s: axpy([x, x], a=[1]), ValueError, "a has 1 numbers, but needs 2"),
        (lambda x, s: axpy(x, x[:2], out=x), ValueError, "shape"),
        (lambda x, s: axpy(x, out=x.view("i4")), TypeError, "explicit cast"),
        (lambda x, s: axpy(x, skip_if=s), ValueError, "needs out="),
        (lambda x, s: both(x, x, out=x), ValueError, "1 places, but the kernel has 2"),
        (lambda x, s: both(x, x, out=(x, x)), ValueError, "overlap"),
        (lambda x, s: count_up(x, step=s, lr=-1), ValueError, "lr is -1, but must be positive"),
        (lambda x, s: count_up(x, step=1), TypeError, "step is a number, but must be a tensor"),
        (lambda x, s: count_up([x[:2], x[2:]], step=s), ValueError, "step is written"),
        (lambda x, s: lw.detach(x), TypeError, "detach: works only inside"),
    ],
)
def test_bad_calls_write_nothing(call, error, message):
    x, s = X.copy(), np.zeros((), "f")
    with pytest.raises(error, match=message):
        call(x, s)
    assert_same_bits(x, X)
    assert s == 0


def test_a_value_lives_only_in_its_trace():
    kept = []
    lw.kernel(lambda x: kept.append(x))(X)
    with pytest.raises(ValueError, match="outside its kernel"):
        kept[0] + 1
    for body in (lambda x: x + kept[0], lambda x: kept[0], lambda x: lw.sum(kept[0])):
        with pytest.raises(ValueError, match="another trace"):
            lw.kernel(body)(X)


def test_limits(device):
    def with_parameters(count):
        names = ", ".join(f"x{k}" for k in range(count))
        return lw.kernel(eval(f"lambda {names}: ({names})[::-1]"))

    most = 16 if is_thinned(device) else 64
    found = with_parameters(most)(*(put(X + k, device) for k in range(most)))
    assert_same_bits([x.numpy() for x in found], [X + k for k in reversed(range(most))])
    with pytest.raises(ValueError, match="65 parameters, but the limit is 64"):
        with_parameters(65)
    with pytest.raises(ValueError, match="at most 64 results"):
        lw.kernel(lambda x: (x,) * 65)(X)
    with pytest.raises(ValueError, match="65536"):
        lw.kernel(lambda x: sum(x for _ in range(70000)))(X)


def test_a_dtype_equals_its_name_and_the_libraries_dtypes():
    seen = [lw.empty([1], "bfloat16").dtype]
    lw.kernel(lambda x: seen.append(x.dtype))(torch.ones(1, dtype=torch.bfloat16))
    same = "bfloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)
    others = "float16", torch.float16, np.float16, np.dtype("float16"), None, 16
    for dtype in *seen, copy.deepcopy(seen[1]):
        for other in *same, *others:
            expected = any(other is each for each in same)
            assert (dtype == other, other == dtype, dtype != other) == (
                expected,
                expected,
                not expected,
            )
        assert {"bfloat16": 1}[dtype] == 1 and repr(dtype) == "'bfloat16'"
        assert lw.asarray([1], dtype).dtype == dtype
        assert b"lanewise" not in pickle.dumps(dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: axpy(x for x in [X]), "axpy: x is a generator, but .* a list or a tuple"),
        (lambda: axpy(X, out={0: X}.values()), "axpy: out is a dict_values, but .* a list or a"),
        (lambda: lw.norm(iter([X])), "norm: tensors is a list_iterator, but .* a list or a tuple"),
        (lambda: axpy(X, negate="yes"), "axpy: negate is a str, but a kernel takes no strings"),
        (lambda: axpy([X, "X"]), r"axpy: x\[1\] is a str, but a kernel takes no strings"),
    ],
)
def test_a_generator_or_a_string_is_refused_for_what_it_is(call, message):
    with pytest.raises(TypeError, match=message):
        call()


SENDS_A_KERNEL = """
import copy, pickle, cloudpickle, lanewise as lw

GAIN = 3

@lw.kernel
def inner(x):
    return x * GAIN

@lw.kernel
def outer(x, *, bias=1):
    return inner(x) + bias

for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
    assert pickle.loads(pickle.dumps(outer, protocol)) is copy.deepcopy(outer) is outer
print(cloudpickle.dumps([outer, lw.kernel(lambda x: -x)]).hex())
"""


def test_cloudpickle_sends_a_kernel_of_the_main_module_to_another_process():
    outer, negate = pickle.loads(bytes.fromhex(python("-c", SENDS_A_KERNEL)))
    assert isinstance(outer, lw.Kernel) and outer.__name__ == "outer"
    assert_same_bits(negate(outer(X)), -(3 * X + 1))
    assert pickle.loads(pickle.dumps(axpy)) is axpy


def test_a_subclass_may_wrap_the_call():
    class Doubled(lw.Kernel):
        def __call__(self, x, **named):
            return 2 * super().__call__(x, **named)

    assert_same_bits(Doubled(lambda x, *, a: x + a)(X, a=1), 2 * (X + 1))
    with pytest.raises(TypeError, match="a is missing"):
        Doubled(lambda x, *, a: x + a)(X)
