"""Reading and writing by index."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, check, ints, model, node, normal, session


def tuples(random, sizes, *shape):
    return np.stack([random.integers(-size, size, shape) for size in sizes], -1)


@pytest.mark.parametrize(("axis", "dtype"), [(0, I64), (-1, I32), (1, I64)])
def test_gather_elements(random, axis, dtype):
    feeds = []
    for _ in range(4):
        shape = random.integers(1, 6, 3)
        taken = random.integers(1, shape + 1)
        taken[axis] = random.integers(0, 8)
        indices = random.integers(-shape[axis], shape[axis], taken).astype(dtype)
        feeds.append({"x": normal(random, *shape), "i": indices})
    check([node("GatherElements", "x i", "y", axis=axis)], feeds)


@pytest.mark.parametrize(("batch", "width"), [(0, 1), (0, 4), (1, 2), (2, 1)])
def test_gather_nd(random, batch, width):
    feeds = []
    for count in (3, 5, 0):
        shape = random.integers(1, 5, 4)
        indices = tuples(random, shape[batch : batch + width], *shape[:batch], count)
        feeds.append({"x": normal(random, *shape), "i": indices})
    check([node("GatherND", "x i", "y", batch_dims=batch)], feeds)


UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", [F32, F16, F64, I64, np.uint64, np.int8, np.bool_])
def test_scatter_reductions_with_repeated_indices(random, dtype):
    def draw(*shape):
        values = random.integers(-3, 4, shape)
        return (values * (2**33 + 1) if dtype in (I64, np.uint64) else values).astype(dtype)

    def expected(feed):
        results = [feed["x"].copy() for _ in range(2 * len(UFUNCS))]
        for i, ufunc in enumerate(UFUNCS.values()):
            ufunc.at(results[2 * i], feed["rows"][:, 0], feed["u"])
            ufunc.at(results[2 * i + 1], (feed["i"], np.arange(3)), feed["u"])
        return results

    nodes = [
        node(op, f"x {indices} u", op + name, reduction=name)
        for name in UFUNCS
        for op, indices in (("ScatterND", "rows"), ("ScatterElements", "i"))
    ]
    feeds = [
        {
            "x": draw(n, 3),
            "rows": tuples(random, [n], m),
            "i": random.integers(-n, n, (m, 3)),
            "u": draw(m, 3),
        }
        for n, m in ((4, 7), (3, 5), (2, 0))
    ]
    check(nodes, feeds, " ".join(each.output[0] for each in nodes), expected=expected)


@pytest.mark.parametrize(("op", "opset"), [("Scatter", 9), ("ScatterElements", 18)])
def test_scatter_elements(random, op, opset):
    feeds = []
    for rows, columns in ((3, 5), (4, 2)):
        indices = random.permuted(np.tile(np.arange(columns), (rows - 1, 1)), axis=1)[:, :2]
        feeds.append({"x": normal(random, rows, columns), "i": indices, "u": normal(random, rows - 1, 2)})
    check([node(op, "x i u", "y", axis=1)], feeds, opset=opset)


@pytest.mark.parametrize("dtype", [F32, I64, np.bool_])
def test_scatter_nd(random, dtype):
    feeds = []
    for shape in ((3, 4, 2), (2, 5, 3)):
        places = random.permutation(shape[0] * shape[1])[:6].reshape(2, 3)
        indices = np.stack(np.unravel_index(places, shape[:2]), -1) - [0, shape[1]]
        x, u = (normal(random, *each, scale=1e12).clip(-1e11, None) for each in (shape, (2, 3, shape[2])))
        feeds.append({"x": (x + 1e11).astype(dtype), "i": indices, "u": u.astype(dtype)})
    check([node("ScatterND", "x i u", "y")], feeds)


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(random, time_axis):
    feeds = [
        {"x": normal(random, *shape), "n": random.integers(0, shape[time_axis] + 1, shape[1 - time_axis])}
        for shape in ((4, 5, 2), (6, 3, 1))
    ]
    check([node("ReverseSequence", "x n", "y", time_axis=time_axis, batch_axis=1 - time_axis)], feeds)


@pytest.mark.parametrize(("mode", "axis"), [("linear", -2), ("circular", -2), ("circular", 1)])
def test_tensor_scatter(random, mode, axis):
    feeds = []
    for count in (2, 1, 5):
        shape = [3, 5, 5, 2]
        shape[axis] = count
        starts = random.integers(0, 6 - count if mode == "linear" else 20, 3)
        feeds.append({"x": normal(random, 3, 5, 5, 2), "u": normal(random, *shape), "i": starts})
    nodes = [
        node("TensorScatter", names, y, mode=mode, axis=axis) for names, y in (("x u i", "a"), ("x u", "b"))
    ]
    check(nodes, feeds, "a b", opset=24)


@pytest.mark.parametrize(("axis", "largest", "dtype"), [(-1, 1, F32), (0, 0, F32), (1, 1, I64), (-1, 0, F16)])
def test_top_k_takes_the_first_of_equals(random, axis, largest, dtype):
    feeds = []
    for shape in ((5, 6, 7), (3, 40, 2), (2, 3, 300), (4, 4, 4)):
        k = random.integers(0, shape[axis] + 1)
        feeds.append({"x": random.integers(-4, 4, shape).astype(dtype), "k": ints(k)})
    nodes = [node("TopK", f"x {k}", f"v{k} i{k}", axis=axis, largest=largest) for k in ("k", "one")]
    check(nodes, feeds, "vk ik vone ione", {"one": ints(1)})


def test_top_k_with_an_attribute(random):
    check([node("TopK", "x", "v i", k=2)], [{"x": normal(random, 3, 5)}], "v i", opset=9)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("GatherElements", [[[2]]], "out of range"),
        ("GatherElements", [[[0, 0, 0, 0]]], "do not fit"),
        ("GatherND", [[[0, -4]]], "out of range"),
        ("GatherND", [[[0, 0, 0]]], "do not fit"),
        ("ScatterND", [[[2**40, 0]], [1]], "out of range"),
        ("ScatterND", [[[0]], [[1, 2]]], "updates has shape"),
        ("ScatterElements", [[[-3]], [[1]]], "out of range"),
        ("ReverseSequence", [[1, 3, 1]], "length is out of range"),
        ("ReverseSequence", [[1]], "lengths has shape"),
        ("TopK", [[4]], "k is 4"),
        ("TensorScatter", [[[1], [2]], [0, 3]], "outside the cache"),
        ("TensorScatter", [[[1], [2]], [-1, 0]], "outside the cache"),
    ],
)
def test_bad_indices_name_the_node(op, operands, message):
    feed = {"x": np.ones((2, 3), I64), **{f"in{i}": ints(*v) for i, v in enumerate(operands)}}
    unshaped = {name: value[None] for name, value in feed.items()}
    axis = {"axis": 1} if op == "TensorScatter" else {}
    outputs = "y places" if op == "TopK" else "y"
    ours = session(model([node(op, " ".join(feed), outputs, name="bad", **axis)], [feed, unshaped], opset=24))
    with pytest.raises(Exception, match=f"'bad'.*{message}"):
        ours.run(None, feed)
