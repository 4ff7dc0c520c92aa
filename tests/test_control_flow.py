import resource
import sys

import numpy as np
import pytest
from harness import (
    F32,
    I64,
    Counting,
    check,
    graph,
    ints,
    lowered,
    model,
    node,
    normal,
    run_python,
    session,
    tensor,
)


def branch(*nodes):
    return graph(nodes, [], [tensor(nodes[-1].output[0], F32)])


def loop_body(nodes, carried, results):
    inputs = [
        tensor("i", I64, []),
        tensor("going", bool, []),
        *(tensor(name, F32) for name in carried.split()),
    ]
    return graph(nodes, inputs, [tensor("again", bool), *(tensor(name, F32) for name in results.split())])


@pytest.mark.parametrize("condition", ["shape", "data"])
def test_if(random, condition):
    measure = (
        [node("Shape", "x", "n"), node("Cast", "n", "m", to=1)]
        if condition == "shape"
        else [node("ReduceSum", "x", "m")]
    )
    choice = node(
        "If",
        "c",
        "z",
        then_branch=branch(node("Mul", "h w", "t")),
        else_branch=branch(node("Concat", "h h", "e", axis=0)),
    )
    nodes = [node("Sigmoid", "x", "h"), *measure, node("Less", "m limit", "c"), choice, node("Neg", "z", "y")]
    feeds = [{"x": np.abs(normal(random, n)) + 1} for n in (1, 9, 2, 7)]
    check(nodes, feeds, constants={"limit": F32(6), "w": F32(3)})


COUNTED = [
    node("Gather", "x i", "row"),
    node("Sigmoid", "w", "s"),
    node("MatMul", "h s", "p"),
    node("Add", "p row", "q"),
]
COUNTED += [node("Softmax", "q", "h2"), node("Neg", "h2", "out"), node("Identity", "going", "again")]


def counted_loop(random, trips):
    body = loop_body(COUNTED, "h", "h2 out")
    feeds = [
        {"n": I64(n), "x": normal(random, 40, 3), "h0": normal(random, 3), "w": normal(random, 3, 3)}
        for n in trips
    ]
    return [node("Loop", "n _ h0", "y rows", body=body)], feeds


def test_counted_loop(random):
    nodes, feeds = counted_loop(random, (5, 1, 40, 2))
    counting = Counting()
    check(nodes, feeds, "y rows")
    assert counting.lowerings == 1
    text = lowered(
        model(nodes, feeds, "y rows"), {name: np.asarray(value) for name, value in feeds[0].items()}
    )
    assert text.index("sigmoid") < text.index("= loop"), "what does not change is computed before the loop"


def test_an_index_out_of_range_inside_a_loop(random):
    nodes, feeds = counted_loop(random, (41,))
    with pytest.raises(Exception, match="found 40, and the size is 40"):
        session(model(nodes, feeds)).run(None, {name: np.asarray(value) for name, value in feeds[0].items()})


def test_loop_that_stops_on_its_data():
    nodes = [
        node("Add", "total step", "total2"),
        node("ReduceSum", "total2", "s", keepdims=0),
        node("Less", "s limit", "again"),
    ]
    loop = node("Loop", "_ start x", "y sums", body=loop_body(nodes, "total", "total2 s"))
    feeds = [
        {"x": np.array([first, 1], F32), "d": np.array([-1, 0.5], F32), "start": True}
        for first in (1, -300, 20)
    ]
    counting = Counting()
    check([node("Abs", "d", "step"), loop], feeds, "y sums", {"limit": F32(10)})
    assert counting.lowerings <= 4


def test_loop_with_no_trip(random):
    body = loop_body([node("Neg", "h", "h2"), node("Identity", "going", "again")], "h", "h2")
    feeds = [
        {"n": I64(n), "start": start, "x": normal(random, 2)}
        for n, start in [(0, True), (3, False), (3, True), (-1, True)]
    ]
    check([node("Loop", "n start x", "y", body=body)], feeds)


def test_loop_whose_value_grows(random):
    nodes = [
        node("Cast", "i", "f", to=1),
        node("Add", "x f", "new"),
        node("Concat", "all new", "all2", axis=0),
    ]
    body = loop_body([*nodes, node("Identity", "going", "again")], "all", "all2")
    counting = Counting()
    check([node("Loop", "n _ x", "y", body=body)], [{"n": I64(n), "x": normal(random, 2)} for n in (30, 3)])
    assert counting.lowerings <= 4


def test_nested_bodies_with_data_dependent_sizes(random):
    count = [
        node("Less", "h zero", "below"),
        node("NonZero", "below", "at"),
        node("Cast", "at", "f", to=1),
        node("ReduceSum", "f", "t", keepdims=0),
    ]
    choice = node(
        "If",
        "early",
        "extra",
        then_branch=branch(*count),
        else_branch=branch(node("ReduceMean", "x", "e", keepdims=0)),
    )
    nodes = [
        node("Less", "i two", "early"),
        choice,
        node("Sub", "extra h", "h2"),
        node("Identity", "going", "again"),
    ]
    loop = node("Loop", "n _ x", "y extras", body=loop_body(nodes, "h", "h2 extra"))
    feeds = [{"n": I64(n), "x": normal(random, size)} for n, size in [(4, 6), (1, 3), (5, 6)]]
    check([loop], feeds, "y extras", {"zero": F32(0), "two": I64(2)})


@pytest.mark.parametrize("shape", [(7,), (3, 4, 5), (0, 3), (70000,)])
def test_non_zero(random, shape):
    check([node("NonZero", "x", "y")], [{"x": random.random(shape) < share} for share in (0.3, 0, 1)])


def test_random_normal_is_fresh_in_each_run_and_repeats_with_a_seed():
    def draws(**seed):
        nodes = [
            node("RandomNormal", "", name, shape=[100, 200], mean=2.0, scale=3.0, **seed) for name in "ab"
        ]
        ours = session(model(nodes, [{}], "a b"))
        return np.array([ours.run(None, {}) for _ in range(4)]).reshape(8, -1)

    fresh = draws()
    np.testing.assert_allclose(fresh.mean(axis=1), 2, atol=0.15)
    np.testing.assert_allclose(fresh.std(axis=1), 3, atol=0.15)
    np.testing.assert_allclose(np.corrcoef(np.concatenate([fresh, draws()])), np.eye(16), atol=0.05)
    np.testing.assert_array_equal(draws(seed=1.0), draws(seed=1.0))
    assert len(np.unique(np.concatenate([draws(seed=1.0), draws(seed=2.0)])[:, 0])) == 16


def test_random_in_a_loop_is_fresh_in_each_trip():
    nodes = [node("RandomNormal", "", "r", shape=[1]), node("Identity", "going", "again")]
    ours = session(model([node("Loop", "n _", "y", body=loop_body(nodes, "", "r"))], [{"n": ints(9)}]))
    assert len(np.unique(ours.run(None, {"n": ints(9)})[0])) == 9


def grown_megabytes(count):
    """Loops in a row, of which each reads the result of the one before from outside its body."""
    nodes = []
    for n in range(count):
        step = [node("Identity", "going", "again"), node("Max", f"a x{n}", "b")]
        nodes.append(node("Loop", "two _ x0", f"x{n + 1}", body=loop_body(step, "a", "b")))
    feed = {"x0": np.ones(4, F32)}
    ours = session(model(nodes, [feed], f"x{count}", {"two": np.array(2)}))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert ours.run(None, feed)[0].tolist() == [1] * 4
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> (
        20 if sys.platform == "darwin" else 10
    )


def test_memory_grows_with_the_number_of_loops_and_no_faster():
    done = run_python("import test_control_flow as t; t.grown_megabytes(2); print(t.grown_megabytes(3000))")
    assert int(done.stdout) < 500, done.stderr
