"""Registering the library, the Python names, and the choice of device."""

import ctypes
import subprocess

import harness
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, graph, model, node, normal, partitions, run_python, session, tensor

CHAIN = [node("Add", "x w", "a"), node("Sigmoid", "a", "s"), node("Mul", "s x", "m"), node("Add", "m w", "y")]


def run_chain_by_name():
    random = harness.seeded("chain")
    x, w = normal(random, 64, 128), normal(random, 64, 128)
    proto = model(CHAIN, [{"x": x, "w": w}], opset=24, ir_version=11)
    ort.register_execution_provider_library("MLXExecutionProvider", mlx_ep.library_path())
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ours = ort.InferenceSession(
        proto.SerializeToString(), settings, ["MLXExecutionProvider", "CPUExecutionProvider"]
    )
    (part,) = ours.get_provider_graph_assignment_info()
    assert (part.ep_name, len(part.get_nodes())) == ("MLXExecutionProvider", 4)
    for _ in range(3):
        harness.assert_close(ours.run(None, {"x": x, "w": w})[0], x / (1 + np.exp(-x - w)) + w, 1e-5)
    return ours


def test_plain_registration_runs_one_partition_and_exits_silently():
    done = run_python(
        "import test_loading; alive = test_loading.run_chain_by_name()", ONNXRUNTIME_EP_MLX_DEVICE=DEVICE
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_library_links_no_runtime_and_exports_only_its_interface():
    def tool(*command):
        return subprocess.check_output([*command, mlx_ep.library_path()], text=True).splitlines()

    exported = {line.split()[-1] for line in tool("nm", "-D", "--defined-only")}
    assert {name for name in exported if not name.startswith("ort_mlx_")} == {
        "CreateEpFactories",
        "ReleaseEpFactory",
    }
    needed = " ".join(line for line in tool("readelf", "-d") if "NEEDED" in line)
    assert not any(name in needed for name in ("onnxruntime", "mlx", "cuda", "stdc++"))


def test_names():
    assert mlx_ep.get_ep_names() == [mlx_ep.get_ep_name()] == [mlx_ep.ep_name()] == ["MLXExecutionProvider"]
    assert (mlx_ep.get_library_path(), mlx_ep.version()) == (mlx_ep.library_path(), mlx_ep.__version__)
    settings = ort.SessionOptions()
    assert mlx_ep.append_to_session_options(settings) is settings
    assert mlx_ep.vendor() == "onnxruntime-ep-mlx"
    assert mlx_ep.register_execution_provider_library() == mlx_ep.register_execution_provider_library()
    device = next(each for each in ort.get_ep_devices() if each.ep_name == mlx_ep.EP_NAME)
    assert (device.ep_vendor, device.ep_options["device_id"]) == ("onnxruntime-mlx", "0")
    assert device.ep_metadata["version"] == mlx_ep.__version__


def test_providers_list_runs_the_model(random):
    feed = {"x": normal(random, 3), "w": normal(random, 3)}
    proto = model(CHAIN, [feed])
    counting = harness.Counting()
    ours = ort.InferenceSession(
        proto.SerializeToString(), providers=mlx_ep.providers(DEVICE, precision="exact")
    )
    harness.assert_close(ours.run(None, feed)[0], harness.reference(proto).run(None, feed)[0])
    assert counting.lowerings == 1
    assert mlx_ep.providers("off") == ["CPUExecutionProvider"]


def test_off_claims_nothing(random):
    proto = model(CHAIN, [{"x": normal(random, 3), "w": normal(random, 3)}])
    assert partitions(session(proto, fallback=True, device="off")) == 0


@pytest.mark.skipif(mlx_ep.status("auto").gpu_active, reason="needs a machine without a GPU")
def test_without_a_gpu(random):
    proto = model(CHAIN, [{"x": normal(random, 3), "w": normal(random, 3)}])
    assert partitions(session(proto, fallback=True, device="auto")) == 0
    assert partitions(session(proto, fallback=False, device="auto")) == 1
    with pytest.raises(Exception, match=r"no GPU can be used: .*(NVIDIA|CUDA|cuInit)"):
        session(proto, device="gpu")
    with pytest.raises(RuntimeError, match="no GPU can be used"):
        mlx_ep.providers("gpu")
    assert mlx_ep.status("gpu").warning
    assert mlx_ep.status("auto").backend == "cpu"


def test_missing_runtime_names_the_command():
    done = run_python(
        "import sys; sys.modules['onnxruntime'] = None\nimport onnxruntime_ep_mlx as m; m.providers()"
    )
    assert "pip install --upgrade 'onnxruntime>=1.26'" in done.stderr


def refusals_of(version):
    """The library is given a stand-in for ONNX Runtime's table, whose first entry makes a status."""
    text, said = ctypes.create_string_buffer(version), []
    create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)(lambda _, m: said.append(m))
    getter = ctypes.CFUNCTYPE(ctypes.c_void_p)
    base = (getter * 2)(getter(lambda: ctypes.addressof(create)), getter(lambda: ctypes.addressof(text)))
    library = ctypes.CDLL(mlx_ep.library_path())
    library.CreateEpFactories(b"", base, None, None, 0, ctypes.byref(ctypes.c_size_t()))
    return said


def test_a_runtime_of_a_second_version_is_refused():
    mlx_ep.register_execution_provider_library()
    assert [each.split(b", and ")[1] for each in refusals_of(b"1.99.0")] == [b"cannot also serve 1.99.0"]


def test_an_old_runtime_is_named(monkeypatch):
    assert refusals_of(b"1.25.1") == [
        b"the MLX provider needs ONNX Runtime 1.26 or later, and this is 1.25.1"
    ]
    monkeypatch.setattr(ort, "__version__", "1.25.1")
    with pytest.raises(ImportError, match=r"1\.25\.1 is too old\. Run: pip install"):
        mlx_ep.providers(DEVICE)


@pytest.mark.skipif(int(ort.__version__.split(".")[1]) < 28, reason="ONNX Runtime reads what it has freed")
def test_a_tensor_may_be_freed_after_the_library_is_unregistered():
    code = """from harness import *
mlx_ep.register_execution_provider_library(device_tensors=True, device=DEVICE)
value = ort.OrtValue.ortvalue_from_numpy(np.ones(4, F32), "gpu", 0, 0x106B)
ort.unregister_execution_provider_library(mlx_ep.EP_NAME)
del value"""
    done = run_python(code, MALLOC_PERTURB_=165, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_value_that_only_a_body_uses(random):
    """ONNX Runtime 1.26 would not pass it to us, so there the node stays on the CPU provider."""

    def branch(op):
        return graph([node(op, "h w", op)], [], [tensor(op, F32)])

    nodes = [
        node("Neg", "x", "h"),
        node("If", "c", "y", then_branch=branch("Mul"), else_branch=branch("Add")),
    ]
    feeds = [{"x": normal(random, 3), "w": normal(random, 3), "c": np.array(c)} for c in (True, False)]
    proto = model(nodes, feeds)
    harness.compare(proto, feeds, fallback=True)
    reasons = [each.reason for each in mlx_ep.explain(proto.SerializeToString(), device=DEVICE).declined]
    old = ["only bodies use 'w', which needs ONNX Runtime 1.27"]
    assert reasons == (old if ort.__version__.startswith("1.26.") else [])


@pytest.mark.parametrize(
    "call",
    [
        "m.register_execution_provider_library(device_tensors=True, device=DEVICE)",
        "m.providers(DEVICE, device_tensors='on')",
        "m.append_to_session_options(ort.SessionOptions(), m.EP_NAME, {'device_tensors': 1})",
    ],
)
def test_the_call_that_registers_can_ask_for_device_tensors(call):
    code = f"""
import os, onnxruntime_ep_mlx as m
from harness import *
before = dict(os.environ)
{call}
assert dict(os.environ) == before
x = ort.OrtValue.ortvalue_from_numpy(ints(3, 4), "gpu", 0, 0x106B)
ours = session(model([node("Neg", "x", "y")], [{{"x": ints(0, 0)}}]))
print(ours.run(None, {{"x": x}})[0])
"""
    done = run_python(code, ONNXRUNTIME_EP_MLX_DEVICE=DEVICE)
    assert (done.stdout, done.stderr) == ("[-3 -4]\n", "")


def test_auto_takes_what_the_cpu_provider_lacks():
    def partitions_under_auto(nodes, feed, outputs="y"):
        return partitions(session(model(nodes, [feed], outputs), fallback=True, device="auto"))

    half = [node("Cast", "x", "h", to=16), node("Mul", "h h", "s"), node("Cast", "s", "y", to=1)]
    assert partitions_under_auto(half, {"x": np.ones(2, F32)}) == 1
    feed = {name: np.ones((1, 16), np.float16) for name in "qkv"}
    feed |= {name: np.ones((1, 256, 1, 16), np.float16) for name in ("keys", "values")}
    feed |= {"starts": np.int32([0, 1]), "past": np.int32([0]), "table": np.int32([[0]])}
    paged = node(
        "PagedAttention",
        " ".join(feed),
        "y new_keys new_values",
        domain=harness.MICROSOFT,
        num_heads=1,
        kv_num_heads=1,
    )
    assert partitions_under_auto([paged], feed, "y new_keys new_values") == 1
