"""Sequences and optionals, alone and through bodies."""

import numpy as np
import pytest
from harness import (
    F32,
    I64,
    Counting,
    check,
    graph,
    ints,
    loop_body,
    model,
    node,
    normal,
    partitions,
    reference,
    session,
    tensor,
)

from onnx import TensorProto, helper

FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(FLOATS)


def sequence(name):
    return helper.make_value_info(name, SEQUENCE)


def join(source, target="y", **attributes):
    return node("ConcatFromSequence", source, target, **{"axis": 0, **attributes})


EDITS = [
    node("SequenceConstruct", "a b", "s0"),
    node("SequenceInsert", "s0 a", "s1"),
    node("Neg", "b", "c"),
    node("SequenceInsert", "s1 c put", "s2"),
    node("SequenceErase", "s2 drop", "s3"),
    node("SequenceErase", "s3", "s4"),
    node("SequenceAt", "s3 take", "one"),
    node("SequenceLength", "s4", "length"),
    join("s4"),
    join("s0", "first"),
]


def edit_feed(random, put=0, drop=0, take=0):
    positions = {"put": np.array(put, I64), "drop": np.array(drop, I64), "take": np.array(take, np.int32)}
    return {"a": normal(random, 2, 3), "b": normal(random, 1, 3), **positions}


def test_editing(random):
    feeds = [edit_feed(random, *each) for each in ((0, 0, 0), (3, -4, 2), (-1, 3, -3), (-3, 1, -1))]
    assert partitions(check(EDITS, feeds, "y one length first")) == 1


@pytest.mark.parametrize("position", [{"put": 4}, {"put": -4}, {"drop": 4}, {"take": 3}, {"take": -4}])
def test_positions_are_checked(random, position):
    feed = edit_feed(random, **position)
    with pytest.raises(Exception, match="is outside a sequence of length"):
        session(model(EDITS, [feed], "y one")).run(None, feed)


@pytest.mark.parametrize(("split", "keepdims"), [(None, 1), (None, 0), (I64(2), 1), (ints(1, 0, 4), 0)])
def test_split_to_sequence(random, split, keepdims):
    feeds = [{"x": normal(random, n, 5), **({} if split is None else {"split": split})} for n in (2, 3)]
    nodes = [node("SplitToSequence", " ".join(feeds[0]), "s", axis=-1, keepdims=keepdims)]
    nodes += [join("s", axis=-1, new_axis=int(split is None)), node("SequenceAt", "s last", "z")]
    check(nodes, feeds, "y z", {"last": I64(-1)})


def test_sequence_map(random):
    nodes = [node("Add", "item other", "sum"), node("Mul", "sum whole", "p"), node("Sub", "p x", "q")]
    inputs = [tensor(name, F32) for name in ("item", "other", "whole")]
    mapped = graph(nodes, inputs, [tensor("q", F32), tensor("sum", F32)])
    nodes = [
        node("SplitToSequence", "x", "s"),
        node("SequenceMap", "s s w", "qs sums", body=mapped),
        join("qs"),
        join("sums", "z", new_axis=1),
    ]
    check(nodes, [{"x": normal(random, n, 2), "w": normal(random, 2)} for n in (3, 1, 6)], "y z")


def test_sequences_as_inputs(random):
    mapped = graph([node("Neg", "item", "out")], [tensor("item", F32)], [tensor("out", F32)])
    nodes = [node("SequenceMap", "s", "t", body=mapped), node("SequenceInsert", "t x", "u"), join("u")]
    proto = model(nodes, [{"x": normal(random, 2)}])
    proto.graph.input.append(sequence("s"))
    ours = session(proto)
    for sizes in ((2, 0, 3), (1,), (), (4, 4, 4, 1)):
        feed = {"x": normal(random, 2), "s": [normal(random, n) for n in sizes]}
        wanted = np.concatenate([*(-each for each in feed["s"]), feed["x"]])
        np.testing.assert_array_equal(ours.run(None, feed)[0], wanted)


def growing_loop():
    """Appends each row of x, negated, to one of two sequences, which change places at each trip."""
    nodes = [node("SequenceAt", "rows i", "row"), node("Neg", "row", "new")]
    nodes += [node("SequenceInsert", "left new", "longer"), node("Identity", "right", "same")]
    body = loop_body(nodes, [sequence("left"), sequence("right")], [sequence("same"), sequence("longer")])
    return [
        node("SplitToSequence", "x", "rows"),
        node("SequenceLength", "rows", "n"),
        node("SequenceEmpty", "", "none"),
        node("Loop", "n _ none rows", "a b", body=body),
        join("a"),
        join("b", "z"),
    ]


def test_sequences_through_a_loop(random):
    check(growing_loop(), [{"x": normal(random, n, 2)} for n in (4, 1, 7)], "y z")


def test_a_long_sequence_needs_no_plan_for_each_trip(random):
    counting = Counting()
    check(growing_loop(), [{"x": normal(random, 300, 2)}], "y z")
    assert counting.lowerings <= 4


def test_sequences_and_optionals_through_a_branch(random):
    maybe = helper.make_optional_type_proto(SEQUENCE)
    some = [node("SequenceConstruct", "x x", "pair"), node("Optional", "pair", "some")]
    first = {
        "then_branch": graph(some, [], [helper.make_value_info("some", maybe)]),
        "else_branch": graph(
            [node("Optional", "", "no", type=SEQUENCE)], [], [helper.make_value_info("no", maybe)]
        ),
    }
    second = {
        "then_branch": graph([node("OptionalGetElement", "o", "got")], [], [sequence("got")]),
        "else_branch": graph([node("SequenceConstruct", "x", "made")], [], [sequence("made")]),
    }
    nodes = [node("ReduceSum", "x", "sum"), node("Less", "sum zero", "c"), node("If", "c", "o", **first)]
    nodes += [node("OptionalHasElement", "o", "has"), node("If", "has", "s", **second), join("s")]
    feeds = [{"x": np.array(x, F32)} for x in ([1, 2], [-1, -2, 0], [3])]
    check(nodes, feeds, "y has", {"zero": F32(0)})


def test_optional_inputs(random):
    proto = model(
        [node("OptionalHasElement", "o", "has"), node("OptionalGetElement", "o", "y")], [{}], "y has"
    )
    proto.graph.input.append(helper.make_value_info("o", helper.make_optional_type_proto(FLOATS)))
    ours, x = session(proto), normal(random, 3)
    y, has = ours.run(None, {"o": x})
    assert has
    np.testing.assert_array_equal(y, x)
    with pytest.raises(Exception, match="the optional is empty"):
        ours.run(None, {"o": None})


def test_only_the_maker_of_a_sequence_output_stays_out(random):
    feed = {"x": normal(random, 4, 2)}
    nodes = [
        node("SplitToSequence", "x", "s"),
        join("s", "joined", axis=1),
        node("SplitToSequence", "joined", "y"),
    ]
    proto = model(nodes, [feed], [sequence("y")])
    ours = session(proto, fallback=True)
    assert partitions(ours) == 1
    np.testing.assert_array_equal(ours.run(None, feed)[0], reference(proto).run(None, feed)[0])


def test_sequences_that_grow_from_one_stay_apart(random):
    nodes = [node("SequenceConstruct", "a", "one"), node("SequenceInsert", "one b", "two")]
    for name, operands in {"x": "two a", "y": "two b", "z": "two b front"}.items():
        nodes += [node("SequenceInsert", operands, f"{name}s")]
    nodes += [node("ConcatFromSequence", f"{name}s", name, axis=0) for name in "xyz"]
    check(nodes, [{"a": normal(random, 2), "b": normal(random, 3)}], "x y z", {"front": np.array(0)})
