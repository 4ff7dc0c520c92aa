"""The MLX back end: what it does where a device lacks something, and the memory that it takes."""

import math

import numpy as np
import pytest
from harness import F32, F64, I64, check, graph, ints, model, node, normal, run_python, session, tensor

CAPABILITIES = "ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES"


@pytest.fixture
def as_metal(monkeypatch):
    monkeypatch.setenv(CAPABILITIES, "metal")


@pytest.mark.usefixtures("as_metal")
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_wide_scatter_is_composed(random, reduction):
    feeds = []
    for rows, count in ((4, 37), (90, 8), (3, 1)):
        x, updates = (random.integers(-(2**40), 2**40, (n, 2)) for n in (rows, count))
        places = random.integers(0, rows, count) if reduction != "none" else random.permutation(rows)[:count]
        feeds.append({"x": x, "i": places[:, None], "u": updates[: len(places)]})
    check([node("ScatterND", "x i u", "y", reduction=reduction)], feeds, enable_compile=False)


@pytest.mark.usefixtures("as_metal")
def test_float64_stays_exact_beside_float32(random):
    nodes = [node("Add", "state row", "next"), node("Cast", "next", "out", to=1)]
    body = graph(nodes, [tensor("state", F64), tensor("row", F64)], [tensor("next", F64), tensor("out", F32)])
    nodes = [node("Relu", "x", "r"), node("Cast", "r", "wide", to=11), node("MatMul", "wide w", "p")]
    nodes += [node("Exp", "p", "e"), node("Scan", "h e", "y rows", body=body, num_scan_inputs=1)]
    feeds = [
        {"x": normal(random, n, 3), "w": normal(random, 3, 2, dtype=F64), "h": normal(random, 2, dtype=F64)}
        for n in (5, 2)
    ]
    check(nodes, feeds, "y rows", enable_compile=False)


def test_exp_and_erf_keep_their_range():
    x = np.array([88.5, 7e-21, 4.8e-7], F32)
    nodes = [node("Exp", "x", "y"), node("Erf", "x", "z")]
    y, z = session(model(nodes, [{"x": x}], "y z"), device="cpu").run(None, {"x": x})
    np.testing.assert_allclose(y, np.exp(x), rtol=1e-6)
    np.testing.assert_allclose(z, [math.erf(each) for each in x], rtol=1e-6)


def test_unknown_capabilities_are_refused(monkeypatch):
    monkeypatch.setenv(CAPABILITIES, "vulkan")
    with pytest.raises(Exception, match="can only be metal"):
        session(model([node("Neg", "x", "y")], [{"x": F32(1)}]), device="cpu")


def branches(count, kept):
    """`count` tensors of n x n floats, one after another; if `kept`, each is needed again at the end."""
    nodes = [node("Add", "a b", "t0")]
    nodes += [node("Sin", f"t{i}", f"t{i + 1}") for i in range(count)]
    nodes += [node("Sum", " ".join(f"t{i}" for i in range(count, -1 if kept else count - 1, -1)), "all")]
    return [*nodes, node("ReduceMax", "all", "y")]


def sides(n):
    return {"a": np.ones((n, 1), F32), "b": np.ones((1, n), F32)}


def test_the_limit_bounds_what_is_alive_at_once():
    options = {"device": "cpu", "memory_limit_bytes": 8 << 20}
    code = f"""
import test_mlx as t
feeds, options = [t.sides(2), t.sides(512)], {options}
t.check(t.branches(24, kept=False), feeds, **options)
ours = t.check(t.branches(24, kept=True), [t.sides(2), t.sides(3)], **options)
with t.pytest.raises(Exception, match=r"[(]Sin[)]: [0-9]+ bytes are needed, and there is room for"):
    ours.run(None, feeds[1])
ours.run(None, feeds[0])
"""
    finished = run_python(code)  # the limit counts the weights of all sessions
    assert finished.returncode == 0, finished.stderr


def test_memory_that_the_system_refuses_is_an_error():
    code = """
import resource, test_mlx as t
ours = t.check(t.branches(1, kept=True), [t.sides(2), t.sides(3)], device="cpu")
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20),) * 2)
with t.pytest.raises(Exception, match="bytes are needed"):
    ours.run(None, t.sides(10_000))
ours.run(None, t.sides(100))
"""
    finished = run_python(code)
    assert finished.returncode == 0, finished.stderr


def long_loop():
    """Each trip checks an index, and stacks one element of a tensor of 64 kB."""
    nodes = [node("Gather", "order i", "at"), node("Add", "state one", "next")]
    nodes += [node("Slice", "next start end", "first"), node("Gather", "next at", "picked")]
    inputs = [tensor("i", I64, []), tensor("go", bool, []), tensor("state", F32)]
    outputs = [tensor("on", bool), *(tensor(name, F32) for name in ("next", "first", "picked"))]
    body = graph([*nodes, node("Identity", "go", "on")], inputs, outputs)
    feeds = [{"n": np.array(n), "order": np.arange(n) % 7, "x": np.zeros(1 << 14, F32)} for n in (600, 4000)]
    constants = {"one": F32(1), "start": ints(0), "end": ints(1)}
    return [node("Loop", "n _ x", "y firsts picks", body=body)], feeds, "y firsts picks", constants


def test_a_loop_stacks_its_rows_in_order():
    nodes, feeds, outputs, constants = long_loop()
    check(nodes, feeds[:1], outputs, constants, enable_compile=False)


def test_a_long_loop_holds_no_memory_for_each_trip():
    code = """
import resource, test_mlx as t
nodes, feeds, outputs, constants = t.long_loop()
ours, peaks = t.session(t.model(nodes, feeds, outputs, constants), device="cpu"), []
for feed in feeds:
    assert ours.run(None, feed)[2][-1] == feed["n"]
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert peaks[1] - peaks[0] < 5000, peaks
"""
    finished = run_python(code)
    assert finished.returncode == 0, finished.stderr
