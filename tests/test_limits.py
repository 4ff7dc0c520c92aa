"""At a stated limit a model runs, and past it the refusal names the limit."""

import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import (
    DEVICE,
    F32,
    I64,
    check,
    compare,
    graph,
    ints,
    model,
    node,
    normal,
    seeded,
    session,
    tensor,
)
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from stand_in import StandIn


def reasons(proto):
    return [each.reason for each in mlx_ep.explain(proto.SerializeToString(), device=DEVICE).declined]


def test_axes(random):
    most, more = ({"x": random.integers(9, size=(2,) * rank)} for rank in (10, 11))
    nodes = [node("Transpose", "x", "y")]
    check(nodes, [most])
    assert "10" in reasons(model(nodes, [more]))[0]
    with pytest.raises(Fail, match="11 axes, past the limit of 10"):
        session(model(nodes, [most, more])).run(None, more)


@pytest.mark.parametrize("shape", [(2**31,), (2**21, 2**20)])
def test_sizes(shape):
    feed = {"x": np.ones(1, F32), "shape": ints(*[2] * len(shape))}
    ours = session(model([node("Expand", "x shape", "y")], [feed]))
    with pytest.raises(Fail, match=r"\(Expand\).*past the limit of 2\^31 - 1 for an axis or 2\^40"):
        ours.run(None, feed | {"shape": ints(*shape)})
    assert ours.run(None, feed)[0].all()


@pytest.mark.gpu
def test_a_tensor_of_more_than_2_to_the_31_elements(random):
    """The concatenation and the transpose move 2.3 billion bytes, and the last rows are read back."""
    rows, columns = 70_000, 16_400
    feed = {"a": random.integers(0, 99, (rows, 1), np.uint8), "b": random.integers(0, 99, columns, np.uint8)}
    nodes = [node("Add", "a b", "sum"), node("Concat", "sum sum", "both", axis=0)]
    nodes += [node("ReduceMax", "both one", "most"), node("Gather", "both at", "picked")]
    nodes += [node("ScatterND", "both place picked", "put"), node("Gather", "put one", "column", axis=1)]
    constants = {"one": ints(1), "at": ints(-1, 0), "place": ints(0, -1)[:, None]}
    most, picked, column = session(model(nodes, [feed], "most picked column", constants)).run(None, feed)
    a = np.tile(feed["a"], (2, 1))
    np.testing.assert_array_equal(most, a + feed["b"].max())
    np.testing.assert_array_equal(picked, a[[-1, 0]] + feed["b"])
    a[[0, -1]] = a[[-1, 0]]
    np.testing.assert_array_equal(column, a + feed["b"][1])


def sum_products(count):
    random = seeded("products")
    weights, feed = {f"w{i}": normal(random, 8, 8) for i in range(count)}, {"x": normal(random, 8, 8)}
    nodes = [node("MatMul", f"x {name}", f"p{name}") for name in weights]
    nodes.append(node("Sum", " ".join(f"p{name}" for name in weights), "y"))
    return model(nodes, [feed], constants=weights), feed


def test_a_sum_of_many_products():
    proto, feed = sum_products(300)
    compare(proto, [feed], 1e-3)


def test_many_slices_of_one_tensor_share_their_kernels(tmp_path):
    code = "from test_limits import *; proto, feed = sum_products(2048); session(proto).run(None, feed)\n"
    assert int(StandIn(tmp_path).run(code + "print(mlx_ep.counters()['kernels_compiled'])")) < 15


def nested(depth):
    """Protobuf's own limit on depth ends a file at about this nesting."""
    nodes = [node("Neg", "x", "y0")]
    for level in range(depth):
        inner = graph(nodes, [], [tensor(f"y{level}", I64)])
        other = graph([node("Abs", "x", f"z{level}")], [], [tensor(f"z{level}", I64)])
        nodes = [node("If", "c", f"y{level + 1}", then_branch=inner, else_branch=other)]
    return nodes


def test_nesting():
    check(nested(30), [{"x": ints(3, -4), "c": np.array(each)} for each in (True, False)], "y30")
