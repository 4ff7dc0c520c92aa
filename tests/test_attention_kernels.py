"""The attention kernels against float64, at the edges of their tiles and in each of their variants."""

import layers
import numpy as np
import pytest
from harness import F16, F32, F64, ON_GPU, compare, ints, normal, reference, session
from ml_dtypes import bfloat16

from onnx import TensorProto

HEADS = 3
# Batch, queries and keys: few queries, then keys split among blocks, then a full GPU.
SIZES = [(2, 15, 33), (1, 17, 129), (2, 2, 31), (3, 1, 1)]
SIZES += [(2, 90, 200), (1, 130, 513), (1, 3, 300), (2, 700, 577), (2, 300, 256)] * ON_GPU
SIZES += [(9, 90, 100), (40, 129, 128), (70, 64, 200), (50, 300, 77), (31, 130, 270)] * ON_GPU


def attend(query, key, value, mask=0, heads=HEADS):
    q, k, v = (x.astype(F64).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (query, key, value))
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5 + np.asarray(mask, F64)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
    return mixed.swapaxes(1, 2).reshape(*query.shape[:2], -1)


def expected(feed):
    return [attend(*feed.values()).astype(feed["q"].dtype)]


def operands(random, dtype, size, batch, queries, keys, value_size=None):
    shapes = {"q": (queries, size), "k": (keys, size), "v": (keys, value_size or size)}
    return {name: normal(random, batch, n, HEADS * d, dtype=dtype) for name, (n, d) in shapes.items()}


def full_mask(random, batch, queries, keys):
    mask = np.where(random.random((batch, 1, queries, keys)) < 0.3, -np.inf, random.random(keys))
    mask[..., -1] = 0
    return mask


def key_mask(random, batch, _, keys):
    """Padding before and after, which covers whole tiles."""
    first, last = np.sort(random.integers(0, keys, (2, batch, 1, 1, 1)), axis=0)
    fill = random.choice([-np.inf, -1e4], (batch, 1, 1, 1))
    return np.where((first <= np.arange(keys)) & (np.arange(keys) <= last), 0, fill)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "masker"),
    [
        (F32, 32, 32, key_mask),
        (F32, 64, 64, full_mask),
        (F32, 15, 6, None),
        (F32, 256, 200, None),
        (F16, 32, 32, key_mask),
        (F16, 64, 64, None),
        (F16, 80, 128, full_mask),
        (F16, 15, 72, key_mask),
        (F16, 256, 256, None),
    ],
)
def test_sizes_and_masks(random, dtype, size, value_size, masker):
    feeds = [operands(random, dtype, size, *sizes, value_size) for sizes in SIZES]
    for feed, sizes in zip(feeds, SIZES if masker else [], strict=False):
        feed["mask"] = masker(random, *sizes).astype(dtype)
    b = layers.Builder(random, dtype)
    result = b.attention("q", "k", "v", masker and "mask", HEADS, size, value_size)
    compare(b.model(feeds, result), feeds, 5e-3 if dtype == F16 else 1e-5, expected)


@pytest.mark.skipif(not ON_GPU, reason="they choose among CUDA's kernels")
@pytest.mark.parametrize(
    ("size", "sizes"), [(40, (2, 900, 77)), (64, (9, 197, 197)), (96, (90, 30, 20)), (64, (1, 2200, 1100))]
)
def test_static_sizes_with_tiles_of_their_own(random, size, sizes):
    b, feeds = layers.Builder(random, F16), [operands(random, F16, size, *sizes)]
    compare(b.model(feeds, b.attention("q", "k", "v", None, HEADS, size)), feeds, 5e-3, expected)


@pytest.mark.parametrize(("dtype", "size"), [(F32, 32), (F16, 32), (F16, 128)])
def test_causal(random, dtype, size):
    def masked(feed):
        queries, keys = feed["q"].shape[1], feed["k"].shape[1]
        return expected({**feed, "mask": np.where(np.tri(queries, keys, keys - queries), 0, -np.inf)})

    sizes = SIZES + [(5, 650, 700), (9, 300, 300)] * ON_GPU  # whose tiles go in pairs
    b, feeds = (
        layers.Builder(random, dtype),
        [operands(random, dtype, size, *each) for each in sizes],
    )
    mask = b.op("Where", b.triangle("q", "k", axis=1), 0.0, -np.inf)
    proto = b.model(feeds, b.attention("q", "k", "v", mask, HEADS, size))
    compare(proto, feeds, 5e-3 if dtype == F16 else 1e-5, masked)


def test_bfloat16_operands_that_are_computed_as_they_are_read(random):
    feeds = [operands(random, F32, 64, *sizes) for sizes in SIZES]
    b = layers.Builder(random, bfloat16)
    q, k, v = (b.op("Cast", name, to=TensorProto.BFLOAT16) for name in "qkv")
    result = b.op("Cast", b.attention(q, k, v, None, HEADS, 64), to=TensorProto.FLOAT)
    compare(b.model(feeds, result), feeds, expected=expected, tolerance=3e-2)


@pytest.mark.parametrize("size", [36, 200])
def test_a_gate_on_the_result(random, size):
    feeds = [operands(random, F16, size, *sizes) for sizes in SIZES]
    for feed in feeds:
        feed["gate"] = normal(random, *feed["q"].shape, dtype=F16)
    b = layers.Builder(random, F16)
    proto = b.model(feeds, b.op("Mul", b.attention("q", "k", "v", None, HEADS, size), "gate"))
    compare(proto, feeds, 1e-2, lambda f: [(attend(f["q"], f["k"], f["v"]) * f["gate"]).astype(F16)])


def test_views_of_one_product_with_static_sizes(random):
    feed = {"x": normal(random, 32 if ON_GPU else 2, 66, 3, HEADS * 64, dtype=F16)}
    feed["mask"] = full_mask(random, 1, 66, 66).astype(F16)
    b = layers.Builder(random, F16)
    parts = [b.op("Squeeze", b.op("Slice", "x", ints(i), ints(i + 1), ints(2)), ints(2)) for i in range(3)]
    wanted = attend(*np.moveaxis(feed["x"], 2, 0), feed["mask"]).astype(F16)
    compare(b.model([feed], b.attention(*parts, "mask", HEADS, 64)), [feed], 5e-3, lambda _: [wanted])


@pytest.mark.parametrize("dtype", [F32, F16])
def test_scores_that_keep_rising(random, dtype):
    feeds = [operands(random, dtype, 64, *sizes) for sizes in SIZES]
    for feed in feeds:
        feed["q"] = abs(feed["q"])
        feed["k"] += np.linspace(-9, 9, feed["k"].shape[1], dtype=dtype)[:, None]
    b = layers.Builder(random, dtype)
    compare(
        b.model(feeds, b.attention("q", "k", "v", None, HEADS, 64)),
        feeds,
        5e-2 if dtype == F16 else None,
        expected,
    )


def test_a_small_constant_mask_for_each_query_or_key(random):
    feed = operands(random, F16, 8, 2, 4, 6)
    for shape in [(4, 6), (4, 1)]:
        b, mask = layers.Builder(random, F16), normal(random, *shape, dtype=F16)
        proto = b.model([feed], b.attention("q", "k", "v", b.constant(mask), HEADS, 8))
        compare(proto, [feed], expected=lambda feed, mask=mask: expected({**feed, "mask": mask}))


def test_float32_is_as_accurate_as_float32(random):
    feed = operands(random, F32, 64, 1, 64, 300)
    b = layers.Builder(random)
    proto, exact = b.model([feed], b.attention("q", "k", "v", None, HEADS, 64)), attend(*feed.values())
    ours, theirs = (each.run(None, feed)[0] for each in (session(proto), reference(proto)))
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


def test_infinities_and_rows_without_a_key(random):
    feed = operands(random, F32, 32, 2, 5, 40)
    feed["q"] = abs(feed["q"])
    feed["k"][0, 3, 0], feed["v"][0, 7, 1], feed["k"][0, 9, 40] = -np.inf, np.inf, np.nan
    feed["mask"] = np.zeros((2, 1, 5, 40), F32)
    feed["mask"][1, 0, 1], feed["mask"][1, 0, 2] = -np.inf, np.finfo(F32).min
    b = layers.Builder(random)
    compare(b.model([feed], b.attention("q", "k", "v", "mask", HEADS, 32)), [feed])
