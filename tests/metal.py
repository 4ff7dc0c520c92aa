"""Lets the CPU pose as Metal, with our own kernels run by metal_emulator.cpp."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import ON_GPU

ON_METAL = ON_GPU and mlx_ep.metal_is_available()
PATHS = ("kernels", "metal", "decomposition")

_folder = tempfile.TemporaryDirectory()


@functools.cache
def emulator():
    here, library = Path(__file__).parent, Path(_folder.name, "emulator.so")
    paths = {"PYTHON": sys.executable, "SCRIPT": here / "metal_compiler.py", "FOLDER": _folder.name}
    macros = [f"-D{name}={json.dumps(str(path), ensure_ascii=False)}" for name, path in paths.items()]
    source = here / "metal_emulator.cpp"
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *macros, source, "-o", library], check=True)
    return str(library)


def pose(monkeypatch):
    """For the sessions that follow. On a GPU it changes nothing."""
    if not ON_GPU:
        monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES", "metal")
        monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR", emulator())


def path_options(path, monkeypatch):
    """Those of a session on one of PATHS. The "kernels" are those of the device under test."""
    if ON_GPU and path != "kernels":
        pytest.skip("the other paths are tested on the CPU")
    if path == "metal":
        pose(monkeypatch)
    return {"enable_compile": path != "decomposition", "precision": "exact"}
