"""Muon and Adafactor, against PyTorch's own cases and classes."""

import copy
import functools
import inspect
import math
import warnings

import numpy as np
import pytest
import torch
from torch.testing._internal import common_optimizers

import lanewise as lw
import lanewise.torch as lt
from lanewise import _core
from lanewise.torch import _matrix_optimizers
from support import assert_same_bits, put, scalar
from torch_support import (
    assert_identical,
    parameters,
    parameters_of,
    random,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

DATABASE = {info.name: info for info in common_optimizers.optim_db}
MATRICES = [(3, 5), (40, 24), (24, 40), (40, 24), (1, 7), (7, 1), (16, 16)]
SHAPES = {
    "Muon": MATRICES,
    "Adafactor": [(), (7,), *MATRICES, (2, 3, 70, 5), (3, 2, 1, 1), (70, 2100)],
}
BOTH = pytest.mark.parametrize("name", SHAPES)


def make(library, name, device, dtype=torch.float32, **options):
    return getattr(library, name)(parameters(device, dtype, SHAPES[name]), **options)


def assert_follows(ours, theirs, message=None, rtol=2e-5):
    """The state agrees to rounding, and so does the way that each parameter has come.

    For Muon that is the rounding of bfloat16, over five iterations that each amplify it.
    """
    (params, state), (expected, expected_state) = snapshot(ours), snapshot(theirs)
    close = {"rtol": rtol, "atol": rtol / 4, "check_device": False, "msg": message}
    torch.testing.assert_close(state, expected_state, **close)
    if not isinstance(ours, torch.optim.Muon):
        return torch.testing.assert_close(params, expected, **close)
    starts = parameters("cpu", params[0].dtype, [param.shape for param in params])
    for found, wanted, start in zip(params, expected, starts, strict=True):
        assert (found.cpu() - wanted.cpu()).norm() <= 0.03 * (wanted.cpu() - start).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@BOTH
def test_pytorchs_inputs(torch_device, name, dtype):
    cases = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(
        torch_device, dtype, DATABASE[name]
    )
    assert cases
    for case in cases:
        plain = {k: x for k, x in case.kwargs.items() if k not in ("foreach", "differentiable")}
        ours = make(lt, name, torch_device, dtype, **case.kwargs)
        theirs = make(torch.optim, name, "cpu", dtype, **plain)
        for optimizer in ours, theirs:
            train(optimizer, range(7))
        message = functools.partial("{}: {}".format, case.kwargs)
        assert_follows(ours, theirs, message, 1e-11 if dtype == torch.float64 else 2e-5)


@BOTH
def test_pytorchs_errors(torch_device, name):
    for case in DATABASE[name].optim_error_inputs_func(device=torch_device, dtype=torch.float32):
        given = case.optimizer_error_input
        params = parameters(torch_device, shapes=MATRICES) if given.params is None else given.params
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            optimizer = getattr(lt, name)(params, **given.kwargs)
            if case.error_on == common_optimizers.OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()


@BOTH
def test_the_arguments_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (lt, torch.optim))
    assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.default) for p in theirs.values()
    ]
    assert "max_grad_norm" in ours


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", {"nesterov": False, "weight_decay": 0, "lr": 0.1}),
        ("Muon", {"ns_steps": 0, "adjust_lr_fn": "match_rms_adamw"}),
        ("Muon", {"ns_steps": 1}),
        ("Muon", {"ns_steps": 2, "momentum": 0.0, "eps": 100.0}),
        ("Adafactor", {"eps": (2.0, 3.0), "lr": 0.5}),
        ("Adafactor", {"eps": (0.0, 0.0), "beta2_decay": 0.0, "d": 4.0}),
    ],
    ids=str,
)
def test_groups_layouts_and_missing_gradients(torch_device, name, options, monkeypatch):
    monkeypatch.setattr(_matrix_optimizers, "_LARGEST_BATCH", 1000)
    pair = []
    for library, device in (lt, torch_device), (torch.optim, "cpu"):
        params = parameters(device, shapes=SHAPES[name])
        params[3] = params[3].mT.contiguous().mT
        groups = [{"params": params[:2], "lr": 0.03}, {"params": params[2:], **options}]
        pair.append(getattr(library, name)(groups))
        for step in range(6):
            set_gradients(params, step)
            params[step].grad = None
            pair[-1].step()
    assert_follows(*pair)


@pytest.mark.parametrize("shape", [(48, 20), (20, 48)])
def test_muon_steps_along_the_singular_vectors_of_the_gradient(torch_device, shape):
    param = torch.zeros(shape, device=torch_device)
    param.grad = random(shape, 0).to(torch_device) * 1e-4
    lt.Muon([param], lr=1, ns_coefficients=(1.5, -0.5, 0), ns_steps=20).step()
    left, _, right = torch.linalg.svd(param.grad.cpu().double(), full_matrices=False)
    expected = -math.sqrt(max(shape[0] / shape[1], 1)) * left @ right
    assert (param.cpu() - expected).norm() < 0.03 * expected.norm()


def test_muon_takes_one_batch_of_products_for_each_shape(torch_device, monkeypatch):
    shapes = []
    monkeypatch.setattr(_matrix_optimizers, "_orthogonalize", lambda x, *_: shapes.append(x.shape))
    train(lt.Muon(parameters(torch_device, shapes=[(4, 2), (2, 4), (4, 2), (4, 2)])), range(2))
    assert shapes == [(3, 4, 2), (1, 2, 4)] * 2


@BOTH
def test_the_step_unscales_clips_and_skips(torch_device, name):
    ours = make(lt, name, torch_device, lr=0.02, max_grad_norm=30.0)
    theirs = make(torch.optim, name, "cpu", lr=0.02)
    scaler = lt.GradScaler(torch_device.split(":")[0], init_scale=64.0)
    scaler.scale(torch.ones((), device=torch_device))
    for step, size in enumerate([np.inf, 1, 0.01, np.nan, 2, 0.05]):
        before = snapshot(ours)
        set_gradients(parameters_of(ours), step, size * scaler.get_scale())
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped.item() == (not np.isfinite(size))
        if np.isfinite(size):
            set_gradients(parameters_of(theirs), step, size)
            torch.nn.utils.clip_grad_norm_(parameters_of(theirs), 30.0)
            theirs.step()
        elif step > 0:
            assert_identical(snapshot(ours), before)
    assert ours.skipped_steps.item() == 2
    assert_follows(ours, theirs)


@pytest.mark.parametrize(("saver", "loader"), [(lt, torch.optim), (torch.optim, lt), (lt, lt)])
@BOTH
def test_checkpoints_pass_both_ways(torch_device, name, saver, loader):
    first = make(saver, name, torch_device, lr=0.02)
    second = getattr(loader, name)([param.clone() for param in train(first, range(3))])
    second.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in first, second:
        train(optimizer, range(3, 6))
    assert_follows(second, first)
    if saver is loader:
        assert_identical(snapshot(second), snapshot(first))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s[2].pop("col_var"), r"state\[2\] lacks 'col_var'"),
        (lambda s: s[1].pop("variance"), r"state\[1\] lacks 'variance'"),
        (lambda s: s[2].update(row_var=torch.ones(3)), r"shape \(3,\), but needs \(3, 1\)"),
        (lambda s: s[2].update(row_var=3), "must be a tensor of floats"),
        (lambda s: s[1].update(row_var=torch.ones(1)), r"not for a parameter of shape \(7,\)"),
        (lambda s: s[2].update(variance=torch.ones(3, 5)), "not for a parameter of shape"),
    ],
)
def test_adafactor_refuses_a_damaged_checkpoint(damage, message):
    optimizer = make(lt, "Adafactor", "cpu")
    train(optimizer, [0])
    before, checkpoint = snapshot(optimizer), through_a_file(optimizer.state_dict())
    damage(checkpoint["state"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)


@BOTH
def test_a_checkpoint_that_lacks_a_hyperparameter_is_refused(name):
    optimizer = make(lt, name, "cpu")
    train(optimizer, [0])
    for key in optimizer.defaults.keys() - {"foreach", "differentiable"}:
        checkpoint = through_a_file(optimizer.state_dict())
        del checkpoint["param_groups"][0][key]
        with pytest.raises(ValueError, match=rf"param_groups\[0\] lacks '{key}'"):
            optimizer.load_state_dict(checkpoint)
        assert key in optimizer.param_groups[0]


@pytest.mark.parametrize("steps_before", [0, 2])
def test_muon_names_an_added_parameter_that_is_no_matrix(steps_before):
    optimizer = make(lt, "Muon", "cpu")
    train(optimizer, range(steps_before))
    optimizer.add_param_group({"params": [torch.ones(2, 2), torch.ones(3)]})
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"Muon: params\[8\] has shape \(3,\), but must be a"):
        train(optimizer, [5])
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("Muon", {"lr": math.nan}),
        ("Muon", {"ns_steps": 100}),
        ("Muon", {"ns_coefficients": (1, 2)}),
        ("Adafactor", {"d": 0.5}),
        ("Adafactor", {"beta2_decay": 0.5}),
    ],
    ids=str,
)
def test_a_bad_hyperparameter_is_named_and_nothing_is_written(name, bad, steps_before):
    optimizer = make(lt, name, "cpu")
    train(optimizer, range(steps_before))
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(bad)
    with pytest.raises(ValueError, match=f"(?i){name}: {min(bad)}"):
        train(optimizer, [5])
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@BOTH
def test_master_weights_give_the_bits_of_float32(torch_device, name, dtype):
    narrow = make(lt, name, torch_device, dtype, master_weights=True)
    wide = getattr(lt, name)([param.float() for param in parameters_of(narrow)])
    pairs = list(zip(parameters_of(narrow), parameters_of(wide), strict=True))
    for step in range(4):
        set_gradients(parameters_of(narrow), step)
        for param, master in pairs:
            master.grad = param.grad.float()
        narrow.step()
        wide.step()
    for param, master in pairs:
        state = narrow.state[param]
        if dtype == torch.bfloat16:
            bits = param.float().view(torch.int32) + state["master_remainder"].int()
        assert_identical(state["master"] if "master" in state else bits.view(torch.float32), master)


def test_adafactor_in_bfloat16_has_pytorchs_eps_and_factors_that_do_not_stall(torch_device):
    param = torch.zeros(2, 3, dtype=torch.bfloat16, device=torch_device)
    optimizer = lt.Adafactor([param], lr=1, eps=(None, 1), rounding="stochastic")
    param.grad = torch.full_like(param, 2**-10)
    optimizer.step()
    assert (param == -(2**-10) / torch.finfo(torch.bfloat16).eps).all()
    assert optimizer.state[param]["row_var"].dtype == torch.float32


@BOTH
def test_a_steady_step_takes_the_short_way(torch_device, name, monkeypatch):
    shapes = [*SHAPES[name][:3], (0, 4), (4, 0)]
    mixed = [
        p for t in (torch.float32, torch.bfloat16) for p in parameters(torch_device, t, shapes)
    ]
    optimizer = getattr(lt, name)(mixed, rounding="stochastic")
    train(optimizer, [0])
    monkeypatch.setattr(optimizer, "_step_in_general", pytest.fail)
    with torch.autocast(torch_device.split(":")[0], torch.float16):
        assert all(param.isfinite().all() for param in train(optimizer, [1]))


@BOTH
def test_no_value_is_read_on_the_host(torch_device, name):
    def reads(optimizer):
        set_gradients(parameters_of(optimizer), 0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            optimizer.step()
            optimizer.step()
        return any(event.name == "aten::item" for event in profile.events())

    assert not reads(make(lt, name, torch_device, max_grad_norm=1.0))
    assert not reads(lt.Joint([make(lt, name, torch_device)], max_grad_norm=1.0))
    assert reads(make(torch.optim, "Adafactor", torch_device))


@BOTH
def test_a_cuda_graph_replays_it_so_it_never_waits(torch_device, name):
    if torch_device == "cpu":
        pytest.skip("graphs are CUDA's")
    replayed = make(lt, name, torch_device, max_grad_norm=1.0)
    train(replayed, [0])
    eager, graph = copy.deepcopy(replayed), torch.cuda.CUDAGraph()
    set_gradients(parameters_of(eager), 0)
    with torch.cuda.graph(graph):
        replayed.step()
    for _ in range(4):
        graph.replay()
        eager.step()
    assert_identical(snapshot(replayed), snapshot(eager))


RULES = {
    "adafactor": (_core.adafactor_rule(), [0.02, -0.8, None, 1e-3, 1.0, 0.1, False]),
    "muon": (_core.muon_rule(), [0.02, 0.1, 0.95, True, 1e-7]),
}


def hundred_steps(name, device):
    """Without PyTorch, so without Muon's products: it steps by its normalized direction."""
    rule, numbers = RULES[name]
    shapes, rng = [(5,), (300, 260), (2, 3, 260)], np.random.default_rng(0)
    precision = _core.Precision("bfloat16", "stochastic", 7)

    def tensors():
        return [put(rng.standard_normal(shape, np.float32), device) for shape in shapes]

    def zeros(declared, shape):
        dtype = declared.dtype_for(np.dtype(np.float32), precision)
        if dtype and declared.suits_rank(len(shape), precision):
            return put(np.zeros(declared.shape_for(shape), dtype), device)

    params, grads = tensors(), [tensors() for _ in range(3)]
    state = [[zeros(each, shape) for shape in shapes] for each in rule.state_lists()]
    stepper, norm, skipped = _core.Stepper(rule), scalar(0, device), scalar(0, device)
    for step in range(100):
        lists = _core.Lists([params, grads[step % 3], *state], [len(shapes)])
        stepper.run(lists, [(x,) for x in numbers], precision, 50.0, None, None, norm, skipped)
    return [x.numpy() for each in [[norm], params, *state] for x in each if x is not None]


@pytest.mark.parametrize("name", RULES)
def test_a_hundred_steps_give_the_bits_of_one_cpu_thread(device, name, cpu_settings):
    lw.set_num_threads(3)
    found = hundred_steps(name, device)
    lw.set_num_threads(1)
    lw.set_simd_target(lw.simd_targets()[-1])
    for ours, expected in zip(found, hundred_steps(name, "cpu"), strict=True):
        assert np.isfinite(expected).all() and expected.any()
        assert_same_bits(ours, expected)
