"""Linear layers and matrix products at the edges of their tiles, against numpy in float64."""

import re

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, I32, ON_GPU, check, multiply, node, normal, seeded

# On a GPU the rows select the tiling, so these cross from each one to the next.
ROWS = [1, 7, 9, 17, 63, 65, 128, 129, 197, 300, 641, 1500, 4099] if ON_GPU else [1, 9, 65]


def wide(*arrays):
    return [array.astype(F64) for array in arrays]


def draw_bytes(random, dtype, *shape):
    return random.integers(0, 256, shape, np.uint8).view(dtype)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("dtype", "columns", "depth", "precision"),
    [
        (F32, 388, 1540, "exact"),
        (F32, 1151, 100, "exact"),
        (F32, 70, 67, "exact"),
        (F32, 66, 12, "exact"),
        (F32, 258, 520, "tf32"),
        (F16, 2312, 264, "exact"),
        (F16, 193, 2056, "exact"),
        (F16, 1161, 8, "exact"),
        (F16, 130, 35, "exact"),
    ],
)
def test_linear_with_bias_and_epilogue(dtype, columns, depth, precision):
    random = seeded(f"linear {columns}")
    w, b = (
        normal(random, depth, columns, dtype=dtype, scale=depth**-0.5),
        normal(random, columns, dtype=dtype),
    )
    feeds = [
        {"x": normal(random, rows, depth, dtype=dtype), "r": normal(random, rows, columns, dtype=dtype)}
        for rows in ROWS
    ]

    def expected(feed):
        x, r, weight, bias = wide(feed["x"], feed["r"], w, b)
        return [(np.maximum(x @ weight + bias, 0) + r).astype(dtype)]

    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "p b", "q"),
        node("Relu", "q", "s"),
        node("Add", "s r", "y"),
    ]
    tolerance = 1e-5 if dtype == F32 and precision == "exact" else 5e-3
    check(
        nodes, feeds, constants={"w": w, "b": b}, expected=expected, tolerance=tolerance, precision=precision
    )


@pytest.mark.skipif(not ON_GPU, reason="only a GPU has tiles so large")
def test_the_widest_tiles_at_their_edges(random):
    w, b = normal(random, 2056, 4092, dtype=F16, scale=0.02), normal(random, 4092, dtype=F16)
    feeds = [{"x": normal(random, rows, 2056, dtype=F16)} for rows in (1019, 897)]

    def expected(feed):
        return [(feed["x"].astype(F32) @ w.astype(F32) + b).astype(F16)]

    check([node("Gemm", "x w b", "y")], feeds, constants={"w": w, "b": b}, expected=expected, tolerance=5e-3)


@pytest.mark.parametrize(("columns", "depth"), [(200, 272), (33, 50)])
@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
def test_integer_linear_is_exact(left, right, columns, depth):
    random = seeded("integer linear")
    w = draw_bytes(random, right, depth, columns)
    feeds = [{"x": draw_bytes(random, left, rows, depth)} for rows in ROWS]
    check(
        [node("MatMulInteger", "x w", "y")],
        feeds,
        constants={"w": w},
        expected=lambda feed: [np.matmul(*wide(feed["x"], w)).astype(I32)],
    )


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("turn_left", "turn_right", "sizes"),
    [
        (False, False, [(2, 63, 65, 33), (3, 1, 130, 64), (40, 129, 257, 70)]),
        (False, True, [(2, 72, 136, 40), (40, 72, 136, 40)]),
        (True, False, [(2, 136, 200, 72), (40, 136, 200, 72)]),
        (True, True, [(1, 65, 66, 100)]),
    ],
)
def test_batched_products_of_views(dtype, turn_left, turn_right, sizes):
    random = seeded("batched")
    nodes = [node("Transpose", name, f"{name}t", perm=[0, 2, 1]) for name in "ab"]
    nodes = [each for each, turned in zip(nodes, (turn_left, turn_right), strict=True) if turned]
    nodes.append(node("MatMul", f"a{'t' * turn_left} b{'t' * turn_right}", "y"))

    def turn(x, turned):
        return np.ascontiguousarray(x.swapaxes(1, 2)) if turned else x

    feeds = [
        {
            "a": turn(normal(random, batch, rows, depth, dtype=dtype), turn_left),
            "b": turn(normal(random, batch, depth, columns, dtype=dtype, scale=0.1), turn_right),
        }
        for batch, rows, columns, depth in sizes
    ]
    check(
        nodes,
        feeds,
        expected=lambda f: [
            np.matmul(*wide(turn(f["a"], turn_left), turn(f["b"], turn_right))).astype(dtype)
        ],
        tolerance=1e-5 if dtype == F32 else 5e-3,
    )


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("depth", [8, 32, 384, 16384])
def test_float32_is_within_twice_the_error_of_sgemm(depth, is_constant):
    random = seeded("accuracy")
    for mean in (0, 3):  # sums of one sign show a rounding towards zero
        x, w = normal(random, 96, depth) + F32(mean), normal(random, depth, 80) + F32(mean)
        exact = np.matmul(*wide(x, w))
        plain = np.zeros(exact.shape, F32)
        for k in range(depth):
            plain = (plain + np.outer(*wide(x[:, k], w[k]))).astype(F32)
        assert distance(multiply(x, w, is_constant), exact) <= 2 * distance(plain, exact)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("rows", [8, 96])
def test_float32_keeps_infinities_nan_and_the_largest_floats(rows, is_constant):
    random = seeded("extremes")
    x, w = (random.uniform(-0.4, 0.4, shape).astype(F32) for shape in ((rows, 384), (384, 80)))
    low_nan, high_nan = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(F32)
    for i, value in enumerate([np.inf, -np.inf, low_nan, high_nan, np.finfo(F32).max, np.finfo(F32).min]):
        x[i, 40 * i], w[40 * i + 7, 9 * i] = value, value
    with np.errstate(invalid="ignore"):
        expected = np.matmul(*wide(x, w)).astype(F32)
    harness.assert_close(multiply(x, w, is_constant), expected)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_product_with_one_large_matrix_of_changing_size(dtype):
    """It becomes a linear layer, and on any GPU takes the kernel that serves those before Hopper."""
    random = seeded("changing matrix")
    sizes = [(1, 257), (33, 1025), (300, 1290), (1100, 2051)] if ON_GPU else [(1, 257), (33, 300)]
    feeds = [
        {
            "x": normal(random, rows, 264, dtype=dtype),
            "w": normal(random, columns, 264, dtype=dtype, scale=0.1),
        }
        for rows, columns in sizes
    ]
    proto = harness.model([node("Transpose", "w", "t"), node("MatMul", "x t", "y")], feeds)
    assert not ON_GPU or "step linear " in harness.lowered(proto, feeds[0])
    harness.compare(
        proto,
        feeds,
        expected=lambda feed: [np.matmul(*wide(feed["x"], feed["w"].T)).astype(dtype)],
        tolerance=1e-5 if dtype == F32 else 5e-3,
    )


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_product_with_a_matrix_of_changing_size(left, right):
    random = seeded("changing integers")
    feeds = [
        {"x": draw_bytes(random, left, rows, 272), "w": draw_bytes(random, right, 272, columns)}
        for rows, columns in [(1, 7), (33, 1025), (300, 1290), (1100, 2051)][: 4 if ON_GPU else 2]
    ]
    check(
        [node("MatMulInteger", "x w", "y")],
        feeds,
        expected=lambda feed: [np.matmul(*wide(feed["x"], feed["w"])).astype(I32)],
    )


@pytest.mark.parametrize("last_steps", [("Relu", "Relu", "Relu"), ("Relu", "Neg", "Relu")])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_quantized_layers_of_one_input_run_as_one(has_zero_points, last_steps):
    random = seeded("quantized siblings")
    nodes, constants = [], {}
    for name, columns, last in zip("qkv", (48, 16, 32), last_steps, strict=True):
        constants |= {
            f"{name}_w": draw_bytes(random, np.int8, 144, columns),
            f"{name}_zero": draw_bytes(random, np.int8, columns) * np.int8(has_zero_points),
            f"{name}_scale": normal(random, *[columns] * (name != "k"), scale=1e-2),
            f"{name}_bias": normal(random, columns),
        }
        nodes += [
            node("MatMulInteger", f"x {name}_w zero {name}_zero", f"{name}_sum"),
            node("Cast", f"{name}_sum", f"{name}_float", to=1),
            node("Mul", f"scale {name}_scale", f"{name}_factor"),
            node("Mul", f"{name}_float {name}_factor", f"{name}_product"),
            node("Add", f"{name}_bias {name}_product", f"{name}_shifted"),
            node(last, f"{name}_shifted", name),
        ]
    feeds = [
        {
            "x": draw_bytes(random, np.uint8, 2, rows, 144),
            "zero": np.array(rows, np.uint8),
            "scale": normal(random, scale=1e-2),
        }
        for rows in (3, 70)
    ]

    def expected(feed):
        for name, last in zip("qkv", last_steps, strict=True):
            w, zero, scale, bias = wide(
                *(constants[f"{name}_{part}"] for part in ("w", "zero", "scale", "bias"))
            )
            y = (feed["x"].astype(F64) - feed["zero"]) @ (w - zero) * feed["scale"] * scale + bias
            yield (-y if last == "Neg" else np.maximum(y, 0)).astype(F32)

    proto = harness.model(nodes, feeds, "q k v", constants)
    harness.compare(proto, feeds, expected=expected)
    assert re.search(r"= add float32\[2, \w+, 96\]", harness.lowered(proto, feeds[0]))


@pytest.mark.parametrize("dtype", [F16, I32, np.uint32])
def test_batches_broadcast_also_from_a_small_constant(dtype):
    random = seeded("broadcast")
    small = random.integers(0, 5, (2, 1, 2, 3)).astype(dtype)
    feeds = [{"x": random.integers(0, 5, (first, 3, 3, 2)).astype(dtype)} for first in (1, 2)]
    check(
        [node("MatMul", "small x", "y"), node("MatMul", "x small", "z")],
        feeds,
        "y z",
        {"small": small},
        expected=lambda feed: [small @ feed["x"], feed["x"] @ small],
    )


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_batched_product_stores_its_result_transposed(random, dtype):
    nodes = [
        node("MatMul", "a b", "product"),
        node("Relu", "product", "positive"),
        node("Transpose", "positive", "y", perm=[2, 0, 1, 3]),
    ]
    feeds = [
        {
            "a": normal(random, batch, 3, rows, 33, dtype=dtype),
            "b": normal(random, batch, 3, 33, 72, dtype=dtype),
        }
        for batch, rows in [(1, 1), (2, 65), (5, 17)]
    ]
    check(nodes, feeds, tolerance=3e-2 if dtype == F16 else None)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU streams tiles")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(33001, 64, 384), (9001, 520, 800)])
def test_tiles_that_stream_through_a_block(random, rows, depth, columns):
    w = random.integers(-1, 2, (depth, columns)).astype(F16)
    feeds = [{"x": random.integers(-1, 2, (count, depth)).astype(F16)} for count in (rows, rows - 129)]

    def expected(feed):
        return [np.maximum(feed["x"].astype(F32) @ w.astype(F32), 0).astype(F16)]

    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "y")]
    check(nodes, feeds, constants={"w": w}, expected=expected, tolerance=0)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU streams tiles")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(9001, 272, 800), (8191, 2056, 512)])
def test_tiles_that_stream_read_a_residual(random, rows, depth, columns):
    shapes = (rows, depth), (depth, columns), (rows, columns)
    x, w, r = (random.integers(-1, 2, shape).astype(F16) for shape in shapes)
    feed = {"x": x, "r": r}
    proto = harness.model([node("MatMul", "x w", "p"), node("Add", "p r", "y")], [feed], constants={"w": w})
    assert "step linear_stream" in harness.lowered(proto, feed)
    harness.compare(proto, [feed], 0, lambda _: [(x.astype(F32) @ w.astype(F32) + r).astype(F16)])
