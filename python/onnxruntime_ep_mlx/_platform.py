"""What this machine offers, and the memory that the provider holds."""

import ctypes
from dataclasses import dataclass

from ._library import library


@dataclass(frozen=True)
class MemoryStats:
    """Bytes, ours and MLX's together, over all sessions of the process."""

    active: int
    peak: int
    cached: int


def cuda_is_available() -> bool:
    return bool(library().ort_mlx_cuda_is_available())


def metal_is_available() -> bool:
    return bool(library().ort_mlx_metal_is_available())


def metallib_path() -> str | None:
    path = library().ort_mlx_metallib_path()
    return None if path is None else str(path.decode())


def set_wired_limit(n: int) -> int:
    """Returns the old limit. It has an effect on Metal only."""
    if not 0 <= n < 2**64:
        raise ValueError(f"the wired limit is {n}, but must be a number of bytes from 0")
    return int(library().ort_mlx_set_wired_limit(ctypes.c_uint64(int(n))))


def memory_stats() -> MemoryStats:
    values = (ctypes.c_uint64 * 3)()
    library().ort_mlx_memory_stats(values)
    return MemoryStats(*values)


def clear_cache() -> None:
    """Gives freed memory that was kept for reuse back to the system."""
    if library().ort_mlx_clear_cache():
        raise RuntimeError("MLX does not survive a fork: start worker processes with 'spawn'")
