"""Quantized weights: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F16, I64, MICROSOFT, check, node, normal


def random_bytes(random, *shape):
    return random.integers(0, 256, shape, dtype=np.uint8)


def test_matmulnbits_ragged_k_zero_points(random):
    """4-bit MatMulNBits with K = 80 in blocks of 32 (odd count, half-full tail) and packed zero points."""
    n = node("MatMulNBits", "a w scales zp", "y", domain=MICROSOFT, K=80, N=13, bits=4, block_size=32)
    constants = {
        "w": random_bytes(random, 13, 3, 16),
        "scales": normal(random, 13, 3, scale=0.05),
        "zp": random_bytes(random, 13, 2),
    }
    check([n], [{"a": normal(random, b, m, 80)} for b, m in ((1, 1), (1, 37), (2, 5))], "y", constants)


def test_matmulnbits_fp16_partial_sums(random):
    """fp16 MatMulNBits whose running sum passes 65504 although the result is in range."""
    n = node("MatMulNBits", "a w scales", "y", domain=MICROSOFT, K=512, N=8, bits=4, block_size=32)
    w = np.full((8, 16, 16), 0xFF, np.uint8)
    w[:, 8:] = 0x22
    feeds = [{"a": random.uniform(60, 68, (1, m, 512)).astype(F16)} for m in (1, 33)]
    check([n], feeds, "y", {"w": w, "scales": np.ones((8, 16), F16)})


def test_gather_quantized_default_zero_point(random):
    """4-bit GatherBlockQuantized on uint8 storage without zero points, which default to 8."""
    n = node(
        "GatherBlockQuantized",
        "w idx scales",
        "y",
        domain=MICROSOFT,
        bits=4,
        block_size=32,
        gather_axis=0,
        quantize_axis=1,
    )
    check(
        [n],
        [{"idx": np.array([[0, 6, 3, 3]], I64)}],
        "y",
        {"w": random_bytes(random, 7, 32), "scales": normal(random, 7, 2)},
    )
