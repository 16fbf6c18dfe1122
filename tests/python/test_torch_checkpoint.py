"""Saving and loading an optimizer."""

import pytest
import torch

import lanewise.torch as lt
from torch_support import assert_identical, snapshot, through_a_file


def train(optimizer, steps):
    [param] = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = torch.arange(6).add(step).sin().to(param)
        optimizer.step()
    return param


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(("saver", "loader"), [(lt, torch.optim), (torch.optim, lt), (lt, lt)])
def test_training_resumes_in_either_library(torch_device, name, saver, loader):
    first = getattr(saver, name)([torch.ones(6, device=torch_device)], lr=0.1, amsgrad=True)
    second = getattr(loader, name)([train(first, range(3)).clone()])
    second.load_state_dict(through_a_file(first.state_dict()))
    torch.testing.assert_close(train(second, range(3, 6)), train(first, range(3, 6)))


def test_an_old_checkpoint_has_a_plain_step_and_fewer_keys(torch_device):
    first = torch.optim.Adam([torch.ones(6, device=torch_device)], lr=0.1)
    second = lt.Adam([train(first, range(3)).clone()])
    checkpoint = through_a_file(first.state_dict())
    checkpoint["state"][0]["step"] = 3
    [group] = checkpoint["param_groups"]
    checkpoint["param_groups"] = [
        {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    ]
    second.load_state_dict(checkpoint)
    torch.testing.assert_close(train(second, [3]), train(first, [3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_a_count_of_any_dtype_goes_on_counting(dtype):
    optimizer = lt.Adam([torch.ones(6)])
    train(optimizer, [0])
    checkpoint = through_a_file(optimizer.state_dict())
    checkpoint["state"][0]["step"] = torch.tensor(256, dtype=dtype)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.state[train(optimizer, [1])]["step"].item() == 257


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wider_moments_keep_their_dtype_and_bits(torch_device, dtype):
    param = torch.ones(6, dtype=dtype, device=torch_device)
    first = lt.Adam([param], lr=0.1)
    for key in ("exp_avg", "exp_avg_sq"):
        first.state[param][key] = torch.zeros(6, device=torch_device)
    second = lt.Adam([train(first, range(3)).clone()])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert torch.equal(train(second, [3]), train(first, [3]))
    states = [optimizer.state_dict()["state"] for optimizer in (first, second)]
    assert states[1][0]["exp_avg_sq"].dtype == torch.float32
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_loading_replaces_the_state_of_a_running_optimizer(torch_device):
    optimizer = lt.Adam([torch.ones(6, device=torch_device)], lr=0.1)
    param = train(optimizer, range(2))
    saved, checkpoint = param.clone(), through_a_file(optimizer.state_dict())
    expected = train(optimizer, range(2, 5)).clone()
    param.copy_(saved)
    optimizer.load_state_dict(checkpoint)
    assert torch.equal(train(optimizer, range(2, 5)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"exp_avg": torch.zeros(5)}, r"\['exp_avg'\] has shape \(5,\), but its parameter has"),
        ({"exp_avg": 0.0}, r"\['exp_avg'\] is a float, but must be a tensor"),
        ({"exp_avg": torch.zeros(6).int()}, r"\['exp_avg'\] has dtype torch.int32"),
        ({"exp_avg": torch.zeros(6).cfloat()}, r"\['exp_avg'\] has dtype torch.complex64"),
        ({"exp_avg_sq": None}, " lacks 'exp_avg_sq'"),
        ({"step": torch.zeros(2)}, r"\['step'\] has shape \(2,\), but must have one element"),
        ({"step": "3"}, r"\['step'\] is a str, but must be a number"),
        ({"step": -1}, r"\['step'\] is -1, but must be finite and not negative"),
        ({"step": torch.tensor(torch.nan)}, r"\['step'\] is nan, but must be finite"),
        ({"exp_avg": torch.zeros(6, device="meta")}, r"\['exp_avg'\] is on the meta device"),
        ({"mu_product": torch.ones(())}, r"\['mu_product'\] is state that this optimizer cannot"),
        ({"master": torch.ones(6)}, r"\['master'\] is state that this optimizer cannot use"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(changes, message):
    optimizer = lt.Adam([torch.ones(6)], lr=0.5)
    train(optimizer, [0])
    checkpoint = through_a_file(optimizer.state_dict())
    checkpoint["state"][0].update(changes)
    checkpoint["param_groups"][0]["lr"] = 7
    train(optimizer, [1])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"Adam.load_state_dict: state\[0\]" + message):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_another_optimizers_groups_are_refused():
    optimizer = lt.Adam([torch.ones(6)])
    param = train(optimizer, [0])
    with pytest.raises(ValueError, match=r"load_state_dict: param_groups\[0\] lacks 'betas'"):
        optimizer.load_state_dict(torch.optim.SGD([torch.ones(6)]).state_dict())
    train(optimizer, [1])
    assert optimizer.state[param]["step"] == 2


def test_other_code_can_declare_state_of_its_own():
    optimizer = lt.Adam([torch.ones(6)])
    param = train(optimizer, [0])
    optimizer.state[param]["history"] = [1, 2]
    optimizer.other_state_keys = ["history"]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.state[param]["history"] == [1, 2]


def test_fused_adam_takes_a_step_count_from_the_group():
    first = lt.FusedAdam([torch.ones(6)], lr=0.1)
    second = lt.FusedAdam([train(first, range(3)).clone()])
    checkpoint = through_a_file(first.state_dict())
    [group] = checkpoint["param_groups"]
    keys = "params", "lr", "bias_correction", "betas", "eps", "weight_decay"
    step = int(checkpoint["state"][0].pop("step"))
    checkpoint["param_groups"] = [{"step": step, **{key: group[key] for key in keys}}]
    second.load_state_dict(checkpoint)
    assert torch.equal(train(second, [3]), train(first, [3]))


def test_the_users_load_hooks_see_the_state():
    optimizer = lt.Adam([torch.ones(6)])
    param, seen = train(optimizer, [0]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state[param])))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1, 3]


def test_zero_gradients_at_rate_zero_make_state_and_change_nothing(torch_device):
    param = torch.full((6,), 0.3, device=torch_device)
    before, param.grad = param.clone(), torch.zeros_like(param)
    optimizer = lt.AdamW([param], lr=0, max_grad_norm=1.0)
    optimizer.step()
    checkpoint = optimizer.state_dict()
    assert torch.equal(param, before)
    assert list(checkpoint) == ["state", "param_groups"]
    assert list(checkpoint["state"][0]) == ["step", "exp_avg", "exp_avg_sq"]
    assert "max_grad_norm" not in checkpoint["param_groups"][0]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"state_dtype": "float32"}),
        (torch.float16, {}),
    ],
)
def test_narrow_state_is_widened_so_that_it_decays(torch_device, dtype, options):
    saved = torch.ones(1, dtype=torch.bfloat16)
    saved.grad, theirs = torch.ones_like(saved), torch.optim.AdamW([saved])
    theirs.step()
    param = saved.to(torch_device, dtype, copy=True)
    param.grad, ours = torch.zeros_like(param), lt.AdamW([param], **options)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for _ in range(1000):
        ours.step()
    assert ours.state[param]["exp_avg"].dtype == torch.float32
    assert ours.state[param]["exp_avg_sq"].item() == pytest.approx(0.000368, rel=2e-3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "store",
    [
        lambda ones: ones.to_sparse(),
        lambda ones: ones[:1].expand(6),
        lambda ones: (-ones)._neg_view(),
        lambda ones: ones,
    ],
    ids=["sparse", "expanded", "negated", "shared"],
)
def test_state_that_a_step_could_not_write_to_is_copied(torch_device, store):
    def resumed(mean, square):
        optimizer = lt.Adam([torch.ones(6, device=torch_device)], lr=0.1)
        state = {"step": 2, "exp_avg": mean, "exp_avg_sq": square}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        train(optimizer, range(2))
        return snapshot(optimizer)

    ones = torch.ones(6, device=torch_device)
    expected = resumed(ones.clone(), ones.clone())
    assert_identical(resumed(store(ones), store(ones)), expected)


def test_parameters_that_were_saved_with_one_count_each_get_their_own():
    params = [torch.ones(6), torch.ones(6)]
    optimizer, step = lt.Adagrad(params), torch.tensor(3.0)
    checkpoint = optimizer.state_dict()
    checkpoint["state"] = {k: {"step": step, "sum": torch.ones(6)} for k in range(2)}
    optimizer.load_state_dict(checkpoint)
    params[0].grad = torch.ones(6)
    optimizer.step()
    assert [optimizer.state[param]["step"].item() for param in params] == [4, 3]
