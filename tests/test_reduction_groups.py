"""Reductions over the same rows, with the elementwise work around them, which a GPU runs as one kernel."""

import os
import re

import numpy as np
import pytest
from harness import F16, F32, F64, ON_GPU, compare, ints, lowered, model, node, normal
from layers import Builder
from stand_in import StandIn

# A standard score, clipped by the range of its row, with a weight for each place in the row.
STANDARDISE = [
    node("ReduceMean", "x axis", "mean"),
    node("Sub", "x mean", "centered"),
    node("Abs", "centered", "distance"),
    node("ReduceMax", "distance axis", "most"),
    node("ReduceSum", "distance axis", "all"),
    node("Add", "most all", "sum"),
    node("Add", "sum one", "spread"),
    node("Div", "centered spread", "score"),
    node("Mul", "score weight", "y"),
]
POOL = [
    node("Shape", "x", "shape"),
    node("Expand", "mask shape", "spread"),
    node("Mul", "x spread", "kept"),
    node("ReduceSum", "kept axis", "sum", keepdims=0),
    node("ReduceSum", "spread axis", "count", keepdims=0),
    node("Div", "sum count", "mean"),
    node("LpNormalization", "mean", "y"),
]


def standardise(feed, axis):
    centered = feed["x"].astype(F64) - feed["x"].mean(axis, F64, keepdims=True)
    spread = abs(centered).max(axis, keepdims=True) + abs(centered).sum(axis, keepdims=True) + 1
    return centered / spread * feed["weight"]


def log_sum_exp(feed, axis):
    return np.log(np.exp(feed["x"].astype(F64)).sum(axis, keepdims=True))


def inputs(random, shapes, axis, dtype):
    return [
        {
            "x": normal(random, *shape, dtype=dtype) + dtype(2),
            "weight": normal(random, *[n if i == axis else 1 for i, n in enumerate(shape)], dtype=dtype)
            * dtype(min(shape[axis], 1000)),
        }
        for shape in shapes
    ]


def both(feeds, axis, dtype):
    nodes = [*STANDARDISE, node("ReduceLogSumExp", "x axis", "z")]
    return model(nodes, feeds, "y z", {"axis": ints(axis), "one": dtype(1)})


def check_both(feeds, axis, dtype):
    def expected(feed):
        return [oracle(feed, axis).astype(dtype) for oracle in (standardise, log_sum_exp)]

    compare(both(feeds, axis, dtype), feeds, expected=expected)


@pytest.mark.parametrize(("dtype", "width"), [(F32, 3), (F16, 100), (F32, 1026), (F32, 40000)])
def test_rows_of_one_width(random, dtype, width):
    counts = [1, 37] + [min(1500, 6_000_000 // width)] * ON_GPU
    check_both(inputs(random, [(rows, width) for rows in counts], 1, dtype), 1, dtype)


def test_rows_of_changing_width(random):
    shapes = [(5, width) for width in (1, 31, 256, 257, 2048, 2049, 20001, 70001)]
    check_both(inputs(random, shapes, 1, F32), 1, F32)


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 3, 5), (2, 3, 129)],
        [(1, 65, 36), (9, 65, 36)],
        [(2, 1, 12), (1, 129, 12), (3, 1024, 12), (1, 1025, 12)],
    ],
)
def test_columns(random, shapes):
    check_both(inputs(random, shapes, 1, F32), 1, F32)


def test_a_nan_stays_in_its_row(random):
    feeds = inputs(random, [(4, 70)], 1, F32)
    feeds[0]["x"][2, 69] = np.nan
    check_both(feeds, 1, F32)


def sentences(random):
    return [
        {
            "x": normal(random, batch, length, 40),
            "mask": random.uniform(0.5, 1, (batch, length, 1)).astype(F32),
        }
        for batch, length in [(2, 7), (3, 130)]
    ]


def test_mean_pooling(random):
    feeds = sentences(random)
    compare(model(POOL, feeds, constants={"axis": ints(1)}), feeds)


def draw_graph(random):
    """On tensors [batch, 8, 8] and their statistics. Values stay whole numbers, so results are exact."""
    b, values = Builder(random), ["x", "y"]

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def rounded(x):
        return b.op("DequantizeLinear", b.op("QuantizeLinear", x, 2.0, np.int8(3)), 2.0, np.int8(3))

    def product(x, y):
        whole = b.op("Shape", "x")
        return b.op("MatMul", rounded(b.op("Expand", x, whole)), rounded(b.op("Expand", y, whole)))

    def combined(x, y):
        return b.op(pick("Add", "Sub", "Max", "Mul"), x, y)

    def reduced(x):
        axes = ints(*pick(*[usual] * 8, (2,), (0, 2)))
        return b.op(pick("ReduceSum", "ReduceMax", "ReduceMin"), x, axes)

    usual = pick((2,), (1,), (1, 2), (0,))
    steps = [combined, lambda x, y: combined(x, reduced(y)), lambda x, y: combined(reduced(x), y)] * 3
    steps += [lambda x, y: reduced(x), lambda x, y: rounded(x), product]
    steps += [lambda x, y: b.op("Transpose", x, perm=[0, 2, 1])]
    while len(values) < 10:
        x, y = (values[-min(random.geometric(0.4), len(values))] for _ in range(2))
        values.append(b.op("Clip", pick(*steps)(x, y), -99.0, 99.0))
    feeds = [{name: random.integers(-9, 9, (n, 8, 8)).astype(F32) for name in "xy"} for n in (3, 1, 37)]
    return model(b.nodes, feeds, " ".join(values[-1 : -pick(2, 6) : -4]), b.constants), feeds


@pytest.mark.parametrize("seed", range(int(os.environ.get("ORT_MLX_GRAPHS", 8))))
def test_random_groups(random, seed):
    compare(*draw_graph(random), tolerance=0)


def print_steps():
    random = np.random.default_rng(0)
    feeds = inputs(random, [(4, 70)], 1, F32)
    print(lowered(both(feeds, 1, F32), feeds[0]))
    feeds = sentences(random)
    print(lowered(model(POOL, feeds, constants={"axis": ints(1)}), feeds[0]))


def test_each_group_is_one_kernel(tmp_path):
    text = StandIn(tmp_path).run("from test_reduction_groups import *; print_steps()")
    assert re.findall(r"^step (\w+)", text, re.MULTILINE) == ["reductions"] * 4
