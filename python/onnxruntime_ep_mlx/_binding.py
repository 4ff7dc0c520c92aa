"""Binding the CUDA tensors of other libraries where they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._session import runtime

if TYPE_CHECKING:
    import onnxruntime as ort

VENDOR_ID = 0x106B
DLPACK_CUDA = 2
DEFAULT_STREAM = 1


def _share(name: str, tensor: Any) -> ort.OrtValue:
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] != DLPACK_CUDA:
        raise ValueError(f"'{name}' is not in CUDA memory: bind it with the binding's own methods")
    # The library makes the default stream wait for its current one, and each run waits for that.
    tensor.__dlpack__(stream=DEFAULT_STREAM)
    try:
        return runtime().OrtValue.from_dlpack(tensor)
    except RuntimeError as error:
        raise ValueError(f"'{name}' is not contiguous, or has no type of ONNX's: {error}") from error


def bind_cuda_tensors(
    binding: ort.IOBinding,
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
) -> None:
    """Binds CUDA tensors that speak DLPack, such as PyTorch's and CuPy's, without a copy.

    The session needs `device_tensors`. The binding keeps each tensor until its name is bound again here.
    """
    # ONNX Runtime copies whatever is not labelled as our memory, and its public methods take no vendor.
    held, inner = vars(binding).setdefault("_cuda_tensors", {}), binding._iobinding
    for bind, tensors in ((inner.bind_input, inputs), (inner.bind_output, outputs)):
        for name, tensor in (tensors or {}).items():
            value = _share(name, tensor)
            device = runtime().OrtDevice.make("gpu", tensor.__dlpack_device__()[1], VENDOR_ID)
            bind(name, device._get_c_device(), value.element_type(), value.shape(), value.data_ptr())
            held[name] = value
