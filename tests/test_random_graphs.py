"""Seeded graphs against the CPU provider: fused, with every step stored, unfused, and spoiled.

ORT_MLX_GRAPHS=N tries N graphs. Past the first 40, some have tensors of millions of elements.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import ON_GPU, seeded, session
from random_graphs import draw
from spoiling import is_refused, spoiled, spoiled_model, with_open_shapes

QUICK = 40
GRAPHS = int(os.environ.get("ORT_MLX_GRAPHS", QUICK))


def drawn(seed):
    sizes = [5000, 5000, 50_000, 5000, 50_000, 400_000, 5000, 50_000, 400_000, 50_000, 4_000_000]
    return draw(
        seeded(f"graph {seed}"), sizes[seed % (3 if seed < QUICK else len(sizes))], is_bushy=seed % 7 == 3
    )


def verified_bits(drawing, outputs, order, threads=1, **options):
    """Each feed runs three times in a row, of which a GPU records the second and replays the third."""
    ours, bits = session(drawing.model(outputs), **options), {}

    def run(i):
        for _ in range(3 if ON_GPU else 1):
            results = ours.run(None, drawing.feeds[i])
            for name, result in zip(outputs, results, strict=True):
                if (i, name) not in bits:
                    drawing.verify(name, i, result)
                same = bits.setdefault((i, name), result.tobytes()) == result.tobytes()
                assert same, f"{name} of feed {i}: the same input gave other bits"

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, order))
    return bits


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(seed):
    drawing, names = drawn(seed)
    outputs, order = names[::-4], [*range(len(drawing.feeds)), 0]
    # ONNX Runtime's optimizer merges quantizers that follow each other, which changes results.
    optimize = seed % 3 == 0 and b"QuantizeLinear" not in drawing.model(outputs).SerializeToString()
    bits = verified_bits(drawing, outputs, order, optimize=optimize)
    same = verified_bits(drawing, outputs, order[-2::-1], 8 if seed % 2 else 1, optimize=optimize) == bits
    assert same, "the bits depend on what ran before, or beside"
    if seed % 4 == 1:
        verified_bits(drawing, names, order)
    if not ON_GPU or seed % 20 == 0:  # MLX takes seconds to compile its kernels for a GPU
        verified_bits(drawing, outputs, order[:3], enable_compile=False)


@pytest.mark.parametrize("seed", range(max(GRAPHS // (20 if ON_GPU else 4), 2)))
def test_spoiled_graphs_give_a_result_or_an_error(random, seed):
    def limited(proto):
        return session(proto, memory_limit_bytes=mlx_ep.memory_stats().active + (256 << 20))

    def run(proto, feed):
        """A spoiled Loop may ask for 2^40 trips."""
        options = ort.RunOptions()
        timer = threading.Timer(1, setattr, (options, "terminate", True))
        timer.start()
        try:
            limited(proto).run(None, feed, options)
        finally:
            timer.cancel()

    drawing, names = draw(random, 5000, feeds=3)
    proto, feed = drawing.model(names[::-4]), drawing.feeds[0]
    ours = limited(with_open_shapes(proto))
    before = [each.tobytes() for each in ours.run(None, feed)]
    for victim in "xy" * 3:
        is_refused(run, spoiled_model(random, proto), feed)
        is_refused(ours.run, None, feed | {victim: spoiled(random, feed[victim])})
    assert [each.tobytes() for each in ours.run(None, feed)] == before
