"""Quantizers, and the products and convolutions of bytes that dynamic and QDQ models come to."""

import re

import numpy as np
import pytest
from harness import F32, I32, ON_GPU, check, compare, ints, lowered, model, node, normal, reference, session
from ops.test_quantization import draw
from stand_in import StandIn

U8, I8 = np.uint8, np.int8


def around_ties(scale):
    """For each scale, the floats next to each half step, and what lies far outside the range."""
    ties = ((np.arange(-260, 260) + 0.5) * np.asarray(scale, np.float64)[..., None]).astype(F32)
    near = [(ties.view(I32) + away).view(F32) for away in range(-2, 3)]
    far = np.array([np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-44, 0, -0.0], F32)
    return np.concatenate([*near, np.broadcast_to(far, (*ties.shape[:-1], 8))], -1)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_quantizers_round_as_a_true_division_does(random, dtype):
    scale = np.exp2(random.uniform(-99, 99, 200)).astype(F32)
    scale[:2] = np.nextafter(F32(2), F32(0)), 1
    zero, limits = draw(random, dtype, 200), np.iinfo(dtype)

    def expected(feed):
        with np.errstate(over="ignore"):
            steps = np.rint(feed["x"] / scale[:, None]) + zero[:, None]
        return [np.minimum(np.fmax(steps, limits.min), limits.max).astype(dtype)]

    nodes = [node("QuantizeLinear", "x scale zero", "y", axis=0)]
    check(nodes, [{"x": around_ties(scale)}], constants={"scale": scale, "zero": zero}, expected=expected)


def test_a_dynamic_range_is_measured_anew_in_each_run(random):
    nodes = [
        node("DynamicQuantizeLinear", "x", "a a_scale a_zero"),
        node("Neg", "x", "negated"),
        node("DynamicQuantizeLinear", "negated", "b b_scale b_zero"),
    ]
    inputs = [normal(random, 700001), normal(random, 333, scale=1e-3), abs(normal(random, 1)) + 1]
    inputs += [normal(random, 500, scale=1e-33), np.zeros(70, F32), normal(random, 4097, scale=1e37)]
    check(nodes, [{"x": x} for x in inputs], "a a_scale a_zero b b_scale b_zero", tolerance=0)


def dynamic_layer(random, feeds, depth, width, weight_type=I8):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q scale zero"),
        node("MatMulInteger", "q w zero w_zero", "sums"),
        node("Cast", "sums", "real", to=1),
        node("Mul", "scale w_scale", "both"),
        node("Mul", "real both", "y"),
        node("DynamicQuantizeLinear", "y", "next next_scale next_zero"),
    ]
    constants = {
        "w": draw(random, weight_type, depth, width),
        "w_zero": draw(random, U8, width) if weight_type == U8 else np.zeros(width, I8),
        "w_scale": random.uniform(0.01, 0.02, width).astype(F32),
    }
    return model(nodes, feeds, "y next next_scale", constants)


@pytest.mark.parametrize(("depth", "width", "weight_type"), [(80, 50, I8), (400, 1100, U8), (1552, 36, I8)])
def test_dynamic_layers_are_exact(random, depth, width, weight_type):
    rows = [1, 9, 33, 129] + [8, 40, 41, 128, 257, 511, 530, 1100, 3000] * ON_GPU
    feeds = [{"x": normal(random, m, depth, scale=1 + m % 5)} for m in rows]
    proto = dynamic_layer(random, feeds, depth, width, weight_type)
    ours, theirs = session(proto), reference(proto)
    for feed in feeds + feeds[:2] * 2:
        for actual, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_array_equal(actual, wanted)


class Qdq:
    """Writes a QDQ model. Scales are powers of two, with which floats are as exact as integers."""

    def __init__(self, random, dtype):
        self.random, self.dtype, self.nodes, self.constants = random, dtype, [], {}

    def constant(self, value):
        self.constants[f"c{len(self.constants)}"] = value
        return f"c{len(self.constants) - 1}"

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, " ".join(inputs), f"t{len(self.nodes)}", **attributes))
        return f"t{len(self.nodes) - 1}"

    def parameters(self, scale):
        middle = 128 * (self.dtype == U8)
        return self.constant(F32(scale)), self.constant(self.dtype(middle + self.random.integers(-40, 40)))

    def rounded(self, x, parameters):
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def weight(self, shape, axis, is_symmetric=True):
        values = draw(self.random, I8, *shape) // 4
        scale = np.exp2(self.random.integers(-9, -7, shape[axis])).astype(F32)
        zero = draw(self.random, I8, shape[axis]) // 16 * I8(not is_symmetric)
        return self.op("DequantizeLinear", *map(self.constant, (values, scale, zero)), axis=axis)

    def model(self, feeds, *outputs):
        return model(self.nodes, feeds, " ".join(outputs), self.constants)


def qdq_network(random, feeds, dtype):
    b = Qdq(random, dtype)
    x = b.rounded("x", b.parameters(1 / 32))
    pooled = b.parameters(1 / 32)
    x = b.rounded(b.op("Conv", x, b.weight((48, 3, 5, 5), 0), pads=[2] * 4, strides=[2, 2]), pooled)
    x = b.rounded(b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), pooled)
    y = b.op("Conv", x, b.weight((72, 48, 3, 3), 0, is_symmetric=False), pads=[1, 0, 2, 1])
    y = b.rounded(y, b.parameters(1 / 4))
    z = b.rounded(b.op("Conv", y, b.weight((72, 72, 1, 1), 0)), b.parameters(1 / 2))
    return b.model(feeds, b.op("QuantizeLinear", b.op("Add", y, z), *b.parameters(1 / 2)))


@pytest.mark.parametrize("dtype", [U8, I8])
def test_qdq_convolutions(random, dtype):
    sizes = [(1, 3, 5, 6), (2, 3, 17, 15)] + [(3, 3, 201, 190)] * ON_GPU
    feeds = [{"x": normal(random, *size)} for size in sizes]
    compare(qdq_network(random, feeds, dtype), feeds)


def qdq_attention(random, feeds, dtype, size, heads=3, shows_weights=False):
    b, width = Qdq(random, dtype), heads * size
    x, parts = b.rounded("x", b.parameters(1 / 32)), []
    for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]):
        same = b.parameters(1 / 32)
        part = b.rounded(b.op("MatMul", x, b.weight((width, width), 1)), same)
        part = b.rounded(b.op("Reshape", part, b.constant(ints(0, 0, heads, size))), same)
        parts.append(b.rounded(b.op("Transpose", part, perm=perm), same))
    if size > 32:  # as scaled_dot_product_attention is exported
        parts[:2] = [b.rounded(b.op("Mul", x, b.constant(F32(0.75))), same) for x in parts[:2]]
    scores = b.rounded(b.op("MatMul", *parts[:2]), b.parameters(1 / 4))
    scores = b.rounded(b.op("Div", scores, b.constant(F32(1.7))), b.parameters(1 / 8))
    scores = b.rounded(b.op("Add", scores, "mask"), b.parameters(1 / 4))
    weights = b.rounded(
        b.op("Softmax", scores), (b.constant(F32(1 / 256)), b.constant(np.iinfo(dtype).min + dtype(0)))
    )
    weights = b.op("Where", b.op("IsNaN", weights), b.constant(F32(0)), weights)
    same = b.parameters(1 / 32)
    mixed = b.rounded(b.op("MatMul", weights, parts[2]), same)
    mixed = b.rounded(b.op("Transpose", mixed, perm=[0, 2, 1, 3]), same)
    return b.model(feeds, b.op("QuantizeLinear", mixed, *same), *[weights] * shows_weights)


def sequences(random, sizes, width):
    return [
        {"x": normal(random, batch, length, width), "mask": normal(random, batch, 1, 1, length)}
        for batch, length in sizes
    ]


@pytest.mark.parametrize(
    ("dtype", "size", "sizes"),
    [
        (I8, 32, [(1, 1), (2, 17), (1, 129)] + [(3, 128), (1, 33), (1, 256), (1, 257), (2, 600)] * ON_GPU),
        (U8, 72, [(1, 260 if ON_GPU else 36)]),
        (U8, 12, [(1, 5), (2, 70)]),  # too odd a size for one kernel
    ],
)
def test_qdq_attention(random, dtype, size, sizes):
    """A softmax that differs in its last bit may round to the next step."""
    feeds = sequences(random, sizes, 3 * size)
    proto = qdq_attention(random, feeds, dtype, size)
    ours, theirs = session(proto), reference(proto)
    for feed in feeds:
        error = abs(ours.run(None, feed)[0].astype(I32) - theirs.run(None, feed)[0])
        assert error.max() <= 1
        assert error.mean() < 1e-3


def test_qdq_attention_whose_weights_are_an_output(random):
    feeds = sequences(random, [(2, 5)], 96)
    compare(qdq_attention(random, feeds, I8, 32, shows_weights=True), feeds)


def print_steps():
    random = np.random.default_rng(0)
    feeds = [{"x": normal(random, 1, 3, 9, 9)}]
    print(lowered(qdq_network(random, feeds, I8), feeds[0]))
    feeds = [{"x": normal(random, 5, 80)}]
    print(lowered(dynamic_layer(random, feeds, 80, 96), feeds[0]))
    feeds = sequences(random, [(1, 9)], 192)
    print(lowered(qdq_attention(random, feeds, I8, 64), feeds[0]))


def test_a_gpu_multiplies_the_bytes(tmp_path):
    text = StandIn(tmp_path).run("from test_quantized_kernels import *; print_steps()")
    for_gpu = "".join(part.split("segment at")[0] for part in text.split("for the back end")[1:])
    products = re.findall(r"= (\w*(?:conv|linear)) ", for_gpu)
    assert products == ["integer_conv"] * 3 + ["integer_linear"] * 2
    steps = " ".join(re.findall(r"^step (\w+)", text, re.MULTILINE))
    # Only the model's input takes a kernel to measure it.
    assert steps.endswith("reach map dynamic_linear map map map linear_hopper byte_attention")
