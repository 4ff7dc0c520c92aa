"""What the tests of convolutions, pools, resizing, norms and transforms share."""

import pytest
from harness import Counting, model, node, normal, session
from onnx.reference import ReferenceEvaluator


def draw(random, low, high, count=None):
    """Plain integers from `low` to `high`, both included."""
    return random.integers(low, high + 1, count).tolist()


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def images(random, channels, sizes, **arguments):
    """Feeds of `x` whose batch and sizes grow from `sizes`."""
    shapes = [[batch, channels, *(size + draw(random, 0, 4) for size in sizes)] for batch in (2, 1, 2)]
    return [{"x": normal(random, *shape, **arguments)} for shape in shapes]


def by_specification(proto):
    """An oracle for what the CPU provider lacks or gets wrong."""
    return lambda feed: ReferenceEvaluator(proto).run(None, feed)


def assert_refused(op, feed, message, opset=21, **attributes):
    """The run fails with an error that names the node and the cause. Every size is unknown before."""
    proto = model([node(op, " ".join(feed), "y", name="culprit", **attributes)], [feed], opset=opset)
    for value in proto.graph.input:
        value.type.tensor_type.ClearField("shape")
    with pytest.raises(Exception, match=f"culprit.*{message}"):
        session(proto).run(None, feed)


def assert_one_plan(proto, feeds):
    ours = session(proto)
    ours.run(None, feeds[0])
    counting = Counting()
    for feed in feeds[1:]:
        ours.run(None, feed)
    assert counting.lowerings == 0
