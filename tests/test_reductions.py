"""Reductions, scans and scatters at the sizes where a GPU changes from one kernel to another."""

import numpy as np
import pytest
from harness import F16, F32, I64, check, ints, node

LENGTHS = [1, 31, 33, 1023, 1025, 4100, 70001]


@pytest.mark.parametrize(("dtype", "width"), [(F32, 1), (F32, 12), (F16, 8), (I64, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(random, dtype, width, axis):
    nodes = [
        node("ReduceSum", "x axis", "sum"),
        node("ReduceMax", "x axis", "most"),
        node("ArgMin", "x", "at", axis=axis),
    ]
    feeds = [
        {"x": random.integers(-3, 4, (n, width, 4) if axis == 0 else (width, n, 4)).astype(dtype)}
        for n in LENGTHS
    ]
    nodes.append(node("ReduceSum", "x inner", "rows"))

    def expected(feed):
        x = feed["x"]
        sums = [x.sum(axes, F32, keepdims=True).astype(dtype) for axes in (axis, (1, 2))]
        return sums[0], x.max(axis, keepdims=True), x.argmin(axis, keepdims=True), sums[1]

    check(nodes, feeds, "sum most at rows", {"axis": ints(axis), "inner": ints(1, 2)}, expected=expected)


@pytest.mark.parametrize("mode", [0, 1])
def test_running_sums(random, mode):
    nodes = [node("CumSum", "x axis", "y", reverse=mode, exclusive=mode)]
    shapes = [(3, 16, 2), (2, 17, 1), (1, 513, 3), (2, 9001, 1), (130, 20, 130)]
    check(nodes, [{"x": random.integers(-9, 9, shape)} for shape in shapes], constants={"axis": I64(1)})


def test_scatter_adds_in_order(random):
    feeds = [
        {
            "x": np.zeros((5, 3), F32),
            "at": random.integers(0, 5, (n, 1)),
            "new": random.standard_normal((n, 3), F32),
        }
        for n in (1, 700)
    ]
    check([node("ScatterND", "x at new", "y", reduction="add")], feeds)
