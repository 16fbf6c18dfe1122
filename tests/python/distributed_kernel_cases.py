"""Kernels on DTensors: more cases for distributed_cases.py. Each also runs on whole tensors."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import lanewise as lw
from gradients import flat, leaf

WHOLE, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)


@lw.kernel
def normed(x, weight, *, gain):
    scale = lw.rsqrt(lw.mean(x * x, axis=-1) + 1e-3)
    return x * scale * weight * gain, scale


@lw.kernel
def rescaled(x, scales):
    return x * lw.per_block(scales, 4), lw.amax(abs(x), block=4)


@lw.kernel
def by_column(x):
    return x * lw.index(-1)


@lw.kernel
def dropout(x):
    return lw.where(lw.uniform(1) < 0.5, x, 0)


@lw.kernel
def checked(x, *, flag):
    lw.raise_if(x > 0, flag)


@lw.kernel(by_size=True)
def by_size(x, y):
    return x + y


def on_line(case):
    """Gloo's gathers do not take CUDA tensors, so two ranks on one GPU leave these to NCCL."""

    def run(device, folder):
        if device == "cpu" or dist.get_backend() != "gloo":
            case(init_device_mesh(device, (dist.get_world_size(),)))

    run.__name__ = case.__name__
    return run


def spread(mesh, shape, *placements, seed=0):
    whole = leaf(shape, mesh.device_type, seed=seed).detach()
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def compare(function, *inputs, orders=2, prepare=lambda f: f):
    """The results have the bits of the whole tensors'. Gives the first gradients."""
    inputs = [x.requires_grad_() for x in inputs]
    wholes = [x.full_tensor().detach().requires_grad_() for x in inputs]
    found, expected = flat(prepare(function)(*inputs)), flat(function(*wholes))
    assert_close([y.full_tensor() for y in found], expected, rtol=0, atol=0)
    gradients = []
    for order in range(orders):
        # Not through full_tensor, whose own second derivative is lost in PyTorch 2.10.
        found, expected = (
            torch.autograd.grad(ys, xs, ys, create_graph=order + 1 < orders)
            for ys, xs in [(found, inputs), (expected, wholes)]
        )
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = 1e-4 * theirs.abs().max().item()
            assert_close(ours.full_tensor(), theirs, rtol=0, atol=tolerance)
        gradients.append(found)
    return gradients[0]


def norm_of(x, weight, gain):
    return normed(x, weight, gain=gain)


@on_line
def kernels_take_shards_of_whole_rows(mesh):
    for rows in 8, 7, 1:  # even, uneven, and empty on all ranks but the first
        x, weight, gain = (
            spread(mesh, *a) for a in [((rows, 6), ROWS), ((6,), WHOLE), ((), WHOLE)]
        )
        gradients = compare(norm_of, x, weight, gain)
        assert [g.placements for g in gradients] == [(ROWS,), (Partial(),), (Partial(),)]
    compare(norm_of, spread(mesh, (3, 6), WHOLE), weight, gain)
    compare(lambda x: normed([x, x * 2], 2, gain=3), spread(mesh, (2, 5, 6), Shard(1)))
    compare(lambda x: lw.sum(x, axis=0), spread(mesh, (3, 9), COLUMNS))
    compare(lambda x: lw.sum(x * x), spread(mesh, (3, 9), WHOLE))
    compare(by_column, spread(mesh, (5, 3), ROWS))
    compare(dropout, spread(mesh, (5, 3), WHOLE))
    compare(lambda x: lw.gelu(x.T), spread(mesh, (5, 3), ROWS))
    compare(lambda x: lw.tanh_(x * 2), spread(mesh, (5, 3), COLUMNS))
    compare(lambda *xs: lw.silu(xs), spread(mesh, (5,), ROWS), spread(mesh, (3, 2), WHOLE))


@on_line
def kernels_take_shards_of_whole_blocks(mesh):
    blocks = 2 * mesh.size()
    x, scales = spread(mesh, (3, 4 * blocks - 1), COLUMNS), spread(mesh, (3, blocks), COLUMNS)
    compare(rescaled, x, scales)
    compare(rescaled, spread(mesh, (5, 6), ROWS), spread(mesh, (2,), WHOLE))


@on_line
def kernels_take_meshes_of_two_axes(line):
    if line.size() == 4:
        mesh = init_device_mesh(line.device_type, (2, 2))
        rest = spread(mesh, (6,), WHOLE, WHOLE), spread(mesh, (), WHOLE, WHOLE)
        compare(norm_of, spread(mesh, (7, 6), ROWS, ROWS), *rest)
        compare(norm_of, spread(mesh, (7, 6), WHOLE, ROWS), *rest)
        compare(lw.max, spread(mesh, (5, 1), ROWS, WHOLE), spread(mesh, (3,), WHOLE, ROWS, seed=1))


@on_line
def kernels_write_to_shards(mesh):
    x, out = spread(mesh, (5, 3), ROWS), spread(mesh, (5, 3), ROWS, seed=1)
    expected = x.full_tensor().relu()
    assert lw.relu(x, out=out) is out and torch.equal(out.full_tensor(), expected)
    y = lw.max(spread(mesh, (3,), WHOLE).requires_grad_(), x)
    assert lw.relu_(x) is x and torch.equal(x.full_tensor(), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_line
def kernels_on_shards_compile(mesh):
    if mesh.size() <= 2:
        inputs = spread(mesh, (8, 6), ROWS), spread(mesh, (6,), WHOLE), spread(mesh, (), WHOLE)
        options = {"backend": "aot_eager", "fullgraph": True}
        compare(norm_of, *inputs, orders=1, prepare=lambda f: torch.compile(f, **options))


@on_line
def kernels_refuse_what_shards_cannot_give(mesh):
    if mesh.size() == 1:
        return
    x, whole = spread(mesh, (8, 6), ROWS), spread(mesh, (8, 6), WHOLE)
    columns, weight = spread(mesh, (8, 6), COLUMNS), spread(mesh, (6,), WHOLE).requires_grad_()
    plain, flag = x.full_tensor(), spread(mesh, (1,), WHOLE)
    partial = DTensor.from_local(plain, mesh, [Partial()])
    before = [t.to_local().clone() for t in (x, whole, flag)]
    for call, message in [
        (lambda: normed(columns, 1, gain=1), "normed: x is .* dimension 1, but .* reduces along"),
        (lambda: lw.sum(x, axis=0), "sum: x is .* dimension 0, but the kernel reduces along"),
        (lambda: lw.amax([whole, x]), r"amax: x\[1\] is .* reduces over whole tensors"),
        (lambda: lw.mean(x, True), "mean: x is .* reduces over whole tensors"),
        (lambda: lw.amax(columns, block=4), "amax: x is .* cut the kernel's blocks"),
        (lambda: lw.amax(x, block=(8, 2)), "amax: x is .* cut the kernel's blocks"),
        (lambda: by_column(columns), "by_column: x is .* indices or random numbers"),
        (lambda: dropout(x), "dropout: x is .* indices or random numbers"),
        (lambda: lw.cast(x, "bfloat16", "stochastic"), "cast: x is .* random numbers"),
        (lambda: normed(x, whole, gain=1), "normed: weight has placements .* beside x needs"),
        (lambda: rescaled(whole, spread(mesh, (8, 2), ROWS)), "rescaled: scales has placements"),
        (lambda: lw.relu(x, out=whole), "relu: out has placements .* beside x needs"),
        (lambda: lw.relu_(partial), "relu_: x has placements .* must be Shard or Replicate"),
        (lambda: normed(x, plain, gain=1), "normed: weight is a plain tensor beside a DTensor"),
        (lambda: checked(x, flag=flag), "checked: flag is written, but each rank"),
        (lambda: normed([x, whole], weight, gain=1), "normed: weight requires grad, but is shared"),
        (lambda: by_size(columns, spread(mesh, (48,), ROWS)), "by_size: y has another shape"),
        (lambda: lw.norm([x]), r"norm: tensors\[0\] is a DTensor"),
        (lambda: lw.bitcast(x, "int32"), "bitcast: x is a DTensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_close([t.to_local() for t in (x, whole, flag)], before, rtol=0, atol=0)


CASES = [
    kernels_take_shards_of_whole_rows,
    kernels_take_shards_of_whole_blocks,
    kernels_take_meshes_of_two_axes,
    kernels_write_to_shards,
    kernels_on_shards_compile,
    kernels_refuse_what_shards_cannot_give,
]
