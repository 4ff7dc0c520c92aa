"""An ONNX Runtime execution provider that runs models through MLX.

import onnxruntime_ep_mlx as mlx_ep

session = mlx_ep.InferenceSession("model.onnx")
"""

from ._library import counters, get_library_path, library_path, vendor, version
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
    "InferenceSession",
    "Status",
    "__version__",
    "append_to_session_options",
    "counters",
    "ep_name",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "gpu_active",
    "library_path",
    "providers",
    "register_execution_provider_library",
    "status",
    "vendor",
    "version",
]
