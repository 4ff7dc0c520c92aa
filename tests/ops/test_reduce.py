"""Reductions, the places of extremes, running sums, and losses."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, Counting, check, ints, model, node, normal, session

REDUCTIONS = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Min": np.min,
    "Max": np.max,
    "Mean": np.mean,
    "L1": lambda x, *more: np.sum(abs(x), *more),
    "SumSquare": lambda x, *more: np.sum(x * x, *more),
    "L2": lambda x, *more: np.sqrt(np.sum(x * x, *more)),
    "LogSum": lambda x, *more: np.log(np.sum(x, *more)),
    "LogSumExp": lambda x, *more: np.log(np.sum(np.exp(x), *more)),
}


def all_reductions(inputs, names=REDUCTIONS, **attributes):
    return [node(f"Reduce{name}", inputs, name, **attributes) for name in names], " ".join(names)


@pytest.mark.parametrize(
    ("dtype", "axes", "keep"),
    [(F32, [-1], 1), (F32, [], 0), (F16, [0, 2], 0), (F64, [1], 1), (I64, [2, 1], 0)],
)
def test_reductions(random, dtype, axes, keep):
    high = 4 if dtype == I64 else 1.5
    feeds = [{"x": random.uniform(1, high, random.integers(1, 5, 3)).astype(dtype)} for _ in range(4)]
    nodes, outputs = all_reductions("x axes", keepdims=keep)

    def expected(feed):
        results = [f(feed["x"].astype(F64), tuple(axes) or None) for f in REDUCTIONS.values()]
        return [np.asarray(np.expand_dims(y, axes) if keep else y).astype(dtype) for y in results]

    check(nodes, feeds, outputs, {"axes": ints(*axes)}, expected=expected)


def test_axes_at_run_time_and_empty_input(random):
    cases = [((2, 3), [0]), ((2, 3), [1]), ((2, 3), []), ((0, 3), [0]), ((0, 3), [1]), ((2, 3), [1, -1])]
    cases += [((), [0]), ((), [-1])]
    feeds = [{"x": abs(normal(random, *shape)), "axes": ints(*axes)} for shape, axes in cases]
    nodes, outputs = all_reductions("x axes", noop_with_empty_axes=1)
    check(nodes, feeds, outputs)


def test_large_and_infinite_elements():
    x = np.array([[1000, 1000], [-np.inf, -np.inf], [np.inf, 1], [-np.inf, -2000], [np.nan, 1]], F32)
    nodes, outputs = all_reductions("x axes", ["LogSumExp", "Max", "Min"], keepdims=0)
    with np.errstate(invalid="ignore"):
        wanted = [np.logaddexp(*x.T), x.max(1), x.min(1)]
    check(nodes, [{"x": x}], outputs, {"axes": ints(1)}, expected=lambda _: wanted)


def test_half_precision_has_wide_intermediates():
    nodes, outputs = all_reductions("x", ["L2", "Mean", "LogSum"], keepdims=0)
    wanted = [F16(30000), F16(300), F16(np.log(3e6))]
    check(nodes, [{"x": np.full(10000, 300, F16)}], outputs, expected=lambda _: wanted)


def test_long_sums_stay_accurate(random):
    x = random.uniform(1, 2, (500_000, 2)).astype(F32)
    nodes = [node("ReduceSum", "x", "all", keepdims=0), node("ReduceMean", "x axes", "columns", keepdims=0)]
    wanted = [F32(x.sum(dtype=F64)), x.mean(0, dtype=F64).astype(F32)]
    check(nodes, [{"x": x}], "all columns", {"axes": ints(0)}, expected=lambda _: wanted, tolerance=3e-5)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.uint64])
def test_extremes_of_other_types(random, dtype):
    x = random.integers(0, 2 if dtype is bool else 2**64, (40, 3), np.uint64).astype(dtype)
    nodes, outputs = all_reductions("x axes", ["Min", "Max"], keepdims=0)
    check(nodes, [{"x": x}], outputs, {"axes": ints(1)}, expected=lambda _: [x.min(1), x.max(1)])


@pytest.mark.parametrize(("dtype", "axis", "keep"), [(F32, -1, 0), (I32, 0, 1), (np.uint8, 1, 0)])
def test_places_of_extremes_with_ties(random, dtype, axis, keep):
    nodes = [
        node(op, "x", f"{op}{last}", axis=axis, keepdims=keep, select_last_index=last)
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ]
    feeds = [{"x": random.integers(-2, 2, random.integers(1, 9, 3)).astype(dtype)} for _ in range(4)]
    check(nodes, feeds, "ArgMax0 ArgMax1 ArgMin0 ArgMin1")


@pytest.mark.parametrize(("op", "dtype"), [("CumSum", F32), ("CumSum", I64), ("CumProd", F64)])
def test_running_totals(random, op, dtype):
    nodes = [node(op, "x axis", f"y{i}", exclusive=i & 1, reverse=i >> 1) for i in range(4)]
    shapes = {0: (5, 3), -1: (2, 9), 1: (3, 0)}
    feeds = [
        {"x": normal(random, *shape, scale=2, dtype=dtype), "axis": I32(axis)}
        for axis, shape in shapes.items()
    ]
    check(nodes, feeds, "y0 y1 y2 y3", opset=26)


def loss_feed(random, batch, classes, *more):
    labels = random.integers(0, classes, (batch, *more))
    labels.flat[1::3] = -100
    return {
        "x": normal(random, batch, classes, *more, scale=5),
        "t": labels,
        "w": random.random(classes, F32),
    }


@pytest.mark.parametrize(
    ("reduction", "inputs"), [("mean", "x t w"), ("mean", "x t"), ("sum", "x t"), ("none", "x t w")]
)
def test_losses(random, reduction, inputs):
    def expected(feed):
        x, counts = feed["x"], feed["t"] >= 0
        labels = feed["t"] * counts
        weights = counts * (feed["w"][labels] if "w" in inputs else F32(1))
        logs = x - np.log(np.exp(x).sum(1, keepdims=True))
        losses = [-np.take_along_axis(each, labels[:, None], 1)[:, 0] * weights for each in (x, logs)]
        if reduction != "none":
            losses = [each.sum() / (weights.sum() if reduction == "mean" else 1) for each in losses]
        return [*losses, logs]

    settings = {"reduction": reduction, "ignore_index": -100}
    nodes = [
        node("NegativeLogLikelihoodLoss", inputs, "a", **settings),
        node("SoftmaxCrossEntropyLoss", inputs, "b logs", **settings),
    ]
    feeds = [loss_feed(random, *shape) for shape in ((4, 3), (2, 7, 3, 2), (1, 1))]
    check(nodes, feeds, "a b logs", expected=expected)


def test_new_sizes_reuse_the_plan(random):
    nodes, outputs = all_reductions("x axes")
    nodes += [node("ArgMax", "x", "last", select_last_index=1), node("Hardmax", "x", "hard")]
    nodes += [node("SoftmaxCrossEntropyLoss", "x t w", "loss", ignore_index=-100)]
    feeds = [loss_feed(random, *shape) for shape in ((4, 3), (9, 6), (5, 11))]
    ours = session(model(nodes, feeds, outputs + " last hard loss", {"axes": ints(1)}))
    ours.run(None, feeds[0])
    counted = Counting()
    for feed in feeds[1:]:
        ours.run(None, feed)
    assert counted.lowerings == 0


@pytest.mark.parametrize(
    ("op", "inputs", "change", "message"),
    [
        ("SoftmaxCrossEntropyLoss", "x t", {"t": ints(0, -1)}, "label is out of range .found -1"),
        ("SoftmaxCrossEntropyLoss", "x t", {"t": ints(3, 0)}, "label is out of range .found 3"),
        ("NegativeLogLikelihoodLoss", "x t", {"t": ints(0)}, "labels of shape"),
        ("NegativeLogLikelihoodLoss", "x t w", {"w": np.ones(2, F32)}, "weights of shape"),
        ("ReduceSum", "x t", {"t": ints(2)}, "axis 2 is outside"),
        ("CumSum", "x t", {"t": ints(0, 1)}, "one element"),
        ("ArgMax", "x", {"x": np.ones((0, 3), F32)}, "is empty"),
    ],
)
def test_bad_operands(op, inputs, change, message):
    good = {"x": np.ones((2, 3), F32), "t": ints(0, 1), "w": np.ones(3, F32)}
    bad = {**good, **change}
    with pytest.raises(Exception, match=rf"\({op}\).*{message}"):
        session(model([node(op, inputs, "y")], [good, bad])).run(None, bad)
