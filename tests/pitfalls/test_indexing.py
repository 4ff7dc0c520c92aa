"""Indexing and shapes: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F32, I64, check, ints, node, normal

from onnx import TensorProto


def test_gather_negative_and_scalar(random):
    """Gather with negative run-time indices, and with a rank-0 index that drops the axis."""
    nodes = [node("Gather", "x idx", "y", axis=1), node("Gather", "x last", "z", axis=1)]
    feeds = [{"x": normal(random, 2, n, 3), "idx": ints(-1, 0, -n, 2).reshape(2, 2)} for n in (5, 9)]
    check(nodes, feeds, "y z", {"last": I64(-1)})


def test_topk_div_mod_detection_head(random):
    """End-to-end detector tail: TopK over flat scores, integer Div and Mod, then GatherElements."""
    nodes = [
        node("TopK", "scores k", "best flat"),
        node("Div", "flat classes", "row"),
        node("Mod", "flat classes", "label"),
        node("GatherElements", "anchors row", "picked", axis=1),
    ]
    scores = random.permutation(24000).astype(F32)[None] / 24000
    scores[0, [23999, 23920, 23919]] = 2, 3, 4
    check(
        nodes,
        [{"scores": scores, "anchors": normal(random, 1, 300)}],
        "best picked row label",
        {"k": ints(300), "classes": I64(80)},
    )


def test_slice_negative_steps(random):
    """Backward Slice with run-time bounds: INT64_MIN and -INT32_MAX ends, a stride, an empty result."""
    x = normal(random, 2, 10)
    bounds = ((-1, -(2**63), -1), (-1, -(2**31 - 1), -1), (8, 1, -3), (2**63 - 1, -11, -2), (2, 6, -1))
    feeds = [{"x": x, "start": ints(a), "end": ints(b), "step": ints(s)} for a, b, s in bounds]
    check([node("Slice", "x start end axes step", "y")], feeds, "y", {"axes": ints(1)})


def test_scatternd_duplicates_reduced(random):
    """ScatterND add/max/min with many updates landing on the same rows."""
    nodes = [node("ScatterND", "x idx new", m, reduction=m) for m in ("add", "max", "min")]
    feed = {
        "x": normal(random, 5, 3),
        "idx": random.integers(0, 4, (64, 1)).astype(I64),
        "new": normal(random, 64, 3),
    }
    check(nodes, [feed], "add max min")


def test_expand_bool_both_ways(random):
    """Expand of a mask with an odd last size, where the shape is smaller than the data on one axis."""
    feeds = [
        {"m": random.random((4, 1, 5)) > 0.5, "shape": s}
        for s in (ints(1, 3, 1), ints(4, 2, 5), ints(1, 0, 1))
    ]
    check([node("Expand", "m shape", "y")], feeds, "y")


def test_concat_40_inputs(random):
    """Concat of 40 computed inputs, more than a GPU kernel can bind at once, some empty."""
    nodes = [node("Neg", f"x{i}", f"n{i}") for i in range(40)]
    nodes.append(node("Concat", " ".join(f"n{i}" for i in range(40)), "y", axis=1))
    check(nodes, [{f"x{i}": normal(random, 2, i % 4, 3) for i in range(40)}], "y")


def test_unsqueeze_scalar_axes(random):
    """Unsqueeze whose axes is a rank-0 tensor, which exporters emit and the CPU EP accepts."""
    nodes = [node("Relu", "x", "a"), node("Unsqueeze", "a axes", "y")]
    check(nodes, [{"x": normal(random, 2, 3)}], "y", {"axes": I64(1)})


def test_shape_div_ceil():
    """Ceil(float(dim) / 15) used as an integer; the division must be correctly rounded."""
    nodes = [
        node("Shape", "x", "n", start=1),
        node("Cast", "n", "f", to=TensorProto.FLOAT),
        node("Div", "f d", "q"),
        node("Ceil", "q", "c"),
        node("Cast", "c", "frames", to=TensorProto.INT64),
        node("Div", "x d", "xq"),
        node("Ceil", "xq", "xc"),
        node("Cast", "xc", "y", to=TensorProto.INT64),
    ]
    feeds = [{"x": np.arange(n, dtype=F32)[None] * 15} for n in (45, 105, 165, 166, 3000)]
    check(nodes, feeds, "frames y", {"d": F32(15)})


def test_cast_through_bool():
    """Cast to bool of fractions and multiples of 256, then back to float, which must give 0 or 1."""
    nodes = [
        node("Cast", "x", "xb", to=TensorProto.BOOL),
        node("Cast", "n", "nb", to=TensorProto.BOOL),
        node("Cast", "xb", "y", to=TensorProto.FLOAT),
        node("Cast", "nb", "z", to=TensorProto.FLOAT),
    ]
    feed = {"x": np.array([0, 0.25, -0.5, 256, -3, -0.0], F32), "n": ints(0, 2, 256, -1, 2**32, 1)}
    check(nodes, [feed], "y z xb nb")
