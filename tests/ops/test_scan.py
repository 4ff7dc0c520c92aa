"""Scan, as one node and round the host, and bodies that nest, capture and shadow."""

import numpy as np
import pytest
from harness import F32, I64, Counting, check, graph, ints, lowered, model, node, normal, session, tensor


def body(nodes, inputs, outputs, constants=None, shape=None):
    declared = [tensor(name, F32, shape) for name in outputs.split()]
    return graph(nodes, [tensor(name, F32) for name in inputs.split()], declared, constants)


def step(on_host, shape=None):
    """h, a, b -> h2, out. `on_host` adds a size that depends on the data, and changes nothing."""
    nodes = [node("Mul", "h w", "p"), node("Add", "p a", "q"), node("Sub", "q b", "h2")]
    if not on_host:
        return body([*nodes, node("Neg", "q", "out")], "h a b", "h2 out", shape=shape)
    nodes += [
        node("ReduceMax", "q", "top"),
        node("Less", "top top", "never"),
        node("Cast", "never", "n", to=7),
    ]
    nodes += [node("Shape", "q", "s"), node("Reshape", "n flat", "zero"), node("Add", "s zero", "same")]
    nodes += [node("Reshape", "q same", "r"), node("Neg", "r", "out")]
    return body(nodes, "h a b", "h2 out", {"flat": ints(1)}, shape)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scan_input_axes": [0, -1], "scan_input_directions": [1, 0], "scan_output_axes": [-1]},
        {"scan_input_axes": [0, 1], "scan_input_directions": [0, 1], "scan_output_directions": [1]},
    ],
)
def test_scan(random, settings, on_host):
    feeds = []
    for trips, width in ((5, 3), (1, 2), (9, 4)):
        other = np.moveaxis(normal(random, trips, 2, width), 0, settings.get("scan_input_axes", [0, 0])[1])
        feed = {"h0": normal(random, 2, width), "x": normal(random, trips, 2, width), "z": other.copy()}
        feeds.append({**feed, "w": normal(random, width)})
    nodes = [node("Scan", "h0 x z", "y rows", body=step(on_host), num_scan_inputs=2, **settings)]
    counting = Counting()
    check(nodes, feeds, "y rows")
    assert on_host or counting.lowerings == 1
    assert ("= loop" in lowered(model(nodes, feeds, "y rows"), feeds[0])) != on_host


def test_scan_with_no_trip(random):
    feeds = [
        {"h0": normal(random, n), "x": normal(random, trips, n), "w": normal(random, n)}
        for trips, n in ((0, 3), (2, 4))
    ]
    scan = node("Scan", "h0 x x", "y rows", body=step(False), num_scan_inputs=2, scan_output_axes=[1])
    state, rows = session(model([scan], feeds, "y rows")).run(None, feeds[0])
    np.testing.assert_array_equal(state, feeds[0]["h0"])
    assert rows.shape == (3, 0)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("lengths", ["_", "lengths"])
def test_scan_over_a_batch(random, lengths, on_host):
    feeds = [
        {
            "lengths": random.integers(1, trips + 1, batch),
            "h0": normal(random, batch, 2),
            "x": normal(random, batch, trips, 2),
            "z": normal(random, batch, trips, 2),
            "w": normal(random, 2),
        }
        for batch, trips in ((3, 4), (1, 2), (2, 6))
    ]
    scan = node(
        "Scan", f"{lengths} h0 x z", "y rows", body=step(on_host, [2]), num_scan_inputs=2, directions=[0, 1]
    )
    ours = check([scan], feeds, "y rows", opset=8)
    if lengths != "_":
        with pytest.raises(Exception, match="length is out of range"):
            ours.run(None, {**feeds[0], "lengths": ints(1, 5, 1)})


def test_scanned_inputs_must_agree(random):
    feeds = [
        {"w": normal(random, 2), "x": normal(random, n, 2), "z": normal(random, m, 2)}
        for n, m in ((2, 3), (4, 4))
    ]
    ours = session(
        model([node("Scan", "w x z", "y rows", name="bad", body=step(False), num_scan_inputs=2)], feeds)
    )
    with pytest.raises(Exception, match=r"'bad'.*differ in length: 2 and 3"):
        ours.run(None, feeds[0])


@pytest.mark.parametrize("on_host", [False, True])
def test_nested_scans_capture_and_shadow(random, on_host):
    """The inner body's `h` and `a` hide the outer's, and it captures `w` from the outer body."""
    inner = node("Scan", "h a a", "h3 rows", body=step(on_host), num_scan_inputs=2)
    nodes = [node("Add", "h scale", "w"), inner, node("Sigmoid", "h3", "h4"), node("Add", "rows a", "sums")]
    scan = node("Scan", "h0 x", "y all", body=body(nodes, "h a", "h4 sums"), num_scan_inputs=1)
    feeds = [
        {
            "h0": normal(random, 2),
            "x": normal(random, *trips, 2),
            "scale": normal(random),
            "a": normal(random, 5),
        }
        for trips in ((3, 4), (2, 1), (1, 5))
    ]
    check([scan, node("Neg", "a", "b2")], feeds, "y all b2")


def test_scan_in_a_branch_in_a_loop(random):
    scan = node("Scan", "state x x", "t rows", body=step(False, [3]), num_scan_inputs=2)
    sides = {
        "then_branch": body([scan], "", "t"),
        "else_branch": body([node("Mul", "state w", "e")], "", "e", {"w": np.full(3, 5, F32)}),
    }
    nodes = [
        node("Less", "i two", "early"),
        node("If", "early", "next", **sides),
        node("Identity", "go", "on"),
    ]
    inputs = [tensor("i", I64, []), tensor("go", bool, []), tensor("state", F32)]
    loop = node("Loop", "n _ w", "y", body=graph(nodes, inputs, [tensor("on", bool), tensor("next", F32)]))
    feeds = [{"n": I64(n), "x": normal(random, n + 1, 3), "w": normal(random, 3)} for n in (4, 0, 1)]
    check([loop], feeds, "y", {"two": I64(2)})
