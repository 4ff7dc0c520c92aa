"""Transposes at the edges of the tiles that a GPU moves them in, and other copies."""

import re

import numpy as np
import pytest
from harness import F16, F32, I64, check, ints, lowered, model, node, normal
from stand_in import StandIn


@pytest.mark.parametrize(
    "dtype, perm, shapes",
    [
        (F32, [1, 0], [(1, 1), (63, 31), (64, 32), (65, 33), (130, 97)]),
        (F32, [0, 2, 3, 1], [(3, 68, 12, 15)]),
        (F16, [0, 3, 1, 2], [(5, 9, 16, 72)]),
        (np.uint8, [2, 1, 0], [(63, 2, 65), (65, 3, 64)]),
        (I64, [3, 0, 2, 1], [(9, 6, 17, 38)]),
    ],
)
def test_transposes_between_elementwise_nodes(random, dtype, perm, shapes):
    feeds = [{"x": random.integers(0, 9, shape).astype(dtype)} for shape in shapes]
    nodes = [node("Add", "x x", "a"), node("Transpose", "a", "b", perm=perm), node("Mul", "b b", "y")]
    check(nodes, feeds, expected=lambda feed: [(2 * feed["x"]).transpose(perm) ** 2], tolerance=0)


def test_a_transpose_that_is_also_read_elsewhere(random):
    nodes = [node("Transpose", "x", "t"), node("Slice", "t last first axis last", "flipped")]
    constants = {"last": ints(-1), "first": ints(-999), "axis": ints(0)}
    check([*nodes, node("Sub", "t flipped", "y")], [{"x": normal(random, 190, 200)}], constants=constants)


def test_rows_that_lie_across_memory(random):
    check([node("Softmax", "x", "y", axis=1)], [{"x": normal(random, 2, 130, 2049)}])
    feed = {"x": normal(random, 2, 20, 120, 111), "grid": normal(random, 2, 70, 67, 2)}
    check([node("GridSample", "x grid", "y", padding_mode="reflection")], [feed], tolerance=1e-3)


@pytest.mark.parametrize("dtype, axis", [(F32, 1), (F16, 0)])
def test_the_parts_of_a_split_leave_together(random, dtype, axis):
    names = " ".join(f"y{i}" for i in range(12))
    feeds = [{"x": normal(random, *np.roll([rows, 68], 1 - axis), dtype=dtype)} for rows in (1, 171)]
    check([node("Split", "x", names, axis=axis, num_outputs=12)], feeds, names, tolerance=0)


def print_steps():
    for shape, perm in (((300, 200), [1, 0]), ((30, 20), [1, 0]), ((90, 80, 64), [1, 0, 2])):
        feed = {"x": np.zeros(shape, F32)}
        print(lowered(model([node("Transpose", "x", "y", perm=perm)], [feed]), feed))


def test_only_large_transposes_of_the_dense_axis_take_tiles(tmp_path):
    text = StandIn(tmp_path).run("from test_copy_kernels import *; print_steps()", STAND_IN_ARCHITECTURE=80)
    assert re.findall(r"^step (\w+)", text, re.MULTILINE) == ["turn", "map", "map"]
