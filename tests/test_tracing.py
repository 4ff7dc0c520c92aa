import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, ON_GPU, assert_close, ints, model, node, normal, reference, session
from onnxruntime.datasets import get_example
from stand_in import StandIn
from test_examples import c_program, needs_headers
from test_loading import CHAIN


@pytest.fixture
def feed(random):
    return {"x": normal(random, 64, 128), "w": normal(random, 64, 128)}


def traced(path, proto, feed, **options):
    ours = session(proto, trace=path, **options)
    for _ in range(5):
        assert_close(ours.run(None, feed)[0], reference(model(CHAIN, [feed])).run(None, feed)[0])
    del ours
    return json.loads(path.read_bytes().decode())


def named(events, name):
    return [event for event in events if event["name"] == name]


def test_a_run_is_one_evaluation(tmp_path, feed):
    events = traced(tmp_path / "t.json", model(CHAIN, [feed]), feed)
    spans = ["mlx.subgraph", "mlx.eval", "mlx.translate", "mlx.compile"]
    assert [len(named(events, name)) for name in spans] == [5, 5, 1, 1]
    claim = named(events, "mlx.getcapability")[0]["args"]
    assert claim == {"claimed": 4, "total": 4, "unclaimed": 0, "fused_subgraphs": 1}
    assert named(events, "mlx.claimed_nodes")[0]["args"] == {"value": 4}
    assert named(events, "mlx.unclaimed_nodes")[0]["args"] == {"value": 0}
    assert len(named(events, "mlx.gpu_mem_bytes")) == 5
    assert [0 <= each["args"]["value"] <= 100 for each in named(events, "mlx.gpu_util_pct")] == [
        True
    ] * 5 * ON_GPU


@pytest.mark.parametrize("variable", [None, "ONNX_GENAI_MLX_TRACE_FINE"])
def test_fine_tracing_gives_a_span_for_each_node(tmp_path, feed, monkeypatch, variable):
    if variable:
        monkeypatch.setenv(variable, "1")
    events = traced(tmp_path / "t.json", model(CHAIN, [feed]), feed, trace_fine=None if variable else True)
    spans = [event for event in events if event["cat"] == "gpu.op"]
    assert [span["name"] for span in spans] == ["Add", "Sigmoid", "Mul", "Add"] * 5
    assert spans[1]["args"] == {"node": "s", "shapes": "[64, 128]", "dtype": "float32"}
    assert all(span["dur"] > 0 for span in spans)
    assert not named(events, "mlx.eval")


def test_names_stay_text(tmp_path, feed):
    proto = model(CHAIN, [feed])
    proto.graph.node[0].name = 'a"}],\\\n\x01 é😀 BYTES'
    path = tmp_path / "m.onnx"
    path.write_bytes(proto.SerializeToString().replace(b"BYTES", b"\xff\xed\xa0\x80\xc3"))
    events = traced(tmp_path / "t.json", path, feed, trace_fine=True)
    assert named(events, "Add")[0]["args"]["node"] == 'a"}],\\\n\x01 é😀 ' + "\ufffd" * 5


def test_fine_tracing_of_sizes_and_data_dependent_nodes(tmp_path):
    nodes = [node("Shape", "x", "n"), node("NonZero", "x", "at"), node("Mul", "at n", "y")]
    ours = session(model(nodes, [{"x": ints(0, 1, 1)}]), trace=tmp_path / "t.json", trace_fine=True)
    np.testing.assert_array_equal(ours.run(None, {"x": ints(0, 1, 1)})[0], [[3, 6]])
    del ours
    events = json.loads((tmp_path / "t.json").read_text())
    assert {event["name"] for event in events if event["cat"] == "gpu.op"} == {"Shape", "NonZero", "Mul"}


def test_a_trace_is_bounded(tmp_path):
    """Shape runs on the host, and its long name fills the trace quickly."""
    feed, path = {"x": ints(1)}, tmp_path / "t.json"
    nodes = [node("Shape", "x", f"y{i}", name=f"{i}" * 1000) for i in range(50)]
    ours = session(model(nodes, [feed], "y0"), trace=path, trace_fine=True)
    for _ in range(1200):
        ours.run(None, feed)
    del ours
    assert path.stat().st_size < 80 << 20
    assert named(json.loads(path.read_text()), "mlx.end")[0]["args"]["dropped_events"] > 0


def test_a_path_that_cannot_be_written_fails_at_once(tmp_path, feed):
    with pytest.raises(Exception, match=r"option trace: cannot write .*No such file"):
        session(model(CHAIN, [feed]), trace=tmp_path / "missing/t.json")


def test_sessions_that_are_open_together_share_a_trace_and_a_later_one_starts_anew(
    tmp_path, feed, monkeypatch
):
    path = tmp_path / "t.json"
    monkeypatch.chdir(tmp_path)
    sessions = [session(model(CHAIN, [feed]), trace=name) for name in ("t.json", path)]
    monkeypatch.chdir(tmp_path.parent)
    for runs, total in ((1, 1), (2, 3)):
        for _ in range(runs):
            sessions[0].run(None, feed)
        del sessions[0]
        assert len(named(json.loads(path.read_text()), "mlx.subgraph")) == total
    assert len(named(traced(path, model(CHAIN, [feed]), feed), "mlx.subgraph")) == 5


@needs_headers
def test_the_profile_of_a_run_has_no_spans_of_another(tmp_path):
    program, folder = c_program(Path(__file__).with_name("profiled_runs.c"), tmp_path), tmp_path / "profiles"
    folder.mkdir()
    command = [program, mlx_ep.library_path(), get_example("sigmoid.onnx"), folder]
    subprocess.run(command, env=os.environ | {"ONNXRUNTIME_EP_MLX_DEVICE": DEVICE}, check=True, timeout=600)
    assert [len(named(json.loads(each.read_text()), "mlx.eval")) for each in folder.iterdir()] == [1] * 80


def test_onnx_runtimes_profiler_gets_our_spans(tmp_path, feed):
    settings = ort.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    ours = mlx_ep.InferenceSession(model(CHAIN, [feed]).SerializeToString(), settings, device=DEVICE)
    ours.run(None, feed)
    with open(ours.end_profiling()) as file:
        events = json.load(file)
    assert len(named(events, "mlx.eval")) == 1
    assert len(named(events, "map")) == ON_GPU


def test_nvidias_tools_see_a_range_for_each_step(tmp_path):
    tool = Path(__file__).with_name("stand_in_nvtx.c")
    subprocess.run(["cc", "-shared", "-fPIC", tool, "-o", tmp_path / "tool.so"], check=True)
    code = "from harness import *; feed = {'x': np.ones(4, F32)}\n"
    code += "session(model([node('Neg', 'x', 'y', name='%s')], [feed])).run(None, feed)"
    printed = StandIn(tmp_path).run(code, NVTX_INJECTION64_PATH=tmp_path / "tool.so")
    assert printed == "<mlx.eval<node '%s' (Neg)>>"


@pytest.mark.gpu
def test_capture(tmp_path, feed):
    path = tmp_path / "graph.dot"
    ours = session(model(CHAIN, [feed]), gpu_capture=path, gpu_capture_eval=1)
    first = ours.run(None, feed)[0]
    assert not path.exists()
    np.testing.assert_array_equal(ours.run(None, feed)[0], first)
    assert "map" in path.read_text()
