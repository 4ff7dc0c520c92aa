"""Resizing, sampling, pooling and convolution: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F16, F32, check, ints, node, normal


def test_resize_nearest_x300():
    """Nearest/floor/asymmetric upsampling by 300, where an inexact division picks the previous sample."""
    n = node(
        "Resize",
        "x _ scales",
        "y",
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    feeds = [{"x": np.arange(w, dtype=F32).reshape(1, 1, w)} for w in (72, 131, 72)]
    check([n], feeds, "y", {"scales": np.array([1, 1, 300], F32)}, tolerance=0)


def test_resize_linear_coordinate_modes(random):
    """Bilinear Resize in four coordinate modes with the target size given at run time."""
    modes = "half_pixel pytorch_half_pixel align_corners asymmetric"
    nodes = [
        node("Resize", "x _ _ sizes", m, mode="linear", coordinate_transformation_mode=m)
        for m in modes.split()
    ]
    feeds = [
        {"x": normal(random, 1, 2, 5, 7), "sizes": ints(1, 2, h, w)} for h, w in ((12, 10), (3, 4), (5, 16))
    ]
    check(nodes, feeds, modes)


def test_gridsample_fp16_deformable(random):
    """fp16 bilinear GridSample on a wide map with some points outside it, as in deformable attention."""
    feed = {
        "x": normal(random, 2, 4, 80, 160, dtype=F16),
        "grid": random.uniform(-1.1, 1.1, (2, 30, 4, 2)).astype(F16),
    }
    check([node("GridSample", "x grid", "y", mode="linear", align_corners=0)], [feed], "y", opset=20)


def test_avgpool_asymmetric_pads(random):
    """AveragePool with end-only padding under both divisor rules, and with dilation."""
    nodes = [
        node(
            "AveragePool",
            "x",
            f"y{c}",
            kernel_shape=[4, 3],
            strides=[2, 2],
            pads=[0, 0, 3, 2],
            count_include_pad=c,
        )
        for c in (0, 1)
    ]
    nodes.append(node("AveragePool", "x", "y2", kernel_shape=[2, 3], dilations=[3, 2]))
    check(nodes, [{"x": normal(random, 1, 2, 9, 9) + 3}], "y0 y1 y2")


def test_maxpool_ceil_mode(random):
    """ceil_mode MaxPool over odd and even sizes of all-negative data, so zero padding would show."""
    n = node("MaxPool", "x", "y", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    check([n], [{"x": normal(random, 1, 3, h, w) - 9} for h, w in ((7, 9), (8, 8), (5, 6))], "y")


def test_conv_same_pad_stride2(random):
    """Strided Conv with SAME_UPPER and SAME_LOWER, where the pad split changes with the input size."""
    nodes = [node("Conv", "x w", p.lower(), auto_pad=f"SAME_{p}", strides=[2, 2]) for p in ("UPPER", "LOWER")]
    feeds = [{"x": normal(random, 1, 3, h, w)} for h, w in ((8, 8), (9, 10), (7, 7))]
    check(nodes, feeds, "upper lower", {"w": normal(random, 4, 3, 3, 3)})


def test_convtranspose1d_output_padding(random):
    """1-D depthwise ConvTranspose with output_padding, added to a 2x upsample that must match its length."""
    nodes = [
        node("ConvTranspose", "x w", "t", group=4, strides=[2], pads=[1, 1], output_padding=[1]),
        node(
            "Resize",
            "x _ scales",
            "u",
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        ),
        node("Add", "t u", "y"),
    ]
    constants = {"w": normal(random, 4, 1, 3), "scales": np.array([1, 1, 2], F32)}
    check(nodes, [{"x": normal(random, 1, 4, w)} for w in (11, 1, 20)], "y", constants)


def test_conv_add_relu_broadcast(random):
    """Conv, Add, Relu where the addend is sometimes smaller and sometimes larger than the Conv output."""
    nodes = [node("Conv", "x w b", "c"), node("Add", "c z", "s"), node("Relu", "s", "y")]
    feeds = [
        {"x": normal(random, 2, 3, a), "z": normal(random, 2, 4, b)} for a, b in ((6, 6), (6, 1), (1, 6))
    ]
    check(nodes, feeds, "y", {"w": normal(random, 4, 3, 1), "b": normal(random, 4)})


def test_conv_empty_batch_first(random):
    """Conv whose first run has batch 0, followed by real batches."""
    feeds = [{"x": normal(random, b, 2, 5, 5)} for b in (0, 2, 0, 1)]
    check(
        [node("Conv", "x w b", "y", pads=[1] * 4)],
        feeds,
        "y",
        {"w": normal(random, 3, 2, 3, 3), "b": normal(random, 3)},
    )
