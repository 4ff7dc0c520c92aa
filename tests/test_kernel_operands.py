"""A kernel builds views and constants of its own, which the model may have too, and store."""

import re

import numpy as np
import pytest
from harness import F32, compare, graph, ints, model, node, seeded, tensor
from layers import Builder
from stand_in import StandIn

SWAP = {"perm": [1, 0, 2]}
BODY = graph(
    [node("Add", "total row", "next")],
    [tensor("total", F32, []), tensor("row", F32, [])],
    [tensor("next", F32, [])],
)
CASES = {
    "transpose_stored_later": [
        node("ReduceSum", "x one", "y"),
        node("Transpose", "x", "t", **SWAP),
        node("MatMul", "t weight", "z"),
    ],
    "transpose_stored_before": [
        node("MatMul", "x square", "product"),
        node("Transpose", "product", "z", **SWAP),
        node("ReduceSum", "z one", "y"),
    ],
    "zero_stored_later": [
        node("ReduceSum", "x others", "y", keepdims=0),
        node("Scan", "zero y", "z", body=BODY, num_scan_inputs=1),
    ],
}


def function(folder, kernel, name):
    """The generated source of one function, from the stand-in's kernel cache."""
    entries = (entry.read_bytes() for entry in (folder / "cache/kernels").iterdir())
    source = next(entry for entry in entries if f'"{kernel}.cu"'.encode() in entry)
    return re.search(rb"void %s\(.*?\n}" % name.encode(), source, re.DOTALL)[0]


def build(name):
    random = seeded(name)
    x, square, weight = (
        random.integers(-3, 4, shape).astype(F32) for shape in [(8, 16, 32), (8, 32, 32), (32, 32)]
    )
    feed = {"x": x, "square": square}
    constants = {"one": ints(1), "others": ints(1, 2), "weight": weight, "zero": F32(0)}
    return model(CASES[name], [feed], "y z", constants), feed


@pytest.mark.parametrize("name", CASES)
def test_a_reduction_beside_a_stored_twin_of_its_operands(name):
    proto, feed = build(name)
    compare(proto, [feed, feed | {"x": np.flip(feed["x"]).copy()}])


@pytest.mark.parametrize("name", CASES)
def test_a_reduction_reads_only_what_earlier_steps_have_stored(name, tmp_path):
    code = "from harness import session; from test_kernel_operands import build\n"
    StandIn(tmp_path).run(code + f"proto, feed = build({name!r}); session(proto).run(None, feed)")
    identity, elements = (function(tmp_path, "reduce", each) for each in ("read_identity", "read"))
    assert b"const float *" not in identity
    assert (b" / " in elements) == name.startswith("transpose"), "it follows the axes of its own operand"


def test_a_norm_does_not_load_its_absent_scale_from_a_step_that_may_still_run(tmp_path):
    StandIn(tmp_path).run("""
from harness import *
nodes = [node("Expand", "one width", "ones"), node("Mul", "x x", "squares")]
nodes += [node("ReduceMean", "squares last", "mean"), node("Add", "mean one", "sum")]
nodes += [node("Sqrt", "sum", "root"), node("Div", "x root", "y")]
feed = {"x": np.ones((2, 128), F32)}
constants = {"one": F32(1), "width": ints(128), "last": ints(-1)}
session(model(nodes, [feed], "ones y", constants)).run(None, feed)
""")
    assert b"const float *" not in function(tmp_path, "norm_rows", "read_scale")


def attention_beside_its_values():
    b = Builder(seeded("attention"))

    def quantized(x):
        return b.op("QuantizeLinear", x, F32(0.25), np.uint8(128))

    def rounded(x):
        return b.op("DequantizeLinear", quantized(x), F32(0.25), np.uint8(128))

    values = b.op("MatMul", "x", "x")
    weights = b.op("Softmax", rounded(b.op("MatMul", rounded("x"), rounded(b.op("Neg", "x")))))
    outputs = b.op("MatMul", rounded(weights), rounded(values)), b.op("Cast", quantized(values), to=1)
    feed = {"x": b.random.integers(-1, 2, (2, 8, 8)).astype(F32)}
    return model(b.nodes, [feed], " ".join(outputs), b.constants), feed


def test_attention_of_bytes_whose_widened_values_are_stored(tmp_path):
    proto, feed = attention_beside_its_values()
    compare(proto, [feed])
    code = "from harness import session; from test_kernel_operands import *\n"
    StandIn(tmp_path).run(
        code + "proto, feed = attention_beside_its_values(); session(proto).run(None, feed)"
    )
