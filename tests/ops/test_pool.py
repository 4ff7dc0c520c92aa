"""Pools and MaxUnpool."""

import numpy as np
import pytest
from harness import F16, F32, F64, check, ints, model, node, normal, seeded
from spatial import assert_one_plan, assert_refused, draw, images, pick


def window(random, axes):
    """Attributes, and the least sizes that they fit."""
    kernel, dilations = draw(random, 1, 4, axes), draw(random, 1, 2, axes)
    attributes = {"kernel_shape": kernel, "strides": draw(random, 1, 3, axes)}
    if random.random() < 0.25:
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        attributes["auto_pad"] = pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        pads = [draw(random, 0, taps - 1) for taps in kernel * 2]
        attributes |= {"pads": pads, "dilations": dilations, "ceil_mode": draw(random, 0, 1)}
    return attributes, [2 * taps for taps in kernel]


@pytest.mark.parametrize("seed", range(12))
def test_windowed_pools(seed):
    random = seeded(f"pool {seed}")
    attributes, sizes = window(random, seed % 3 + 1)
    nodes = [
        node("MaxPool", "x", "most", **attributes),
        node("AveragePool", "x", "inside", **attributes),
        node("AveragePool", "x", "padded", count_include_pad=1, **attributes),
        node("LpPool", "x", "norm", p=draw(random, 1, 3), **attributes),
    ]
    check(nodes, images(random, 3, sizes), "most inside padded norm")


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate([F32, np.int8, F64, np.uint8, F16, F32])))
def test_indices_name_the_first_maximum(seed, dtype):
    random = seeded(f"indices {seed}")
    attributes, sizes = window(random, seed % 3 + 1)
    feeds = [{"x": (feed["x"] % 3 // 1 + 1).astype(dtype)} for feed in images(random, 2, sizes)]
    check([node("MaxPool", "x", "y i", storage_order=seed % 2, **attributes)], feeds, "y i")


def test_indices_never_name_padding():
    pool = node("MaxPool", "x", "y i", kernel_shape=[3], pads=[1, 1])
    x = np.full((1, 1, 3), -np.inf, F32)
    check([pool], [{"x": x}], "y i", expected=lambda _: [x, ints(0, 0, 1).reshape(x.shape)])


def test_kernel_a_little_larger_than_the_input():
    attributes = {"kernel_shape": [7, 7], "strides": [7, 7]}
    nodes = [node("MaxPool", "x", "most", **attributes), node("AveragePool", "x", "mean", **attributes)]
    check(nodes, [{"x": normal(seeded("small"), 1, 2, size, 5)} for size in (15, 3, 7)], "most mean")


@pytest.mark.parametrize("enable_compile", [True, False])
def test_dilation_that_does_not_divide_the_outputs(enable_compile):
    pool = node("MaxPool", "x", "y", kernel_shape=[2], dilations=[2])
    feeds = [{"x": normal(seeded("dilated"), 2, 3, size)} for size in (7, 8, 11)]
    check([pool], feeds, enable_compile=enable_compile)


def test_eight_spatial_axes():
    x = normal(seeded("eight"), 1, 2, *[2] * 8)
    most = x.max(tuple(range(2, 10)), keepdims=True)
    check([node("MaxPool", "x", "y", kernel_shape=[2] * 8)], [{"x": x}], expected=lambda _: [most])


@pytest.mark.parametrize("axes", [1, 3])
def test_global_pools(axes):
    nodes = [node(f"Global{kind}Pool", "x", kind) for kind in ("Average", "Max", "Lp")]
    check(nodes, images(seeded("global"), 3, [1] * axes), "Average Max Lp")


def test_new_sizes_reuse_the_plan():
    feeds = [{"x": np.zeros((1, 2, size, size + 5), F32)} for size in (20, 31, 58)]
    nodes = [
        node("MaxPool", "x", "most", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        node("AveragePool", "most", "y", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    ]
    assert_one_plan(model(nodes, feeds), feeds)


@pytest.mark.parametrize("inputs", ["most i", "most i shape"])
def test_max_unpool(inputs):
    attributes = {"kernel_shape": [2, 3], "strides": [2, 3]}
    nodes = [node("MaxPool", "x", "most i", **attributes), node("Shape", "x", "shape")]
    feeds = [{"x": normal(seeded("unpool"), 2, 3, 2 * size, 6)} for size in (2, 5)]
    check([*nodes, node("MaxUnpool", inputs, "y", **attributes)], feeds)


def test_bad_input():
    x = np.zeros((1, 1, 2), F32)
    assert_refused("MaxPool", {"x": x}, "larger than input", kernel_shape=[5])
    assert_refused("AveragePool", {"x": x}, "kernel_shape has 2 entries", kernel_shape=[1, 1])
    assert_refused("GlobalMaxPool", {"x": x[0]}, "no axis after")
    assert_refused("MaxUnpool", {"x": x, "i": ints(0, 3).reshape(x.shape)}, "out of range", kernel_shape=[2])
    assert_refused("MaxUnpool", {"x": x, "i": ints(0, -1).reshape(x.shape)}, "negative", kernel_shape=[2])
