"""Grids and regions."""

import numpy as np
import pytest
from harness import F32, check, ints, node, normal, seeded
from spatial import assert_refused, draw, images


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    random = seeded(mode + padding)
    axes = 3 if mode != "cubic" and padding == "border" else 2
    feeds = images(random, 3, [2] * axes)
    for feed in feeds:
        feed["grid"] = normal(random, len(feed["x"]), *draw(random, 2, 6, axes), axes, scale=1.5)
    nodes = [
        node("GridSample", "x grid", f"y{a}", mode=mode, padding_mode=padding, align_corners=a)
        for a in (0, 1)
    ]
    check(nodes, feeds, "y0 y1")


@pytest.mark.parametrize(("padding", "value"), [("zeros", 0), ("border", 1), ("reflection", 1)])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_wild_coordinates_stay_in_the_image(mode, padding, value):
    grid = np.array([np.nan, np.inf, -np.inf, 3e38, -1e20, 5e9], F32).reshape(1, 1, 3, 2)
    sample = node("GridSample", "x grid", "y", mode=mode, padding_mode=padding, align_corners=1)
    feed = {"x": np.ones((1, 1, 1, 4), F32), "grid": grid}
    check([sample], [feed], expected=lambda _: [np.full((1, 1, 1, 3), value, F32)])


@pytest.mark.parametrize(("channels", "padding"), [(6, "border"), (12, "zeros"), (9, "border")])
def test_grid_sample_in_groups_of_channels(random, channels, padding):
    feeds = [
        {"x": normal(random, batch, channels, 5, width), "grid": normal(random, batch, 7, 2 * width, 2)}
        for batch, width in ((1, 1), (3, 19))
    ]
    check([node("GridSample", "x grid", "y", padding_mode=padding)], feeds)


@pytest.mark.parametrize("axes", [2, 3])
def test_affine_grid(axes):
    random = seeded("affine")
    sizes = [ints(batch, 3, *draw(random, 2, 6, axes)) for batch in (2, 1)]
    feeds = [{"theta": normal(random, size[0], axes, axes + 1), "size": size} for size in sizes]
    check([node("AffineGrid", "theta size", f"y{a}", align_corners=a) for a in (0, 1)], feeds, "y0 y1")


def with_regions(random):
    feeds = images(random, 3, [9, 12])
    for feed, count in zip(feeds, (5, 1, 7), strict=True):
        corners = random.uniform(-6, 24, (count, 2))
        feed["rois"] = np.hstack([corners, corners + random.uniform(0.1, 25, (count, 2))]).astype(F32)
        feed["batch"] = ints(*draw(random, 0, len(feed["x"]) - 1, count))
    return feeds


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("ratio", "transform"), [(0, "half_pixel"), (2, "half_pixel"), (5, "output_half_pixel")]
)
def test_roi_align(mode, ratio, transform):
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    align = node(
        "RoiAlign", "x rois batch", "y", mode=mode, coordinate_transformation_mode=transform, **attributes
    )
    check([align], with_regions(seeded(mode)))


def test_roi_align_in_several_turns():
    random = seeded("turns")
    feed = {
        "x": normal(random, 1, 600, 9, 9),
        "rois": np.array([[0, 0, 90, 80], [1, 1, 3, 3]], F32),
        "batch": ints(0, 0),
    }
    check([node("RoiAlign", "x rois batch", "y")], [feed], opset=10)


def test_max_roi_pool():
    feeds = [
        {"x": feed["x"], "rois": np.column_stack([feed["batch"], feed["rois"]]).astype(F32)}
        for feed in with_regions(seeded("roi pool"))
    ]
    check([node("MaxRoiPool", "x rois", "y", pooled_shape=[3, 2], spatial_scale=0.5)], feeds)


def test_no_regions():
    feed = {"x": np.ones((1, 2, 4, 4), F32), "rois": np.ones((0, 4), F32), "batch": ints()}
    check([node("RoiAlign", "x rois batch", "y", output_height=2)], [feed])


def test_bad_input():
    x, rois = np.zeros((1, 1, 4, 4), F32), np.array([[0, 0, 2, 2]], F32)
    assert_refused("RoiAlign", {"x": x, "rois": rois, "batch": ints(1)}, "batch index")
    assert_refused("RoiAlign", {"x": x, "rois": rois, "batch": ints(0, 0)}, "do not fit")
    assert_refused("RoiAlign", {"x": x, "rois": rois * 1e30, "batch": ints(0)}, "limit")
    assert_refused(
        "MaxRoiPool", {"x": x, "rois": np.full((1, 5), -1, F32)}, "batch index", pooled_shape=[1, 1]
    )
    assert_refused("GridSample", {"x": x, "grid": x}, "does not fit")
    assert_refused("GridSample", {"x": x[:, :, :0], "grid": x[..., :2]}, "empty")
    assert_refused("AffineGrid", {"theta": x[0], "size": ints(1, 1, 4, 4)}, "does not fit")
