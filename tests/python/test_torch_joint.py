"""Several optimizers as one, beside PyTorch's stepped in turn."""

import copy
import math
import pickle

import pytest
import torch

import lanewise as lw
import lanewise.torch as lt
from torch_support import (
    assert_identical,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

SHAPES = [(6, 4), (4, 6), (7,), (), (3, 5), (9001,)]


def members(library, device, first="Adafactor", dtype=torch.float32):
    params = parameters(device, dtype, SHAPES)
    groups = [{"params": params[2:4]}, {"params": params[4:5], "weight_decay": 0.5}]
    return [
        getattr(library, first)(params[:2], lr=0.02),
        library.AdamW(groups, lr=0.1, eps=0.01),
        library.SGD(params[5:], lr=0.1, momentum=0.9),
    ]


@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("limit", [None, 30.0])
def test_one_norm_one_scaler_and_one_schedule(torch_device, limit, unscales_first):
    joint, theirs = lt.Joint(members(lt, torch_device), limit), members(torch.optim, "cpu")
    params = [param for each in theirs for param in parameters_of(each)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.8) for x in (joint, *theirs)]
    scaler = lt.GradScaler(torch_device.split(":")[0], init_scale=64.0)
    scaler.scale(torch.ones((), device=torch_device))
    for step, size in enumerate([math.inf, 1, 0.1, math.nan, 2, 1]):
        set_gradients(parameters_of(joint), step, size * scaler.get_scale())
        if unscales_first:
            scaler.unscale_(joint)
        scaler.step(joint)
        scaler.update()
        if math.isfinite(size):
            set_gradients(params, step, size)
            norm = torch.nn.utils.clip_grad_norm_(params, limit or math.inf)
            assert joint.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
            for each in (*theirs, *schedules):
                each.step()
    assert (joint.skipped_steps.item(), scaler.get_scale()) == (2, 16)
    found, expected = list(map(snapshot, joint.optimizers)), list(map(snapshot, theirs))
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=5e-6, check_device=False)


@pytest.mark.parametrize("place", [0, 2, 5])
def test_a_nan_anywhere_stops_all(torch_device, place):
    joint = lt.Joint(members(lt, torch_device, "Muon"), max_grad_norm=1.0)
    params = train(joint, range(2))
    before = snapshot(joint)
    params[place].grad.view(-1)[0] = math.nan
    joint.step()
    assert_identical(snapshot(joint), before)
    assert (joint.step_skipped.item(), joint.skipped_steps.item()) == (1, 1)
    train(joint, [3])
    assert joint.step_skipped.item() == 0 and not torch.equal(params[0], before[0][0])


def test_without_a_limit_it_is_its_optimizers_in_turn_and_leaves_them_as_they_were(torch_device):
    joint = lt.Joint(members(lt, torch_device, "Muon"))
    apart = members(lt, torch_device, "Muon")
    for step in range(3):
        params = [param for each in apart for param in parameters_of(each)]
        for each in params, parameters_of(joint):
            set_gradients(each, step)
            each[5].grad = None
        for each in (*apart, joint):
            each.step()
    assert_identical(list(map(snapshot, joint.optimizers)), list(map(snapshot, apart)))
    assert (
        list(joint.state)
        == parameters_of(joint)[:5]
        == [p for p in joint.state if p in joint.state]
    )
    for ours, theirs in zip(joint.optimizers, apart, strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    joint.zero_grad()
    assert all(param.grad is None for param in parameters_of(joint))


def test_the_gradients_are_read_for_one_norm_only(torch_device, monkeypatch):
    joint = lt.Joint(members(lt, torch_device, "Muon"), max_grad_norm=1.0)
    train(joint, [0])
    for each in joint.optimizers:
        monkeypatch.setattr(each, "_step_in_general", pytest.fail)
    train(joint, [1])
    assert joint.grad_norm > 1 and all(each.grad_norm.isnan() for each in joint.optimizers)


def test_one_checkpoint(torch_device):
    def make():
        return lt.Joint(members(lt, torch_device, "Muon"), max_grad_norm=1.0)

    first, resumed = make(), make()
    first.param_groups[2]["lr"] = 0.3
    torch._foreach_copy_(parameters_of(resumed), train(first, range(3)))
    checkpoint = through_a_file(first.state_dict())
    assert [group["params"] for group in checkpoint["param_groups"]] == [[0, 1], [2, 3], [4], [5]]
    resumed.load_state_dict(checkpoint)
    copies = [resumed, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    for joint in first, *copies:
        joint.param_groups[0]["lr"] = 0.01  # as a scheduler would
        train(joint, range(3, 6))
        assert joint.optimizers[0].param_groups[0]["lr"] == 0.01
        assert_identical(snapshot(joint), snapshot(first))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state"][5].update(momentum_buffer=torch.ones(2)), r"SGD.*state\[5\].*shape"),
        (lambda c: c["param_groups"].pop(), "has 3 groups, but the optimizers have 4"),
    ],
)
def test_a_checkpoint_is_loaded_by_all_or_by_none(damage, message):
    joint = lt.Joint(members(lt, "cpu"))
    train(joint, [0])
    checkpoint = through_a_file(joint.state_dict())
    damage(checkpoint)
    joint.param_groups[0]["lr"] = 0.5
    train(joint, [1])
    before = snapshot(joint)
    with pytest.raises(ValueError, match=message):
        joint.load_state_dict(checkpoint)
    assert_identical(snapshot(joint), before)
    assert joint.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("group", [0, 2, 3])
def test_a_step_that_one_refuses_writes_nothing(torch_device, group, steps_before):
    joint = lt.Joint(members(lt, torch_device, "Muon"), max_grad_norm=1.0)
    train(joint, range(steps_before))
    before = snapshot(joint)
    joint.param_groups[group]["lr"] = -1
    with pytest.raises(ValueError, match=r"lr.* is -1"):
        train(joint, [1])
    assert_identical(snapshot(joint), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: setattr(x, "max_grad_norm", -1.0), "max_grad_norm is -1.0, but must be"),
        (lambda x: setattr(x, "max_grad_norm", math.nan), "max_grad_norm is nan, but must be"),
        (
            lambda x: x.optimizers[1].add_param_group({"params": parameters_of(x)[:1]}),
            r"optimizers\[1\] shares a parameter with optimizers\[0\]",
        ),
    ],
)
def test_what_the_constructor_refuses_is_refused_later_too(change, message):
    joint = lt.Joint(members(lt, "cpu"), max_grad_norm=1.0)
    train(joint, [0])
    change(joint)
    before = snapshot(joint)
    with pytest.raises(ValueError, match=f"Joint: {message}"):
        train(joint, [1])
    assert_identical(snapshot(joint), before)


def test_a_hook_of_one_optimizer_sees_unscaled_gradients():
    joint, seen = lt.Joint(members(lt, "cpu")), []
    params, scaler = parameters_of(joint), lt.GradScaler("cpu", init_scale=64.0)
    joint.optimizers[1].register_step_pre_hook(lambda *_: seen.append(params[3].grad.item()))
    scaler.scale(params[3].requires_grad_() * 3).backward()
    scaler.step(joint)
    assert seen == [3]


@pytest.mark.filterwarnings("ignore:.*own code runs", "ignore:Sparse invariant")
def test_an_optimizer_that_falls_back_takes_the_same_clip():
    dense, sparse = torch.zeros(1), torch.zeros(2)
    joint = lt.Joint([lt.SGD([dense], lr=1), lt.SGD([sparse], lr=1)], max_grad_norm=1.0)
    for bad in 0, math.nan:
        dense.grad, sparse.grad = torch.tensor([3.0 + bad]), torch.tensor([0, 4.0]).to_sparse()
        joint.step()
        assert [*dense.tolist(), *sparse.tolist()] == pytest.approx([-0.6, 0, -0.8])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda a, b: lt.Joint([]), "optimizers is empty"),
        (lambda a, b: lt.Joint([lt.SGD([a])], 0), "max_grad_norm is 0"),
        (lambda a, b: lt.Joint([lt.SGD([a]), torch.optim.SGD([b])]), r"\[1\] is a torch.optim"),
        (lambda a, b: lt.Joint([lt.Joint([lt.SGD([a])])]), "and no Joint"),
        (lambda a, b: lt.Joint([lt.SGD([a]), lt.SGD([b, a])]), r"\[1\] shares a parameter"),
        (lambda a, b: lt.Joint([lt.SGD([a], max_grad_norm=1)]), r"\[0\] has max_grad_norm"),
        (lambda a, b: lt.Joint([lt.SGD([a])]).add_param_group({"params": b}), "no groups of its"),
    ],
)
def test_a_mistake_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=f"Joint: .*{message}"):
        misuse(torch.ones(1), torch.ones(1))


def test_a_cuda_graph_replays_it_so_it_never_waits(torch_device):
    if torch_device == "cpu":
        pytest.skip("graphs are CUDA's")
    replayed = lt.Joint(members(lt, torch_device, "Muon"), max_grad_norm=1.0)
    train(replayed, [0])
    eager, graph = copy.deepcopy(replayed), torch.cuda.CUDAGraph()
    set_gradients(parameters_of(eager), 0)
    with torch.cuda.graph(graph):
        replayed.step()
    for _ in range(4):
        graph.replay()
        eager.step()
    assert_identical(snapshot(replayed), snapshot(eager))


def test_a_hundred_steps_give_the_bits_of_one_cpu_thread(torch_device, cpu_settings):
    def run(device, threads):
        lw.set_num_threads(threads)
        joint = lt.Joint(members(lt, device), max_grad_norm=3.0)
        train(joint, range(100))
        return snapshot(joint), joint.grad_norm

    assert_identical(run(torch_device, 3), run("cpu", 1))


def test_a_hooks_error_is_raised_and_nothing_steps_twice(torch_device):
    params = [torch.zeros(4, device=torch_device) for _ in range(2)]
    first, second = (lt.SGD([param], lr=1) for param in params)
    joint = lt.Joint([first, second])
    for param in params:
        param.grad = torch.ones_like(param)
    joint.step()
    errors = [ValueError("once")]

    def hook(*_):
        if errors:
            raise errors.pop()

    first.register_step_post_hook(hook)
    with pytest.raises(ValueError, match="once"):
        joint.step()
    assert [param[0].item() for param in params] == [-2, -1]
