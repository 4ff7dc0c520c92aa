"""What runs where, and why not: the OrtMlxExplanation of onnxruntime_ep_mlx.h."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ._inputs import draw_inputs
from ._library import library
from ._session import InferenceSession, runtime
from ._status import status

if TYPE_CHECKING:
    import onnxruntime as ort


class Declined(NamedTuple):
    node: str
    operator: str
    reason: str


class Kernel(NamedTuple):
    name: str
    origin: str


class _OrtMlxExplanation(ctypes.Structure):
    _fields_ = (
        ("partitions", ctypes.c_int64),
        ("claimed", ctypes.c_int64),
        ("declined", ctypes.POINTER(ctypes.c_char_p * len(Declined._fields))),
        ("declined_count", ctypes.c_size_t),
        ("kernels", ctypes.POINTER(ctypes.c_char_p * len(Kernel._fields))),
        ("kernel_count", ctypes.c_size_t),
        ("is_incomplete", ctypes.c_int32),
    )


@dataclass(frozen=True)
class Explanation:
    """`error` is why the model did not load or run. All else is then what had happened before it."""

    partitions: int
    claimed: int
    declined: list[Declined]
    kernels: list[Kernel]
    error: str | None


def _rows(rows: Any, count: int) -> list[list[str]]:
    return [[text.decode(errors="replace") for text in row] for row in rows[:count]]


def explain(
    model: str | bytes | os.PathLike[str],
    sess_options: ort.SessionOptions | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    **options: object,
) -> Explanation:
    """Opens the model as `InferenceSession` would. On a GPU it runs once, which makes its kernels.

    Inputs that `inputs` lacks are drawn, with the open sizes that `dims` names.
    """
    raw = _OrtMlxExplanation.from_address(library().ort_mlx_explain_begin())
    error = None
    try:
        try:
            session = InferenceSession(model, sess_options, **options)
            if raw.partitions and status(**options).gpu_active:  # type: ignore[arg-type]
                quiet = runtime().RunOptions()
                quiet.log_severity_level = 4
                session.run(None, draw_inputs(session, inputs or {}, dims or {}), quiet)
        except Exception as failure:
            if not raw.partitions and not raw.declined_count:
                raise
            error = str(failure)
        if raw.is_incomplete:
            raise MemoryError("there is no room for the explanation")
        declined = [Declined(*row) for row in _rows(raw.declined, raw.declined_count)]
        kernels = [Kernel(*row) for row in _rows(raw.kernels, raw.kernel_count)]
        return Explanation(raw.partitions, raw.claimed, declined, kernels, error)
    finally:
        library().ort_mlx_explain_end()
