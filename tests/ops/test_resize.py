"""Resize and Upsample."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, check, compare, ints, model, node, seeded, session
from spatial import assert_one_plan, assert_refused, by_specification, draw, images, pick

TRANSFORMS = ["half_pixel_symmetric", "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def resize(inputs, output="y", transform="half_pixel", **attributes):
    return node("Resize", inputs, output, coordinate_transformation_mode=transform, **attributes)


def floats(*values):
    return np.array(values, F32)


@pytest.mark.parametrize("transform", [*TRANSFORMS[1:], "tf_half_pixel_for_nn"])
def test_nearest_takes_the_same_elements(transform):
    random = seeded(transform)
    feeds = []
    for size, target in random.integers(1, 90, (40, 2)):
        scale = pick(random, 0.7, 1.5, 2, 3, 1 / 3, 2.6) if size > 2 else 2
        feeds.append({"x": np.arange(size, dtype=I32), "sizes": ints(target), "scales": floats(scale)})
    forms = {"sized": "x _ _ sizes", "scaled": "x _ scales", "tripled": "x _ three"}
    nodes = [
        resize(inputs, f"{form}_{rounding}", transform, nearest_mode=rounding)
        for form, inputs in forms.items()
        for rounding in ROUNDINGS
    ]
    check(nodes, feeds, " ".join(each.output[0] for each in nodes), {"three": floats(3)})


def test_symmetric_nearest():
    """The CPU provider moves coordinates by a rounding error even where there is no margin."""
    feeds = [{"x": np.arange(n, dtype=F32), "scales": floats(by)} for n, by in ((7, 1.25), (3, 3), (9, 0.75))]
    proto = model([resize("x _ scales", "y", "half_pixel_symmetric", nearest_mode="floor")], feeds)
    compare(proto, feeds, expected=by_specification(proto))


def resampling(size, target, scale, transform, slope, antialias=False, exclude_outside=False):
    """The matrix [target, size] of one axis. A `slope` of None is linear.

    ONNX's reference takes the wrong taps next to whole coordinates, and the CPU provider ignores a
    scale that leaves the size as it is.
    """
    x = np.arange(target)
    center = (x + 0.5) / scale - 0.5
    places = {
        "half_pixel": center,
        "half_pixel_symmetric": center + (size - target / scale) / 2,
        "pytorch_half_pixel": center * (target > 1),
        "align_corners": x * (size - 1) / max(target - 1, 1),
        "asymmetric": x / scale,
    }[transform]
    taps = np.arange(-4 * size, 5 * size)
    t = np.abs(taps - places[:, None]) * (min(scale, 1) if antialias else 1)
    if slope is None:
        weights = np.maximum(1 - t, 0)
    else:
        pieces = [np.polyval([slope + 2, -slope - 3, 0, 1], t), slope * np.polyval([1, -5, 8, -4], t)]
        weights = np.select([t <= 1, t < 2], pieces)
    nearest = taps.clip(0, size - 1)
    if exclude_outside:
        weights *= taps == nearest
    return weights / weights.sum(1, keepdims=True) @ np.eye(size)[nearest]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_interpolation(mode, transform):
    random = seeded(mode + transform)
    feeds = images(random, 2, [5, 6])
    for feed in feeds:
        feed["sizes"] = ints(*draw(random, 1, 20, 2))
        feed["scales"] = floats(pick(random, 0.4, 0.75, 1), pick(random, 0.6, 1.7, 2))
    slope = pick(random, -0.5, -0.75) if mode == "cubic" else None
    forms = {
        "sized": ("x _ _ sizes", {}),
        "scaled": ("x _ scales", {"exclude_outside": int(mode == "cubic")}),
        "smooth": ("x _ scales", {"antialias": 1, "exclude_outside": draw(random, 0, 1)}),
    }

    def resized(feed, inputs, settings):
        y = feed["x"]
        for i, axis in enumerate((3, 2)):
            size, target, scale = y.shape[axis], feed["sizes"][i], feed["scales"][i]
            target, scale = (target, target / size) if "sizes" in inputs else (int(F32(size) * scale), scale)
            matrix = resampling(size, target, scale, transform, slope, **settings)
            y = (y.swapaxes(axis, 3) @ matrix.T).swapaxes(axis, 3)
        return y.astype(F32)

    nodes = [
        resize(inputs, name, transform, mode=mode, axes=[3, -2], cubic_coeff_a=slope, **settings)
        for name, (inputs, settings) in forms.items()
    ]
    check(
        nodes, feeds, " ".join(forms), expected=lambda feed: [resized(feed, *form) for form in forms.values()]
    )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    random = seeded(policy)
    feeds = [feed | {"sizes": ints(*draw(random, 3, 20, 2))} for feed in images(random, 2, [4, 7])]
    check([resize("x _ _ sizes", mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)], feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop(mode):
    random = seeded(mode)
    feeds = images(random, 2, [5, 6])
    for feed in feeds:
        feed |= {"roi": random.uniform(-0.3, 1.3, 4).astype(F32), "sizes": ints(*draw(random, 1, 9, 2))}
    crop = resize("x roi _ sizes", "y", "tf_crop_and_resize", mode=mode, axes=[2, 3], extrapolation_value=7.0)
    proto = model([crop], feeds)
    compare(proto, feeds, expected=by_specification(proto))


@pytest.mark.parametrize("dtype", [F16, F64])
def test_other_floats(dtype):
    feeds = images(seeded("floats"), 2, [3, 700], dtype=dtype)
    proto = model([resize("x _ scales", mode="linear")], feeds, constants={"scales": floats(1, 1, 1.5, 3)})
    compare(proto, feeds, expected=by_specification(proto))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, I32])
@pytest.mark.parametrize("antialias", [0, 1])
def test_integers(dtype, antialias):
    x = seeded("integers").integers(0 if dtype == np.uint8 else -128, 128, (1, 2, 8, 12)).astype(dtype)
    x[0, 1] = 127
    feeds = [{"x": x, "sizes": ints(1, 2, *size)} for size in ((16, 24), (5, 7))]
    proto = model([resize("x _ _ sizes", mode="linear", antialias=antialias)], feeds)
    ours = session(proto)
    for feed in feeds:
        (actual,), (expected,) = ours.run(None, feed), by_specification(proto)(feed)
        assert (actual[0, 1] == 127).all()
        np.testing.assert_allclose(actual[0, 0].astype(int), expected[0, 0], atol=1)
    if not antialias:
        compare(proto, feeds[:1])


def test_cubic_overshoot_saturates():
    x = np.array([0, 0, 255, 255], np.uint8)
    proto = model([resize("x _ _ sizes", mode="cubic")], [{"x": x}], constants={"sizes": ints(9)})
    compare(proto, [{"x": x}], expected=by_specification(proto))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_old_forms(mode, op, opset):
    scales = floats(1, 1, 2, 0.6 if op == "Resize" else 1.6)
    old = node(op, "x", "y", mode=mode, scales=scales) if opset == 7 else node(op, "x scales", "y", mode=mode)
    check([old], images(seeded("old"), 2, [4, 5]), constants={"scales": scales}, opset=opset)


def test_new_sizes_reuse_the_plan():
    feeds = [{"x": np.zeros((1, 2, n, n + 9), F32), "sizes": ints(1, 2, 3 * n, 2 * n)} for n in (20, 33, 47)]
    nodes = [
        resize("x _ scales", "a"),
        resize("x _ scales", "b", mode="cubic", antialias=1),
        resize("x _ _ sizes", "c", mode="linear"),
    ]
    assert_one_plan(model(nodes, feeds, "a b c", {"scales": floats(1, 1, 2, 0.7)}), feeds)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ([0], "not positive"),
        ([np.nan], "limit"),
        ([1e30], "limit"),
        ([1, 2], "scales has shape"),
        ([], "neither"),
    ],
)
def test_bad_scales(scales, message):
    assert_refused("Resize", {"x": floats(1, 2), "roi": floats(), "scales": floats(*scales)}, message)


def test_bad_sizes():
    unused = {"roi": floats(), "scales": floats()}
    assert_refused("Resize", {"x": floats(1, 2), **unused, "sizes": ints(-1)}, "sizes holds -1")
    assert_refused("Resize", {"x": floats(), **unused, "sizes": ints(2)}, "empty")
