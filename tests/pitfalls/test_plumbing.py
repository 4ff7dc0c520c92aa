"""Control flow, aliases and omitted inputs: graphs on which other providers have gone wrong."""

import numpy as np
from harness import F32, I64, check, graph, ints, node, normal, tensor


def test_if_computed_condition(random):
    """If whose condition is computed from a shape and flips between runs, inside a larger graph."""

    def branch(name, op):
        return graph([node(op, "h w", name)], [], [tensor(name, F32)])

    nodes = [
        node("Tanh", "x", "h"),
        node("Shape", "x", "n", end=1),
        node("Greater", "n limit", "long"),
        node("If", "long", "z", then_branch=branch("scaled", "Mul"), else_branch=branch("shifted", "Add")),
        node("Sub", "z h", "y"),
    ]
    check(
        nodes,
        [{"x": normal(random, n, 3)} for n in (2, 6, 4, 5)],
        "y",
        {"limit": ints(4), "w": normal(random, 3)},
    )


def test_loop_data_dependent_exit():
    """While-style Loop that stops on the data and captures an outer value, including zero iterations."""
    body = graph(
        [
            node("Add", "acc step", "acc2"),
            node("Add", "n one", "n2"),
            node("ReduceSum", "acc2", "s2", keepdims=0),
            node("Less", "s2 limit", "again"),
        ],
        [tensor("i", I64, []), tensor("go", bool, []), tensor("acc", F32, [2]), tensor("n", I64, [])],
        [tensor("again", bool, []), tensor("acc2", F32, [2]), tensor("n2", I64, [])],
    )
    nodes = [
        node("Abs", "d", "step"),
        node("ReduceSum", "x", "s", keepdims=0),
        node("Less", "s limit", "start"),
        node("Loop", "most start x zero", "y count", body=body),
    ]
    feeds = [{"x": np.array(x, F32), "d": np.array([-1, 0.5], F32)} for x in ([1.25, 2], [20, 1], [-9, 0.5])]
    check(nodes, feeds, "y count", {"most": I64(2**63 - 1), "zero": I64(0), "one": I64(1), "limit": F32(10)})


def test_aliased_and_constant_outputs(random):
    """Outputs that are a constant, a graph input, two names for one tensor, and a value also used inside."""
    nodes = [
        node("Relu", "x", "h"),
        node("Identity", "h", "copy1"),
        node("Identity", "h", "copy2"),
        node("Mul", "h w", "y"),
        node("Identity", "w", "const"),
    ]
    check(
        nodes,
        [{"x": normal(random, 2, 3)} for _ in range(2)],
        "h copy1 copy2 y x const",
        {"w": normal(random, 3)},
    )


def test_same_shape_new_values(random):
    """Same input shapes on every run but new data and a new Reshape target, defeating a shape-only cache."""
    nodes = [node("Mul", "x x", "sq"), node("Reshape", "sq shape", "a"), node("Softmax", "a", "y")]
    check(
        nodes,
        [{"x": normal(random, 24), "shape": ints(*s)} for s in ((4, 6), (4, 6), (6, 4), (-1, 2), (4, 6))],
        "y",
    )


def test_omitted_middle_inputs(random):
    """Inputs left out in the middle: Clip without min, Pad without a value, Slice without axes."""
    nodes = [
        node("Clip", "x _ top", "a"),
        node("Pad", "a pads _ axes", "b"),
        node("Slice", "b start end _ step", "y"),
    ]
    constants = {
        "top": F32(0.3),
        "pads": ints(1, 2),
        "axes": ints(-1),
        "start": ints(0, 0),
        "end": ints(9, 9),
        "step": ints(1, 2),
    }
    check(nodes, [{"x": normal(random, 3, 4)}], "y", constants)
