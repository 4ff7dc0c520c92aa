"""Runs a small model, and says where. It needs numpy and onnxruntime."""

import numpy as np
import onnxruntime_ep_mlx as mlx_ep
from onnxruntime.datasets import get_example

print(mlx_ep.status())
session = mlx_ep.InferenceSession(get_example("sigmoid.onnx"))
(y,) = session.run(None, {"x": np.ones((3, 4, 5), np.float32)})
print(f"sigmoid(1) = {y.flat[0]:.4f}")
