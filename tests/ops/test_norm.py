"""Normalisations."""

import numpy as np
import pytest
from harness import F16, F32, F64, MICROSOFT, check, compare, model, node, normal, seeded
from spatial import assert_refused, by_specification, images


def vectors(random, names, *shape, dtype=F32):
    return {name: np.abs(normal(random, *shape, dtype=dtype)) + dtype(0.1) for name in names.split()}


@pytest.mark.parametrize(("axis", "dtype"), [(-1, F32), (2, F16), (1, F32), (-2, F64)])
def test_layer_norms(axis, dtype):
    random = seeded("layer")
    feeds = [{"x": normal(random, batch, 3, 5, 33, dtype=dtype) + dtype(3)} for batch in (2, 1, 0)]
    nodes = [
        node("LayerNormalization", "x w b", "y mean inverse", axis=axis),
        node("LayerNormalization", "x w", "unshifted", axis=axis, epsilon=0.1),
        node("RMSNormalization", "x w", "rms", axis=axis),
        node("SimplifiedLayerNormalization", "x w", "simple simple_inverse", axis=axis),
    ]
    weights = vectors(random, "w b", *feeds[0]["x"].shape[axis:], dtype=dtype)
    outputs = "y mean inverse unshifted rms simple simple_inverse"
    check(nodes, feeds, outputs, weights, opset=23, tolerance=1e-6 if dtype == F64 else None)


@pytest.mark.parametrize("shape", [(), (4, 1), (2, 1, 6), (1, 1, 6)])
def test_layer_norm_broadcasts_its_scale(shape):
    random = seeded("broadcast")
    feed = {"x": normal(random, 2, 4, 6), **vectors(random, "w b", *shape)}
    proto = model([node("LayerNormalization", "x w b", "y", axis=1)], [feed])
    compare(proto, [feed], expected=by_specification(proto))


@pytest.mark.parametrize(("axes", "dtype"), [(1, F32), (2, F16), (3, F32)])
def test_channel_norms(axes, dtype):
    random = seeded("channels")
    nodes = [
        node("InstanceNormalization", "x w b", "instance", epsilon=0.01),
        node("GroupNormalization", "x w b", "group", num_groups=2),
        node("BatchNormalization", "x w b mean variance", "batch"),
    ]
    weights = vectors(random, "w b mean variance", 6, dtype=dtype)
    check(nodes, images(random, 6, [3] * axes, dtype=dtype), "instance group batch", weights)


def grouped(x, groups):
    rows = x.astype(F64).reshape(len(x), groups, -1)
    return ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(
        x.shape
    )


@pytest.mark.parametrize(
    ("dtype", "last", "skip"),
    [(F32, 0, None), (F16, 1, None), (F32, 1, (2, 6)), (F16, 1, (2, 3, 4, 6)), (F32, 1, (2, 1, 1, 6))],
)
def test_microsoft_group_norms(dtype, last, skip):
    random = seeded("microsoft")
    weights = vectors(random, "w b", 6)
    feed = {"x": normal(random, *((2, 3, 4, 6) if last else (2, 6, 3, 4)), dtype=dtype)}
    total = feed["x"]
    if skip:
        feed |= {"skip": normal(random, *skip, dtype=dtype), "bias": normal(random, 6, dtype=dtype)}
        total = total + feed["skip"].reshape(skip if len(skip) == 4 else (2, 1, 1, 6)) + feed["bias"]
    y = np.moveaxis(grouped(np.moveaxis(total, 3 if last else 1, 1), 3), 1, 3) * weights["w"] + weights["b"]
    y = y / (1 + np.exp(-y)) if last else np.moveaxis(y, 3, 1)
    form = ("SkipGroupNorm", "x w b skip bias", "y sum") if skip else ("GroupNorm", "x w b", "y")
    norm = node(*form, domain=MICROSOFT, groups=3, activation=last, channels_last=last)
    check([norm], [feed], form[2], weights, expected=lambda _: [y.astype(dtype), total][: 2 if skip else 1])


@pytest.mark.parametrize(
    ("opset", "outputs", "attributes"),
    [(15, "y m v", {"training_mode": 1}), (9, "y m v saved inverse", {}), (7, "y", {"spatial": 0})],
)
def test_batch_norm_forms(opset, outputs, attributes):
    random = seeded("batch")
    weights = vectors(random, "w b mean variance", *((3, 4) if "spatial" in attributes else (3,)))
    norm = node("BatchNormalization", "x w b mean variance", outputs, momentum=0.7, **attributes)
    feeds = [{"x": normal(random, batch, 3, 4), **weights} for batch in (5, 2)]
    proto = model([norm], feeds, outputs, opset=opset)
    compare(proto, feeds)


def test_other_norms():
    nodes = [
        node("LpNormalization", "x", "l1", p=1, axis=1),
        node("LpNormalization", "x", "l2"),
        node("MeanVarianceNormalization", "x", "standard"),
        node("MeanVarianceNormalization", "x", "chosen", axes=[1, -1]),
        node("LRN", "x", "local", size=3, alpha=0.5, beta=0.6, bias=2.0),
        node("LRN", "x", "wide", size=15, alpha=0.5),
    ]
    check(nodes, images(seeded("other"), 5, [3, 4]), "l1 l2 standard chosen local wide")


@pytest.mark.parametrize("flag", [0, 1])
def test_old_mean_variance_norm(flag):
    norm = node("MeanVarianceNormalization", "x", "y", across_channels=flag, normalize_variance=flag)
    check([norm], images(seeded("old"), 3, [3, 4]), opset=8)


def test_bad_input():
    x, three, four = (np.zeros(shape, F32) for shape in ((1, 4, 2), 3, 4))
    assert_refused("LayerNormalization", {"x": x, "w": three}, "broadcast")
    assert_refused("InstanceNormalization", {"x": x, "w": three, "b": four}, "4 channels")
    assert_refused("GroupNormalization", {"x": x, "w": four, "b": four}, "3 groups", num_groups=3)
    assert_refused("LpNormalization", {"x": x}, "axis 3", axis=3)


@pytest.mark.parametrize("rows", [3, 3000])
def test_an_embedding_inside_a_norm_reports_a_bad_index_but_no_nan(random, rows):
    table = normal(random, 50, 384)
    table[7, 0] = np.nan
    ids = np.arange(rows) % 50 + 5 * (rows < 50)
    nodes = [node("Gather", "table ids", "x"), node("LayerNormalization", "x scale", "y")]
    ours = check(nodes, [{"ids": ids}], constants={"table": table, "scale": normal(random, 384)})
    ids[-1] = 77
    with pytest.raises(Exception, match="77"):
        ours.run(None, {"ids": ids})
