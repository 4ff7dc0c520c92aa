"""The other providers that are installed."""

import functools
import subprocess
import sys
from typing import Any

GPU_PROVIDERS = tuple(
    f"{name}ExecutionProvider" for name in ("CUDA", "MIGraphX", "ROCM", "Dml", "CoreML", "WebGpu")
)

# A provider that fails to load prints, and may crash, so a process of its own tries it.
_TRIAL = """
import sys
sys.path[:] = sys.argv[2:]
import numpy, onnxruntime, onnxruntime.datasets
model = onnxruntime.datasets.get_example("sigmoid.onnx")
session = onnxruntime.InferenceSession(model, providers=[sys.argv[1]], enable_fallback=0)
session.run(None, {each.name: numpy.ones(each.shape, "float32") for each in session.get_inputs()})
sys.exit(sys.argv[1] not in session.get_providers())
"""


@functools.cache
def _loads(provider: str) -> bool:
    return not subprocess.run(
        [sys.executable, "-c", _TRIAL, provider, *sys.path], capture_output=True
    ).returncode


def working_gpu_providers(runtime: Any) -> list[str]:
    return [name for name in runtime.get_available_providers() if name in GPU_PROVIDERS and _loads(name)]
