"""Sorts, running totals and scatters, at the edges of the runs and chunks that a GPU cuts lines into."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, check, ints, node


def extremes(x, count, axis, largest):
    """As a stable sort has them, with NaN above all numbers."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    places = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(count), axis)
    return [np.take_along_axis(x, places, axis), places]


def with_ties(random, shape, dtype):
    x = random.integers(-400, 400, shape).astype(dtype)
    if x.dtype.kind == "f":
        for odd in (np.nan, -0.0, np.inf, -np.inf):
            x.flat[random.integers(0, x.size, 3)] = odd
    return x


@pytest.mark.parametrize("dtype, largest", [(F32, 1), (F16, 0), (I64, 1), (F64, 0), (I32, 0)])
def test_top_k_around_the_lengths_of_runs(random, dtype, largest):
    sizes = [(3, 2), (4, 4), (5, 3), (511, 511), (513, 9), (2048, 2048), (2049, 2049), (4097, 50)]
    sizes += [(16385, 16385), (16385, 2100), (40000, 7)] if dtype in (F32, F64) else []
    feeds = [{"x": with_ties(random, (3, length, 2), dtype), "k": ints(count)} for length, count in sizes]
    check(
        [node("TopK", "x k", "y at", axis=1, largest=largest)],
        feeds,
        "y at",
        expected=lambda feed: extremes(feed["x"], feed["k"][0], 1, largest),
        tolerance=0,
    )


@pytest.mark.parametrize("backwards", [0, 1])
def test_running_sums_around_the_lengths_of_chunks(random, backwards):
    shapes = [(2, 16, 3), (2, 17, 3), (2, 2049, 3), (2, 8192, 2), (3, 8193, 2), (2, 300001, 2)]
    shapes += [(2, 64, 16), (2, 65, 17), (3, 1031, 40)]
    feeds = [{"x": random.integers(-9, 9, shape).astype(F32)} for shape in shapes]
    running = node("CumSum", "x axis", "y", reverse=backwards, exclusive=backwards)
    check([running], feeds, constants={"axis": np.array(1)}, tolerance=0)


@pytest.mark.parametrize("length", [12, 2052, 10242])
def test_running_sums_of_dense_lines(random, length):
    feed = {"x": random.integers(-9, 9, (3, length))}
    check([node("CumSum", "x axis", "y")], [feed], constants={"axis": np.array(1)})


def test_true_elements_of_a_large_mask(random):
    check([node("NonZero", "x", "y")], [{"x": random.random((1025, 516)) < 0.2}])


@pytest.mark.parametrize("axis", [0, 1])
def test_scattered_elements_meet_within_their_line(random, axis):
    def feed(*shape):
        updates = random.integers(-9, 9, shape).astype(F32)
        return {"x": np.ones(shape, F32), "at": random.integers(-3, 3, shape), "updates": updates}

    scatter = node("ScatterElements", "x at updates", "y", axis=axis, reduction="add")
    check([scatter], [feed(5, 7), feed(2050, 3), feed(3, 2050)], tolerance=0)


def test_scattered_rows_move_in_groups_of_lanes(random):
    def feed(count):
        updates = random.integers(-9, 9, (count, 12)).astype(F32)
        return {"x": np.ones((40, 12), F32), "at": random.integers(0, 37, (count, 1)), "updates": updates}

    check([node("ScatterND", "x at updates", "y", reduction="add")], [feed(3), feed(2049)], tolerance=0)
