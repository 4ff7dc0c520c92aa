"""The fused norms, activations and gates of com.microsoft."""

import math

import harness
import numpy as np
import pytest
from harness import F16, F32, I32, check, ms, normal


@pytest.mark.parametrize("dtype", [F32, F16])
def test_skip_norms(random, dtype):
    nodes = [
        ms("SkipLayerNormalization", "x skip gamma beta bias", "y _ _ sum", epsilon=1e-3),
        ms("SkipLayerNormalization", "x shared gamma", "plain"),
        ms("SkipSimplifiedLayerNormalization", "x skip gamma bias", "rms"),
    ]
    feeds = [
        {
            name: normal(random, *shape, n, 24, dtype=dtype)
            for name, shape in (("x", [2]), ("skip", [2]), ("shared", []))
        }
        for n in (1, 7)
    ]
    constants = {name: normal(random, 24, dtype=dtype) for name in ("gamma", "beta", "bias")}
    check(nodes, feeds, "y sum plain rms", constants)


def test_skip_norm_statistics(random):
    def expected(feed):
        total = 2 * feed["x"]
        return [total.mean(-1, keepdims=True), 1 / total.std(-1, keepdims=True)]

    nodes = [ms("SkipLayerNormalization", "x x gamma", "y mean inverse")]
    check(
        nodes,
        [{"x": normal(random, 2, 3, 8)}],
        "mean inverse",
        {"gamma": normal(random, 8)},
        expected=expected,
    )


def embeddings(random):
    tables = {name: normal(random, rows, 16) for name, rows in (("words", 30), ("places", 9), ("kinds", 2))}
    return {**tables, "gamma": normal(random, 16), "beta": normal(random, 16)}


@pytest.mark.parametrize(
    "inputs",
    ["ids segments words places kinds gamma beta mask", "ids _ words places _ gamma beta _ positions"],
)
def test_embed_layer_norm(random, inputs):
    limits = {"ids": 30, "segments": 2, "mask": 2, "positions": 9}
    feeds = [
        {
            name: random.integers(0, limit, shape).astype(I32)
            for name, limit in limits.items()
            if name in inputs
        }
        for shape in ((2, 9), (3, 4))
    ]
    check(
        [ms("EmbedLayerNormalization", inputs, "y lengths sum")], feeds, "y lengths sum", embeddings(random)
    )


@pytest.mark.parametrize("ids", [[30], [-1], [0] * 10])
def test_ids_and_positions_out_of_range(random, ids):
    feed = {"ids": np.array([ids], I32)}
    nodes = [ms("EmbedLayerNormalization", "ids _ words places _ gamma beta", "y lengths")]
    with pytest.raises(Exception, match=r"EmbedLayerNormalization.*out of range"):
        harness.session(harness.model(nodes, [feed], "y", embeddings(random))).run(None, feed)


def test_activations_and_gates(random):
    nodes = [
        ms("Gelu", "x", "gelu"),
        ms("BiasGelu", "x bias", "biased"),
        ms("FastGelu", "x bias", "fast"),
        ms("QuickGelu", "x", "quick", alpha=1.3),
        ms("ScaledSiLU", "x", "silu", alpha=0.5),
        ms("ScaledSiLU", "x factor", "scaled"),
        ms("GatedAdd", "x other column", "added"),
        ms("GatedRMSNorm", "x run other", "normed"),
        ms("GatedRMSNorm", "x run other", "squashed", activation="sigmoid"),
        ms("LinearAttentionGate", "x bias bias other", "decay beta"),
    ]
    feeds = [
        {
            "x": normal(random, 2, n, 12, scale=4),
            "other": normal(random, 2, n, 12),
            "column": normal(random, 2, n, 1),
        }
        for n in (1, 5)
    ]
    constants = {"bias": normal(random, 12), "run": normal(random, 4), "factor": F32(-2)}
    check(nodes, feeds, " ".join(name for each in nodes for name in each.output), constants)


def test_operators_that_the_cpu_provider_lacks(random):
    nodes = [
        ms("BiasAdd", "x bias x", "sum"),
        ms("BiasSplitGelu", "x bias", "split"),
        ms("GemmFastGelu", "x w bias", "gemm"),
        ms("BiasSoftmax", "x inner", "by_batch", axis=2, is_inner_broadcast=1),
        ms("BiasSoftmax", "x outer", "by_row", axis=-1, is_inner_broadcast=0),
        ms("GatedAdd", "x x x column", "gated"),
    ]
    shapes = {"bias": (8,), "w": (8, 8), "inner": (2, 1, 8), "outer": (1, 3, 8), "column": (8, 1)}
    known = {name: normal(random, *shape) for name, shape in shapes.items()}

    def expected(feed):
        x = feed["x"]
        left, right = np.split(x + known["bias"], 2, -1)
        z = x @ known["w"] + known["bias"]
        powers = [np.exp(x + known[name]) for name in ("inner", "outer")]
        results = [
            2 * x + known["bias"],
            left * right * (1 + np.vectorize(math.erf)(right / 2**0.5)) / 2,
            z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
            *(each / each.sum(-1, keepdims=True) for each in powers),
            x + x / (1 + np.exp(-x @ known["column"])),
        ]
        return [each.astype(F32) for each in results]

    check(
        nodes,
        [{"x": normal(random, 2, 3, 8)}],
        "sum split gemm by_batch by_row gated",
        known,
        expected=expected,
    )
