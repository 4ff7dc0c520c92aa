"""Products with weights that stay packed, against float64."""

import harness
import numpy as np
import pytest
from harness import F16, F32, F64, MICROSOFT, check, node, normal
from ml_dtypes import int2, int4, uint4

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


def test_scales_that_do_not_fit(random):
    constants = {"w": np.zeros((4, 2, 16), U8), "s": normal(random, 4, 3)}
    nodes = [node("MatMulNBits", "x w s", "y", domain=MICROSOFT, K=64, N=4, block_size=32)]
    feeds = [{"x": normal(random, 1, 64)}]
    with pytest.raises(Exception, match=r"scales have shape \[4, 3\], which does not fill \[4, 2\]"):
        harness.session(harness.model(nodes, feeds, "y", constants)).run(None, feeds[0])
