"""Overflow, rounding and half precision: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F16, F32, I64, check, ints, node, normal


def test_softmax_opset11_flattens(random):
    """Before opset 13, Softmax normalises over all axes from `axis` (default 1) onwards."""
    check([node("Softmax", "x", "y")], [{"x": normal(random, 2, 3, 4, 5)}], "y", opset=11)


def test_saturating_activations():
    """Tanh, tanh-Gelu, Sigmoid and Softplus on inputs large enough to overflow a naive exp."""
    nodes = [node(k, "x", k) for k in ("Tanh", "Sigmoid", "Softplus")] + [
        node("Gelu", "x", "Gelu", approximate="tanh")
    ]
    x = np.array([0.5, 14, 44, 45.5, 89, 1000, 1e6], F32)
    check(nodes, [{"x": np.concatenate([x, -x])}], "Tanh Sigmoid Softplus Gelu")


def test_matmul_conv_fp32_not_tf32(random):
    """fp32 MatMul and Conv by a permutation matrix, exact unless inputs are rounded to TF32 or fp16."""
    w = np.eye(128, dtype=F32)[random.permutation(128)]
    feed = {"x": random.uniform(1, 2, (1, 128, 4, 128)).astype(F32)}
    check(
        [node("MatMul", "x w", "y"), node("Conv", "x k", "z")],
        [feed],
        "y z",
        {"w": w, "k": w[:, :, None, None]},
        tolerance=1e-6,
    )


def test_layernorm_decomposed_fp16_outlier(random):
    """LayerNorm spelled out in fp16 with an outlier near 800, whose square overflows fp16."""
    x = normal(random, 1, 4, 256, dtype=F16, scale=20)
    x[0, 1::2, 7] = 800
    nodes = [
        node("ReduceMean", "x", "mean", axes=[-1]),
        node("Sub", "x mean", "d"),
        node("Pow", "d two", "sq"),
        node("ReduceMean", "sq", "var", axes=[-1]),
        node("Add", "var eps", "ve"),
        node("Sqrt", "ve", "sd"),
        node("Div", "d sd", "n"),
        node("Mul", "n g", "ng"),
        node("Add", "ng b", "y"),
    ]
    constants = {
        "two": F16(2),
        "eps": F16(1e-5),
        "g": normal(random, 256, dtype=F16),
        "b": normal(random, 256, dtype=F16),
    }
    check(nodes, [{"x": x}], "y", constants, opset=14)


def test_spatial_statistics_fp16(random):
    """fp16 InstanceNormalization and spatial means over a map whose sum exceeds 65504."""
    nodes = [
        node("InstanceNormalization", "x g b", "y"),
        node("ReduceMean", "x axes", "mean"),
        node("GlobalAveragePool", "x", "pool"),
    ]
    constants = {"g": normal(random, 2, dtype=F16), "b": normal(random, 2, dtype=F16), "axes": ints(2, 3)}
    check(nodes, [{"x": normal(random, 2, 2, 160, 160, dtype=F16) + F16(4)}], "y mean pool", constants)


def test_sin_of_long_cumsum(random):
    """Sin of a phase accumulated to about 12000 radians; every partial sum is exact in fp32."""
    step = (random.integers(1, 256, (1, 24000, 1)) / 256).astype(F32)
    check(
        [node("CumSum", "x axis", "phase"), node("Sin", "phase", "y")],
        [{"x": step}],
        "y",
        {"axis": I64(1)},
        tolerance=1e-3,
    )


def test_lpnorm_zero_vector(random):
    """LpNormalization of an all-zero row gives zeros, not NaN."""
    x = normal(random, 3, 8)
    x[1] = 0
    check([node("LpNormalization", "x", f"l{p}", p=p) for p in (1, 2)], [{"x": x}], "l1 l2", opset=22)
