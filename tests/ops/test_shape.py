"""Operators that rearrange, pad or generate a tensor."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, MICROSOFT, Counting, check, ints, model, node, normal, session

from onnx import helper, numpy_helper


def each_shape(random, *shapes, dtype=F32):
    return [{"x": normal(random, *shape, dtype=dtype, scale=9)} for shape in shapes]


@pytest.mark.parametrize("opset", [11, 21])
def test_squeeze_flatten_size(random, opset):
    named = node("Squeeze", "x", "a", axes=[-2, 0]) if opset < 13 else node("Squeeze", "x axes", "a")
    nodes = [named, node("Squeeze", "x", "b"), node("Size", "x", "c")]
    nodes += [node("Flatten", "x", f"f{axis}", axis=axis) for axis in (-3, 0, 4)]
    feeds = each_shape(random, (1, 3, 1, 2), (1, 1, 1, 5), (1, 0, 1, 1))
    check(nodes, feeds, "a b c f-3 f0 f4", {"axes": ints(-2, 0)}, opset)


def test_squeeze_of_no_axes_drops_none(random):
    feeds = [{"x": normal(random, 1, 3), "axes": ints()}]
    check([node("Squeeze", "x axes", "y")], feeds, expected=lambda feed: [feed["x"]])


def test_expand_and_tile_follow_their_operands(random):
    cases = [((3, 1), (2, 1, 4), (2, 3)), ((3, 1), (3, 3, 2), (1, 2)), ((1, 2), (1, 0, 1), (0, 2))]
    feeds = [{"x": normal(random, *x), "s": ints(*s), "r": ints(*r)} for x, s, r in cases]
    check([node("Expand", "x s", "a"), node("Tile", "x r", "b")], feeds, "a b")


def test_tile_at_the_highest_rank(random):
    check([node("Tile", "x r", "y")], each_shape(random, (2,) * 10), "y", {"r": ints(*[1, 2] * 5)})


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_split(random, opset):
    count = {"num_outputs": 3} if opset >= 18 else {}
    nodes = [node("Split", "x", "a b c", axis=-1, **count)]
    nodes += [node("Split", "x", "d e", split=[0, 2]) if opset < 13 else node("Split", "x s", "d e")]
    feeds = each_shape(random, (2, 6), (2, 9), *([(2, 7), (2, 8)] if opset >= 18 else []))
    check(nodes, feeds, "a b c d e", {"s": ints(0, 2)}, opset)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(random, mode):
    def expected(feed):
        before, after = feed["pads"].reshape(2, 2)[:, ::-1]
        x = feed["x"]
        kept = [slice(max(-b, 0), n + min(a, 0)) for b, a, n in zip(before, after, x.shape[1:], strict=True)]
        widths = [(0, 0), *zip(np.maximum(before, 0), np.maximum(after, 0), strict=True)]
        value = {"constant_values": feed["value"]} if mode == "constant" else {}
        return [np.pad(x[:, kept[0], kept[1]], widths, mode, **value)]

    feeds = [
        {"x": normal(random, 2, *random.integers(3, 6, 2)), "pads": random.integers(-1, 12, 4)}
        for _ in range(6)
    ]
    feeds += [{"x": normal(random, 2, 1, 3), "pads": ints(-1, 2, -1, 3)}]
    feeds += [{"x": normal(random, 0, 2, 3), "pads": ints(1, 1, 0, 0)}]
    feeds = [{**feed, "value": normal(random)} for feed in feeds]
    nodes = [node("Pad", "x pads value axes", "y", mode=mode)]
    check(nodes, feeds, "y", {"axes": ints(-1, 1)}, expected=expected)


def test_pad_with_attributes(random):
    nodes = [node("Pad", "x", "a", pads=[1, -1, 0, 2], value=1.5)]
    nodes += [node("Pad", "x", "b", pads=[1, -1, 0, 2], mode="reflect")]
    check(nodes, each_shape(random, (2, 5), (3, 4)), "a b", opset=10)


def test_center_crop_pad(random):
    feeds = [
        {"x": normal(random, *random.integers(1, 8, 3)), "s": random.integers(1, 8, 2)} for _ in range(5)
    ]

    def expected(feed):
        x = feed["x"]
        for axis, size in zip((2, 0), feed["s"], strict=True):
            gap = size - x.shape[axis]
            x = np.take(x, np.arange(size) + -gap // 2, axis) if gap < 0 else x
            widths = [(gap // 2, gap - gap // 2) if i == axis and gap > 0 else (0, 0) for i in range(3)]
            x = np.pad(x, widths)
        return [x]

    check([node("CenterCropPad", "x s", "y", axes=[-1, 0])], feeds, expected=expected)


def test_blocks(random):
    nodes = [node("DepthToSpace", "x", mode, blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    nodes += [node("SpaceToDepth", "x", "y", blocksize=3)]
    check(nodes, each_shape(random, (2, 8, 3, 6), (1, 12, 6, 3), (0, 4, 3, 3)), "DCR CRD y")


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64, np.int16])
def test_range(dtype):
    cases = [(0, 5, 1), (3, 200, 7), (10, -9, -3), (4, 4, 1), (5, 1, 2), (-3, 2, 9)]
    cases += [(0, 1, 0.1), (0.5, -2.25, -0.25)] if dtype in (F32, F64) else []
    feeds = [dict(zip("abc", np.array(case, dtype), strict=True)) for case in cases]
    check([node("Range", "a b c", "y")], feeds)


def test_constant_of_shape():
    values = {"a": np.array([1.5], F16), "b": ints(2**62 + 1), "c": np.array([True])}
    nodes = [node("ConstantOfShape", "s", k, value=numpy_helper.from_array(v)) for k, v in values.items()]
    feeds = [{"s": shape} for shape in (ints(2, 3), ints(4, 0), ints(), ints(70))]
    check([*nodes, node("ConstantOfShape", "s", "d")], feeds, "a b c d")


def test_trilu_and_eye_like(random):
    nodes = [node("Trilu", "x k", "a"), node("Trilu", "x k", "b", upper=0), node("Trilu", "x", "c")]
    nodes += [node("EyeLike", "x", "d", k=-1), node("EyeLike", "x", "e", k=2, dtype=7)]
    cases = [((4, 5), 1), ((5, 3), -2), ((3, 3), 9), ((0, 3), 0), ((2, 3), -(2**40))]
    check(nodes, [{"x": normal(random, *shape), "k": I64(k)} for shape, k in cases], "a b c d e")


@pytest.mark.parametrize(("axis", "dtype"), [(-1, I64), (0, F32), (1, I64)])
def test_one_hot(random, axis, dtype):
    feeds = [
        {"x": random.integers(-7, 7, shape).astype(dtype), "depth": dtype(depth), "v": normal(random, 2)}
        for shape, depth in (((2, 3), 4), ((4, 1), 6), ((0, 2), 3))
    ]
    check([node("OneHot", "x depth v", "y", axis=axis)], feeds)


def test_constant_nodes_arrive_as_weights():
    nodes = [node("Constant", "", "a", value_ints=[1, 2]), node("Constant", "", "b", value_int=3)]
    sparse = helper.make_sparse_tensor(*(numpy_helper.from_array(ints(n)) for n in (7, 1)), [2])
    nodes += [node("Constant", "", "s", sparse_value=sparse), node("Add", "a x", "c")]
    nodes += [node("Mul", "c b", "d"), node("Add", "d s", "y")]
    check(nodes, [{"x": ints(4, 5)}])


def test_the_contrib_forms_of_trilu_and_gather_nd(random):
    nodes = [
        node("Trilu", "x", "t", upper=0, domain=MICROSOFT),
        node("GatherND", "t i", "y", domain=MICROSOFT),
    ]
    check(nodes, each_shape(random, (3, 3), (4, 2)), "y", {"i": np.array([[2, 1], [0, 1]], I32)})


def test_space_to_depth_undoes_depth_to_space_in_either_order(random):
    for mode in ("DCR", "CRD"):
        nodes = [node("DepthToSpace", "x", "s", blocksize=2, mode=mode)]
        nodes += [node("SpaceToDepth", "s", "y", blocksize=2, mode=mode)]
        check(nodes, each_shape(random, (2, 12, 2, 3)), opset=28, expected=lambda feed: [feed["x"]])


def test_shape_arithmetic_needs_no_new_plan(random):
    nodes = [
        node("Shape", "x", "s"),
        node("Split", "s", "rows columns", num_outputs=2),
        node("Squeeze", "columns", "n"),
        node("Range", "zero n one", "r"),
        node("Expand", "r s", "e"),
        node("Concat", "rows rows columns rows", "pads", axis=0),
        node("Pad", "e pads", "p", mode="edge"),
        node("Tile", "p s", "t"),
        node("Trilu", "t n", "y"),
        node("ConstantOfShape", "s", "z"),
    ]
    feeds = each_shape(random, (2, 3), (3, 5), (4, 2), (5, 7))
    ours = check(nodes, feeds[:2], "y z", {"zero": I64(0), "one": I64(1)})
    counting = Counting()
    for feed in feeds[2:]:
        assert ours.run(None, feed)[1].shape == feed["x"].shape
    assert counting.lowerings == 0


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Squeeze", [ints(0)], {}, "is not 1"),
        ("Squeeze", [ints(5)], {}, "axis 5"),
        ("Expand", [ints(3, 3)], {}, "do not broadcast"),
        ("Expand", [ints(-1, 1, 1)], {}, "negative size"),
        ("Tile", [ints(2)], {}, "1 repeats for 2 axes"),
        ("Tile", [ints(2**62, 1)], {}, "past the limit"),
        ("Split", [ints(1)], {}, "add up to 1"),
        ("Pad", [ints(1, 1)], {}, "2 pads for 2 axes"),
        ("Pad", [ints(-2, 0, -1, 0)], {}, "negative size"),
        ("Pad", [ints(2**63 - 1, 0, 5, 0)], {"mode": "wrap"}, "past the limit"),
        ("Pad", [ints(-2, 0, 1, 0)], {"mode": "edge"}, "empty axis"),
        ("Trilu", [ints(1, 2)], {}, "one element"),
        ("OneHot", [I64(0), ints(0, 1)], {}, "depth is 0"),
    ],
)
def test_bad_operands_name_the_node(op, operands, attributes, message):
    feed = {"x": np.ones((2, 3), F32), **{f"in{i}": np.asarray(v) for i, v in enumerate(operands)}}
    unshaped = {name: value[None] for name, value in feed.items()}
    ours = session(model([node(op, " ".join(feed), "y", name="bad", **attributes)], [feed, unshaped]))
    with pytest.raises(Exception, match=f"'bad'.*{message}"):
        ours.run(None, feed)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ints(0, 5, 0), "delta is 0"),
        (ints(-(2**63), 2**63 - 1, 1), "past the limit"),
        (ints(0, 2**40, 1), "past the limit"),
        (np.array([0, np.nan, 1], F32), "not a number"),
        (np.array([0, np.inf, 1], F32), "past the limit"),
    ],
)
def test_bad_range(values, message):
    good, bad = (
        {name: np.asarray(value, values.dtype) for name, value in zip("abc", each, strict=True)}
        for each in ((0, 3, 1), values)
    )
    ours = check([node("Range", "a b c", "y")], [good])
    with pytest.raises(Exception, match=message):
        ours.run(None, bad)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("start", [-1, 95])
def test_a_reversed_slice_read_in_lanes(random, axis, start):
    constants = {"starts": ints(start), "ends": ints(-999), "axes": ints(axis), "steps": ints(-1)}
    nodes = [node("Slice", "x starts ends axes steps", "y")]
    check(nodes, each_shape(random, (2, 5, 192)), constants=constants)


def test_an_empty_part_of_a_concatenation_may_have_any_other_sizes(random):
    feeds = [
        {"past": normal(random, *shape), "x": normal(random, 2, 3)} for shape in [(2, 1), (0, 0), (5, 0)]
    ]
    check([node("Concat", "past x", "y", axis=1)], feeds)
