"""Convolutions at the edges of their tiles, and networks that stay channels last."""

import re

import numpy as np
import pytest
from harness import (
    F16,
    F32,
    F64,
    ON_GPU,
    check,
    compare,
    ints,
    lowered,
    model,
    node,
    normal,
    reference,
    seeded,
    session,
)
from stand_in import StandIn

from onnx import TensorProto

# inputs, outputs, taps, attributes, and the batch and spatial sizes of each feed
CASES = {
    "pointwise": (64, 72, [1, 1], {}, [(1, 7, 9), (1, 8, 8), (1, 5, 13), (3, 67, 65)]),
    "deep": (136, 40, [3, 3], {"pads": [1] * 4}, [(1, 7, 7), (1, 23, 25), (2, 31, 27), (2, 80, 79)]),
    "whole slabs": (128, 128, [3, 1], {"pads": [1, 0, 2, 0], "strides": [2, 2]}, [(1, 9, 9), (3, 125, 131)]),
    "every split": (384, 64, [3], {"pads": [1, 1]}, [(1, 64 * n - 1) for n in (1, 17, 22, 30, 39, 66, 67)]),
    "narrow tile": (688, 140, [3], {"pads": [1, 1]}, [(1, 50), (1, 64 * 5), (1, 64 * 5 + 1)]),
    "stem": (3, 16, [7, 7], {"pads": [3] * 4, "strides": [2, 2]}, [(1, 1, 1), (2, 31, 34)]),
    "patches": (3, 24, [4, 4], {"strides": [4, 4]}, [(1, 16, 12), (2, 19, 9)]),
    "odd channels": (13, 1, [7], {"pads": [9, 2], "dilations": [3]}, [(1, 65), (2, 6001)]),
    "groups": (40, 36, [3], {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2]}, [(1, 64), (2, 131)]),
    "volume": (8, 10, [2, 3, 2], {"pads": [1, 0, 1, 0, 2, 1]}, [(1, 3, 4, 5), (2, 5, 3, 8)]),
    "depthwise": (44, 44, [3, 3], {"group": 44, "pads": [1] * 4}, [(1, 1, 3), (2, 17, 9)]),
    "wide taps": (
        6,
        6,
        [7, 7],
        {"group": 6, "pads": [3] * 4, "strides": [1, 2]},
        [(1, 4, 4), (2, 9, 23)],
    ),
    "dilated depthwise": (5, 10, [3], {"group": 5, "dilations": [9], "pads": [9, 9]}, [(1, 5), (2, 70)]),
    "narrow groups": (12, 16, [2, 2, 3], {"group": 4, "pads": [1] * 6}, [(1, 2, 3, 4), (2, 3, 2, 7)]),
}


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("name", CASES)
def test_convolution_with_bias_residual_and_activation(name, dtype):
    inputs, outputs, taps, attributes, sizes = CASES[name]
    random = seeded(name)
    shape = (outputs, inputs // attributes.get("group", 1), *taps)
    weights = {
        "w": normal(random, *shape, dtype=dtype, scale=np.prod(shape[1:]) ** -0.5),
        "b": normal(random, outputs, dtype=dtype),
    }
    feeds = [{"x": normal(random, batch, inputs, *size, dtype=dtype)} for batch, *size in sizes]
    nodes = [node("Conv", "x w b", "c", **attributes), node("Conv", "x v", "d", **attributes)]
    nodes += [node("Add", "c d", "sum"), node("Relu", "sum", "y")]
    weights["v"] = weights["w"][::-1]
    check(nodes, feeds, constants=weights, tolerance=1e-5 if dtype == F32 else None)


# Float32 layers that fill a GPU, as in CASES. The last feed has more jobs than an H100 has blocks.
BROAD = {
    "shared zeros": (128, 128, [3, 3], {"pads": [1] * 4}, [(1, 5, 5), (3, 61, 63), (5, 60, 59)]),
    "two tiles": (56, 50, [5, 2], {"pads": [2, 3, 0, 0], "dilations": [1, 4]}, [(3, 90, 129)]),
    "uneven phases": (52, 116, [2, 5], {"pads": [1, 2, 0, 1], "strides": [1, 3]}, [(2, 70, 370)]),
    "taps apart": (176, 111, [3], {"dilations": [13], "pads": [13, 13]}, [(3, 5900)]),
    "paired phases": (64, 116, [2, 5], {"pads": [1, 2, 0, 1], "strides": [1, 3]}, [(2, 70, 370)]),
    "tiles of 120": (32, 128, [5], {"pads": [2, 2]}, [(1, 15001)]),
    "paired tiles": (96, 64, [11], {"dilations": [2], "pads": [7, 13]}, [(3, 15900)]),
    "grouped volume": (64, 96, [2, 3, 3], {"group": 2, "pads": [1] * 6}, [(2, 4, 30, 70)]),
}


def broad_layer(name, channels_last):
    inputs, outputs, taps, attributes, sizes = BROAD[name]
    random = seeded(name)
    shape = (outputs, inputs // attributes.get("group", 1), *taps)
    weights = {"w": normal(random, *shape, scale=np.prod(shape[1:]) ** -0.5), "b": normal(random, outputs)}
    feeds = [{"x": normal(random, batch, inputs, *size)} for batch, *size in sizes]
    feeds[-1]["x"].flat[[5, -1]] = np.inf, np.nan
    nodes = [node("Conv", "x w b", "c", **attributes), node("Neg", "c", "y")]
    if channels_last:
        first, last = (0, len(taps) + 1, *range(1, len(taps) + 1)), (0, *range(2, len(taps) + 2), 1)
        feeds = [{"t": feed["x"].transpose(last).copy()} for feed in feeds]
        nodes = [node("Transpose", "t", "x", perm=first), *nodes, node("Transpose", "y", "z", perm=last)]
    return model(nodes, feeds, nodes[-1].output[0], weights), feeds


@pytest.mark.skipif(not ON_GPU, reason="it is a kernel for CUDA")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", BROAD)
def test_broad_convolution(name, channels_last):
    compare(*broad_layer(name, channels_last), tolerance=1e-5)


@pytest.mark.skipif(not ON_GPU, reason="it is a kernel for CUDA")
@pytest.mark.parametrize(("depth", "span"), [(1140, 60), (1152, 60), (4608, 60), (192, 4), (4608, 4)])
def test_a_broad_convolution_errs_as_a_plain_float32_sum_does(depth, span):
    """Channels are up to 2^span times larger or smaller, and the weights make up for it."""
    random = seeded("accuracy")
    scales = np.exp2(random.integers(-span, span, (depth // 12 * 4, 1))).astype(F32)
    x, w = normal(random, 1, len(scales), 12000) * scales, normal(random, 128, len(scales), 3) / scales
    ours = session(model([node("Conv", "x w", "y")], [{"x": x}], constants={"w": w})).run(None, {"x": x})
    windows = np.lib.stride_tricks.sliding_window_view(x[0, :, :34], 3, axis=1).swapaxes(0, 1)
    terms = (w[:, None].astype(F64) * windows).reshape(128, 32, -1)
    exact, plain = terms.sum(-1), terms.astype(F32).cumsum(-1)[..., -1]
    assert np.std(ours[0][0, :, :32] - exact) <= 1.2 * np.std(plain - exact)


@pytest.mark.parametrize("name", ["pointwise", "deep", "stem", "odd channels", "groups"])
def test_filters_with_zero_points(name):
    inputs, outputs, taps, attributes, sizes = CASES[name]
    random = seeded(name)
    inputs *= 8 if name == "groups" else 1  # so deep that float32 would not serve
    taps = [5] if name == "groups" else taps
    shape = (outputs, inputs // attributes.get("group", 1), *taps)
    constants = {
        "w": random.integers(0, 256, shape, np.uint8),
        "x0": np.array(131, np.uint8),
        "w0": np.array(77, np.uint8),
    }
    feeds = [{"x": random.integers(0, 256, (batch, inputs, *size), np.uint8)} for batch, *size in sizes]
    check([node("ConvInteger", "x w x0 w0", "y", **attributes)], feeds, constants=constants)


def test_a_lone_pointwise_convolution_stays_channels_first(random):
    feed = {"x": normal(random, 2, 16, 181, 184, dtype=F16)}
    constants = {"w": normal(random, 24, 16, 1, 1, dtype=F16, scale=0.2), "b": normal(random, 24, dtype=F16)}
    proto = model([node("Conv", "x w b", "c"), node("Relu", "c", "y")], [feed], constants=constants)
    compare(proto, [feed])
    assert "transpose" not in lowered(proto, feed).split("for the back end")[0]


def test_precision_tf32(random):
    feeds = [{"x": random.integers(-2, 3, (1, 40, n)).astype(F32)} for n in (70, 17001)]
    constants = {"w": random.integers(-2, 3, (24, 40, 3)).astype(F32)}
    check([node("Conv", "x w", "y")], feeds, constants=constants, tolerance=0, precision="tf32")


@pytest.mark.parametrize("groups", [1, 16])
def test_bfloat16(groups):
    random = seeded("bfloat16")
    feeds = [{"x": random.integers(-2, 3, (1, 16, n)).astype(F32)} for n in (7, 70)]
    constants = {"w": random.integers(-2, 3, (16, 16 // groups, 3)).astype(F32)}
    exact = reference(model([node("Conv", "x w", "y", group=groups)], feeds, constants=constants))
    nodes = [node("Cast", name, f"{name}16", to=TensorProto.BFLOAT16) for name in "xw"]
    nodes += [node("Conv", "x16 w16", "c", group=groups), node("Cast", "c", "y", to=TensorProto.FLOAT)]
    check(nodes, feeds, constants=constants, opset=22, tolerance=0, expected=lambda x: exact.run(None, x))


def print_steps():
    for dtype in (F32, F16):
        feed = {"x": np.ones((1, 96, 9, 9), dtype)}
        constants = {"w": np.ones((24, 96, 3, 3), dtype), "v": np.ones((24, 1, 3, 3), dtype)}
        nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Conv", "r v", "y", group=24)]
        print(lowered(model(nodes, [feed], constants=constants), feed))


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(tmp_path, architecture):
    code = "from test_convolution_kernels import *; print_steps()"
    text = StandIn(tmp_path).run(code, STAND_IN_ARCHITECTURE=architecture)
    assert re.findall(r"^step (\w+)", text, re.MULTILINE) == ["map", "conv", "conv_direct", "map"] * 2


def test_a_broad_convolution_turns_its_own_tensors(tmp_path):
    code = "from test_convolution_kernels import *; proto, feeds = broad_layer('two tiles', False)"
    text = StandIn(tmp_path).run(f"{code}; print(lowered(proto, feeds[0]))")
    assert re.findall(r"^step (\w+)", text, re.MULTILINE) == ["broad_conv"]


def test_weights_may_be_inputs():
    random = seeded("weights")
    feeds = [{"x": normal(random, 1, 8, n, 5), "w": normal(random, 4, 8, 2, 2)} for n in (4, 9)]
    check([node("Conv", "x w", "y")], feeds)


def test_float32_is_exact_and_keeps_infinities():
    random = seeded("exact")
    x, w = normal(random, 1, 512, 40), normal(random, 16, 512, 3)
    x[0, 3, 0], x[0, 5, 39] = np.inf, np.finfo(F32).max
    w[:, 5] /= 8
    proto = model([node("Conv", "x w", "y")], [{"x": x}], constants={"w": w})
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(F64), 3, axis=2)
    exact = np.einsum("bcpt,oct->bop", windows, w.astype(F64))
    ours, theirs = (each.run(None, {"x": x})[0] for each in (session(proto), reference(proto)))
    np.testing.assert_allclose(ours[..., [0, -1]], exact[..., [0, -1]], rtol=1e-6)
    assert np.std(ours[..., 1:-1] - exact[..., 1:-1]) <= 2 * np.std(theirs[..., 1:-1] - exact[..., 1:-1])


# Each takes `c`, of 8 channels, to `m`.
BETWEEN = {
    "broadcast operands": [node("Mul", "c scale", "s"), node("Max", "s c", "m")],
    "pool": [node("MaxPool", "c", "m", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)],
    "average": [node("AveragePool", "c", "m", kernel_shape=[2, 3], pads=[1] * 4)],
    "excitation": [
        node("GlobalAveragePool", "c", "mean"),
        node("Conv", "mean w", "gate"),
        node("Mul", "c gate", "m"),
    ],
    "slices": [
        node("Slice", "c zero four one", "low"),
        node("Slice", "c four eight one", "high"),
        node("Concat", "high low", "m", axis=1),
    ],
    "gather": [node("Gather", "c rows", "m", axis=2)],
    "reshape": [node("Reshape", "c halves", "h"), node("Exp", "h", "e"), node("Reshape", "e lines", "m")],
    "instance norm": [node("InstanceNormalization", "c gains gains", "m")],
    "group norm": [node("GroupNormalization", "c gains gains", "m", num_groups=2)],
    "exported group norm": [
        node("Reshape", "c groups", "g"),
        node("InstanceNormalization", "g pair pair", "n"),
        node("Shape", "c", "shape"),
        node("Reshape", "n shape", "m"),
    ],
    "resize": [node("Resize", "c _ twice", "m", mode="linear")],
    "upsampling": [node("Resize", "c _ twice", "m", mode="nearest")],
    "softmax": [node("Softmax", "c", "m", axis=1)],
}


@pytest.mark.parametrize("name", BETWEEN)
def test_no_transpose_is_left_between_convolutions(name):
    random = seeded(name)
    constants = {
        "w": normal(random, 8, 8, 1, 1, scale=0.3),
        "scale": normal(random, 8, 1, 1),
        "gains": normal(random, 8),
        "pair": normal(random, 2),
        "groups": ints(0, 2, -1),
        "twice": np.array([1, 1, 2, 2], F32),
        "rows": ints(2, 0, 0, 1),
        "halves": ints(0, 2, 4, -1),
        "lines": ints(0, 8, 1, -1),
        **{"zero": ints(0), "one": ints(1), "four": ints(4), "eight": ints(8)},
    }
    feeds = [{"x": normal(random, 2, 8, 5, 6)}, {"x": normal(random, 1, 8, 3, 7)}]
    nodes = [node("Conv", "x w", "c"), *BETWEEN[name], node("Conv", "m w", "y")]
    proto = model(nodes, feeds, constants=constants)
    compare(proto, feeds)
    fused = lowered(proto, feeds[0]).split("for the back end")[0]
    assert len(re.findall(r"= transpose\b", fused)) == 2  # of the input and of the output


def random_step(random, shape):
    """An operator, its constant operands and its attributes."""
    rank, axis = len(shape), int(random.integers(len(shape)))
    size = shape[axis]
    factor = int(random.choice([n for n in range(1, size + 1) if size % n == 0]))
    split = (*shape[:axis], factor, size // factor, *shape[axis + 1 :])
    spread = [n if random.random() < 0.5 else 1 for n in shape[axis:]]
    steps = [
        ("Transpose", [], {"perm": random.permutation(rank).tolist()}),
        ("Reshape", [ints(*shape[:axis], -1, *shape[axis + 2 :])], {}),
        ("Reshape", [ints(*split if rank < 6 else shape[::-1])], {}),
        ("Add", [normal(random, *spread)], {}),
        ("Slice", [ints(-1), ints(-99), ints(axis), ints(-2)], {}),
        ("Pad", [random.integers(0, 2, 2 * rank) * (rank < 5)], {}),
        ("ReduceMax", [ints(axis)], {"keepdims": int(rank < 3 or random.integers(2))}),
        ("Gather", [random.integers(0, size, (2,) * (1 + (rank < 5)))], {"axis": axis}),
        ("Expand", [ints(*[max(n, 2) for n in shape])], {}),
        ("Concat", [], {"axis": axis}),
    ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("seed", range(12))
def test_transposes_sink_through_any_chain_of_views(seed):
    random = seeded(f"chain {seed}")
    feed = {"x": normal(random, int(random.integers(1, 3)), 4, int(random.choice([1, 6])), 4)}
    nodes, constants = [node("Conv", "x w", "v0")], {"w": normal(random, 6, 4, 1, 1)}
    for i in range(8):
        shape = reference(model(nodes, [feed], f"v{i}", constants)).run(None, feed)[0].shape
        op, operands, attributes = random_step(random, shape)
        names = [f"k{i}_{n}" for n in range(len(operands))]
        constants.update(zip(names, operands, strict=True))
        inputs = [f"v{i}"] * (2 if op == "Concat" else 1) + names
        nodes.append(node(op, " ".join(inputs), f"v{i + 1}", **attributes))
    check(nodes, [feed], "v8", constants)
