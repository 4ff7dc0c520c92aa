"""Where sessions run on this machine."""

import ctypes
import os
from dataclasses import dataclass

from ._library import as_text, library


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


def status(device: str | None = None, **options: object) -> Status:
    """Where a session with these options, or else the environment's, would run."""
    settings, raw = as_text({"device": device, **options}), _OrtMlxStatus()
    texts = ctypes.c_char_p * len(settings)
    names, values = (texts(*map(os.fsencode, each)) for each in (settings, settings.values()))
    failed = library().ort_mlx_status_with(names, values, ctypes.c_size_t(len(settings)), ctypes.byref(raw))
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
