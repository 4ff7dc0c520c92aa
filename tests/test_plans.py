"""Symbolic sizes, guards, segments and the plan cache."""

import layers
import numpy as np
import pytest
from harness import F32, I64, Counting, check, compare, ints, model, node, normal, session


def test_new_shapes_lower_nothing(random):
    feeds = [layers.tokens(random, *shape) for shape in [(1, 8), (8, 8), (3, 70), (2, 1), (1, 33), (5, 17)]]
    counting = Counting()
    compare(layers.encoder(random, feeds), feeds)
    assert counting.lowerings <= 2


def test_broadcasting_that_changes_between_runs(random):
    shapes = [((3, 4), (3, 4)), ((3, 1), (1, 4)), ((1, 1), (1, 1)), ((0, 4), (1, 4)), ((5, 2), (5, 1))]
    check([node("Sub", "a b", "y")], [{"a": normal(random, *a), "b": normal(random, *b)} for a, b in shapes])


def test_unknown_ranks(random):
    check([node("Softmax", "x", "y")], [{"x": normal(random, *shape)} for shape in [(4,), (2, 3, 4), (5, 1)]])


def test_one_plan_serves_every_target_of_a_reshape(random):
    feeds = [{"x": normal(random, 24), "shape": ints(*shape)} for shape in [(4, 6), (6, 4), (2, 12), (3, 8)]]
    counting = Counting()
    check([node("Reshape", "x shape", "a"), node("Softmax", "a", "y")], feeds)
    assert counting.lowerings == 1


def test_float_arithmetic_on_sizes_stays_on_the_host(random):
    nodes = [
        node("Shape", "x", "n"),
        node("Cast", "n", "f", to=1),
        node("Sqrt", "f", "r"),
        node("Cast", "r", "end", to=7),
    ]
    counting = Counting()
    check(
        [*nodes, node("Slice", "x zero end", "y")],
        [{"x": normal(random, n)} for n in (9, 17, 100)],
        constants={"zero": ints(0)},
    )
    assert counting.lowerings == 1


def test_a_size_from_the_device_lowers_only_the_continuation(random):
    nodes = [node("NonZero", "x", "at"), node("Cast", "at", "f", to=1), node("ReduceSum", "f", "y")]
    feeds = [{"x": (np.arange(100) < count).astype(F32)} for count in (5, 60, 0)]
    proto, counting = model(nodes, feeds, "at y"), Counting()
    compare(proto, feeds[:2])
    assert counting.lowerings == 2
    compare(proto, feeds)


def test_plans_and_their_tables_are_bounded(random):
    feeds = [{"x": normal(random, 300), "step": ints(step)} for step in range(1, 120)]
    nodes = [node("Slice", "x zero end zero step", "y")]
    ours = session(model(nodes, feeds, constants={"zero": ints(0), "end": ints(300)}))
    counting = Counting()
    for feed in feeds[:60] + feeds[:1] + feeds[59:60]:
        np.testing.assert_array_equal(ours.run(None, feed)[0], feed["x"][:: feed["step"][0]])
    assert counting.lowerings == 61  # the first plan was dropped, and the last was not


def test_a_long_chain():
    nodes = [node("Add", f"v{i} x", f"v{i + 1}") for i in range(3000)]
    ours = session(model(nodes, [{"v0": ints(1, 2), "x": ints(1, 2)}], "v3000"))
    np.testing.assert_array_equal(ours.run(None, {"v0": ints(0, 1), "x": ints(2, 3)})[0], ints(6000, 9001))


def test_work_on_weights_is_done_once(random):
    nodes = [node("Sigmoid", "w", "s"), node("Transpose", "s", "t"), node("Add", "x t", "y")]
    feeds = [{"x": normal(random, *shape)} for shape in [(20, 30), (1, 30), (20, 1)]]
    check(nodes, feeds, constants={"w": normal(random, 30, 20)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, I64])
def test_folding_agrees_with_the_device(random, dtype):
    a, b = random.integers(-100, 100, (2, 7)).astype(dtype), random.integers(1, 9, 7).astype(dtype)
    nodes = [
        node("Mul", "a a", "m"),
        node("Div", "m b", "d"),
        node("Sub", "d a", "s"),
        node("Add", "s x", "y"),
    ]
    check(nodes, [{"x": a}], constants={"a": a, "b": b})
