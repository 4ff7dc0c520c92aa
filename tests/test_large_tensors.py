"""Each family of CUDA kernels on a tensor of more than 2^31 elements: it works, or is refused by name.

The tensor repeats seven entries, whose results a small run gives. Every element is compared, on the GPU.
That takes up to 15 GB, so these tests run only with ORT_MLX_SOAK set.
"""

import os

import numpy as np
import pytest
from harness import F16, F32, I64, ints, model, node, normal, session
from layers import Builder
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("ORT_MLX_SOAK" not in os.environ, reason="needs 15 GB")]
TOKENS, HEADS, IMAGE, ROW = (1024, 256), (4, 1024, 64), (64, 64, 64), (4096,)
I8, U8 = np.int8, np.uint8


def first_of(b, count, name):
    b.nodes[-1].output.extend(f"{name}_{i}" for i in range(1, count))
    return name


def small(b, *shape, dtype=F16):
    return normal(b.random, *shape, dtype=dtype, scale=0.1)


def quantized(b, x):
    return b.op("QuantizeLinear", x, F16(0.05), U8(128))


def packed(b, x):
    fields = b.random.integers(256, size=(256, 8, 16), dtype=U8)
    return b.ms("MatMulNBits", x, fields, small(b, 256, 8) / 8, K=256, N=256, bits=4, block_size=32)


def first_columns(b, x, count, axis=-1):
    return b.op("Slice", x, ints(0), ints(count), ints(axis))


def first_rows(b, x, count):
    return first_columns(b, x, count, -2)


def delta_rule(b, x):
    gate = b.op("Sigmoid", first_columns(b, x, 1))
    key = b.op("Mul", first_columns(b, x, 32), 0.05)
    heads = {"q_num_heads": 1, "kv_num_heads": 1}
    return first_of(b, 2, b.ms("LinearAttention", key, key, x, "_", b.op("Neg", gate), gate, **heads))


def cached_attention(b, x):
    new = b.op("Reshape", first_rows(b, x, 1), ints(0, 1, 256))
    last = b.op("Expand", np.int32(1024), first_columns(b, b.op("Shape", x), 1))
    operands = new, new, new, x, x, last, np.int32(1025)
    return first_of(b, 3, b.ms("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=4))


def experts(b, x):
    rows = b.op("Reshape", x, ints(-1, 256))
    y = b.ms("MoE", rows, first_columns(b, rows, 4), small(b, 4, 32, 256), "_", small(b, 4, 256, 32), k=1)
    return b.op("Reshape", y, ints(-1, *TOKENS))


CASES = {
    "map": (
        TOKENS,
        lambda b, x: b.op("Pad", b.op("Concat", x, first_columns(b, x, 8), axis=2), ints(0, 1, 0, 0, 0, 0)),
    ),
    "turn": (TOKENS, lambda b, x: b.op("MatMul", b.op("Transpose", x, perm=[0, 2, 1]), small(b, 1024, 8))),
    "reduce rows": (TOKENS, lambda b, x: b.op("ReduceMean", x, ints(2))),
    "reduce columns": (TOKENS, lambda b, x: b.op("ReduceMean", x, ints(1))),
    "reductions": (
        TOKENS,
        lambda b, x: b.op("Sub", *(b.op(f"Reduce{end}", x, ints(2)) for end in ("Max", "Min"))),
    ),
    "argmax": (ROW, lambda b, x: b.op("Cast", b.op("ArgMax", x, axis=1), to=1)),
    "cumulate": (TOKENS, lambda b, x: b.op("CumSum", x, I64(2))),
    "cumulate columns": (TOKENS, lambda b, x: b.op("CumSum", x, I64(1))),
    "softmax": (TOKENS, lambda b, x: b.op("Softmax", x)),
    "norm": (ROW, lambda b, x: b.op("LayerNormalization", x, small(b, 4096))),
    "linear": (TOKENS, lambda b, x: b.op("MatMul", x, small(b, 256, 256))),
    "packed": (TOKENS, packed),
    "integer": (
        TOKENS,
        lambda b, x: b.op(
            "QLinearMatMul",
            quantized(b, x),
            F16(0.05),
            U8(128),
            (small(b, 256, 256) * 99).astype(I8),
            F16(0.01),
            I8(0),
            F16(0.1),
            U8(128),
        ),
    ),
    "matmul": ((256, 256), lambda b, x: b.op("MatMul", x, b.op("Mul", x, 0.1))),
    "unaligned": ((1024, 63), lambda b, x: b.op("MatMul", x, small(b, 63, 63))),
    "attention": (HEADS, lambda b, x: b.op("Attention", x, x, x, is_causal=1)),
    "cached attention": (HEADS, cached_attention),
    "conv": (IMAGE, lambda b, x: b.op("Conv", x, small(b, 8, 64, 3, 3), pads=[1] * 4)),
    "wide conv": (
        IMAGE,
        lambda b, x: b.op("Conv", first_columns(b, x, 8, 1), small(b, 64, 8, 3, 3), pads=[1] * 4),
    ),
    "depthwise": (IMAGE, lambda b, x: b.op("Conv", x, small(b, 64, 1, 3, 3), pads=[1] * 4, group=64)),
    "pool": (IMAGE, lambda b, x: b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)),
    "resize": (
        IMAGE,
        lambda b, x: b.op("Resize", first_rows(b, x, 16), "_", np.array([1, 1, 4, 1], F32), mode="linear"),
    ),
    "grid sample": (IMAGE, lambda b, x: b.op("GridSample", x, first_columns(b, x, 2))),
    "top": (ROW, lambda b, x: first_of(b, 2, b.op("TopK", x, ints(3)))),
    "scatter": (
        ROW,
        lambda b, x: b.op("ScatterElements", x, b.op("ArgMax", x, axis=1), first_columns(b, x, 1), axis=1),
    ),
    "gather": (ROW, lambda b, x: b.op("GatherElements", x, b.op("ArgMax", x, axis=1), axis=1)),
    "causal conv": (
        (256, 1024),
        lambda b, x: first_of(b, 2, b.ms("CausalConvWithState", x, small(b, 256, 1, 4))),
    ),
    "delta rule": (TOKENS, delta_rule),
    "experts": (TOKENS, experts),
}
REFUSED = {"top", "scatter", "gather"}


@pytest.mark.parametrize("name", CASES)
def test_more_than_2_to_the_31_elements(random, name):
    shape, build = CASES[name]
    b, seven = Builder(random, F16), {"x": normal(random, 7, *shape, dtype=F16)}
    y = build(b, "x")
    (wanted,) = session(model(b.nodes, [seven], y, b.constants, 23)).run(None, seven)
    wanted = wanted.astype(F32)

    distance = b.op("Abs", b.op("Sub", b.op("Cast", y, to=1), b.op("Gather", "wanted", "which")))
    worst = b.op("ReduceMax", b.op("Flatten", distance), ints(1))
    feed = {"seven": seven["x"], "wanted": wanted, "which": np.arange(2**31 // np.prod(shape) + 9) % 7}
    proto = model([node("Gather", "seven which", "x"), *b.nodes], [feed], worst, b.constants, 23)
    ours = session(proto, memory_limit_bytes="15 GB")
    if name in REFUSED:
        with pytest.raises(Fail, match=rf"node '{y}'.*2\^31"):
            ours.run(None, feed)
    else:
        assert ours.run(None, feed)[0].max() <= np.abs(wanted).max() / 100
