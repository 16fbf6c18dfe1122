"""What each rank runs for test_torch_distributed.py: DEVICE BACKEND RANKS FOLDER.

Each case also trains alone on whole tensors, and compares.
"""

import copy
import datetime
import math
import os
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import distributed_fuse_cases
import distributed_kernel_cases
import lanewise as lw
import lanewise.torch as lt
from torch_support import ALL, assert_identical, parameters, parameters_of, random, set_gradients

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
# Even, uneven, and empty on all ranks but the first.
SHAPES = [(4, 2), (7, 3), (1, 5), (9001,)]


def whole(x):
    if x.dtype == torch.int16:  # which no collective takes
        x = x.int()
    return (on_cpu(x).full_tensor() if isinstance(x, DTensor) else x).detach().cpu()


def on_cpu(x):
    """Gloo gathers on the CPU, and only it lets two ranks share a GPU."""
    if x.is_cpu or dist.get_backend() != "gloo":
        return x
    mesh = init_device_mesh("cpu", x.device_mesh.shape)
    shard = x.to_local().detach().cpu()
    return DTensor.from_local(shard, mesh, x.placements, shape=x.shape, stride=x.stride())


def everything(optimizer):
    params = parameters_of(optimizer)
    states = [{key: whole(x) for key, x in optimizer.state[param].items()} for param in params]
    return [whole(param) for param in params], states


def split(x, mesh, placements):
    """Without communication, since every rank has the whole. None leaves a plain tensor."""
    if placements is None:
        return x.clone()
    return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)


def started_scaler(device):
    scaler = lt.GradScaler(device, init_scale=64.0)
    scaler.scale(torch.ones((), device=device))
    return scaler


def compare(device, layouts, name, dtype=torch.float32, unscales_first=False, reductions=1, **more):
    """Trains split and whole. In the third step one element overflows, on the last shard alone."""
    params = parameters(device, dtype, SHAPES)
    shards = [split(x, *layout) for x, layout in zip(params, layouts, strict=True)]
    alone, together = (getattr(lt, name)(x, **ALL[name], **more) for x in (params, shards))
    scalers = started_scaler(device), started_scaler(device)
    for step in range(5):
        set_gradients(params, step, 64)
        if step == 2:
            params[1].grad[-1, -1] = math.inf
        for shard, param, layout in zip(shards, params, layouts, strict=True):
            shard.grad = split(param.grad, *layout)
        for optimizer, scaler in zip((alone, together), scalers, strict=True):
            if unscales_first:
                scaler.unscale_(optimizer)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                scaler.step(optimizer)
            scaler.update()
        assert all_reduce.call_count == reductions
        assert together.step_skipped.item() == (step == 2)
        if step != 2 and not unscales_first:
            torch.testing.assert_close(together.grad_norm, alone.grad_norm, rtol=1e-6, atol=0)
    assert (scalers[1].get_scale(), together.skipped_steps.item()) == (32, 1)
    for shard in shards:
        for value in together.state[shard].values():
            if isinstance(shard, DTensor) and value.dim() > 0:
                assert value.placements == shard.placements
    return everything(together), everything(alone)


def line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def every_optimizer_matches_one_process(device, folder):
    layouts = [(line(device), [Shard(0)])] * 4
    for name in ("AdamW", "LAMB") if device != "cpu" else ALL:
        options = {"max_grad_norm": 20.0, "reductions": 1 + (name == "LAMB")}
        torch.testing.assert_close(*compare(device, layouts, name, **options), **CLOSE)


def a_joint_has_one_norm_and_its_matrix_optimizers_fall_back(device, folder):
    if device != "cpu" and dist.get_backend() == "gloo":  # PyTorch's code gathers on the device
        return

    def make(x):
        optimizers = lt.Muon(x[:1], lr=0.01), lt.Adafactor(x[1::2]), lt.AdamW(x[2:3], eps=0.01)
        return lt.Joint(optimizers, max_grad_norm=20.0)

    params, layout = parameters(device, shapes=SHAPES), (line(device), [Shard(0)])
    shards = [split(x, *layout) for x in params]
    alone, together = make(params), make(shards)
    for step in range(4):
        set_gradients(params, step)
        if step == 2:
            params[3].grad[-1] = math.inf
            together.load_state_dict(copy.deepcopy(together.state_dict()))
        for shard, param in zip(shards, params, strict=True):
            shard.grad = split(param.grad, *layout)
        alone.step()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*sharded, so PyTorch's own code runs")
            together.step()
    assert together.skipped_steps.item() == 1
    (found, states), (expected, expected_states) = everything(together), everything(alone)
    torch.testing.assert_close([found[1:], states], [expected[1:], expected_states], **CLOSE)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2e-3)  # products in bfloat16


def a_users_reduction_is_refused_and_weights_are_averaged(device, folder):
    class Normed(lt.KernelOptimizer):
        kernel = lw.kernel(lambda p, g: p - g / lw.amax(abs(g), per_tensor=True))

    param, average = (split(random((7, 3), k).to(device), line(device), [Shard(0)]) for k in (0, 1))
    param.grad = param.clone()
    with pytest.raises(ValueError, match="has a reduction, so its parameters cannot be sharded"):
        Normed([param]).step()
    lt.get_ema_multi_avg_fn(0.75)([average], [param], 1)
    torch.testing.assert_close(whole(average), 0.75 * random((7, 3), 1) + 0.25 * random((7, 3), 0))


def unscaling_first_shares_the_overflow(device, folder):
    layouts = [(line(device), [Shard(0)])] * 4
    assert_identical(*compare(device, layouts, "AdamW", unscales_first=True, reductions=0))


def shards_of_rows_get_the_noise_of_one_process(device, folder):
    mesh = line(device)
    layouts = [(mesh, [Replicate()])] + [(mesh, [Shard(0)])] * 3
    for options in {"rounding": "stochastic"}, {"master_weights": True}:
        assert_identical(*compare(device, layouts, "AdamW", torch.bfloat16, **options))


def mixed_layouts(device):
    if dist.get_world_size() < 4:
        mesh = line(device)
        return [[(mesh, [Replicate()]), (mesh, [Shard(1)]), (mesh, None), (mesh, [Shard(0)])]]
    grid = init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "inner"))
    hybrid = [(grid, [Replicate(), Shard(0)])] * 4
    both = [(grid["outer"], [Shard(0)]), (grid, [Shard(0), Shard(1)])]
    return [hybrid, [*both, (grid, [Replicate(), Shard(1)]), (grid, [Shard(0), Shard(0)])]]


def a_replica_counts_once(device, folder):
    for layouts in mixed_layouts(device):
        for name in "AdamW", "LAMB":
            options = {"max_grad_norm": 20.0, "reductions": 1 + (name == "LAMB")}
            torch.testing.assert_close(*compare(device, layouts, name, **options), **CLOSE)


def clipping_functions_take_shards(device, folder):
    for layouts in mixed_layouts(device):
        for order in 2, 1, 3, math.inf:
            params = parameters(device, shapes=SHAPES)
            shards = [split(x, *layout) for x, layout in zip(params, layouts, strict=True)]
            set_gradients(params, 0)
            for shard, param, layout in zip(shards, params, layouts, strict=True):
                shard.grad = split(param.grad, *layout)
            # PyTorch's own float32 sum is less accurate than ours.
            expected = torch.nn.utils.get_total_norm(
                [x.grad.double() for x in params], order
            ).float()
            torch.nn.utils.clip_grads_with_norm_(params, 1.0, expected)
            torch.testing.assert_close(lt.clip_grad_norm_(shards, 1.0, order).to_local(), expected)
            lt.clip_grad_value_(shards, 0.01)
            torch.nn.utils.clip_grad_value_(params, 0.01)
            grads = ([whole(x.grad) for x in each] for each in (shards, params))
            torch.testing.assert_close(*grads)


def columns_get_noise_of_their_own(device, folder):
    mesh = line(device)
    param = split(torch.ones(100, 40, dtype=torch.bfloat16, device=device), mesh, [Shard(1)])
    param.grad = torch.full_like(param, -(2**-8))
    lt.SGD([param], lr=1, rounding="stochastic").step()
    pieces = whole(param).chunk(mesh.size(), 1)
    for piece in pieces[1:]:
        assert 0.4 < (piece == pieces[0]).float().mean() < 0.6


def partial_gradients_are_added_up(device, folder):
    mesh = line(device)
    param = split(torch.zeros(3, device=device), mesh, [Replicate()])
    param.grad = DTensor.from_local(torch.ones(3, device=device), mesh, [Partial()])
    lt.SGD([param], lr=1).step()
    assert param.to_local().tolist() == [-mesh.size()] * 3


def model_on(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
    return torch.nn.Sequential(*layers).to(device, dtype)


def trains_like_one_process(device, wrap):
    """In the third step the last rank's loss overflows."""
    rank, size = dist.get_rank(), dist.get_world_size()
    alone = model_on(device)
    together = wrap(copy.deepcopy(alone))
    theirs = torch.optim.AdamW(alone.parameters(), lr=0.05)
    ours = lt.AdamW(together.parameters(), lr=0.05, max_grad_norm=0.1)
    scaler = started_scaler(device)
    for step in range(6):
        batch = random((size, 4, 5), step).to(device)
        factor = math.inf if step == 2 and rank == size - 1 else 1
        scaler.scale(together(batch[rank]).square().mean() * factor).backward()
        scaler.step(ours)
        scaler.update()
        ours.zero_grad()
        assert ours.step_skipped.item() == (step == 2)
        if step != 2:
            alone(batch).square().mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
            theirs.step()
            theirs.zero_grad()
            torch.testing.assert_close(ours.grad_norm, norm, **CLOSE)
    torch.testing.assert_close(everything(ours), everything(theirs), **CLOSE, check_device=False)


def ddp(device, folder):
    trains_like_one_process(device, torch.nn.parallel.DistributedDataParallel)


def fsdp2(device, folder):
    trains_like_one_process(device, lambda model: fully_shard(model, mesh=line(device)))


def low_precision_run(device, mesh):
    model = model_on(device, torch.bfloat16)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    options = {"rounding": "stochastic", "state_dtype": "bfloat16", "master_weights": True}
    return model, lt.AdamW(model.parameters(), lr=0.01, **options)


def step_through(optimizer, steps):
    for step in steps:
        for k, param in enumerate(parameters_of(optimizer)):
            grad = random(param.shape, 10 * step + k).to(param.device, param.dtype)
            is_split = isinstance(param, DTensor)
            param.grad = split(grad, param.device_mesh, param.placements) if is_split else grad
        optimizer.step()
    return everything(optimizer)


def checkpoints_reshard(device, folder):
    """Saved from one layout, and resumed in others, to the bits of an unbroken run."""
    meshes = [None, line(device)]
    if dist.get_world_size() == 4:
        meshes.append(init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards")))
    expected = step_through(low_precision_run(device, None)[1], range(6))
    for index, saver in enumerate(meshes):
        model, optimizer = low_precision_run(device, saver)
        step_through(optimizer, range(3))
        path = f"{folder}/checkpoint{index}"
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
        for loader in meshes:
            model, optimizer = low_precision_run(device, loader)
            saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(saved, checkpoint_id=path)
            set_state_dict(
                model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
            )
            assert_identical(step_through(optimizer, range(3, 6)), expected)


def a_checkpoint_of_int16_remainders_loads_in_place(device, folder):
    """Saved as the release did, and loaded with no call of load_state_dict."""
    mesh, path = line(device), f"{folder}/in_place"
    expected = step_through(low_precision_run(device, None)[1], range(6))
    model, optimizer = low_precision_run(device, mesh)
    step_through(optimizer, range(3))
    state = torch.optim.Optimizer.state_dict(optimizer)["state"]
    assert state[0]["master_remainder"].dtype == torch.int16
    dcp.save({"m": model.state_dict(), "o": state}, checkpoint_id=path)
    for how in "kept", "dropped", "copied":
        model, optimizer = low_precision_run(device, mesh)
        step_through(optimizer, [9])
        saved = {"m": model.state_dict(), "o": optimizer.state_dict()["state"]}
        other = optimizer.state_dict()["state"]
        loaded = copy.deepcopy(saved) if how == "copied" else saved
        dcp.load(loaded, checkpoint_id=path)
        if how == "copied":
            model.load_state_dict(loaded["m"])
            for name, own in saved["o"].items():
                for key, tensor in own.items():
                    tensor.copy_(loaded["o"][name][key])
        if how == "dropped":
            del saved, loaded
        assert_identical(step_through(optimizer, range(3, 6)), expected)
        held = [{key: whole(x) for key, x in state.items()} for state in other.values()]
        assert_identical(held, expected[1])

    memory = weakref.ref(other[0]["master_remainder"]._local_tensor)
    del other
    assert memory() is None


def coded_run(device, mesh, bits=8):
    torch.manual_seed(0)
    layers = torch.nn.Linear(1024, 6), torch.nn.Conv1d(7, 5, 5), torch.nn.Linear(3, 1)
    model = torch.nn.Sequential(*layers).to(device, torch.bfloat16)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, lt.AdamW(model.parameters(), lr=0.01, master_weights=True, state_bits=bits)


def coded_shards_have_the_bits_of_one_process(device, folder):
    """Unbroken, resharded from a checkpoint, gathered, and loaded into wider state."""
    if device != "cpu" and dist.get_backend() == "gloo":  # which cannot gather there
        return
    alone, mesh = coded_run(device, None)[1], line(device)
    halfway = copy.deepcopy(step_through(alone, range(3)))
    expected = step_through(alone, range(3, 6))

    model, optimizer = coded_run(device, mesh)
    assert_identical(step_through(optimizer, range(3)), halfway)
    assert halfway[1][0]["exp_avg_scales"].shape == (6, 32)
    path, full = f"{folder}/coded", StateDictOptions(full_state_dict=True)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
    gathered = copy.deepcopy(get_state_dict(model, optimizer, options=full))
    assert_identical(list(gathered[1]["state"].values()), halfway[1])

    def loaded(mesh, saved=None, bits=8):
        model, optimizer = coded_run(device, mesh, bits)
        options = saved and full
        if saved is None:
            saved = get_state_dict(model, optimizer)
            dcp.load(dict(zip("mo", saved, strict=True)), checkpoint_id=path)
        weights, state = copy.deepcopy(saved)
        set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
        )
        return optimizer

    for resumed in loaded(None), loaded(mesh), loaded(mesh, gathered):
        assert_identical(step_through(resumed, range(3, 6)), expected)

    def widened_and_coded_again(coded):
        wide = lt.AdamW(parameters_of(coded), master_weights=True)
        wide.load_state_dict(coded.state_dict())
        coded.load_state_dict(wide.state_dict())
        return everything(wide), everything(coded)

    assert_identical(widened_and_coded_again(optimizer), widened_and_coded_again(loaded(None)))


def shards_may_not_cut_a_block(device, folder):
    mesh = line(device)
    param = random((3, 64 * mesh.size()), 0).to(device)
    shard = split(param, mesh, [Shard(1)])
    ones = [lt.AdamW([x], state_bits=8) for x in (param, shard)]
    (expected, [state]), (found, [sharded_state]) = (step_through(x, [0]) for x in ones)
    assert_identical([found, sharded_state["exp_avg_scales"]], [expected, state["exp_avg_scales"]])
    if mesh.size() > 1:
        with pytest.raises(ValueError, match=r"params\[0\] has shape .* whole rows, or"):
            lt.AdamW([split(param[:, : 48 * mesh.size()], mesh, [Shard(1)])], state_bits=8)


def state_that_is_not_sharded_alike_is_refused(device, folder):
    alone, together = (low_precision_run(device, mesh)[1] for mesh in (None, line(device)))
    step_through(alone, [0])
    try:
        together.load_state_dict(alone.state_dict())
    except ValueError as error:
        assert "state[0]['exp_avg'] has placements None, but its parameter has" in str(error)
    else:
        raise AssertionError("not refused")


CASES = [
    every_optimizer_matches_one_process,
    a_joint_has_one_norm_and_its_matrix_optimizers_fall_back,
    a_users_reduction_is_refused_and_weights_are_averaged,
    unscaling_first_shares_the_overflow,
    shards_of_rows_get_the_noise_of_one_process,
    a_replica_counts_once,
    clipping_functions_take_shards,
    columns_get_noise_of_their_own,
    partial_gradients_are_added_up,
    state_that_is_not_sharded_alike_is_refused,
    *distributed_kernel_cases.CASES,
    *distributed_fuse_cases.cases(whole),
    ddp,
    checkpoints_reshard,
    a_checkpoint_of_int16_remainders_loads_in_place,
    coded_shards_have_the_bits_of_one_process,
    shards_may_not_cut_a_block,
    fsdp2,
]


def run(rank, device, backend, ranks, folder):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message=".*own code runs")
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store, timeout = dist.FileStore(f"{folder}/store", ranks), datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    for case in CASES:
        case(device, folder)
        os.write(1, f"passed {case.__name__}\n".encode())
    dist.destroy_process_group()


def main(device, backend, ranks, folder):
    """Forked, so that PyTorch is imported once."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    arguments = device, backend, int(ranks), folder
    torch.multiprocessing.start_processes(run, arguments, int(ranks), start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
