"""Scan bodies that spell out the gated delta rule or the selective scan, and bodies that only look so.

The spellings are those of the LinearAttention function in the onnx package, and of torch.onnx.export.
"""

import os
import re

import harness
import numpy as np
import pytest
from harness import F16, F32, ints, node, normal, tensor

import metal
import onnx

CONSTANTS = {"last": ints(-1), "second": ints(-2), "both": ints(-1, -2), "zero": np.int64(0)}


def body_of(text):
    """Lines of `output = Op inputs`; an Einsum's last word is its equation."""
    nodes = []
    for line in text.replace(";", "\n").strip().splitlines():
        output, _, op, *inputs = line.split()
        attributes = {
            "Einsum": {"equation": inputs[-1]},
            "ReduceSum": {"keepdims": 0},
            "Gather": {"axis": -1},
        }
        nodes.append(
            node(op, " ".join(inputs[: -1 if op == "Einsum" else None]), output, **attributes.get(op, {}))
        )
    return nodes


def scan(text, feeds, constants=None, before=(), **attributes):
    """The body gives `next` and `out`. It sees each input, or its row on axis 1, without the `all_`."""
    rows = [name for name in feeds[0] if name != "all_state"]
    dtype = feeds[0]["all_state"].dtype
    inputs = [tensor(name.removeprefix("all_"), dtype) for name in ("state", *rows)]
    body = harness.graph(body_of(text), inputs, [tensor(name, dtype) for name in ("next", "out")])
    rows = [next((each.output[0] for each in before if each.input == [name]), name) for name in rows]
    axes = {"num_scan_inputs": len(rows), "scan_input_axes": [1] * len(rows), "scan_output_axes": [1]}
    nodes = [
        *before,
        node("Scan", " ".join(["all_state", *rows]), "last_state y", body=body, **axes, **attributes),
    ]
    return harness.model(nodes, feeds, "y last_state", {**CONSTANTS, **(constants or {})})


def draw(random, state, dtype=F32, batch=2, **rows):
    """`g` is negative, and `b` and `dt` lie between 0 and 1."""

    def row(name, shape):
        x = random.random(shape) if name in ("g", "b", "dt") else normal(random, *shape, scale=0.3)
        return (-x if name == "g" else x).astype(dtype)

    return [
        {
            "all_state": normal(random, batch, *state, dtype=dtype),
            **{f"all_{name}": row(name, (batch, length, *shape)) for name, shape in rows.items()},
        }
        for length in (37, 1, 10)
    ]


def fused(proto, feeds, **arguments):
    """Compares with the CPU provider, and names what has become of the loop."""
    harness.compare(proto, feeds, precision="exact", **arguments)
    text = harness.lowered(proto, feeds[0], precision="exact").split("for the back end")[0]
    return re.findall(r"= (loop|gated_delta|selective_scan) ", text)


DELTA_ROWS = {"q": (3, 8), "k": (3, 8), "v": (3, 8), "g": (3,), "b": (3,)}
BY_SUMS = """
    e = Exp g; gate = Unsqueeze e both; kept = Mul state gate
    column = Unsqueeze k last; terms = Mul kept column; recall = ReduceSum terms second
    miss = Sub v recall; rate = Unsqueeze b last; update = Mul miss rate
    row = Unsqueeze update second; written = Mul column row; next = Add kept written
    asked = Unsqueeze q last; answers = Mul next asked; out = ReduceSum answers second
"""
BY_EINSUM = """
    gate = Unsqueeze g both; kept = Mul gate state; t = Tanh k
    recall = Einsum t kept bhk,bhvk->bhv; miss = Sub v recall
    written = Einsum miss t b bhv,bhk,bh->bhvk; next = Add written kept
    read = Einsum next q bhvk,bhk->bhv; z = Sigmoid v; out = Mul read z
"""
MAMBA = """
    step = Unsqueeze dt last; exponent = Mul step A; gate = Exp exponent; kept = Mul gate state
    row = Unsqueeze B second; scaled = Mul step row; column = Unsqueeze x last; written = Mul scaled column
    next = Add kept written; asked = Unsqueeze C last; product = MatMul next asked
    read = Gather product zero; skipped = Mul D x; out = Add read skipped
"""


@pytest.mark.parametrize(("batch", "backwards"), [(2, 0), (1, 1)])
def test_the_delta_rule_in_sums(random, batch, backwards):
    feeds = draw(random, (3, 8, 8), batch=batch, **DELTA_ROWS)
    proto = scan(BY_SUMS, feeds, scan_input_directions=[backwards] * 5, scan_output_directions=[backwards])
    assert fused(proto, feeds) == ["gated_delta"]


@pytest.mark.parametrize("gate", ["Exp", "Sigmoid", "Identity"])
def test_the_delta_rule_in_einsums_needs_gates_that_are_not_negative(random, gate):
    feeds = draw(random, (3, 8, 8), **DELTA_ROWS)
    proto = scan(BY_EINSUM, feeds, before=[node(gate, "all_g", "gates")])
    assert fused(proto, feeds) == ["loop" if gate == "Identity" else "gated_delta"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Mul kept column", "Mul state column"),
        ("Mul column row", "Mul asked row"),
        ("Sub v recall", "Sub recall v"),
        ("Sub v recall", "Add v recall"),
        ("ReduceSum terms second", "ReduceSum terms last"),
        ("ReduceSum answers second", "ReduceSum answers last"),
        ("Unsqueeze update second", "Unsqueeze update last"),
        ("Mul next asked", "Mul kept asked"),
        ("Mul next asked", "Mul next next"),
        ("Unsqueeze b last", "Tanh v"),
        ("out = ReduceSum answers second", "out = Identity answers"),
    ],
)
def test_other_rules_stay_loops(random, right, wrong):
    feeds = draw(random, (3, 8, 8), **DELTA_ROWS)
    text = "asked = Unsqueeze q last" + BY_SUMS.replace("asked = Unsqueeze q last;", "").replace(right, wrong)
    assert fused(scan(text, feeds), feeds) == ["loop"]


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "dtype"),
    [
        ("gated_delta", (4, 2), 2, F32),
        ("gated_delta", (2, 2), 16, F16),
        ("delta", (3, 1), 0, F32),
        ("gated", (2, 2), 2, F32),
        ("linear", (2, 2), 0, F32),
    ],
)
def test_the_function_body_of_linear_attention(random, rule, heads, decays, dtype):
    rows = {
        "q": heads[0] * 8,
        "k": heads[1] * 8,
        "v": heads[1] * 4,
        "g": decays,
        "b": heads[1] * ("delta" in rule),
    }
    feeds = draw(random, (heads[1], 8, 4), dtype, **{name: (size,) for name, size in rows.items() if size})
    names = [f"all_{name}" if rows.get(name, 1) else "_" for name in ("q", "k", "v", "state", "g", "b")]
    call = node(
        "LinearAttention",
        " ".join(names),
        "y new",
        q_num_heads=heads[0],
        kv_num_heads=heads[1],
        update_rule=rule,
    )
    proto = harness.model([call], feeds, "y new", opset=27)
    types = [proto.graph.input[0].type.SerializeToString() * (name != "_") for name in names]
    schema = onnx.defs.get_schema("LinearAttention", 27)
    function = onnx.FunctionProto.FromString(
        schema.get_context_dependent_function(call.SerializeToString(), types)
    )
    function.domain = proto.graph.node[0].domain = "spelled"
    proto.functions.append(function)
    proto.opset_import.add(domain="spelled", version=1)
    assert fused(proto, feeds) == ["gated_delta"]


@pytest.fixture(params=metal.PATHS[:2])
def kernels(request, monkeypatch):
    metal.path_options(request.param, monkeypatch)


def has_kernel(proto, feed):
    return "= loop " not in harness.lowered(proto, feed)


@pytest.mark.parametrize(("channels", "size", "dtype"), [(70, 16, F32), (5, 3, F16), (9, 70, F32)])
def test_the_selective_scan(random, kernels, channels, size, dtype):
    feeds = draw(random, (channels, size), dtype, x=(channels,), dt=(channels,), B=(size,), C=(size,))
    weights = {
        "A": -random.random((channels, size)).astype(dtype),
        "D": normal(random, channels, dtype=dtype),
    }
    proto = scan(MAMBA, feeds, weights)
    assert fused(proto, feeds) == ["selective_scan"]
    assert has_kernel(proto, feeds[0])


def test_a_selective_scan_with_its_terms_given(random, kernels):
    feeds = draw(random, (3, 5, 16), g=(3, 5, 16), u=(3, 5, 16), C=(16,))
    proto = scan("kept = Mul g state; next = Add kept u; out = Einsum next C bhpn,bn->bhp", feeds)
    assert fused(proto, feeds) == ["selective_scan"]
    assert has_kernel(proto, feeds[0])


def test_a_selective_scan_too_wide_for_a_gpu(random, kernels):
    feeds = draw(random, (2, 300), x=(2,), dt=(2,), B=(300,), C=(300,))
    weights = {"A": -random.random((2, 300), F32), "D": normal(random, 2)}
    assert fused(scan(MAMBA, feeds, weights), feeds) == ["selective_scan"]


def test_one_gate_for_each_head_makes_mamba_a_linear_attention(random):
    text = """
        exponent = Mul dt A; e = Exp exponent; gate = Unsqueeze e both; kept = Mul state gate
        written = Einsum dt B x bh,bn,bhp->bhpn; next = Add kept written; out = Einsum next C bhpn,bn->bhp
    """
    feeds = draw(random, (3, 5, 16), x=(3, 5), dt=(3,), B=(16,), C=(16,))
    assert fused(scan(text, feeds, {"A": -random.random(3, F32)}), feeds) == ["gated_delta"]


@pytest.mark.parametrize("change", [("Exp exponent", "Sigmoid exponent"), ("Mul step row", "Mul A row")])
def test_a_loop_stays_if_fusing_would_keep_a_state_for_each_token(random, change):
    feeds = draw(random, (6, 4), x=(6,), dt=(6,), B=(4,), C=(4,))
    weights = {"A": -random.random((6, 4), F32), "D": normal(random, 6)}
    assert fused(scan(MAMBA.replace(*change), feeds, weights), feeds) == ["loop"]


def random_rule(random):
    """The delta rule or a plain update in einsums, with the axes shuffled and sometimes confused."""

    def spell(letters):
        if random.random() < 0.06:
            letters = random.choice(list("bhkv"), len(letters), replace=False)
        return "".join(random.permutation(list(letters)))

    state, recall = spell("bhkv"), spell("bhv")
    axes = {"q": "bhk", "k": "bhk", "v": recall, "b": "bh", "g": random.choice(["bh", "bhk", "hkv", "bhkv"])}
    q, k, b, g = (spell(axes[name]) for name in "qkbg")
    lines = ["e = Exp g", f"kept = Einsum state e {state},{g}->{state}", "miss = Identity v"]
    if random.random() < 0.6:
        lines[2:] = [f"recall = Einsum kept k {state},{k}->{recall}", "miss = Sub v recall"]
        k = spell("bhk") if random.random() < 0.1 else k
    if set(k + recall + b) != set(state):
        return random_rule(random)
    lines += [f"written = Einsum k miss b {k},{recall},{b}->{state}", "next = Add written kept"]
    lines += [f"out = Einsum q next {q},{state}->{spell('bhv')}"]
    return ";".join(lines), {name: (3,) * len(letters) for name, letters in axes.items()}


@pytest.mark.skipif(harness.ON_GPU, reason="the match does not depend on the device")
def test_random_rules_keep_their_results(random):
    found = []
    for _ in range(int(os.environ.get("ORT_MLX_GRAPHS", 150))):
        text, rows = random_rule(random)
        shapes = {
            "all_state": (3, 3, 3, 3),
            **{f"all_{name}": (3, 5, *row[1:]) for name, row in rows.items()},
        }
        feed = {name: normal(random, *shape, scale=0.4) for name, shape in shapes.items()}
        found += fused(scan(text, [feed]), [feed])
    assert min(map(found.count, ["loop", "gated_delta", "selective_scan"])) > len(found) / 20
