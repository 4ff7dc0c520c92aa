"""Quantizing, integer products and convolutions, the QLinear family, and weights in blocks."""

import harness
import numpy as np
import pytest
from harness import F16, F32, I32, I64, MICROSOFT, check, ms, node, normal
from ml_dtypes import int4, uint4

U8, I8 = np.uint8, np.int8


def draw(random, dtype, *shape):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(random, *shape, size=0.05):
    return np.asarray(random.uniform(0.5, 1.5, shape) * size, F32)


def check_within_a_step(nodes, feeds, constants):
    """The CPU provider orders its float operations otherwise, so a near tie may round the other way."""
    proto = harness.model(nodes, feeds, "y", constants)
    ours, theirs = harness.session(proto), harness.reference(proto)
    for feed in feeds:
        (actual,), (wanted,) = ours.run(None, feed), theirs.run(None, feed)
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        error = abs(actual.astype(I32) - wanted)
        assert error.max() <= 1
        assert error.mean() < 0.05


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
@pytest.mark.parametrize("form", ["tensor", "axis", "blocks"])
def test_round_trip(random, dtype, form):
    shape = {"tensor": (), "axis": (7,), "blocks": (2, 3, 5)}[form]
    attributes = {"axis": -2, "block_size": 3 * (form == "blocks")}
    nodes = [
        node("QuantizeLinear", "x scale zero", "q", **attributes),
        node("DequantizeLinear", "q scale zero", "y", **attributes),
    ]
    feeds = [
        {
            "x": normal(random, 2, 7, 5, scale=size),
            "scale": scales(random, *shape),
            "zero": draw(random, dtype, *shape),
        }
        for size in (1, 1000)
    ]
    check(nodes, feeds, "q y", tolerance=0)


def test_ties_round_to_even_and_infinities_saturate():
    x = np.concatenate([(np.arange(-140, 140) + 0.5) * F32(0.3), [np.inf, -np.inf, 1e30]]).astype(F32)
    constants = {"scale": F32(0.3), "zero": I8(3)}
    for domain in ("", MICROSOFT):
        check([node("QuantizeLinear", "x scale zero", "y", domain=domain)], [{"x": x}], "y", constants)


def test_dequantized_bias(random):
    feeds = [{"x": draw(random, I32, 5)}]
    check(
        [node("DequantizeLinear", "x scale", "y", axis=0)],
        feeds,
        "y",
        {"scale": scales(random, 5)},
        tolerance=0,
    )


def test_dynamic_quantization(random):
    x = normal(random, 3, 50)
    feeds = [{"x": each} for each in (x, abs(x), -abs(x), x * 0, x[:1, :7])]
    check([node("DynamicQuantizeLinear", "x", "y scale zero")], feeds, "y scale zero", tolerance=0)


@pytest.mark.parametrize(
    ("types", "a", "b", "a_zero", "b_zero"),
    [
        ((U8, U8), (2, 3, 700), (700, 5), (), (5,)),
        ((U8, I8), (4, 33), (33, 9), (1,), ()),
        ((I8, U8), (4, 300), (300, 2), (4,), (2,)),
        ((I8, I8), (2, 1, 3, 600), (4, 600, 2), (), (4, 1, 2)),
        ((U8, U8), (300,), (2, 300, 3), (), ()),
        ((U8, I8), (2, 3, 300), (300,), (), ()),
        ((U8, I8), (20,), (20, 3), (), (3,)),
        ((U8, U8), (3, 0), (0, 2), (), ()),
    ],
)
def test_integer_matmul_is_exact(random, types, a, b, a_zero, b_zero):
    constants = {"b": draw(random, types[1], *b), "q": draw(random, types[1], *b_zero)}
    feeds = [{"a": draw(random, types[0], *a), "p": draw(random, types[0], *a_zero)} for _ in range(2)]

    def expected(feed):
        rows = feed["p"][:, None] if feed["p"].size > 1 else feed["p"]
        return [((feed["a"].astype(I64) - rows) @ (constants["b"].astype(I64) - constants["q"])).astype(I32)]

    check([node("MatMulInteger", "a b p q", "y")], feeds, "y", constants, expected=expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_long_integer_sums_pass_float_precision(groups):
    feeds = [{"x": np.full((1, 200 * groups, 3, 3), 255, U8)}]
    constants = {"w": np.full((2, 200, 3, 3), 253, U8)}
    constants["w"][:, 0, 0, 0] = 2
    wanted = np.full((1, 2, 1, 1), 255 * (1799 * 253 + 2), I32)
    check([node("ConvInteger", "x w", "y", group=groups)], feeds, "y", constants, expected=lambda _: [wanted])


CONVOLUTIONS = [
    ((3, 9, 8), (4, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((6, 7, 7), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ((128, 11), (6, 64, 5), {"group": 2, "dilations": [2], "pads": [3, 1]}),
    ((2, 4, 5, 3), (3, 2, 2, 3, 1), {"auto_pad": "SAME_LOWER"}),
    ((16, 5, 5), (8, 16, 1, 1), {}),
]


@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_quantized_convolutions(random, x, w, attributes):
    nodes = [
        node("ConvInteger", "x w x0 one_zero", "sums", **attributes),
        node("QLinearConv", "x xs x0 w ws w0 ys y0 bias", "y", **attributes),
    ]
    constants = {
        **{
            "w": draw(random, U8, *w),
            "ws": scales(random, w[0]),
            "w0": np.full(w[0], 120, U8),
            "one_zero": U8(77),
        },
        **{
            "xs": F32(0.02),
            "x0": U8(131),
            "ys": F32(0.7),
            "y0": U8(100),
            "bias": draw(random, I8, w[0]).astype(I32),
        },
    }
    feeds = [{"x": draw(random, U8, 2, *x)}, {"x": draw(random, U8, 1, *x[:-1], x[-1] + 3)}]
    check(nodes, feeds, "sums y", constants)


@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS[:3])
def test_each_filter_has_its_zero_point(random, x, w, attributes):
    feeds = [{"x": draw(random, U8, 2, *x)}]
    weight, zeros = draw(random, I8, *w), draw(random, I8, w[0])
    centered = (weight.T.astype(F32) - zeros).T
    floats = [{"x": feeds[0]["x"].astype(F32) - 9}]
    oracle = harness.reference(
        harness.model([node("Conv", "x w", "y", **attributes)], floats, "y", {"w": centered})
    )
    wanted = oracle.run(None, floats[0])[0].astype(I32)
    nodes = [node("ConvInteger", "x w x0 w0", "y", **attributes)]
    check(nodes, feeds, "y", {"w": weight, "w0": zeros, "x0": U8(9)}, expected=lambda _: [wanted])


def test_channels_last_convolution(random):
    nodes = [ms("QLinearConv", "x s z w s z ys z", channels_last=1, pads=[1, 1, 1, 1])]
    constants = {"w": draw(random, U8, 5, 4, 3, 3), "s": F32(0.02), "z": U8(128), "ys": F32(0.3)}
    check(nodes, [{"x": draw(random, U8, 2, 6, 7, 4)}], "y", constants)


def test_products_with_scales(random):
    nodes = [
        node("QLinearMatMul", "a as a0 b bs b0 ys y0", "linear"),
        ms("QGemm", "a as a0 t bs b0 c ys y0", "gemm", transB=1, alpha=0.5),
        ms("QGemm", "a as a0 b bs b0", "real_gemm"),
        ms("MatMulIntegerToFloat", "a b as bs a0 b0 bias", "real"),
        ms("DynamicQuantizeMatMul", "x b bs b0 bias", "dynamic"),
    ]
    constants = {
        **{"b": draw(random, U8, 70, 6), "t": draw(random, U8, 6, 70), "bs": scales(random, 6)},
        **{"b0": draw(random, U8, 6), "as": F32(0.02), "a0": U8(120), "ys": F32(0.9), "y0": U8(128)},
        **{"c": draw(random, I8, 6).astype(I32), "bias": normal(random, 6)},
    }
    feeds = [{"a": draw(random, U8, rows, 70), "x": normal(random, 2, rows, 70)} for rows in (5, 1, 18)]
    ours = check(nodes, feeds, "linear gemm real_gemm real dynamic", constants)
    assert harness.partitions(ours) == 1


@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", "x s z row t z u z", {}),
        ("QLinearMul", "x s z row t low u z", {}),
        ("QLinearSigmoid", "x s z fine z", {}),
        ("QLinearLeakyRelu", "x s z t z", {"alpha": 0.2}),
        ("QLinearSoftmax", "x s z fine low", {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", "x s z fine low", {"axis": 2, "opset": 11}),
        ("QLinearConcat", "u z x s z x t low", {"axis": -2}),
        ("QLinearWhere", "mask x s z row t low u z", {}),
        (
            "QLinearAveragePool",
            "x s z t z",
            {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]},
        ),
        ("QLinearAveragePool", "x s z t z", {"kernel_shape": [2, 2], "channels_last": 1, "ceil_mode": 1}),
        ("QLinearGlobalAveragePool", "x s z t z", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", "x s z t z", {"channels_last": 1}),
    ],
)
def test_qlinear_family(random, dtype, op, inputs, attributes):
    low = np.iinfo(dtype).min
    known = {
        **{"s": F32(0.031), "t": F32(0.0437), "u": F32(0.0713), "fine": F32(1 / 256), "z": dtype(low + 120)},
        **{"low": dtype(low), "row": draw(random, dtype, 6), "mask": random.random((5, 1)) < 0.5},
    }
    constants = {name: known[name] for name in known if name in inputs.split()}
    feeds = [{"x": draw(random, dtype, batch, 4, 5, 6)} for batch in (2, 3)]
    check_within_a_step([ms(op, inputs, **attributes)], feeds, constants)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, "none"), (2, "packed"), (4, "float"), (4, "ordered"), (8, "packed")]
)
def test_matmul_n_bits(random, bits, zeros):
    depth = 96 if zeros == "ordered" else 80
    constants = {"w": draw(random, U8, 7, 3, 4 * bits), "s": scales(random, 7, 3), "bias": normal(random, 7)}
    if zeros in {"float", "packed"}:
        constants["z"] = (
            scales(random, 7, 3, size=8) if zeros == "float" else draw(random, U8, 7, (3 * bits + 7) // 8)
        )
    if zeros == "ordered":
        constants["g"] = random.permutation(np.arange(96, dtype=I32) // 32)
    inputs = " ".join(
        name if name in {"x", *constants} else "_" for name in ("x", "w", "s", "z", "g", "bias")
    )
    nodes = [ms("MatMulNBits", inputs, K=depth, N=7, bits=bits, block_size=32)]
    check(nodes, [{"x": normal(random, 2, rows, depth)} for rows in (1, 9)], "y", constants)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(random, bits):
    constants = {
        "w": draw(random, U8, 9, 6 * bits),
        "s": scales(random, 9, 3).astype(F16),
        "z": draw(random, U8, 9, (3 * bits + 7) // 8),
    }
    nodes = [ms("GatherBlockQuantized", "w i s z", bits=bits, block_size=16)]
    check(nodes, [{"i": random.integers(-9, 9, (2, count))} for count in (1, 5)], "y", constants)


@pytest.mark.parametrize(("dtype", "gather_axis", "block_axis"), [(int4, 0, 2), (uint4, 1, 1), (int4, 2, 1)])
def test_gather_from_nibbles(random, dtype, gather_axis, block_axis):
    blocks = [3, 20, 18]
    blocks[block_axis] = 2
    constants = {
        "w": draw(random, U8, 3, 20, 18).astype(dtype),
        "s": scales(random, *blocks),
        "z": draw(random, U8, *blocks).astype(dtype),
    }
    nodes = [
        ms(
            "GatherBlockQuantized",
            "w i s z",
            gather_axis=gather_axis,
            quantize_axis=block_axis,
            block_size=16,
        )
    ]
    check(nodes, [{"i": np.array([[0, -1], [2, 50], [-50, 1]], I32)}], "y", constants)


@pytest.mark.parametrize(
    ("bad", "constants", "message"),
    [
        (node("DequantizeLinear", "x s", "y"), {"s": np.ones(3, F32)}, "does not fit axis 1"),
        (node("DequantizeLinear", "x s", "y", block_size=3), {"s": np.ones((2, 3), F32)}, "in blocks of 3"),
        (node("MatMulInteger", "x w", "y"), {"w": np.ones((5, 2), U8)}, "cannot multiply"),
        (node("MatMulInteger", "x w _ z", "y"), {"w": np.ones((4, 2), U8), "z": np.ones(3, U8)}, "broadcast"),
    ],
)
def test_operands_that_do_not_fit(bad, constants, message):
    feeds = [{"x": np.ones((2, 4), U8)}, {"x": np.ones(1, U8)}]
    with pytest.raises(Exception, match=message):
        harness.session(harness.model([bad], feeds, "y", constants)).run(None, feeds[0])


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 3])
def test_random_integer_convolutions(random, axes, groups):
    taps, strides, dilations = random.integers(1, [[4], [4], [3]], (3, axes)).tolist()
    pads = random.integers(0, 3, 2 * axes).tolist()
    channels, filters = random.integers(1, [70, 5])
    constants = {"w": draw(random, U8, groups * filters, channels, *taps), "w0": draw(random, U8)}
    feeds = [
        {
            "x": draw(random, U8, batch, groups * channels, *random.integers(5, 9, axes)),
            "x0": draw(random, U8),
        }
        for batch in (1, 2)
    ]
    attributes = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
    check([node("ConvInteger", "x w x0 w0", "y", **attributes)], feeds, "y", constants)
