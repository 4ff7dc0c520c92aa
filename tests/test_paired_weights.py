"""Float32 weights that Hopper holds as pairs of float16, and those that it must leave plain."""

import numpy as np
import pytest
from harness import (
    F32,
    F64,
    I64,
    ON_GPU,
    assert_close,
    check,
    ints,
    loop_body,
    model,
    multiply,
    node,
    normal,
    seeded,
    session,
    tensor,
)

ROWS = [1, 20, 100, 700, 9001] if ON_GPU else [1, 20]


def assert_as_float32(actual, x, w):
    """Each element, against the sizes of its own terms."""
    x, w = x.astype(F64), w.astype(F64)
    assert (np.abs(actual - x @ w) <= 1e-6 * (np.abs(x) @ np.abs(w))).all()


@pytest.mark.parametrize(("depth", "columns"), [(32, 544), (160, 800), (1568, 389)])
def test_rows_of_any_size_keep_their_accuracy(depth, columns):
    random = seeded("sizes")
    w = normal(random, depth, columns, scale=0.01)
    feeds = [
        {"x": normal(random, rows, depth) * np.exp2(random.integers(-110, 120, (rows, 1)), dtype=F32)}
        for rows in ROWS
    ]
    ours = session(model([node("MatMul", "x w", "y")], feeds, constants={"w": w}))
    for feed in feeds:
        assert_as_float32(ours.run(None, feed)[0], feed["x"], w)


def spread(random, *shape):
    return np.exp2(random.integers(-40, 40, shape), dtype=F32)


UNEVEN = {
    "diagonal": lambda random, w: w * np.eye(len(w), dtype=F32),
    "pruned": lambda random, w: w * (random.random(w.shape) > 0.01),
    "a few zeros": lambda random, w: w * (random.random(w.shape) > 5e-4),
    "scaled inputs": lambda random, w: w * spread(random, len(w), 1),
    "scaled outputs": lambda random, w: w * spread(random, len(w)),
    "ignored input": lambda _, w: w * (np.arange(len(w)) > 0)[:, None],
    "passed input": lambda _, w: np.concatenate([np.eye(len(w), 1, -1, F32), w[:, 1:]], 1),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_weights_meet_uneven_inputs(name):
    random = seeded(name)
    w, x = UNEVEN[name](random, normal(random, 1056, 1056)), normal(random, 100, 1056)
    x[range(100), range(100)] = 1e20
    assert_as_float32(multiply(x, w), x, w)


@pytest.mark.parametrize("rows", [20, 700, 9001] if ON_GPU else [20])
def test_infinities_nan_and_the_largest_floats(rows):
    random = seeded("extremes")
    x, w = (random.uniform(-0.4, 0.4, shape).astype(F32) for shape in ((rows, 384), (384, 416)))
    for i, value in enumerate([np.inf, -np.inf, np.nan, np.finfo(F32).max, np.finfo(F32).min, 1e34]):
        x[-3 * i, 41 * i] = value
    x[1] = 0
    with np.errstate(invalid="ignore"):
        assert_close(multiply(x, w), (x.astype(F64) @ w).astype(F32))


def test_weights_with_another_use_keep_their_bits(random):
    w, x = normal(random, 256, 256), normal(random, 3, 256)
    feed = {"x": x, "i": ints(255, 0, 17)}
    nodes = [node("MatMul", "x w", "y"), node("Gather", "w i", "z")]
    y, z = session(model(nodes, [feed], "y z", {"w": w})).run(None, feed)
    assert_as_float32(y, x, w)
    assert z.tobytes() == w[feed["i"]].tobytes()


def test_weights_that_products_take_both_ways_round(random):
    nodes = [node("Gemm", "x w", "h"), node("Gemm", "h w", "y", transB=1)]
    w = normal(random, 160, 224, scale=0.07)
    check(nodes, [{"x": normal(random, 70, 160)}], constants={"w": w}, tolerance=1e-5)


def test_products_in_a_loop_and_of_constants_alone(random):
    nodes = [node("MatMul", "h w", "p"), node("Tanh", "p", "next")]
    body = loop_body(nodes, [tensor("h", F32)], [tensor("next", F32)])
    nodes = [
        node("MatMul", "c w", "d"),
        node("Add", "x d", "start"),
        node("Loop", "n _ start", "y", body=body),
    ]
    constants = {"w": normal(random, 192, 192, scale=0.07), "c": normal(random, 192)}
    check(nodes, [{"x": normal(random, 5, 192), "n": I64(4)}], constants=constants, tolerance=1e-5)


def test_layers_of_one_input_with_unlike_weights(random):
    sizes = {"a": 1, "b": 1e-3, "c": 30}
    weights = {f"w{name}": normal(random, 128, 96, scale=size) for name, size in sizes.items()}
    feed = {"x": normal(random, 70, 128)}
    nodes = [node("MatMul", f"x w{name}", name) for name in sizes]
    results = session(model(nodes, [feed], "a b c", weights)).run(None, feed)
    for result, w in zip(results, weights.values(), strict=True):
        assert_as_float32(result, feed["x"], w)


@pytest.mark.parametrize("side", [9, 70] if ON_GPU else [9])
def test_the_images_of_a_batch_do_not_disturb_each_other(random, side):
    w, x = normal(random, 128, 64, 3, 3, scale=0.04), normal(random, 1, 64, side, side)
    scales = np.exp2([0, 100, -100, 0], dtype=F32).reshape(-1, 1, 1, 1)
    feed = {"x": x * scales}
    proto = model([node("Conv", "x w", "y", pads=[1] * 4)], [feed], constants={"w": w})
    y = session(proto).run(None, feed)[0] / scales
    assert_close(y, np.broadcast_to(y[0], y.shape), 1e-6)
