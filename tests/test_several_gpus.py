"""Choosing among the two GPUs of a stand-in driver."""

import os

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import F32, model, node
from stand_in import StandIn

VARIABLE = "ONNXRUNTIME_EP_MLX_DEVICE_ID"
MODEL = model([node("Neg", "x", "y")], [{"x": np.ones(2, F32)}]).SerializeToString()


def with_entry(number):
    settings = ort.SessionOptions()
    settings.add_session_config_entry("ep.mlx.device_id", number)
    return settings


def gpu_of(session):
    """Where it computes, which must be where ONNX Runtime keeps its tensors."""
    number = session.get_output_memory_infos()[0].device_id
    assert session.get_provider_options()[mlx_ep.EP_NAME]["device_id"] == str(number)
    return number


def choose_in_each_way():
    mlx_ep.register_execution_provider_library(device_tensors=True)
    assert gpu_of(mlx_ep.InferenceSession(MODEL)) == 0
    assert gpu_of(mlx_ep.InferenceSession(MODEL, device_id=1)) == 1
    assert gpu_of(mlx_ep.InferenceSession(MODEL, with_entry("1"))) == 1
    os.environ[VARIABLE] = " 1"
    assert gpu_of(mlx_ep.InferenceSession(MODEL)) == 1
    assert gpu_of(mlx_ep.InferenceSession(MODEL, with_entry("0"))) == 0
    assert gpu_of(mlx_ep.InferenceSession(MODEL, with_entry("1"), device_id=0)) == 0
    assert gpu_of(ort.InferenceSession(MODEL, providers=mlx_ep.providers())) == 1
    with pytest.raises(Exception, match=r"device_id is 1, but .* tensors on GPU 0"):
        ort.InferenceSession(MODEL, providers=[mlx_ep.EP_NAME], enable_fallback=0)
    os.environ[VARIABLE] = "5"
    with pytest.raises(Exception, match="device_id is 5, which is none of the 2"):
        mlx_ep.InferenceSession(MODEL)


def test_an_option_an_entry_and_a_variable_each_choose_the_gpu(tmp_path):
    StandIn(tmp_path).run("from test_several_gpus import *; choose_in_each_way()", STAND_IN_GPUS=2)
