import numpy as np
import pytest
from harness import F32, check, model, node, normal, partitions, session


def foreign(source, target):
    """Nodes that only the CPU provider runs, as they pass through strings."""
    return [node("Cast", source, f"{target}_text", to=8), node("Cast", f"{target}_text", target, to=1)]


def test_no_path_leaves_a_group_and_returns(random):
    nodes = [node("Neg", "x", "a"), *foreign("a", "b"), node("Abs", "a", "c"), node("Add", "b c", "y")]
    assert partitions(check(nodes, [{"x": normal(random, 5)}], fallback=True)) == 2


def test_crossing_branches_form_no_cycle(random):
    nodes = [node("Neg", "x", "a"), node("Abs", "x", "b"), *foreign("a", "c"), *foreign("b", "d")]
    nodes += [node("Add", "a d", "e"), node("Mul", "b c", "f"), node("Sub", "e f", "y")]
    assert partitions(check(nodes, [{"x": normal(random, 5)}], fallback=True)) == 2


def test_a_declined_node_fails_the_session_when_fallback_is_off():
    with pytest.raises(Exception, match="fallback"):
        session(model(foreign("x", "y"), [{"x": np.ones(2, F32)}]))


def test_an_initializer_that_is_an_input_is_no_constant(random):
    feed = {"x": normal(random, 2, 4), "w": normal(random, 4, 4)}
    default = normal(random, 4, 4)
    ours = session(model([node("MatMul", "x w", "y")], [feed], constants={"w": default}))
    np.testing.assert_allclose(ours.run(None, {"x": feed["x"]})[0], feed["x"] @ default, atol=1e-5)
    np.testing.assert_allclose(ours.run(None, feed)[0], feed["x"] @ feed["w"], atol=1e-5)


def test_outputs_that_are_inputs_constants_or_one_value(random):
    nodes = [node("Neg", "x", "h"), *(node("Identity", a, b) for a, b in ("ha", "hb", "xc", "wd"))]
    check(nodes, [{"x": normal(random, n, 3)} for n in (2, 0, 5)], "h a b c d", {"w": normal(random, 100)})
