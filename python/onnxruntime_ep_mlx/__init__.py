"""An ONNX Runtime execution provider that runs models through MLX.

import onnxruntime_ep_mlx as mlx_ep

session = mlx_ep.InferenceSession("model.onnx")
"""

from . import distributed
from ._binding import bind_cuda_tensors
from ._explain import Explanation, explain
from ._genai import genai_model
from ._library import counters, get_library_path, library_path, vendor, version
from ._platform import (
    MemoryStats,
    clear_cache,
    cuda_is_available,
    memory_stats,
    metal_is_available,
    metallib_path,
    set_wired_limit,
)
from ._session import (
    EP_NAME,
    InferenceSession,
    append_to_session_options,
    ep_name,
    get_ep_name,
    get_ep_names,
    providers,
    register_execution_provider_library,
)
from ._status import Status, gpu_active, status

__version__ = version()

__all__ = [
    "EP_NAME",
    "Explanation",
    "InferenceSession",
    "MemoryStats",
    "Status",
    "__version__",
    "append_to_session_options",
    "bind_cuda_tensors",
    "clear_cache",
    "counters",
    "cuda_is_available",
    "distributed",
    "ep_name",
    "explain",
    "genai_model",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "gpu_active",
    "library_path",
    "memory_stats",
    "metal_is_available",
    "metallib_path",
    "providers",
    "register_execution_provider_library",
    "set_wired_limit",
    "status",
    "vendor",
    "version",
]
