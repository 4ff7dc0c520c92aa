"""Groups of processes, and collective operations on numpy arrays.

group = distributed.init()
total = group.all_sum(np.ones(4))
"""

from __future__ import annotations

import ctypes
import math
import operator
import weakref
from typing import Any

from ._library import library

__all__ = ["Group", "init", "is_available", "set_timeout"]

_ONNX_TYPES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16},
}


def _call(name: str, *arguments: object) -> None:
    if getattr(library(), f"ort_mlx_{name}")(*arguments):
        error = library().ort_mlx_distributed_error
        error.restype = ctypes.c_char_p
        raise RuntimeError(error().decode(errors="replace"))


def _int32(number: int) -> int:
    if not -(2**31) <= operator.index(number) < 2**31:
        raise ValueError(f"{number} does not fit 32 bits")
    return int(number)


def _dense(x: Any) -> Any:
    import numpy as np

    x = np.asarray(x)
    if x.dtype.name not in _ONNX_TYPES:
        raise TypeError(f"{x.dtype} cannot be exchanged, only {', '.join(_ONNX_TYPES)}")
    return np.asarray(x, x.dtype.newbyteorder("="), order="C")


def _empty(shape: Any, dtype: Any) -> Any:
    import numpy as np

    return _dense(np.empty(shape, dtype))


def _address(x: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(x.ctypes.data)


class Group:
    """Comes from `init` or `split`. Every rank must make the same calls in the same order."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        self._handle = handle
        self.rank = int(library().ort_mlx_group_rank(handle))
        self.size = int(library().ort_mlx_group_size(handle))
        weakref.finalize(self, library().ort_mlx_group_release, handle).atexit = False

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def _run(self, name: str, x: Any, last: object) -> None:
        _call(name, self._handle, _ONNX_TYPES[x.dtype.name], ctypes.c_size_t(x.size), _address(x), last)

    def _collect(self, name: str, x: Any, shape: tuple[int, ...] | None = None) -> Any:
        x = _dense(x)
        result = _empty(x.shape if shape is None else shape, x.dtype)
        self._run(name, x, _address(result))
        return result

    def split(self, color: int, key: int = -1) -> Group:
        """Ranks of one color form a group, ordered by key. A negative key stands for the rank."""
        handle = ctypes.c_void_p()
        _call("group_split", self._handle, _int32(color), _int32(key), ctypes.byref(handle))
        return Group(handle)

    def all_sum(self, x: Any) -> Any:
        return self._collect("all_sum", x)

    def all_max(self, x: Any) -> Any:
        return self._collect("all_max", x)

    def all_min(self, x: Any) -> Any:
        return self._collect("all_min", x)

    def all_gather(self, x: Any) -> Any:
        """Each rank's array in turn, joined on axis 0."""
        x = _dense(x)
        return self._collect("all_gather", x, (math.prod(x.shape[:1]) * self.size, *x.shape[1:]))

    def sum_scatter(self, x: Any) -> Any:
        """This rank's share of the sum, on axis 0."""
        x = _dense(x)
        if not x.ndim or len(x) % self.size:
            raise ValueError(f"shape {x.shape} has no first axis that divides among {self.size} ranks")
        return self._collect("sum_scatter", x, (len(x) // self.size, *x.shape[1:]))

    def send(self, x: Any, to: int) -> None:
        """It may wait until the other rank receives."""
        self._run("send", _dense(x), _int32(to))

    def recv(self, shape: Any, dtype: Any, source: int) -> Any:
        result = _empty(shape, dtype)
        self._run("recv", result, _int32(source))
        return result

    def recv_like(self, x: Any, source: int) -> Any:
        x = _dense(x)
        return self.recv(x.shape, x.dtype, source)


def is_available(backend: str = "any") -> bool:
    """Whether `ring`, `mpi`, `nccl`, `jaccl` or `any` can be used here. It joins nothing."""
    return bool(library().ort_mlx_distributed_is_available(backend.strip().encode()))


def set_timeout(seconds: float) -> None:
    """How long to wait for other ranks, in models too. `math.inf` waits for ever."""
    _call("distributed_set_timeout", ctypes.c_double(seconds))


def init(backend: str = "any", strict: bool = False) -> Group:
    """Joins the world group, once.

    If nothing started this process as a rank, `strict` raises; otherwise it is alone in the group.
    """
    handle = ctypes.c_void_p()
    _call("distributed_init", backend.strip().encode(), int(strict), ctypes.byref(handle))
    return Group(handle)
