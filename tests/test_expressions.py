"""Seeded random chains of views, gathers and arithmetic, which a GPU runs as generated kernels."""

import numpy as np
import pytest
from harness import F32, I32, I64, compare, ints, normal
from layers import Builder


def step(b, x, rank):
    """A random node on `x`, and the rank of its result."""
    random = b.random
    axis = int(random.integers(rank))
    match random.integers(8):
        case 0:
            return b.op("Transpose", x, perm=random.permutation(rank).tolist()), rank
        case 1:
            start, end, stride = [(1, 99, 1), (0, -1, 2), (-1, -99, -1), (4, 99, 1), (-2, 0, -3)][
                random.integers(5)
            ]
            return b.op(
                "Slice", b.op("Concat", x, x, x, axis=axis), ints(start), ints(end), ints(axis), ints(stride)
            ), rank
        case 2:
            return b.op("Concat", x, b.op("Neg", x), axis=axis), rank
        case 3:
            return b.op("Gather", b.op("Concat", x, x, axis=axis), random.integers(-2, 2, 4), axis=axis), rank
        case 4 if rank > 1:
            return b.op("Reshape", x, ints(*[0] * (rank - 2), -1)), rank - 1
        case 5 if rank < 5:
            return b.op("Mul", b.op("Unsqueeze", x, ints(rank)), np.arange(1, 5).astype(b.dtype)), rank + 1
        case 6:
            return b.op("Sub", x, b.op("ReduceSum", x, ints(axis))), rank
    return b.op("Add", x, b.op("Slice", x, ints(0), ints(1), ints(axis))), rank


@pytest.mark.parametrize("seed", range(40))
def test_random_chain(random, seed):
    dtype = [I32, I64, F32][seed % 3]
    b, x, rank = Builder(random, dtype), "x", 3
    for _ in range(6):
        x, rank = step(b, x, rank)
    fixed = random.choice([2, 3, 4, 8], 3)
    shapes = [np.where([seed & 1, seed & 2, seed & 4], fixed + extra, fixed) for extra in (0, 1, 4)]
    feeds = [{"x": normal(random, *shape, scale=4).round().astype(dtype)} for shape in shapes]
    compare(b.model(feeds, x), feeds)


def test_a_range_that_is_rolled_many_times(random):
    """Each roll reads the one before in two places."""
    b, feeds = Builder(random), [{"x": np.ones(count, I64)} for count in (50, 60)]
    y, _ = b.positions("x", 0)
    for _ in range(30):
        y = b.op("Concat", b.op("Slice", y, ints(3), ints(99)), b.op("Slice", y, ints(0), ints(3)), axis=0)
    compare(b.model(feeds, y), feeds)
