"""Convolutions and Col2Im."""

import numpy as np
import pytest
from harness import F16, F32, F64, MICROSOFT, check, compare, ints, lowered, model, node, normal, seeded
from spatial import assert_one_plan, assert_refused, by_specification, draw, images, pick


def window(random, axes):
    return {
        "strides": draw(random, 1, 3, axes),
        "dilations": draw(random, 1, 2, axes),
        "pads": draw(random, 0, 2, 2 * axes),
    }


def span(kernel, attributes):
    return [(taps - 1) * step + 1 for taps, step in zip(kernel, attributes["dilations"], strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_conv(seed):
    random = seeded(f"conv {seed}")
    axes, groups = seed % 4 + 1, draw(random, 1, 3)
    kernel, attributes = draw(random, 1, 3, axes), window(random, axes)
    if seed % 3 == 0:
        padding = pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")
        attributes = {"strides": attributes["strides"], "dilations": [1] * axes, "auto_pad": padding}
    inputs, outputs = draw(random, 1, 3, 2)
    weights = {"w": normal(random, groups * outputs, inputs, *kernel), "b": normal(random, groups * outputs)}
    feeds = images(random, groups * inputs, span(kernel, attributes))
    if seed % 2:
        feeds, weights = [feed | weights for feed in feeds], None
    check([node("Conv", "x w b", "y", group=groups, **attributes)], feeds, constants=weights)


@pytest.mark.parametrize("dtype", [F16, F64])
def test_dilated_conv_with_same_padding(dtype):
    random = seeded("same")
    feeds = images(random, 2, [4, 5], dtype=dtype)
    conv = node("Conv", "x w", "y", auto_pad="SAME_LOWER", dilations=[2, 3])
    proto = model([conv], feeds, constants={"w": normal(random, 3, 2, 2, 2, dtype=dtype)})
    compare(proto, feeds, expected=by_specification(proto))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.1, 0.4])],
)
def test_fused_conv(activation, parameters):
    random = seeded(activation)
    attributes = {"activation_params": parameters} if parameters else {}
    conv = node("FusedConv", "x w b z", "y", domain=MICROSOFT, activation=activation, **attributes)
    feed = {"x": normal(random, 2, 3, 6, 5), "z": normal(random, 2, 4, 4, 4)}
    check([conv], [feed], constants={"w": normal(random, 4, 3, 3, 2), "b": normal(random, 4)})


@pytest.mark.parametrize("seed", range(24))
def test_conv_transpose(seed):
    random = seeded(f"transposed {seed}")
    axes, groups = seed % 3 + 1, draw(random, 1, 3)
    kernel, attributes = draw(random, 1, 5, axes), window(random, axes)
    attributes["output_padding"] = [draw(random, 0, stride - 1) for stride in attributes["strides"]]
    inputs, outputs = draw(random, 1, 3, 2)
    feeds = images(random, groups * inputs, [5] * axes)
    if seed % 4 < 2:
        del attributes["pads"]
        attributes["auto_pad"] = pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")
    if seed % 4 == 1:
        feeds = feeds[:1]
        sizes = zip(feeds[0]["x"].shape[2:], attributes["strides"], span(kernel, attributes), strict=True)
        attributes["output_shape"] = [(n - 1) * step + reach - draw(random, 0, 3) for n, step, reach in sizes]
    weights = {"w": normal(random, groups * inputs, outputs, *kernel), "b": normal(random, groups * outputs)}
    check([node("ConvTranspose", "x w b", "y", group=groups, **attributes)], feeds, constants=weights)


@pytest.mark.parametrize(("kernel", "strides"), [([3, 3], [2, 2]), ([5, 2], [3, 4]), ([7], [3])])
def test_conv_transpose_takes_an_infinity_as_far_as_its_taps(kernel, strides):
    random = seeded("reach")
    x = normal(random, 2, 4, *[6] * len(kernel))
    x[0, 1].flat[3], x[1, 2].flat[-2] = np.inf, np.nan
    up = node("ConvTranspose", "x w", "y", strides=strides, pads=[1, 0] * len(kernel))
    check([up], [{"x": x}], constants={"w": normal(random, 4, 3, *kernel)})


def test_conv_transpose_is_one_plan_without_stuffed_zeros():
    random = seeded("phases")
    feeds = [{"x": normal(random, 1, 4, length)} for length in (50, 61, 200)]
    up = node("ConvTranspose", "x w", "y", strides=[8], pads=[4, 4])
    proto = model([up], feeds, constants={"w": normal(random, 4, 3, 16)})
    assert_one_plan(proto, feeds)
    assert "400, 4]" not in lowered(
        model([up], feeds[:1], constants={"w": normal(random, 4, 3, 16)}), feeds[0]
    )


@pytest.mark.parametrize("seed", range(4))
def test_deform_conv(seed):
    random = seeded(f"deform {seed}")
    groups, offset_groups = seed % 2 + 1, seed // 2 + 1
    kernel, attributes = draw(random, 1, 3, 2), window(random, 2)
    feeds = images(random, 4, span(kernel, attributes))
    for feed in feeds:
        room = np.add(feed["x"].shape[2:], attributes["pads"][:2]) + attributes["pads"][2:]
        outputs = (room - span(kernel, attributes)) // attributes["strides"] + 1
        batch, taps = len(feed["x"]), offset_groups * np.prod(kernel)
        feed["offset"] = normal(random, batch, 2 * taps, *outputs, scale=2)
        feed["mask"] = normal(random, batch, taps, *outputs)
    conv = node(
        "DeformConv", "x w offset b mask", "y", group=groups, offset_group=offset_groups, **attributes
    )
    weights = {"w": normal(random, 6, 4 // groups, *kernel), "b": normal(random, 6)}
    check([conv], feeds, constants=weights, opset=22)


@pytest.mark.parametrize("seed", range(6))
def test_col2im(seed):
    random = seeded(f"col2im {seed}")
    axes = seed % 3 + 1
    block, attributes = draw(random, 1, 4, axes), window(random, axes)
    feeds = []
    for _ in range(2):
        image = np.add(span(block, attributes), draw(random, 0, 5, axes))
        room = image + attributes["pads"][:axes] + attributes["pads"][axes:] - span(block, attributes)
        windows = np.prod(room // attributes["strides"] + 1)
        feeds.append({"x": normal(random, 2, 3 * np.prod(block), windows), "image": image})
    proto = model([node("Col2Im", "x image block", "y", **attributes)], feeds, "y", {"block": ints(*block)})
    # Unless there are two axes, the CPU provider misplaces dilated blocks.
    compare(proto, feeds, expected=None if axes == 2 else by_specification(proto))


def zeros(*shape):
    return np.zeros(shape, F32)


@pytest.mark.parametrize(
    ("op", "feed", "attributes", "message"),
    [
        ("Conv", {"w": zeros(2, 3, 3)}, {}, "do not fit"),
        ("Conv", {"w": zeros(2, 2, 9)}, {}, "larger than input"),
        ("Conv", {"w": zeros(2, 2, 3, 3)}, {}, "differ in rank"),
        ("Conv", {"w": zeros(2, 2, 3), "b": zeros(1)}, {}, "2 channels"),
        ("Conv", {"w": zeros(2, 2, 3)}, {"pads": [1]}, "pads has 1 entries"),
        ("Conv", {"w": zeros(2, 2, 3)}, {"kernel_shape": [2]}, "3 taps"),
        ("ConvTranspose", {"w": zeros(3, 2, 3)}, {}, "do not fit"),
        ("ConvTranspose", {"w": zeros(2, 2, 3)}, {"pads": [4, 4]}, "size -1"),
        ("ConvTranspose", {"w": zeros(2, 2, 3)}, {"strides": [2**30]}, "limit|size"),
        ("DeformConv", {"w": zeros(2, 2, 3), "offset": zeros(1, 3, 2)}, {}, "offset has shape"),
        ("Col2Im", {"image": ints(9), "block": ints(2)}, {}, "does not hold"),
        ("Col2Im", {"image": ints(9), "block": ints(0)}, {}, "block is 0"),
    ],
)
def test_bad_input(op, feed, attributes, message):
    assert_refused(op, {"x": zeros(1, 2, 5), **feed}, f"({message})", **attributes)
