"""Every built-in function takes its arguments one way, and its stub says which."""

import inspect
import pickle
from pathlib import Path

import mypy.api
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise._operation import FUNCTIONS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_describes_itself(name):
    function = getattr(lw, name)
    assert name in lw.__all__
    assert function.__doc__.startswith(f"{name}{inspect.signature(function)}\n\n")
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lw.relu(x, x), "relu: takes 1 positional arguments, but got 2"),
        (lambda x: lw.relu_(x, out=x), "relu_: has no parameter named out"),
        (lambda x: lw.gelu(x, aproximate="tanh"), "gelu: has no parameter named aproximate"),
        (lambda x: lw.gelu(x, 1), "gelu: approximate is a int, but must be a string"),
        (lambda x: lw.max(x, a=x), "max: a is given twice"),
        (lambda x: lw.threshold(x, value=1), "threshold: threshold is missing"),
        (lambda x: lw.cast(x, "int8", saturate="no"), "cast: saturate is a str, but must be True"),
        (lambda x: lw.cast(x, "f16"), "cast: dtype is 'f16', but must be one of"),
    ],
)
def test_a_wrong_argument_is_named(call, message, requires_grad):
    with pytest.raises(TypeError, match=message):
        call(torch.ones(3, requires_grad=requires_grad))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_none_is_refused_unless_it_is_the_default(name):
    function, x = FUNCTIONS[name], np.ones(4, np.float32)
    first = {"split_words": x.astype(np.float64), "join_words": x.view(np.uint32), "where": x > 0}
    others = {"dtype": "int32", "low": 1, "min": 0, "rounding": "stochastic", "cos": x, "sin": x}
    parameters = inspect.signature(function).parameters.values()
    good = {
        p.name: others.get(p.name, 1 if p.default is p.empty else p.default) for p in parameters
    }
    good[next(iter(good))] = first.get(name, x)
    function(**good)
    for parameter in parameters:
        if parameter.default is not None:
            with pytest.raises(TypeError, match=f"^{name}: "):
                function(**good | {parameter.name: None})


def test_only_stochastic_rounding_reads_the_seed():
    x = np.ones(3, np.float32)
    assert lw.cast(x, "int8", seed=[1, 2]).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="seed has 2 numbers"):
        lw.cast(x, "int8", "stochastic", seed=[1, 2])


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_function_without_a_derivative_breaks_a_compiled_graph():
    def function(x):
        return lw.bitcast(lw.relu(x) + 1, "int32") + 1, lw.norm(x)

    x = torch.tensor([-3.0, 4.0])
    found, norm = torch.compile(function, backend="eager")(x)
    assert (found.tolist(), norm.item()) == ([0x3F800001, 0x40A00001], 5)


PROGRAM = """
import lanewise as lw

x = lw.empty([3])
high, low = lw.split_words(lw.cast(lw.gelu(x, approximate="tanh", out=x), "float64"))
lw.gelu(x, aproximate="tanh")  # type: ignore[call-arg]
lw.relu_(x, out=x)  # type: ignore[call-arg]
lw.norm(x, order=2)  # type: ignore[call-arg]
lw.unscale_(x, x, scale=2.0, inv_scale=2.0)  # type: ignore[call-arg]
lw.cast(x, "int8", saturate="yes")  # type: ignore[arg-type]
lw.jelu(x)  # type: ignore[attr-defined]
"""


def test_mypy_refuses_a_misspelt_keyword(tmp_path):
    """Each of the program's `ignore` comments must be needed."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {Path(__file__).parents[2] / 'python'}\ncache_dir = /dev/null\n"
        "warn_unused_ignores = True\nfollow_imports = silent\nno_site_packages = True\n"
        "[mypy-numpy]\nignore_missing_imports = True\n"
    )
    report, errors, status = mypy.api.run(
        [f"--config-file={tmp_path}/mypy.ini", f"{tmp_path}/program.py"]
    )
    assert status == 0, report + errors
