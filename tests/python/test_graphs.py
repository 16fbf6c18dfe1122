"""A kernel's identity in compiled and exported graphs."""

import gc
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import lanewise as lw
from gradients import assert_same_gradients, leaf
from graph_cases import Calls, X, act_with


def run_process(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_saved_graphs_and_inductors_cache_serve_another_process(tmp_path):
    script = Path(__file__).with_name("graph_cases.py")
    first, second = (run_process(tmp_path, script, name, tmp_path) for name in ("first", "second"))
    assert json.loads(first) == [[0, 2]]
    assert json.loads(second) == [[0, 2], [2, 0]]  # a changed kernel, and then the first one


def keys_of(function, *inputs):
    graph = make_fx(function, tracing_mode="fake")(*inputs or (X,)).graph
    return [node.args[0] for node in graph.nodes if "lanewise" in str(node.target)]


def key_of(body):
    kernel = lw.kernel(body)
    inputs = X, X[:, :1].clone(), torch.ones(1)
    return keys_of(lambda x, y, s: kernel(x, y, s=s, out=torch.empty_like(x)), *inputs)[0]


BODIES = [
    lambda x, y, *, s: x + y,
    lambda x, y, *, s: x - y,
    lambda x, y, *, s: y - x,
    lambda x, y, *, s: x + lw.detach(y),
    lambda x, y, *, s: x + lw.per_block(y, 4),
    lambda x, y, *, s: x + lw.per_block(y, 8),
    lambda x, y, *, s: x + 0.0,
    lambda x, y, *, s: x + 1e-30,
    lambda x, y, *, s: lw.exp(x),
    lambda x, y, *, s: lw.log(x),
    lambda x, y, *, s: x + lw.sum(x),
    lambda x, y, *, s: x + lw.sum(x, True),
    lambda x, y, *, s: x + lw.sum(x, axis=-1),
    lambda x, y, *, s: x + lw.mean(x, axis=-1),
    lambda x, y, *, s: x + lw.amax(x, axis=-1),
    lambda x, y, *, s: x + lw.sum(x, block=2),
    lambda x, y, *, s: x + lw.sum(x, block=(2, 2)),
    lambda x, y, *, s: x + lw.index(0),
    lambda x, y, *, s: x + lw.index(1),
    lambda x, y, *, s: lw.cast(x, "bfloat16"),
    lambda x, y, *, s: lw.cast(x, "bfloat16", "toward_zero"),
    lambda x, y, *, s: lw.skip_if(s > 0) or x + y,
    lambda x, y, *, s: lw.skip_if(s > 1) or x + y,
    lambda x, y, *, s: lw.assign(s, 1) or x + y,
    lambda x, y, *, s: lw.assign(s, 2) or x + y,
    lambda x, y, *, s: lw.raise_if(x > 0, s) or x + y,
    lambda x, y, *, s: lw.raise_if(x > 1, s) or x + y,
]


def test_a_key_is_what_a_kernel_computes():
    keys = list(map(key_of, BODIES))
    assert len(set(keys)) == len(BODIES)
    assert list(map(key_of, BODIES)) == keys


def test_a_key_has_the_constants_of_the_call():
    act = act_with(2)
    shifts = [0, 0.0, -0.0, False, 1, float("nan"), -float("nan"), 2**63]
    keys = keys_of(lambda x: [act(x, shift=shift) for shift in shifts])
    assert len(set(keys)) == len(shifts)


def test_a_key_tells_gradients_apart_and_finds_them_again():
    from lanewise._autograd import operator

    def gradients(x, y):
        found = []
        for k in range(2):
            inputs = [x.detach(), y.detach()]
            result = lw.max(*inputs[:k], inputs[k].requires_grad_(), *inputs[k + 1 :])
            found += torch.autograd.grad(result, inputs[k], x)
        return found

    traced = make_fx(gradients, tracing_mode="fake")(X, -X)
    assert len(set(keys_of(gradients, X, -X))) == 3
    operator._launch_for.cache_clear()
    assert_close(traced(X, -X), gradients(X, -X), rtol=0, atol=0)


def test_the_first_format_of_keys_is_still_read():
    out = torch.empty(3, 4)
    key = (
        "v1:{'name': 'leaky_relu', 'choices': {}, 'derivation': [], 'digest': '', 'leaves': "
        "[('read', 0), ('float', '3fe0000000000000'), None, ('written', 0)], "
        "'lengths': (None, None, None, None), 'parameters': 2}"
    )
    torch.ops.lanewise.launch(key, [X], [out], [])
    assert torch.equal(out, torch.where(X > 0, X, X / 2))
    with pytest.raises(RuntimeError, match="cannot read the key 'act#3'; export the graph again"):
        torch.ops.lanewise.launch("act#3", [X], [out], [])


def test_a_graph_keeps_its_kernel_but_not_for_ever():
    from lanewise._autograd import operator

    kernels = [act_with(5)]
    alive, expected = weakref.ref(kernels[0]), kernels[0](X, shift=1)
    exported = torch.export.export(Calls(lambda x: kernels[0](x, shift=1)), (X,), strict=True)
    kernels.clear()
    torch.compiler.reset()
    gc.collect()
    assert torch.equal(exported.module()(X), expected)
    key = keys_of(lambda x: lw.relu(x))[0]
    for number in range(operator._KEPT_LAUNCHES):
        operator._launch_for(key + " " * number)
    del exported
    gc.collect()
    assert alive() is None


def test_a_saved_kernel_is_not_trusted_at_other_dtypes():
    act = act_with(6)
    traced = make_fx(lambda x: act(x, shift=1), tracing_mode="fake")(X)
    with pytest.raises(RuntimeError, match=r"act: .* at least for these dtypes"):
        traced(X.double())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_reductions_compile(torch_device, backend):
    def ours(x):
        tops = lw.amax([x, 2 * x], per_tensor=True)
        return lw.sum(x), lw.mean(x, axis=-1), tops, lw.amin(x, dim=0), lw.sum(x, block=(1, 2))

    def theirs(x):
        tops, pairs = torch.stack([x.max(), 2 * x.max()]), x[:, ::2] + x[:, 1::2]
        return x.sum(), x.mean(-1, keepdim=True), tops, x.amin(0, keepdim=True), pairs

    torch.compiler.reset()
    function = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    assert_same_gradients(function, theirs, leaf((5, 6), torch_device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(function, theirs, leaf((7, 10), torch_device))
