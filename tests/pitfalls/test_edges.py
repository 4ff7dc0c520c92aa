"""Empty tensors, vectors and large launches: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F16, F32, I64, check, ints, node, normal


def test_matmul_zero_inner_dim(random):
    """MatMul with K = 0 gives zeros, even after a run that filled the output; M = 0 gives an empty result."""
    feeds = [{"a": normal(random, m, k), "b": normal(random, k, 16)} for m, k in ((16, 4), (16, 0), (0, 4))]
    check([node("MatMul", "a b", "y")], feeds, "y")


def test_reduce_over_empty_axis(random):
    """Sum, Prod, Max and Min over an axis of length 0 give the identity element."""
    nodes = [node(f"Reduce{k}", "x axes", k, keepdims=0) for k in ("Sum", "Prod", "Max", "Min")]
    check(
        nodes,
        [{"x": normal(random, *s)} for s in ((3, 4), (0, 4), (0, 0))],
        "Sum Prod Max Min",
        {"axes": ints(0)},
    )


def test_nms_with_no_detections(random):
    """NonMaxSuppression then Gather and arithmetic; the number of boxes depends on the data and can be 0."""
    corner = random.uniform(0, 20, (1, 12, 2))
    boxes = np.concatenate([corner, corner + random.uniform(5, 15, (1, 12, 2))], -1).astype(F32)
    nodes = [
        node("NonMaxSuppression", "boxes scores limit iou floor", "kept"),
        node("Gather", "kept two", "idx", axis=1),
        node("Gather", "boxes idx", "sel", axis=1),
        node("Mul", "sel iou", "y"),
    ]
    feeds = [
        {"boxes": boxes, "scores": random.uniform(0, top, (1, 1, 12)).astype(F32)} for top in (1, 0.2, 0.7)
    ]
    constants = {"limit": ints(10), "iou": np.array([0.3], F32), "floor": np.array([0.4], F32), "two": I64(2)}
    check(nodes, feeds, "kept y", constants)


def test_matmul_vector_and_batch_broadcast(random):
    """MatMul with a 1-D operand on either side, and with the batch broadcast from the left operand."""
    nodes = [
        node("MatMul", "v b", "vb"),
        node("MatMul", "a v", "av"),
        node("MatMul", "a b", "ab"),
        node("MatMul", "v v", "vv"),
    ]
    feeds = [
        {"v": normal(random, 6), "a": normal(random, 1, 4, 6), "b": normal(random, n, 6, 5)} for n in (3, 1)
    ]
    check(nodes, feeds, "vb av ab vv")


def test_transpose_fp16_full_hd(random):
    """NHWC to NCHW Transpose of an fp16 image slightly larger than full HD."""
    feed = {"x": normal(random, 1, 1104, 1920, 3, dtype=F16)}
    check([node("Transpose", "x", "y", perm=[0, 3, 1, 2])], [feed], "y", tolerance=0)
