"""Seeded graphs of many operators on inputs whose sizes change: fused, unfused, and spoiled.

ORT_MLX_GRAPHS=N tries N graphs. Values stay whole numbers, so that comparisons and indices agree exactly.
"""

import os

import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import F32, I32, I64, ON_GPU, compare, ints, model, reference, session
from layers import Builder
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented
from spoiling import spoiled, spoiled_model, with_open_shapes

GRAPHS = int(os.environ.get("ORT_MLX_GRAPHS", 40))
MOST_ELEMENTS, MOST_VALUE = 5000, 1e5


def moves(b, x, y, axis, rank):
    """Candidates for the next step. Those that the CPU provider refuses are dropped."""
    random, op = b.random, b.op

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def size(of):
        return op("Gather", op("Shape", of), ints(pick(0, -1)))

    def positive(of):
        return op("Greater", of, 0.0)

    def small(*shape):
        return random.integers(-2, 3, shape).astype(F32)

    axes = ints(axis)
    return [
        lambda: op(pick("Add", "Sub", "Mul", "Max", "Min"), x, y),
        lambda: op(pick("Neg", "Abs", "Relu", "Sign"), x),
        lambda: op("Where", positive(y), x, pick(y, 1.0)),
        lambda: op("Cast", op(pick("Div", "Mod"), op("Cast", x, to=7), I64(pick(3, -2))), to=1),
        lambda: op("Transpose", x, perm=random.permutation(rank).tolist()),
        lambda: op("Flatten", x, axis=axis),
        lambda: op("Unsqueeze", x, axes),
        lambda: op("Reshape", x, op("Concat", size(y), ints(-1), axis=0)),
        lambda: op("Expand", op("Unsqueeze", x, ints(-1)), size(y)),
        lambda: op("Tile", x, random.integers(1, 3, rank)),
        lambda: op("Concat", *[pick(x, y, x) for _ in range(pick(2, 3, 6))], axis=axis),
        lambda: op(
            "Slice", x, ints(pick(0, 1, -2)), pick(size(y), ints(99), ints(-1)), axes, ints(pick(1, 2))
        ),
        lambda: op("Slice", x, ints(-1), ints(pick(-99, 0)), axes, ints(pick(-1, -2))),
        lambda: op("Pad", x, random.integers(0, 3, 2 * rank), 1.0, mode=pick("constant", "edge", "wrap")),
        lambda: op("Gather", x, pick(ints(0, -1, 0), I32(0), op("Sub", size(x), size(x))), axis=axis),
        lambda: op(pick("ReduceSum", "ReduceMax"), x, axes, keepdims=pick(0, 1)),
        lambda: op("CumSum", x, I64(axis), reverse=pick(0, 1), exclusive=pick(0, 1)),
        lambda: op("Cast", op("ArgMax", x, axis=axis, select_last_index=pick(0, 1)), to=1),
        lambda: op("Trilu", x, I64(pick(-1, 0, 1)), upper=pick(0, 1)),
        lambda: op("MatMul", x, pick(y, small(4, 8), small(8, 4), small(3, 5))),
        lambda: op("Conv", x, small(4, pick(3, 4, 8), *[pick(1, 3)] * (rank - 2)), auto_pad="SAME_UPPER"),
        lambda: op("MaxPool", x, kernel_shape=[2] * max(rank - 2, 1), auto_pad="SAME_LOWER"),
        lambda: op("Cast", op("NonZero", positive(x)), to=1),
        lambda: op("Compress", x, positive(op("Reshape", x, ints(-1)))),
        lambda: op("Cast", op("Range", I64(1), op("Size", x), I64(3)), to=1),
    ]


def try_step(b, feeds, values):
    """Adds a random step, and gives its name and rank; or None if it is no good."""
    random, mark = b.random, len(b.nodes)
    (x, rank), (y, _) = (values[-min(random.geometric(0.45), len(values))] for _ in range(2))
    candidates = moves(b, x, y, int(random.integers(max(rank, 1))), rank)
    name = candidates[random.integers(len(candidates))]() if rank else b.op("Unsqueeze", x, ints(0))
    try:
        theirs = reference(model(b.nodes, feeds, name, b.constants))
        results = [theirs.run(None, feed)[0] for feed in feeds]
    except Exception:
        results = None
    # An empty first result would leave little to test.
    if results and results[0].size and all(is_modest(each) for each in results):
        return name, results[0].ndim
    del b.nodes[mark:]
    return None


def is_modest(value):
    return value.size <= MOST_ELEMENTS and value.ndim <= 5 and np.all(np.abs(value) < MOST_VALUE)


def draw_graph(random, seed):
    b, width = Builder(random), random.choice([3, 4, 8])
    sizes = [(2, 5), (4, 4), (1, 8), (3, 1), (1, 1), (2, 5)]
    shapes = [{"x": (n, width, m)[: 3 - seed % 2], "y": (width, m)} for n, m in sizes]
    feeds = [
        {name: random.integers(-3, 4, shape).astype(F32) for name, shape in each.items()} for each in shapes
    ]
    values = [("y", 2), ("x", 3 - seed % 2)]
    while len(values) < 12:
        if step := try_step(b, feeds, values):
            values.append(step)
    outputs = " ".join(name for name, _ in values[-1:1:-3])
    return model(b.nodes, feeds, outputs, b.constants), feeds


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(random, seed):
    proto, feeds = draw_graph(random, seed)
    compare(proto, feeds, tolerance=0, optimize=seed % 3 == 0)
    if not ON_GPU or seed % 10 == 0:  # MLX takes seconds to compile its kernels for a GPU
        compare(proto, feeds, tolerance=0, enable_compile=False)


def is_refused(call, *arguments, **options):
    """Anything but a result or a clear error fails the test, as a crash does."""
    try:
        call(*arguments, **options)
    except (Fail, InvalidArgument, InvalidGraph, Unimplemented) as error:
        assert "MLX:" not in str(error) and "CUDA error" not in str(error), "bad input was passed on"
        return True
    return False


def test_spoiled_graphs_give_a_result_or_an_error(random):
    def limited(proto):
        return session(proto, memory_limit_bytes=mlx_ep.memory_stats().active + (256 << 20))

    def run(proto, feed):
        return [each.tobytes() for each in limited(proto).run(None, feed)]

    refused = 0
    for seed in range(max(GRAPHS // (20 if ON_GPU else 2), 2)):
        proto, (feed, *_) = draw_graph(random, seed)
        ours, before = limited(with_open_shapes(proto)), run(proto, feed)
        for victim in "xy" * 3:
            refused += is_refused(run, spoiled_model(random, proto), feed)
            refused += is_refused(ours.run, None, feed | {victim: spoiled(random, feed[victim])})
        assert [each.tobytes() for each in ours.run(None, feed)] == before
    assert refused
