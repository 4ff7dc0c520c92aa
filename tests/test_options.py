import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, lowered, model, node, partitions, session

FEED = {"x": np.ones(3, F32)}
MODEL = model([node("Sigmoid", "x", "y")], [FEED])


@pytest.mark.parametrize(
    "options",
    [
        {"precision": " TF32 "},
        {"precision": ""},
        {"enable_compile": "Off"},
        {"enable_compile": True},
        {"cache_limit_bytes": "512MB"},
        {"cache_limit_bytes": "1.5 GiB"},
        {"memory_limit_bytes": 1 << 36},
        {"wired_limit_bytes": "2 GiB", "kv_cache": "Mirror", "device_tensors": 0},
        {"trace_fine": "yes", "gpu_capture_eval": 3},
    ],
)
def test_accepted(options):
    assert session(MODEL, **options).run(None, FEED)[0] == pytest.approx(0.7310586)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, 'precision is "half", but must be one of exact, tf32, fp16'),
        ({"device": "tpu"}, 'device is "tpu".*auto, gpu, cpu, off'),
        ({"enable_compile": "2"}, "enable_compile.*true, false"),
        ({"device_id": "-1"}, "device_id.*whole number"),
        ({"cache_limit_bytes": "5 parsecs"}, "cache_limit_bytes.*512MB"),
        ({"memory_limit_bytes": "9" * 30}, "memory_limit_bytes"),
        ({"kv_cache": "disk"}, "kv_cache.*host, mirror"),
        ({"device_tensors": 1}, "device_tensors is 1, but the library was registered with 0"),
        ({"precison": "tf32"}, 'unknown option "precison"; the options are .*precision'),
    ],
)
def test_refused(options, message):
    with pytest.raises(Exception, match=message):
        session(MODEL, **options)
    assert partitions(session(MODEL)) == 1


def test_provider_option_beats_session_entry_beats_variable(monkeypatch):
    def claimed(entry=None, option=None):
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if entry:
            settings.add_session_config_entry("ep.mlx.device", entry)
        return partitions(mlx_ep.InferenceSession(MODEL.SerializeToString(), settings, device=option))

    mlx_ep.register_execution_provider_library()
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_DEVICE", DEVICE)
    assert [claimed(), claimed("off"), claimed("off", DEVICE)] == [1, 0, 1]
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_DEVICE", "fast")
    with pytest.raises(Exception, match='ONNXRUNTIME_EP_MLX_DEVICE is "fast"'):
        claimed()


def test_a_capture_that_writes_no_file_says_so(tmp_path, capfd):
    mlx_ep.InferenceSession(MODEL.SerializeToString(), device="cpu", gpu_capture=tmp_path / "out")
    assert "option gpu_capture is ignored" in capfd.readouterr().err


def test_providers_refuses_a_bad_option_before_the_runtime_can_fall_back():
    with pytest.raises(ValueError, match='unknown option "precison"'):
        mlx_ep.providers(DEVICE, precison="tf32")


@pytest.mark.parametrize("name", ["cuda", "Metal", "rocm", "webgpu", "directml", " CoreML "])
def test_other_names_of_the_gpu(name):
    assert mlx_ep.status(name).policy == "gpu"


def test_no_compile_beats_the_option(monkeypatch):
    unfused = lowered(MODEL, FEED, enable_compile=False)
    assert lowered(MODEL, FEED) != unfused
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_NO_COMPILE", "1")
    assert lowered(MODEL, FEED, enable_compile=True) == unfused


def test_the_summary_and_the_declined_nodes_are_logged_when_asked_for(capfd):
    nodes = [node("Neg", "x", "n"), node("Cast", "n", "y", to=8), node("Cast", "x", "z", to=8)]

    def logged(**options):
        mlx_ep.InferenceSession(model(nodes, [FEED], "y z").SerializeToString(), device=DEVICE, **options)
        return [line for line in capfd.readouterr().err.splitlines() if "onnxruntime-ep-mlx" in line]

    (summary,), (declined,) = logged(verbose=True), logged(claim_debug=True)
    assert "claimed 1 of 3 nodes in 1 partitions, on " in summary
    assert "(Cast)" in declined and "string" in declined
    assert logged() == []
