"""Runs our Metal kernels on the CPU, by compiling them as C++ with metal_emulation.h.

Under Metal's table the provider hands each launch, with the source that MLX has written for it, to the
library that ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR names. That library calls back into this module.
"""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import onnxruntime_ep_mlx as mlx_ep
from harness import ON_GPU

ON_METAL = ON_GPU and mlx_ep.metal_is_available()

_folder = tempfile.TemporaryDirectory()
_LAUNCH = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
_TRAMPOLINE = """
#include <stddef.h>
#define PARAMETERS const char *source, void **buffers, size_t *bytes, int groups, int threads
extern "C" {
bool (*callback)(PARAMETERS);
bool emulate_metal(PARAMETERS) { return callback(source, buffers, bytes, groups, threads); }
}
"""
_ATTRIBUTES = {
    "simdgroup_index_in_threadgroup": "emulation::current / 32",
    "thread_index_in_simdgroup": "emulation::current % 32",
    "threadgroup_position_in_grid": "{emulation::group}",
}


@functools.cache
def _library(source):
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    (folder / "metal_simdgroup_matrix").write_text('#include "metal_emulation.h"')
    (folder / "kernel.cpp").write_text(source)
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC"]
    flags += ["-I", folder, "-I", Path(__file__).parent]
    subprocess.run(["c++", *flags, folder / "kernel.cpp", "-o", folder / "kernel.so"], check=True)
    return ctypes.CDLL(str(folder / "kernel.so"))


def as_cpp(source):
    """The kernel's parameters become locals, and its buffers check their indices."""
    header, parameters, body = re.fullmatch(
        r"(.*?)\[\[kernel\]\] void \w+\((.*?)\) \{\n(.*)", source, re.S
    ).groups()
    buffers = re.findall(r"(const )?(?:device|constant) (\w+)\* (\w+) \[\[buffer\((\d+)\)\]\]", parameters)
    names = [f"emulation::Buffer<{c}{t}> {name}(buffers[{i}], bytes[{i}]);" for c, t, name, i in buffers]
    names += [
        f"{t} {name} = {_ATTRIBUTES[name]};" for t, name in re.findall(r"(\w+) (\w+) \[\[\2\]\]", parameters)
    ]
    assert len(names) == parameters.count("[[")
    return f"""{header}
static void **buffers;
static size_t *bytes;
static void kernel() {{ {" ".join(names)}
{body}
extern "C" bool launch(void **given, size_t *sizes, int groups, int threads) {{
  buffers = given, bytes = sizes;
  return emulation::launch(groups, threads, kernel);
}}
"""


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, *_LAUNCH)
def _emulate(source, *launch):
    try:
        library = _library(as_cpp(source.decode()))
    except subprocess.CalledProcessError:
        return False
    return ctypes.CFUNCTYPE(ctypes.c_bool, *_LAUNCH)(("launch", library))(*launch)


def pose(monkeypatch):
    """Makes new sessions on the CPU behave as on Metal. On a GPU it changes nothing."""
    if ON_GPU:
        return
    library = _library(_TRAMPOLINE)
    ctypes.c_void_p.in_dll(library, "callback").value = ctypes.cast(_emulate, ctypes.c_void_p).value
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES", "metal")
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR", library._name)
