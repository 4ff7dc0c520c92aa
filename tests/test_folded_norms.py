"""Norms that the products around them compute, against float64 and against norms that stand alone."""

import harness
import numpy as np
import pytest
from harness import F16, F64, ON_GPU, ints, node, normal, seeded
from ml_dtypes import bfloat16
from stand_in import StandIn

EPSILON, DEPTH = 1e-6, 264


class Blocks:
    """A product and a residual, a norm, two products and a residual, a norm, and a product."""

    def __init__(self, width, inner, dtype=F16, is_post=False, is_flat=False, offset=0):
        self.random, self.nodes, self.constants = seeded("blocks"), [], {}
        self.width, self.dtype, self.is_flat, self.offset = width, dtype, is_flat, offset
        x = self.norm(self.given("x")) if is_post else self.given("x")
        first = self.add(self.linear(self.given("h"), DEPTH, width), x)
        normed = self.norm(first)
        inside = self.op("Relu", lambda x: np.maximum(x, 0), self.linear(normed, width, inner))
        second = self.add(normed if is_post else first, self.linear(inside, inner, width))
        last = self.norm(second)
        # Without another user, a sum whose addend is no norm keeps its norm apart.
        self.sums = f"{second[0]} " * (not is_post)
        self.norms = f"{normed[0]} {last[0]}"
        name, self.expected = self.linear(last, width, 96)
        self.nodes.append(node("Identity", name, "y"))

    def given(self, name):
        return name, lambda feed: feed[name].astype(F64)

    def constant(self, value):
        self.constants[f"c{len(self.constants)}"] = value
        return f"c{len(self.constants) - 1}", lambda _: value.astype(F64)

    def op(self, kind, function, *operands, **attributes):
        """A value is its name, and a function of the feed."""
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(kind, " ".join(each[0] for each in operands), name, **attributes))
        return name, lambda feed: function(*(each[1](feed) for each in operands))

    def add(self, x, y):
        return self.op("Add", np.add, x, y)

    def reshape(self, x, *shape):
        return self.op("Reshape", lambda x, _: x.reshape(shape), x, self.constant(ints(*shape)))

    def linear(self, x, depth, width):
        weight = self.constant(normal(self.random, depth, width, dtype=self.dtype, scale=depth**-0.5))
        bias = self.constant(normal(self.random, width, dtype=self.dtype, scale=0.01))
        if not self.is_flat:
            return self.add(self.op("MatMul", np.matmul, x, weight), bias)
        y = self.op("Gemm", lambda x, w, b: x @ w + b, self.reshape(x, -1, depth), weight, bias)
        return self.reshape(y, 1, -1, width)

    def norm(self, x):
        def normalize(x, gain, shift):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(
                x.var(-1, keepdims=True) + EPSILON
            ) * gain + shift

        gain, shift = (normal(self.random, self.width, dtype=self.dtype) for _ in range(2))
        gain[5], shift = -8, shift + self.dtype(self.offset)
        return self.op(
            "LayerNormalization", normalize, x, *map(self.constant, (gain, shift)), epsilon=EPSILON
        )

    def feed(self, rows):
        """Rows take turns: plain, with a large mean, with an outlier near the end of float16, and small."""
        x, h = (normal(self.random, 1, rows, width) for width in (self.width, DEPTH))
        x[:, 1::4] += 50
        x[:, 2::4, 5] = 60000
        x[:, 3::4] *= 0.01
        h[:, 3::4] *= 0.01
        return {"x": x.astype(self.dtype), "h": h.astype(self.dtype)}

    def model(self, feeds, shows_norms=False):
        return harness.model(self.nodes, feeds, "y " + self.sums + self.norms * shows_norms, self.constants)


def errors(session, feed, expected):
    """For each kind of row, relative and by norm; and that of the worst row."""
    (result, *_), (again, *_), (replayed, *_) = (harness.run_any(session, feed) for _ in range(3))
    assert result.tobytes() == again.tobytes() == replayed.tobytes()
    wrong = result[0].astype(F64) - expected
    kinds = [np.linalg.norm(wrong[i::4]) / np.linalg.norm(expected[i::4]) for i in range(4)]
    return np.array([*kinds, np.abs(wrong).max() / 2])


# Few rows split the depth, and many rows of a multiple of 32 columns stream.
CASES = {
    "post": ({"width": 2056, "inner": 1032, "is_post": True}, 131),
    "post, large mean": ({"width": 224, "inner": 352, "is_post": True, "offset": 30}, 40001),
    "pre": ({"width": 776, "inner": 2056}, 341),
    "pre, many": ({"width": 800, "inner": 264, "is_flat": True}, 9001),
    "post, widest": ({"width": 512, "inner": 2048, "is_post": True}, 8191),
    "bfloat16": ({"width": 384, "inner": 136, "is_post": True, "dtype": bfloat16}, 1500),
}


@pytest.mark.skipif(not ON_GPU, reason="only a GPU folds")
@pytest.mark.parametrize("case", CASES)
def test_as_accurate_as_norms_that_stand_alone(case):
    arguments, rows = CASES[case]
    blocks = Blocks(**arguments)
    feed = blocks.feed(rows)
    expected = blocks.expected(feed)[0]
    found, usual = (
        errors(harness.session(blocks.model([feed], shows)), feed, expected) for shows in (False, True)
    )
    assert (found < usual * [1.5, 1.5, 1.5, 1.5, 2.5]).all()
    assert usual[0] < 2e-2


def print_norm_count(rows=4096, shows_norms=False, **arguments):
    blocks = Blocks(64, 64, **arguments)
    feed = blocks.feed(rows)
    print(harness.lowered(blocks.model([feed], shows_norms), feed).count("step norm_rows"))


@pytest.mark.parametrize(
    ("architecture", "counts"),
    [(90, {"": 0, "is_post=True, is_flat=True": 1, "shows_norms=True": 2, "rows=4095": 2}), (80, {"": 2})],
)
def test_which_norms_keep_a_kernel(tmp_path, architecture, counts):
    code = "from test_folded_norms import *\n" + "".join(f"print_norm_count({each})\n" for each in counts)
    text = StandIn(tmp_path).run(code, STAND_IN_ARCHITECTURE=architecture)
    assert list(map(int, text.split())) == list(counts.values())
