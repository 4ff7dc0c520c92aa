"""The programs in examples/. Each prints the right result, and its trace shows that we computed it."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE
from onnxruntime.datasets import get_example

EXAMPLES = Path(__file__).parents[1] / "examples"
needs_headers = pytest.mark.skipif(
    "HEADERS_DIR" not in os.environ, reason="set HEADERS_DIR, as in CONTRIBUTING.md"
)


def last_line(folder, *command):
    trace = folder / "trace.json"
    variables = {"ONNXRUNTIME_EP_MLX_DEVICE": DEVICE, "ONNXRUNTIME_EP_MLX_TRACE": str(trace)}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "mlx.eval" in [event["name"] for event in json.loads(trace.read_text())]
    return done.stdout.splitlines()[-1]


def test_python(tmp_path):
    assert last_line(tmp_path, sys.executable, EXAMPLES / "run.py") == "sigmoid(1) = 0.7311"


def c_program(source, folder):
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    flags = ["-Wall", "-Werror", "-pthread", "-isystem", os.environ["HEADERS_DIR"], f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", source, runtime, *flags, "-o", folder / source.stem], check=True)
    return folder / source.stem


@needs_headers
def test_c(tmp_path):
    printed = last_line(
        tmp_path, c_program(EXAMPLES / "run.c", tmp_path), mlx_ep.library_path(), get_example("sigmoid.onnx")
    )
    assert printed == "sigmoid(1) = 0.7311"


@pytest.mark.download
@pytest.mark.parametrize("package", ["fastembed", "sentence_transformers"])
def test_front_ends(tmp_path, package):
    if not all(map(importlib.util.find_spec, [package, *["optimum"] * (package != "fastembed")])):
        pytest.skip(f"install what examples/with_{package}.py names")
    printed = last_line(tmp_path, sys.executable, EXAMPLES / f"with_{package}.py")
    near, far = map(float, re.findall(r"-?\d\.\d+", printed))
    assert near > 0.5 > 0.2 > far
