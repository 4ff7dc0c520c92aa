"""Language models in the folders of onnxruntime-genai."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from ._library import as_text, library_path
from ._session import EP_NAME, variable
from ._status import status

CONFIG = "genai_config.json"
PAGED_TOKENS = 8192
CACHE_SIZES = ("num_hidden_layers", "num_key_value_heads", "head_size")
MOST_BYTES_OF_KEY_AND_VALUE = 8
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def genai() -> Any:
    """The onnxruntime_genai module, with the provider registered in its own ONNX Runtime."""
    try:
        import onnxruntime_genai
    except ModuleNotFoundError as error:
        raise ImportError(
            "onnxruntime-genai is not installed. Run: pip install 'onnxruntime-genai>=0.18'"
        ) from error
    try:
        onnxruntime_genai.register_execution_provider_library(EP_NAME, library_path())
    except RuntimeError as error:
        if "already registered" not in str(error):
            raise
    return onnxruntime_genai


def find_folder(name: str | os.PathLike[str]) -> Path:
    """The model's folder, from its own path or that of a file in it."""
    path = Path(name).expanduser()
    folder = path.parent if path.is_file() else path
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"there is no {folder / CONFIG}; name a folder that onnxruntime-genai's builder wrote"
        )
    return folder


def paging(folder: Path) -> Any:
    """The settings of the model's paged cache, or None."""
    return _read_config(folder).get("engine", {}).get("dynamic_batching")


def _read_config(folder: Path) -> Any:
    try:
        return json.loads((folder / CONFIG).read_bytes())
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG} is not JSON: {error}") from error


def _usable_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(installed, int(CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # no container, or "max"
        return installed


def _shared_cache_fits(config: Any) -> bool:
    """genai fills a shared cache with zeros up to `max_length`, which is often the model's whole context."""
    model = config.get("model", {})
    tokens = config.get("search", {}).get("max_length") or model.get("context_length", 0)
    sizes = (model.get("decoder", {}).get(name, 0) for name in CACHE_SIZES)
    return bool(tokens * math.prod(sizes) * MOST_BYTES_OF_KEY_AND_VALUE <= _usable_memory() // 2)


def _cache_settings(folder: Path) -> dict[str, Any]:
    config, pages = _read_config(folder), paging(folder)
    model = config.get("model", {})
    if pages is None:
        keeps_its_setting = "sliding_window" in model.get("decoder", {}) or _shared_cache_fits(config)
        return {} if keeps_its_setting else {"search": {"past_present_share_buffer": False}}
    tokens = min(model.get("context_length", PAGED_TOKENS), PAGED_TOKENS)
    blocks = pages.get("num_blocks") or -(-tokens // (pages.get("block_size") or 256))
    return {"engine": {"dynamic_batching": {"num_blocks": blocks}}}


def genai_model(folder: str | os.PathLike[str], **options: Any) -> Any:
    """An `onnxruntime_genai.Model` on this provider, whichever provider it was exported for."""
    path, found, og = find_folder(folder), status(**options), genai()
    if found.policy == "gpu" and not found.gpu_active:
        raise RuntimeError(f"no GPU can be used: {found.warning}")
    settings = _cache_settings(path)
    config = og.Config(str(path))
    config.overlay(json.dumps(settings))
    config.clear_providers()
    if found.policy != "off":
        config.append_provider(EP_NAME)
        # Only the model writes to genai's caches. The first device's id would hide the variable.
        defaults = {"kv_cache": variable("kv_cache") or "mirror", "device_id": variable("device_id") or None}
        defaults["added_initializers"] = "model"  # genai shares weights that it reads from the model's file
        for name, value in (as_text(defaults) | as_text(options)).items():
            config.set_provider_option(EP_NAME, name, value)
    return og.Model(config)
