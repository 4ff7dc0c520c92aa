"""The lowerings to MLX's fast paths on Metal. Without Metal, they run on the CPU under its table."""

import json
import re

import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import (
    F16,
    F32,
    F64,
    MICROSOFT,
    ON_GPU,
    compare,
    lowered,
    model,
    node,
    normal,
    run_python,
    session,
)
from test_host_caches import Conversation, two_layers

import onnx
from metal import ON_METAL, pose

pytestmark = pytest.mark.skipif(ON_GPU and not ON_METAL, reason="CUDA has kernels of its own")


@pytest.fixture(autouse=True)
def as_metal(monkeypatch):
    pose(monkeypatch)


def played(proto, feed, **options):
    """The operation of each node that reaches the back end."""
    text = lowered(proto, feed, **options).split("for the back end\n")[1]
    return re.findall(r"= (?:native )?(\w+)", text)


def calls(text):
    """What MLX computes for a dump, with each elementwise group as one `map`."""
    return re.findall(r"^mlx (\w+)", text, re.M)


def decomposed(proto):
    ours = session(proto, enable_compile=False)
    return lambda feed: ours.run(None, feed)


def attention_feed(random, dtype, size, queries, keys, heads=4, key_heads=2):
    shapes = {"q": (heads, queries), "k": (key_heads, keys), "v": (key_heads, keys)}
    return {name: normal(random, 2, *shape, size, dtype=dtype) for name, shape in shapes.items()}


def hostile_mask(random, dtype, queries, keys):
    """With rows that are all -inf, all the lowest float, and the lowest float beside half of it."""
    lowest = np.finfo(dtype).min
    mask = random.choice([0, 0, -1.5, lowest, -np.inf], (2 * queries, keys))
    for row, values in zip(
        random.permutation(2 * queries), ([-np.inf], [lowest], [lowest, lowest / 2]), strict=False
    ):
        mask[row] = random.choice(values, keys)
    return mask.reshape(2, 1, queries, keys).astype(dtype)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("dtype", "size"), [(F32, 64), (F16, 128), (F32, 40)])
def test_attention_keeps_its_masked_rows(random, dtype, size, causal):
    feeds = [
        {**attention_feed(random, dtype, size, n, n), "m": hostile_mask(random, dtype, n, n)}
        for n in (33, 9, 8, 2, 1)
    ]
    proto = model([node("Attention", "q k v m", "y", is_causal=causal)], feeds, opset=23)
    compare(proto, feeds, expected=decomposed(proto))
    assert "sdpa" in played(proto, feeds[0])


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_spelled_out_attention_keeps_its_nan(random, zeroes_nan):
    feed = {**attention_feed(random, F32, 16, 12, 10, 2), "m": hostile_mask(random, F32, 12, 10)}
    feed["q"][0, 0, 3, 1] = feed["v"][1, 1, 2, 5] = feed["m"][0, 0, 7, 2] = np.nan
    nodes = [node("Transpose", "k", "t", perm=[0, 1, 3, 2]), node("MatMul", "q t", "s")]
    nodes += [node("Add", "s m", "masked"), node("Softmax", "masked", "w")]
    nodes += [node("IsNaN", "w", "bad"), node("Where", "bad zero w", "safe")] * zeroes_nan
    nodes += [node("MatMul", "safe v" if zeroes_nan else "w v", "y")]
    proto = model(nodes, [feed], constants={"zero": F32(0)})
    compare(proto, [feed])
    assert "sdpa" in played(proto, feed)


@pytest.mark.parametrize("mask_rows", [1, 12])
def test_a_nan_in_a_hidden_key_stays_hidden(random, mask_rows):
    feed = {**attention_feed(random, F32, 16, 12, 10, 2), "m": random.random((2, 1, mask_rows, 10)) < 0.9}
    feed["k"][:, :, 4], feed["m"][..., 4] = np.nan, False
    nodes = [node("Transpose", "k", "t", perm=[0, 1, 3, 2]), node("MatMul", "q t", "s")]
    nodes += [node("Where", "m s fill", "masked"), node("Softmax", "masked", "w"), node("MatMul", "w v", "y")]
    proto = model(nodes, [feed], constants={"fill": np.finfo(F32).min})
    compare(proto, [feed])
    assert ("sdpa" in played(proto, feed)) == (mask_rows == 1)


@pytest.mark.parametrize(
    ("size", "queries", "keys", "heads", "has_kernel"),
    [
        (64, 1, 9, 4, True),
        (256, 8, 8, 8, True),
        (32, 9, 5, 4, True),
        (32, 8, 9, 4, False),
        (64, 8, 7, 4, False),
        (64, 8, 9, 10, False),
        (136, 9, 9, 4, False),
    ],
)
def test_only_attention_that_metal_has_a_kernel_for_is_native(random, size, queries, keys, heads, has_kernel):
    feed = attention_feed(random, F32, size, queries, keys, heads)
    proto = model([node("Attention", "q k v", "y")], [feed], opset=23)
    compare(proto, [feed])
    assert ("sdpa" in played(proto, feed)) == has_kernel


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_packed_weights_are_prepared_once(random, bits):
    width, blocks = 512, 32
    constants = {
        "w": random.integers(0, 256, (width, blocks, 4 * bits), np.uint8),
        "s": normal(random, width, blocks, scale=2.0**-bits / 32),
        "z": random.integers(0, 256, (width, blocks * bits // 8), np.uint8),
    }
    nodes = [node("MatMulNBits", "x w s z", "y", domain=MICROSOFT, K=1024, N=width, bits=bits, block_size=32)]
    feed = {"x": normal(random, 2, 1024)}
    proto = model(nodes, [feed], constants=constants)
    compare(proto, [feed], expected=decomposed(proto))
    assert set(played(proto, feed)) == {"arg", "const", "quantized_matmul"}
    assert "quantized_matmul" not in played(proto, feed, enable_compile=False)


def test_decoding_never_copies_a_cache(random, tmp_path):
    dump = tmp_path / "ir.txt"
    talk = Conversation(session(two_layers(), dump_ir=dump), random, capacity=2000).steps(30, 12)
    assert calls(dump.read_text()).count("sdpa") == 4
    dump.unlink()
    talk.steps(1, 1, 3)
    assert "cached_attention" in calls(dump.read_text())
    assert not {"scatter", "sdpa", "matmul"} & set(calls(dump.read_text()))


def test_experts_are_gathered_products(random):
    from onnxruntime_ep_mlx.cli import self_test, self_test_cases

    for case in self_test_cases.expert_cases(random):
        proto, feed = self_test.build(case, "float16")
        found = calls(lowered(onnx.load_from_string(proto), feed))
        assert ("loop" in found, found.count("gather_mm") + found.count("gather_qmm")) == (False, 2)


def test_replaced_rows_alone_come_from_the_device(random):
    feed = {"x": normal(random, 50, 3), "u": normal(random, 2, 3)}
    proto = model([node("ScatterND", "x i u", "y")], [feed], constants={"i": np.array([[7], [2]])})
    compare(proto, [feed], 0)
    assert "scatter" not in calls(lowered(proto, feed))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_rotary_embedding_is_one_kernel_after_its_tables(random, interleaved):
    shapes = {"x": (2, 4, 5, 16), "cos": (2, 5, 8), "sin": (2, 5, 8)}
    feed = {name: normal(random, *shape, dtype=F16) for name, shape in shapes.items()}
    proto = model([node("RotaryEmbedding", "x cos sin", "y", interleaved=interleaved)], [feed], opset=23)
    compare(proto, [feed])
    assert calls(lowered(proto, feed))[-2:] == ["concat", "map"]


def test_groups_serve_every_broadcast_and_stay_within_the_kernel_arguments(random):
    names = [f"x{i}" for i in range(70)]
    nodes = [node("Where", f"c {names[i]} {names[i + 1]}", f"p{i}") for i in range(0, 70, 2)]
    nodes += [node("Sum", " ".join(f"p{i}" for i in range(0, 70, 2)), "y"), node("Sin", "p4", "z")]
    feeds = []
    for shapes in ([(3, 4)], [(3, 1), (1, 4), (3, 4)], [(1, 1), (5, 2)]):
        feeds.append({name: normal(random, *shapes[i % len(shapes)]) for i, name in enumerate(names)})
        feeds[-1]["c"] = random.random(shapes[-1]) < 0.5
    compare(model(nodes, feeds, "y z"), feeds)


def compiled_group():
    x = np.linspace(-3, 3, 24, dtype=F32).reshape(4, 6)
    nodes = [node("Mul", "x third", "a"), node("Add", "a row", "b"), node("Tanh", "b", "y")]
    feeds = [{"x": x[:n], "row": x[0]} for n in (4, 2)]
    compare(model(nodes, feeds, constants={"third": F32(1 / 3)}), feeds, 1e-6)


@pytest.mark.skipif(mlx_ep.metal_is_available(), reason="it counts what g++ leaves for MLX's CPU")
def test_a_group_is_one_kernel_for_all_sizes(tmp_path):
    code = "import test_metal; test_metal.compiled_group()"
    finished = run_python(code, ONNXRUNTIME_EP_MLX_TEST_KERNELS=1, TMPDIR=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert len(list(tmp_path.rglob("*.so"))) == 1


def test_weights_are_counted_once_and_given_back():
    code = """
import test_metal as t
feed = {"x": t.np.ones((1, 1024), t.F32)}
constants = {"w": t.np.ones((1024, 1024), t.F32)}
ours = t.session(t.model([t.node("MatMul", "x w", "y")], [feed], constants=constants))
assert (ours.run(None, feed)[0] == 1024).all()
assert 4 << 20 <= t.mlx_ep.memory_stats().active < 5 << 20
del ours
assert t.mlx_ep.memory_stats().active < 1 << 20
"""
    finished = run_python(code)
    assert finished.returncode == 0, finished.stderr


def test_half_precision_scatter_sums_in_float32(random):
    feed = {"x": np.zeros((2, 1), F16), "i": np.zeros((5000, 1), np.int64), "u": np.full((5000, 1), 0.7, F16)}
    expected = np.array([[feed["u"].sum(dtype=F64)], [0]]).astype(F16)
    proto = model([node("ScatterND", "x i u", "y", reduction="add")], [feed])
    compare(proto, [feed], 0, expected=lambda _: [expected])


def test_the_self_test_reaches_each_fast_path(capsys):
    from onnxruntime_ep_mlx.cli import main

    code = main(["doctor", "--self-test", "--json"])
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert ([each for each in checks if not each["ok"]], code) == ([], 0)
    calls = {call for each in checks for call in each["calls"]}
    gathered = {"gather_mm", "gather_qmm"}
    kernels = {"cached_attention", "causal_conv", "delta_chunks", "delta_steps", "selective_scan"}
    assert calls == {"layer_norm", "rms_norm", "addmm", "quantized_matmul", "sdpa"} | gathered | kernels


def test_the_self_test_reports_a_wrong_result(capsys, monkeypatch):
    from onnxruntime_ep_mlx.cli import self_test

    compute, first = self_test.compute, self_test.cases()[:1]
    monkeypatch.setattr(self_test, "cases", lambda: first)
    monkeypatch.setattr(
        self_test, "compute", lambda *a, **o: [compute(*a, **o)[0] * (1.001 if o["enable_compile"] else 1)]
    )
    assert self_test.run(as_json=False) == 1
    report = capsys.readouterr().out
    assert "2 of 3 checks pass" in report
    assert "| **FAILS** | layer norm of 70 | float32 |" in report
