"""The provider's library, and the functions of onnxruntime_ep_mlx.h."""

import ctypes
import functools
import sys
from collections.abc import Mapping
from importlib import resources


def library_path() -> str:
    """The path to give ONNX Runtime."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return str(resources.files(__package__) / f"libonnxruntime_mlx_ep.{suffix}")


get_library_path = library_path


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(library_path())
    loaded.ort_mlx_version.restype = ctypes.c_char_p
    loaded.ort_mlx_explain_begin.restype = ctypes.c_void_p
    loaded.ort_mlx_metallib_path.restype = ctypes.c_char_p
    loaded.ort_mlx_set_wired_limit.restype = ctypes.c_uint64
    return loaded


def as_text(options: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in options.items() if value is not None}


def version() -> str:
    return str(library().ort_mlx_version().decode())


def vendor() -> str:
    return "onnxruntime-ep-mlx"


def counters() -> dict[str, int]:
    """What this process has done and holds: the fields of OrtMlxCounters."""
    names = ["lowerings", "replays", "kernels_compiled", "pinned_bytes", "device_bytes"]
    values = (ctypes.c_int64 * len(names))()
    library().ort_mlx_counters(values)
    return dict(zip(names, values, strict=True))
