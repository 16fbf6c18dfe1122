"""Rows, blocks and columns as docs/numerics.md defines them, in plain NumPy."""

import numpy as np


def tree(x, axis=-1):
    """The balanced tree over neighbours along an axis, which stays with size 1."""
    x = np.moveaxis(x, axis, -1)
    x = np.concatenate([x, np.zeros((*x.shape[:-1], int(x.shape[-1] == 0)), x.dtype)], -1)
    while x.shape[-1] > 1:
        pairs = x.shape[-1] // 2 * 2
        x = np.concatenate([x[..., 0:pairs:2] + x[..., 1:pairs:2], x[..., pairs:]], -1)
    return np.moveaxis(x + x.dtype.type(0), -1, axis)


def largest(x, axis=-1):
    return np.max(x, axis, keepdims=True, initial=-np.inf)


def smallest(x, axis=-1):
    return np.min(x, axis, keepdims=True, initial=np.inf)


def sides_of(block):
    return {-1: block} if isinstance(block, int) else {-1: block[1], -2: block[0]}


def by_blocks(reduce, x, block):
    """One element for each block: along its rows first, and then down them."""
    for axis, side in sides_of(block).items():
        side = min(side, 1 << max(x.shape[axis] - 1, 0).bit_length())
        x = np.moveaxis(x, axis, -1)
        whole = x.shape[-1] // side * side
        parts = [reduce(x[..., :whole].reshape(*x.shape[:-1], whole // side, side))[..., 0]]
        if whole < x.shape[-1]:
            parts.append(reduce(x[..., whole:]))
        x = np.moveaxis(np.concatenate(parts, -1), -1, axis)
    return x


def spread(values, shape, block):
    """Each block's value at each of its elements."""
    for axis, side in sides_of(block).items():
        values = np.take(values, np.arange(shape[axis]) // side, axis)
    return values


def column_sum(x, axes):
    """Over axes without the last: rows in order within each band, and the bands by the tree."""
    axes = sorted(axis % x.ndim for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(
        np.prod([x.shape[a] for a in axes]), np.prod(shape)
    )
    band = 32 if x.size < 2**25 else 64 if x.size < 2**27 else 128
    sums = np.zeros((-(-len(rows) // band), rows.shape[1]), x.dtype)
    for first in range(band):
        sums[: len(rows[first::band])] += rows[first::band]
    return tree(sums, 0).reshape(shape)
