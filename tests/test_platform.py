"""The platform's functions, and each way in which a GPU can be out of reach."""

import importlib.util
import json
import os
import subprocess

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, ON_GPU, model, node, partitions, run_python, session
from onnxruntime_ep_mlx import _peers
from stand_in import StandIn

NO_DEVICE = 100
EXTRA = "pip install 'onnxruntime-ep-mlx-c[cuda13]'"
needs_no_gpu = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine without a GPU")
# Shows the library a folder of ours as the PCI bus.
BUS = """
#include <dlfcn.h>
#include <stdlib.h>
int glob(const char *pattern, int flags, void *on_error, void *out) {
  int (*real)(const char *, int, void *, void *) = dlsym(RTLD_NEXT, "glob");
  return real(getenv("STAND_IN_BUS"), flags, on_error, out);
}
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A stand-in driver, and a bus with a bridge of NVIDIA's but no GPU."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "bridge.uevent").write_text("PCI_CLASS=68000\nPCI_ID=10DE:22A3\n")
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "bus.so"],
        input=BUS,
        text=True,
        check=True,
    )
    stand_in = StandIn(tmp_path)
    monkeypatch.setenv("STAND_IN_BUS", str(tmp_path / "*.uevent"))
    return stand_in


def print_selection():
    proto = model([node("Neg", "x", "y")], [{"x": np.ones(2, F32)}])
    ours = mlx_ep.InferenceSession(proto.SerializeToString())
    assert ours.run(None, {"x": np.ones(2, F32)})[0].tolist() == [-1, -1]
    assert not mlx_ep.cuda_is_available()
    assert mlx_ep.status("off").warning is None
    print(json.dumps([mlx_ep.status().warning, mlx_ep.status("gpu").warning]))


def cause(machine, warns=True, **variables):
    """Why the GPU is not used. Under `auto` the model runs all the same, with one warning or none."""
    variables |= {"ONNXRUNTIME_EP_MLX_DEVICE": "auto", "LD_PRELOAD": machine.folder / "bus.so"}
    done = machine.attempt("import test_platform; test_platform.print_selection()", **variables)
    assert done.returncode == 0, done.stderr
    warning, error = json.loads(done.stdout)
    assert warning == (f"{error}. device=off stays on the CPU quietly." if warns else None)
    assert done.stderr.count(f"{error}. device=off stays on the CPU quietly") == warns
    assert warns or not done.stderr
    return error


def test_no_gpu_is_no_cause_for_a_warning(machine):
    assert "finds no GPU" in cause(machine, warns=False, STAND_IN_INIT_RESULT=NO_DEVICE)


@needs_no_gpu
def test_no_driver(machine):
    (machine.folder / "libcuda.so.1").unlink()
    assert "there is no NVIDIA driver" in cause(machine, warns=False)
    (machine.folder / "gpu.uevent").write_text("PCI_CLASS=30200\nPCI_ID=10DE:2330\n")
    message = cause(machine)
    assert "libcuda.so.1: cannot open shared object file" in message
    assert "apt install nvidia-driver-580" in message


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STAND_IN_VERSION": 12040}, ["supports CUDA 12.4", "apt install nvidia-driver-580"]),
        ({"STAND_IN_ARCHITECTURE": 75}, ["Stand-in GPU has compute capability 7.5"]),
        ({"STAND_IN_POOLS": 0}, ["Stand-in GPU has no memory pools", "enable unified memory"]),
        ({"STAND_IN_INIT_RESULT": 803}, ["does not start", "nvidia-smi", "CUDA error 803"]),
        ({"STAND_IN_PROBE_RESULT": 2}, ["a test kernel fails on Stand-in GPU", "CUDA error 2", "nvidia-smi"]),
        ({"STAND_IN_PROBE_RESULT": 700}, ["CUDA error 700", "restart it"]),
        ({"STAND_IN_PROBE_FACTOR": 1}, ["a test kernel fails", "it gives 14 in place of 42"]),
        (
            {"STAND_IN_INIT_RESULT": NO_DEVICE, "CUDA_VISIBLE_DEVICES": "-1"},
            ['CUDA_VISIBLE_DEVICES is "-1"', "unset CUDA_VISIBLE_DEVICES"],
        ),
    ],
)
def test_trouble_with_the_driver(machine, variables, words):
    message = cause(machine, **variables)
    assert all(word in message for word in words), message


def test_a_missing_or_wrong_mlx(machine):
    (machine.folder / "mlx_cpu-0.31.0.dist-info").mkdir()
    assert cause(machine).endswith(
        f"is mlx_cpu-0.31.0, but mlx_cuda_13-0.32.5 is needed. Run: pip uninstall -y mlx_cpu && {EXTRA}"
    )
    (machine.folder / "mlx/lib/libmlx.so").unlink()
    assert cause(machine) == f"MLX for CUDA is not installed. Run: {EXTRA}"


def test_a_broken_cuda_library(machine):
    (machine.folder / "nvidia").unlink()
    (machine.folder / "libnvrtc.so.13").touch()
    message = cause(machine)
    assert "libnvrtc.so.13: file too short" in message
    assert EXTRA in message


def test_a_working_gpu_is_used_in_silence(machine):
    code = "import onnxruntime_ep_mlx as m; print(m.status(), m.cuda_is_available(), m.providers())"
    done = machine.attempt(code, ONNXRUNTIME_EP_MLX_DEVICE="auto")
    providers = [mlx_ep.EP_NAME, "CPUExecutionProvider"]
    assert (done.stdout, done.stderr) == (f"device=auto: cuda on Stand-in GPU True {providers}\n", "")
    assert (
        "device_id is 3, which is none of the 1" in machine.attempt(f"{code}; m.status(device_id=3)").stderr
    )


def print_partitions_by_policy():
    mlx_ep.register_execution_provider_library()
    proto = model([node("Neg", "x", "y")], [{"x": np.ones(2, F32)}]).SerializeToString()
    for policy in ("PREFER_GPU", "MAX_PERFORMANCE", "PREFER_CPU"):
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings.set_provider_selection_policy(getattr(ort.OrtExecutionProviderDevicePolicy, policy))
        print(partitions(ort.InferenceSession(proto, settings)))


@pytest.mark.skipif(ort.get_device() != "CPU", reason="another provider may offer a GPU")
@pytest.mark.parametrize(("gpus", "expected"), [(1, ["1", "1", "0"]), (0, ["0", "0", "0"])])
def test_onnx_runtimes_policies_pick_us_when_we_have_a_gpu(machine, gpus, expected):
    code = "import test_platform; test_platform.print_partitions_by_policy()"
    assert machine.run(code, STAND_IN_GPUS=gpus, ONNXRUNTIME_EP_MLX_DEVICE="auto").split() == expected


def test_the_probe_runs_once_and_does_not_load_mlx(machine):
    code = "import os, onnxruntime_ep_mlx as m; assert m.gpu_active()\n"
    code += "os.environ['STAND_IN_PROBE_RESULT'] = '2'\n"
    code += "print(m.gpu_active(), 'libmlx' in open('/proc/self/maps').read())"
    assert machine.run(code) == "True False\n"


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    ("package", "ones"), [("torch", "torch.ones(8, 8, device='cuda')"), ("mlx", "mlx.core.ones((8, 8))")]
)
def test_beside_another_user_of_the_gpu(package, ones, first):
    if not importlib.util.find_spec("mlx.core" if package == "mlx" else package):
        pytest.skip(f"install {package}")
    theirs = f"import {ones.partition('.ones')[0]}; assert ({ones} @ {ones}).sum().item() == 512"
    ours = "from harness import *; x = [{'x': np.ones((8, 8), F32)}]\n"
    ours += "for fused in (1, 0): check([node('MatMul', 'x x', 'y')], x, enable_compile=fused)"
    done = run_python("\n".join([theirs, ours, theirs, ours][first : first + 3]))
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_notices_a_gpu_that_computes_nothing(machine):
    done = machine.attempt("from onnxruntime_ep_mlx.cli import main; sys.exit(main(['doctor', '--json']))")
    details = {each["name"]: each["detail"] for each in json.loads(done.stdout)["checks"] if not each["ok"]}
    assert done.returncode == 1
    assert "wrong result" in details["kernels on the GPU"]
    assert "MLX does not load" in details["MLX on the GPU"]
    assert "[cuda13]" in details["MLX on the GPU"]


@needs_no_gpu
def test_providers_adds_only_the_gpu_providers_that_load(monkeypatch, capfd):
    """The CPU provider stands in for one that loads."""
    cpu, cuda = "CPUExecutionProvider", "CUDAExecutionProvider"
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda, "AzureExecutionProvider", cpu])
    monkeypatch.setattr(_peers, "GPU_PROVIDERS", (cuda, cpu))
    assert mlx_ep.providers("auto")[1:] == [cpu, cpu]
    assert mlx_ep.providers("cpu") == [(mlx_ep.EP_NAME, {"device": "cpu"}), cpu]
    assert capfd.readouterr() == ("", "")


def test_metal_is_absent():
    assert (mlx_ep.metal_is_available(), mlx_ep.metallib_path()) == (False, None)
    old = mlx_ep.set_wired_limit(5 << 32)
    assert mlx_ep.set_wired_limit(old) == 5 << 32
    with pytest.raises(ValueError, match="number of bytes"):
        mlx_ep.set_wired_limit(-1)


def check_memory():
    assert mlx_ep.memory_stats() == mlx_ep.MemoryStats(0, 0, 0)
    weight, feed = np.ones((1024, 1024), F32), {"x": np.ones((64, 1024), F32)}
    nodes = [node("MatMul", "x w", "h"), node("Sigmoid", "h", "y")]
    ours = session(model(nodes, [feed], constants={"w": weight}), enable_compile=False)
    ours.run(None, feed)
    held = mlx_ep.memory_stats()
    assert weight.nbytes <= held.active <= held.peak
    del ours
    after = mlx_ep.memory_stats()
    assert after.active <= held.active - weight.nbytes
    assert after.peak == held.peak
    assert after.cached or ON_GPU
    mlx_ep.clear_cache()
    assert mlx_ep.memory_stats().cached == 0
    if not os.fork():
        with pytest.raises(RuntimeError, match="fork"):
            mlx_ep.clear_cache()
        os._exit(0)
    assert os.wait()[1] == 0


def test_memory_is_counted_and_given_back():
    done = run_python("import test_platform; test_platform.check_memory()", ONNXRUNTIME_EP_MLX_DEVICE=DEVICE)
    assert done.returncode == 0, done.stderr
