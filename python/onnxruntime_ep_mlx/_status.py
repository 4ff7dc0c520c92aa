"""Where sessions run on this machine."""

import ctypes
from dataclasses import dataclass

from ._library import library


class _OrtMlxStatus(ctypes.Structure):
    _fields_ = (
        ("policy", ctypes.c_char * 8),
        ("backend", ctypes.c_char * 8),
        ("device_name", ctypes.c_char * 128),
        ("warning", ctypes.c_char * 1024),
        ("gpu_active", ctypes.c_int32),
    )


@dataclass(frozen=True)
class Status:
    policy: str
    backend: str
    device_name: str
    gpu_active: bool
    warning: str | None

    def __str__(self) -> str:
        line = f"device={self.policy}: {self.backend} on {self.device_name}"
        return f"{line} ({self.warning})" if self.warning else line


def status(device: str | None = None) -> Status:
    """Where a session with this `device` option, or else the environment's, would run."""
    raw = _OrtMlxStatus()
    failed = library().ort_mlx_status(None if device is None else device.encode(), ctypes.byref(raw))
    warning = raw.warning.decode(errors="replace")
    if failed:
        raise ValueError(warning)
    return Status(
        raw.policy.decode(),
        raw.backend.decode(),
        raw.device_name.decode(),
        bool(raw.gpu_active),
        warning or None,
    )


def gpu_active() -> bool:
    return status().gpu_active
