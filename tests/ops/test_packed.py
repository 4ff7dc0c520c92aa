"""Products with weights that stay packed, against float64."""

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, MICROSOFT, check, node, normal
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu, int2, int4, uint4

U8, I8 = np.uint8, np.int8


def pack(fields, bits):
    """Along the last axis, low bits first."""
    padding = [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % (8 // bits))]
    groups = np.pad(fields, padding).reshape(*fields.shape[:-1], -1, 8 // bits)
    return (groups << np.arange(0, 8, bits)).sum(-1).astype(U8)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros", "dtype"),
    [
        (4, 32, 4480, None, F16),
        (4, 16, 77, "packed", F32),
        (4, 128, 200, "float", F16),
        (2, 16, 80, "packed", F32),
        (2, 256, 300, None, F32),
        (8, 64, 2114, "packed", F32),
    ],
)
def test_matmul_n_bits(random, bits, block, depth, zeros, dtype):
    width, blocks = 7, -(-depth // block)
    fields = random.integers(0, 1 << bits, (width, blocks, block))
    points = random.integers(0, 1 << bits, (width, blocks)) if zeros else np.array([[1 << bits - 1]])
    points = points + 0.25 if zeros == "float" else points
    scales = normal(random, width, blocks, dtype=dtype, scale=2.0**-bits / depth**0.5)
    bias = normal(random, width, dtype=dtype)
    constants = {"w": pack(fields, bits), "s": scales, "b": bias}
    if zeros:
        constants["z"] = pack(points, bits) if zeros == "packed" else points.astype(dtype)
    weight = ((fields - points[..., None]) * scales[..., None].astype(F64)).reshape(width, -1)[:, :depth]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    nodes = [
        node("MatMulNBits", f"x w s {'z' if zeros else '_'} _ b", "t", domain=MICROSOFT, **attributes),
        node("Neg", "t", "y"),
    ]
    feeds = [{"x": normal(random, 1, rows, depth, dtype=dtype)} for rows in (1, 6, 16, 17)]
    check(nodes, feeds, "y", constants, expected=lambda feed: [(-feed["x"] @ weight.T - bias).astype(dtype)])


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "transposed"),
    [
        (int4, 32, False, 0),
        (uint4, 16, True, 0),
        (uint4, 64, False, 1),
        (int2, 16, True, 0),
        (I8, 0, True, 0),
    ],
)
def test_a_dequantized_weight_is_packed(random, dtype, block, has_zeros, transposed):
    depth, width = 1000, 71
    values = random.integers(0, 256, (depth, width)).astype(dtype)
    shape = (-(-depth // block), width) if block else (width,)
    scales = normal(random, *shape, scale=0.002)
    zeros = (random.integers(0, 256, shape) * has_zeros).astype(dtype)
    spread = (lambda x: np.repeat(x.astype(F64), block, 0)[:depth]) if block else (lambda x: x.astype(F64))
    weight = (values.astype(F64) - spread(zeros)) * spread(scales)
    constants = {"w": values, "s": scales} | ({"z": zeros} if has_zeros else {})
    if transposed:
        constants = {name: x.T for name, x in constants.items()}
    nodes = [
        node("DequantizeLinear", " ".join(constants), "d", axis=transposed if block else 1, block_size=block),
        node("Gemm", "x d", "y", transB=1) if transposed else node("MatMul", "x d", "y"),
    ]
    feeds = [{"x": normal(random, *[2][transposed:], rows, depth)} for rows in (1, 20)]
    proto = harness.model(nodes, feeds, "y", constants, opset=25, ir_version=13)
    harness.compare(proto, feeds, expected=lambda feed: [(feed["x"] @ weight).astype(F32)])
    assert "packed_linear" in harness.lowered(proto, feeds[0])


@pytest.mark.parametrize(("dtype", "block"), [(int4, 32), (int2, 64), (U8, 0)])
def test_a_dequantized_weight_is_held_once(random, dtype, block):
    depth, width = 1020, 512
    values = random.integers(0 if dtype == U8 else -2, 2, (depth, width)).astype(dtype)
    scales = normal(random, *[-(-depth // block)] if block else [], width, scale=0.01)
    weight = values.astype(F64) * (np.repeat(scales, block, 0)[:depth] if block else scales)
    nodes = [node("DequantizeLinear", "w s", "d", axis=int(not block), block_size=block)]
    nodes += [node("MatMul", "x d", "y")]
    feeds = [{"x": normal(random, 1, depth)}]
    proto = harness.model(nodes, feeds, "y", {"w": values, "s": scales}, opset=25, ir_version=13)
    harness.compare(proto, feeds, expected=lambda feed: [(feed["x"] @ weight).astype(F32)])
    fused = harness.lowered(proto, feeds[0]).split("for the back end")[0]
    computed = {line.split()[2] for line in fused.splitlines() if " = " in line}
    assert computed - {"arg", "const", "host", "broadcast", "reshape", "transpose"} == {"packed_linear"}


def test_scales_that_do_not_fit(random):
    constants = {"w": np.zeros((4, 2, 16), U8), "s": normal(random, 4, 3)}
    nodes = [node("MatMulNBits", "x w s", "y", domain=MICROSOFT, K=64, N=4, block_size=32)]
    feeds = [{"x": normal(random, 1, 64)}]
    with pytest.raises(Exception, match=r"scales of shape \[4, 3\] to \[4, 2\]"):
        harness.session(harness.model(nodes, feeds, "y", constants)).run(None, feeds[0])


def test_float8_weights(random):
    weight, scales = normal(random, 5, 40, dtype=float8_e4m3fn), normal(random, 5, 3, scale=0.2)
    constants = {"w": weight, "s": scales, "a": F32(0.25), "b": normal(random, 5, dtype=F16)}

    def expected(feed):
        x = (feed["x"] * 4).astype(float8_e4m3fn).astype(F64) / 4
        return [(x @ (weight.astype(F64) * scales.repeat(16, 1)[:, :40]).T + constants["b"]).astype(F16)]

    nodes = [node("MatMulBlockQuantizedFp8Weight", "x w s a b", "y", domain=MICROSOFT, block_size=16)]
    check(nodes, [{"x": normal(random, 2, 3, 40, dtype=F16)}], "y", constants, expected=expected)


def test_float4_weights(random):
    codes, scales = random.integers(0, 16, (5, 40), U8), normal(random, 5, 3, dtype=float8_e4m3fn)
    weight = codes.view(float4_e2m1fn).astype(F64) * scales.astype(F64).repeat(16, 1)[:, :40] / 8
    nodes = [node("MatMulBlockQuantizedFp4Weight", "x w s all", "y", domain=MICROSOFT)]
    constants = {"w": pack(codes, 4), "s": scales.view(U8), "all": F32(1 / 8)}
    feeds = [{"x": normal(random, 3, 40, dtype=F16)}]
    check(nodes, feeds, "y", constants, expected=lambda feed: [(feed["x"] @ weight.T).astype(F16)])


# Mixtures of 4 experts, with 32 hidden and 64 inner channels.


def routed_feeds(random, dtype=F32):
    """One token, many, and many of which nearly all choose one expert."""
    feeds = [
        {"x": normal(random, n, 32, dtype=dtype), "r": normal(random, n, 4, dtype=dtype)} for n in (1, 23, 9)
    ]
    feeds[2]["r"][1:, 2] += 9
    return feeds


def mixture(feed, up, down, linear=None, normalizes=False):
    """The best two experts, with SiLU."""
    x, shares = feed["x"].astype(F64), np.exp(feed["r"].astype(F64))
    shares /= shares.sum(1, keepdims=True)
    shares *= shares >= np.sort(shares)[:, -2:-1]
    shares /= shares.sum(1, keepdims=True) if normalizes else 1
    inner = np.einsum("nh,eih->nei", x, up)
    inner *= (1 if linear is None else np.einsum("nh,eih->nei", x, linear)) / (1 + np.exp(-inner))
    return [np.einsum("ne,nei,ehi->nh", shares, inner, down).astype(feed["x"].dtype)]


SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "swiglu_limit": 1.5,
    "activation_alpha": 1.7,
    "activation_beta": 1.0,
}


@pytest.mark.parametrize("attributes", [SWIGLU, {"activation_type": "gelu", "normalize_routing_weights": 1}])
def test_mixture_of_experts(random, attributes):
    rows = 128 if "swiglu_fusion" in attributes else 64
    shapes = {"w1": (rows, 32), "b1": (rows,), "w2": (32, 64), "b2": (32,)}
    constants = {name: normal(random, 4, *shape, scale=0.2) for name, shape in shapes.items()}
    nodes = [node("MoE", "x r w1 b1 w2 b2", "y", domain=MICROSOFT, k=2, **attributes)]
    check(nodes, routed_feeds(random), "y", constants)


def test_experts_with_a_third_projection_and_others_unread(random):
    shapes = {"up": (64, 32), "down": (32, 64), "linear": (64, 32)}
    weights = {name: normal(random, 4, *shape, scale=0.2) for name, shape in shapes.items()}
    feeds = routed_feeds(random)
    for feed in feeds:
        feed["r"][:, 3] = -20
    poisoned = {name: np.concatenate([x[:3], x[3:] * np.nan]) for name, x in weights.items()}
    nodes = [node("MoE", "x r up _ down _ linear", "y", domain=MICROSOFT, k=2, activation_type="silu")]
    check(nodes, feeds, "y", poisoned, expected=lambda feed: mixture(feed, **weights))


@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 16, True), (4, 0, False), (8, 0, False)])
def test_integer_experts(random, bits, block, has_zeros):
    constants = {}
    for i, (rows, depth) in enumerate([(128, 32), (32, 64)], 1):
        shape = (4, rows, depth // block) if block else (4, rows)
        constants[f"w{i}"] = pack(random.integers(0, 1 << bits, (4, rows, depth)), bits)
        constants[f"s{i}"] = (random.uniform(0.2, 0.5, shape) / 2**bits).astype(F32)
        if has_zeros:
            constants[f"z{i}"] = pack(random.integers(0, 1 << bits, shape), bits)
    attributes = SWIGLU | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    inputs = "x r w1 s1 _ w2 s2" + " _ _ _ _ z1 z2" * has_zeros
    check(
        [node("QMoE", inputs, "y", domain=MICROSOFT, k=2, **attributes)],
        routed_feeds(random),
        "y",
        constants,
        tolerance=1e-3,
    )


@pytest.mark.parametrize("kind", ["fp8", "fp4", "nvfp4"])
def test_float_experts(random, kind):
    constants, weights = {"all": random.uniform(0.03, 0.06, 4).astype(F32)}, []
    for i, (rows, depth) in enumerate([(64, 32), (32, 64)], 1):
        codes, block = random.integers(0, 16, (4, rows, depth), U8), 32 if kind == "fp4" else 16
        values = codes.view(float4_e2m1fn).astype(F64)
        scales = (
            2.0 ** random.integers(-1, 2, (4, rows, depth // block))
            if kind != "fp8"
            else np.ones((1, 1, depth // 16))
        )
        weights.append(values * scales.repeat(block, 2) * constants["all"][:, None, None])
        constants[f"w{i}"] = values.astype(float8_e4m3fn) if kind == "fp8" else pack(codes.swapaxes(1, 2), 4)
        constants[f"s{i}"] = scales.astype(float8_e8m0fnu if kind == "fp4" else float8_e4m3fn)
    inputs = f"x r {'w1 _ _ w2 _' if kind == 'fp8' else 'w1 s1 _ w2 s2'} _ _ _ _ _ _ _ _ all all"
    nodes = [node("QMoE", inputs, "y", domain=MICROSOFT, k=2, activation_type="silu", quant_type=kind)]
    feeds = routed_feeds(random, F16)[:1]
    proto = harness.model(nodes, feeds, "y", constants, ir_version=12)
    harness.compare(proto, feeds, expected=lambda feed: mixture(feed, *weights))


def test_experts_that_may_be_shuffled_are_declined(random):
    constants = {"w": np.zeros((4, 32, 16), U8), "s": np.ones((4, 32), F16)}
    nodes = [node("QMoE", "x r w s _ w s", "y", domain=MICROSOFT)]
    proto = harness.model(nodes, routed_feeds(random, F16), "y", constants)
    (declined,) = harness.mlx_ep.explain(proto.SerializeToString(), device=harness.DEVICE).declined
    assert "weights_prepacked=0" in declined.reason
