"""The spellings of attention and of norms: that each becomes one node, and keeps its meaning."""

import re

import numpy as np
import pytest
from harness import F16, F32, compare, ints, lowered, normal, reference
from layers import Builder

from onnx import TensorProto

HEADS, SIZE, LOWEST = 4, 8, float(np.finfo(F32).min)


def fused(b, feeds, result):
    """The text of the IR after fusion."""
    return lowered(b.model(feeds, result), feeds[0]).split("after fusion\n")[1].split("for the back end")[0]


# ---- Attention. A spelling takes the scores [batch, heads, queries, keys], and `pad` says which keys count.


def padding(b):
    return b.op("Unsqueeze", "pad", ints(1, 2))


def additive(b, fill=-1e4):
    return b.op("Where", padding(b), 0.0, fill)


def triangle(b):
    return b.triangle("q", "k", axis=2)


def through_rank_3(b, x):
    shape = b.op("Shape", x)
    flat = b.op("Concat", ints(-1), b.op("Slice", shape, ints(2), ints(4)), axis=0)
    return b.op("Reshape", b.op("Mul", b.op("Reshape", x, flat), 0.5), shape)


def always_true(b):
    return b.op("GreaterOrEqual", b.op("Unsqueeze", b.positions("q", 2)[0], ints(1)), np.int64(0))


def mask_where(b, visible, fill=-np.inf):
    return b.op("Where", visible, 0.0, fill)


MASKS = {
    "added": lambda b, x: b.op("Add", additive(b), b.op("Div", x, 3.0)),
    "subtracted, then scaled": lambda b, x: b.op("Mul", b.op("Sub", x, additive(b, 30.0)), 0.25),
    "filled": lambda b, x: b.op("Where", b.op("Not", padding(b)), LOWEST, x),
    "small fill": lambda b, x: b.op("Where", padding(b), x, -2.0),
    "filled, then added": lambda b, x: b.op("Add", b.op("Where", triangle(b), x, -9.0), additive(b, -9.0)),
    "added, then filled": lambda b, x: b.op("Where", triangle(b), b.op("Add", x, additive(b, -3.0)), -4.0),
    "clamped": lambda b, x: b.op("Max", b.op("Add", x, additive(b, -np.inf)), LOWEST),
    "reshaped": lambda b, x: b.op("Add", through_rank_3(b, x), additive(b)),
    "by key": lambda b, x: b.op("Add", x, mask_where(b, b.op("And", always_true(b), padding(b)), LOWEST)),
    "causal": lambda b, x: b.op("Where", triangle(b), x, LOWEST),
    "causal, padded": lambda b, x: b.op("Add", x, mask_where(b, b.op("And", triangle(b), padding(b)))),
    "finite, padded": lambda b, x: b.op("Where", b.op("And", triangle(b), padding(b)), x, LOWEST),
}


def attention_feeds(random, dtype=F32, key_heads=HEADS):
    def feed(batch, queries, keys):
        pad = random.random((batch, keys)) < 0.6
        pad[0] = False
        k, v = (normal(random, batch, key_heads, keys, SIZE, dtype=dtype) for _ in range(2))
        return {"q": normal(random, batch, HEADS, queries, SIZE, dtype=dtype), "k": k, "v": v, "pad": pad}

    return [feed(2, 5, 7), feed(3, 9, 9), feed(4, 6, 3), feed(40, 33, 70)]


def scores_of(b, query="q", key="k"):
    return b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))


def the_attention(b, feeds, result, tolerance=2e-3):
    """Checks the results. Gives the line of the one attention node, and those of its operands."""
    compare(b.model(feeds, result), feeds, tolerance)
    text = fused(b, feeds, result)
    assert not re.search("= (matmul|softmax)", text)
    (line,) = re.findall(r"= attention .*", text)
    return line, [re.search(rf"^{name} = (.*)", text, re.MULTILINE)[1] for name in re.findall(r"%\d+", line)]


@pytest.mark.parametrize("name", MASKS)
def test_masks(random, name):
    b = Builder(random)
    weights = b.op("Softmax", MASKS[name](b, scores_of(b)))
    if name == "causal, padded":
        weights = b.op("Where", b.op("IsNaN", weights), 0.0, weights)
    line, operands = the_attention(b, attention_feeds(random), b.op("MatMul", weights, "v"))
    assert ("causal=1" in line) == name.startswith("causal")
    assert (len(operands) == 3) == (name == "causal")
    if name in ("by key", "causal, padded"):
        assert ", 1, 1, " in operands[3]


def test_hidden_keys_and_values_may_be_nan(random):
    b, feeds = Builder(random), attention_feeds(random)[:2]
    for feed in feeds:
        feed["k"], feed["v"] = (np.where(feed["pad"][:, None, :, None], feed[x], np.nan) for x in "kv")
    weights = b.op("Softmax", b.op("Where", padding(b), scores_of(b), LOWEST))
    values = b.op("Where", b.op("Unsqueeze", "pad", ints(1, 3)), "v", 0.0)
    the_attention(b, feeds, b.op("MatMul", weights, values))


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("visible", [padding, triangle, lambda b: b.op("And", triangle(b), padding(b))])
def test_a_hidden_key_alone_may_be_nan(random, visible, dtype):
    b, feeds = Builder(random, dtype), attention_feeds(random, dtype)[1::2]
    for feed in feeds:
        feed["pad"][:, 0], feed["pad"][:, -1], feed["k"][:, :, -1] = True, False, np.nan
    weights = b.op("Softmax", b.op("Where", visible(b), scores_of(b), -np.inf))
    the_attention(b, feeds, b.op("MatMul", weights, "v"), 1e-2)


def lowered_scores(b):
    scores = scores_of(b)
    return b.op("Sub", scores, b.op("ReduceMax", scores, axes=[-1]))


def by_exponentials(b):
    powers = b.op("Exp", lowered_scores(b))
    return b.op("Div", powers, b.op("ReduceSum", powers, ints(-1)))


def zeroed_after(b):
    hidden = b.op("Not", padding(b))
    return b.op("Where", hidden, 0.0, b.op("Softmax", b.op("Where", hidden, LOWEST, scores_of(b))))


@pytest.mark.parametrize(
    "weights", [lambda b: b.op("Softmax", lowered_scores(b)), by_exponentials, zeroed_after]
)
def test_weights(random, weights):
    b = Builder(random)
    the_attention(b, attention_feeds(random), b.op("MatMul", weights(b), "v"))


@pytest.mark.parametrize("key_heads", [1, 2])
def test_repeated_key_heads(random, key_heads):
    def repeated(name):
        wide = b.op("Expand", b.op("Unsqueeze", name, ints(2)), ints(1, 1, HEADS // key_heads, 1, 1))
        return b.op("Reshape", wide, ints(0, HEADS, -1, SIZE)) if key_heads > 1 else name

    b = Builder(random)
    result = b.op("MatMul", b.op("Softmax", scores_of(b, key=repeated("k"))), repeated("v"))
    _, operands = the_attention(b, attention_feeds(random, key_heads=key_heads), result)
    assert all(f", {key_heads}, {SIZE}]" in operand for operand in operands[1:])


def test_batch_and_heads_as_one_axis(random):
    def flat(x):
        return b.op(
            "Reshape", x, b.op("Concat", ints(-1), b.op("Slice", b.op("Shape", x), ints(2), ints(4)), axis=0)
        )

    b = Builder(random)
    scores = b.op("MatMul", flat(b.op("Mul", "q", 0.3)), b.op("Transpose", flat("k"), perm=[0, 2, 1]))
    shape = b.op("Concat", ints(-1, HEADS), b.op("Slice", b.op("Shape", scores), ints(1), ints(3)), axis=0)
    weights = b.op("Softmax", flat(b.op("Add", b.op("Reshape", scores, shape), additive(b))))
    line, _ = the_attention(b, attention_feeds(random), b.op("MatMul", weights, flat("v")))
    assert f", {HEADS}, {SIZE}]" in line
    assert "scale=0.3" in line


def test_scores_in_float32_and_values_in_half(random):
    b = Builder(random)
    query, key = (b.op("Mul", b.op("Cast", name, to=TensorProto.FLOAT), 0.5) for name in "qk")
    weights = b.op("Softmax", b.op("Add", scores_of(b, query, key), additive(b)))
    result = b.op("MatMul", b.op("Cast", weights, to=TensorProto.FLOAT16), "v")
    line, _ = the_attention(b, attention_feeds(random, F16), result, 1e-2)
    assert "float16" in line


@pytest.mark.parametrize("batch", [(), (3,), (2, 3, 2)])
def test_other_ranks(random, batch):
    """The keys and the mask are spread over some of the leading axes."""
    rank, fewer = len(batch) + 2, (*batch[:-1], 1)[: len(batch)]
    shapes = {"q": (*batch, 5, SIZE), "k": (*fewer, SIZE, 7), "v": (*batch, 7, 6), "m": (*fewer[1:], 5, 7)}
    b, feed = Builder(random), {name: normal(random, *shape) for name, shape in shapes.items()}
    weights = b.op("Softmax", b.op("Add", b.op("MatMul", "q", "k"), "m"), axis=rank - 1)
    the_attention(b, [feed], b.op("MatMul", weights, "v"))


def test_weights_that_are_needed_elsewhere(random):
    b, feeds = Builder(random), attention_feeds(random)
    weights = b.op("Softmax", scores_of(b))
    compare(b.model(feeds, f"{weights} {b.op('MatMul', weights, 'v')}"), feeds)


# ---- Norms

WIDTH = 48


class Norms(Builder):
    axes = (-1,)

    def mean(self, x):
        return self.op("ReduceMean", x, axes=self.axes)

    def centered(self):
        return self.op("Sub", "x", self.mean("x"))

    def square(self, x):
        return self.op("Mul", x, x)

    def variance(self):
        return self.op("Add", self.mean(self.square(self.centered())), 1e-3)

    def inverse(self):
        return self.op("Reciprocal", self.op("Sqrt", self.variance()))

    def by_power(self):
        return self.op("Mul", self.op("Pow", self.variance(), -0.5), self.centered())

    def by_moments(self):
        variance = self.op("Sub", self.mean(self.square("x")), self.square(self.mean("x")))
        inverse = self.op("Div", 1.0, self.op("Sqrt", self.op("Add", self.op("Max", 0.0, variance), 1e-3)))
        return self.op("Mul", self.centered(), self.op("Mul", inverse, self.weight(WIDTH)))

    def as_affine(self):
        factor = self.op("Mul", self.inverse(), self.weight(WIDTH))
        offset = self.op("Sub", self.weight(WIDTH), self.op("Mul", self.mean("x"), factor))
        return self.op("Add", self.op("Mul", "x", factor), offset)

    def scale_first(self):
        scaled = self.op("Mul", self.weight(WIDTH), self.centered())
        return self.op("Div", scaled, self.op("Pow", self.variance(), 0.5))

    def root_mean_square(self):
        total = self.op("ReduceSum", self.square("x"), ints(-1), keepdims=0)
        root = self.op("Sqrt", self.op("Add", self.op("Div", total, float(WIDTH)), 1e-3))
        return self.op("Div", "x", self.op("Unsqueeze", root, ints(2)))

    def two_axes(self):
        self.axes = (1, 2)
        return self.op("Mul", self.centered(), self.inverse())

    def middle_axis(self):
        self.axes = (1,)
        return self.by_power()

    # These are no norms of ours.

    def epsilon_outside(self):
        deviation = self.op("Sqrt", self.mean(self.square(self.centered())))
        return self.op("Div", self.centered(), self.op("Add", deviation, 0.5))

    def unbiased(self):
        variance = self.op("Div", self.op("ReduceSum", self.square(self.centered()), ints(-1)), WIDTH - 9.0)
        return self.op("Div", self.centered(), self.op("Sqrt", variance))

    def outer_axes(self):
        self.axes = (0, 2)
        return self.by_moments()

    def not_centered(self):
        return self.op("Mul", "x", self.inverse())


OURS = ["by_power", "by_moments", "as_affine", "scale_first", "root_mean_square", "two_axes", "middle_axis"]


@pytest.mark.parametrize("name", [*OURS, "epsilon_outside", "unbiased", "outer_axes", "not_centered"])
def test_norms_in_half_precision_have_float32_statistics(name):
    """The oracle is the same graph in float32. Squares and variances are past the range of float16."""
    half, single = (Norms(np.random.default_rng(1), dtype) for dtype in (F16, F32))
    results = [getattr(b, name)() for b in (half, single)]
    random = np.random.default_rng(2)
    feeds = [{"x": normal(random, rows, 5, WIDTH, dtype=F16, scale=400) + F16(300)} for rows in (3, 2)]
    oracle = reference(single.model([{"x": feed["x"].astype(F32)} for feed in feeds], results[1]))

    def expected(feed):
        return [oracle.run(None, {"x": feed["x"].astype(F32)})[0].astype(F16)]

    compare(half.model(feeds, results[0]), feeds, expected=expected)
    text = fused(half, feeds, results[0])
    assert ("= norm" in text, "= reduce" in text) == (name in OURS, name not in OURS)
