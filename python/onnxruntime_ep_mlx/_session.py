"""Registering the provider with ONNX Runtime, and opening sessions on it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._library import as_text, library_path
from ._peers import working_gpu_providers
from ._status import status

if TYPE_CHECKING:
    import onnxruntime as ort

EP_NAME = "MLXExecutionProvider"
CPU = "CPUExecutionProvider"
OLDEST_RUNTIME = (1, 26)

_registering = threading.Lock()


def ep_name() -> str:
    return EP_NAME


get_ep_name = ep_name


def get_ep_names() -> list[str]:
    return [EP_NAME]


def runtime() -> Any:
    """The onnxruntime module, if it is installed and new enough."""
    mend = "Run: pip install --upgrade 'onnxruntime>=1.26' (or onnxruntime-gpu, if you use that)"
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError(f"ONNX Runtime is not installed. {mend}") from error
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < OLDEST_RUNTIME:
        raise ImportError(f"ONNX Runtime {onnxruntime.__version__} is too old. {mend}")
    return onnxruntime


def variable(option: str) -> str:
    """The option as the environment has it; empty if it is unset."""
    return os.environ.get(f"ONNXRUNTIME_EP_MLX_{option.upper()}", "").strip()


def _devices(name: str) -> list[Any]:
    return [device for device in runtime().get_ep_devices() if device.ep_name == name]


@contextlib.contextmanager
def _in_environment(options: Mapping[str, object]) -> Iterator[None]:
    """ONNX Runtime's call that registers takes no options, so the library reads these from variables."""
    variables = {
        f"ONNXRUNTIME_EP_MLX_{key.upper()}": text for key, text in as_text(options).items() if text.strip()
    }
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _register(name: str, options: Mapping[str, object]) -> None:
    early = {key: options.get(key) for key in ("device_tensors", "device")}
    if early["device_tensors"] is None:
        early = {}  # one session's device must not hide the GPU from later ones
    with _registering:
        if _devices(name):
            return
        if early:
            status(**early)  # type: ignore[arg-type]  # registration would pass over a bad value
        with _in_environment(early):
            runtime().register_execution_provider_library(name, library_path())


def register_execution_provider_library(
    name: str = EP_NAME, *, device_tensors: object = None, device: str | None = None
) -> str:
    """Registers the library under `name`, unless that is done, and returns its path.

    The call that registers settles `device_tensors`, and with it the kind of `device` that holds them.
    """
    _register(name or EP_NAME, {"device_tensors": device_tensors, "device": device})
    return library_path()


def _given_device_id(so: ort.SessionOptions) -> str:
    try:
        entry = so.get_session_config_entry("ep.mlx.device_id")
    except RuntimeError:  # there is none
        entry = ""
    return entry.strip() or variable("device_id")


def append_to_session_options(
    so: ort.SessionOptions, name: str = EP_NAME, provider_options: Mapping[str, object] | None = None
) -> ort.SessionOptions:
    """Registers the library, adds the provider to `so`, and returns `so`."""
    _register(name or EP_NAME, provider_options or {})
    devices, settings = _devices(name or EP_NAME), as_text(provider_options or {})
    # ONNX Runtime keeps tensors on the device that it is given, and takes that one's id for an option.
    number = settings.pop("device_id", "").strip() or _given_device_id(so) or "0"
    chosen = [device for device in devices if device.ep_options["device_id"] == number]
    if not chosen:
        settings["device_id"] = number
    so.add_provider_for_devices(chosen or devices[:1], settings)
    return so


def InferenceSession(
    model: str | bytes | os.PathLike[str], sess_options: ort.SessionOptions | None = None, **options: object
) -> ort.InferenceSession:
    """A session on this provider, which never retries on the CPU behind your back.

    The provider is added to `sess_options`, unless an earlier call has done that.
    """
    so = sess_options or runtime().SessionOptions()
    if not so.has_providers():
        append_to_session_options(so, provider_options=options)
    elif options:
        raise ValueError("sess_options has its providers already, so options cannot be added: pass a new one")
    return runtime().InferenceSession(model, so, enable_fallback=0)


def providers(device: str | None = None, **options: object) -> list[str | tuple[str, dict[str, str]]]:
    """Registers the library, and returns the `providers` argument for any front end.

    ONNX Runtime answers a provider's error by retrying on the CPU, so bad options, and `device="gpu"`
    without a GPU, raise here.
    """
    found = status(device, **options)
    if found.policy == "off":
        return [CPU]
    if found.policy == "gpu" and not found.gpu_active:
        raise RuntimeError(f"no GPU can be used: {found.warning}")
    number = variable("device_id") if found.gpu_active else ""  # ONNX Runtime picks the device by it
    settings = as_text({"device": device, "device_id": number or None}) | as_text(options)
    _register(EP_NAME, settings)
    peers = working_gpu_providers(runtime()) if found.policy == "auto" and not found.gpu_active else []
    return [(EP_NAME, settings) if settings else EP_NAME, *peers, CPU]
