"""The fused nodes: that they are found, and that their kernels match at the edges of their tiles."""

import os
import re
from pathlib import Path

import layers
import numpy as np
import pytest
from harness import F16, F32, F64, ON_GPU, check, compare, lowered, model, node, normal, session


def test_golden_ir_of_an_encoder(random):
    """UPDATE_GOLDEN=1 rewrites the expected text."""
    feeds = [layers.tokens(random, 2, 5), layers.tokens(random, 3, 7)]
    text = (
        lowered(layers.encoder(random, feeds), feeds[0])
        .split("after fusion\n")[1]
        .split("for the back end\n")[0]
    )
    path = Path(__file__).parent / "golden" / "encoder.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


@pytest.mark.parametrize("enable_compile", [True, False])
@pytest.mark.parametrize("dtype", [F32, F16])
def test_encoder(random, dtype, enable_compile):
    feeds = [layers.tokens(random, *shape) for shape in [(2, 9), (1, 1), (3, 65)]]
    compare(
        layers.encoder(random, feeds, dtype, layers=2),
        feeds,
        4e-2 if dtype == F16 else None,
        enable_compile=enable_compile,
    )


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(("depth", "width"), [(8, 1), (136, 33), (392, 70), (1544, 36), (7, 5), (512, 512)])
def test_linear(random, dtype, depth, width):
    b = layers.Builder(random, dtype)
    rows = [1, 17, 33, 129] + [1100, 2100, 6500] * ON_GPU
    feeds = [{"x": normal(random, m, depth, dtype=dtype)} for m in rows]
    compare(b.model(feeds, b.gelu(b.linear("x", depth, width))), feeds)


@pytest.mark.parametrize("depth", [384, 16384])
def test_float32_products_are_as_accurate_as_float32(random, depth):
    x, w = normal(random, 64, depth) + 1, normal(random, depth, 64) + 1
    exact = x.astype(F64) @ w.astype(F64)
    ours = session(model([node("MatMul", "x w", "y")], [{"x": x}], constants={"w": w})).run(None, {"x": x})[0]
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(x @ w - exact)


def test_products_of_infinities_and_the_largest_floats():
    x = np.zeros((4, 8), F32)
    x[:, 0] = np.inf, np.finfo(F32).max, np.nan, -np.inf
    check(
        [node("MatMul", "x w", "y")],
        [{"x": x}],
        constants={"w": np.tile(np.array([0.5, -1, 0, 0.1], F32), (8, 1))},
    )


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("width", [1, 3, 32, 100, 384, 1026, 4096, 40000])
def test_norm_and_softmax(random, dtype, width):
    b, sizes = layers.Builder(random, dtype), [1, 7, 37] + [min(1500, 6_000_000 // width)] * ON_GPU
    feeds = [{"x": normal(random, rows, width, dtype=dtype) + dtype(3)} for rows in sizes]
    outputs = [b.norm("x", width), b.op("Softmax", "x")]
    compare(b.model(feeds, " ".join(outputs)), feeds)


def test_softmax_of_changing_width(random):
    check(
        [node("Softmax", "x", "y")],
        [{"x": normal(random, 5, width, scale=9)} for width in (1, 31, 256, 257, 2048, 2049, 20001)],
    )


def test_a_spelled_out_norm_does_not_overflow_half_precision(random):
    b, x = layers.Builder(random, F16), normal(random, 4, 256, dtype=F16, scale=20)
    x[1, 7] = 800
    compare(b.model([{"x": x}], b.norm("x", 256)), [{"x": x}])


def test_precision_fp16_halves_the_products_of_a_float32_encoder(random):
    feeds = [layers.tokens(random, 2, 5), layers.tokens(random, 3, 7)]
    proto = layers.encoder(random, feeds)
    compare(proto, feeds, tolerance=3e-2, precision="fp16")
    halved = re.findall(r"= (\w+) float16", lowered(proto, feeds[0], precision="fp16"))
    assert (halved.count("linear"), halved.count("attention")) == ((4, 1) if ON_GPU else (0, 0))
