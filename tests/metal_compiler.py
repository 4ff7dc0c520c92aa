"""`python metal_compiler.py FILE` compiles a Metal kernel as C++, with metal_emulation.h, to FILE.so.

METAL_FAULT=OLD=>NEW first spoils the source, for the tests of the provider's own check.
"""

import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

ATTRIBUTES = {
    "simdgroup_index_in_threadgroup": "emulation::current / 32",
    "thread_index_in_simdgroup": "emulation::current % 32",
    "threadgroup_position_in_grid": "{emulation::group}",
}


def as_cpp(source):
    """The kernel's parameters become locals, and its buffers check their indices."""
    parts = re.fullmatch(r"(.*?)\[\[kernel\]\] void \w+\((.*?)\) \{\n(.*)", source, re.S)
    header, parameters, body = parts.groups()
    buffers = re.findall(r"(const )?(?:device|constant) (\w+)\* (\w+) \[\[buffer\((\d+)\)\]\]", parameters)
    names = [f"emulation::Buffer<{c}{t}> {name}(buffers[{i}], bytes[{i}]);" for c, t, name, i in buffers]
    attributes = re.findall(r"(\w+) (\w+) \[\[\2\]\]", parameters)
    names += [f"{t} {name} = {ATTRIBUTES[name]};" for t, name in attributes]
    assert len(names) == parameters.count("[[")
    return f"""{header.replace("<metal_simdgroup_matrix>", '"metal_emulation.h"')}
static void **buffers;
static size_t *bytes;
static void kernel() {{ {" ".join(names)}
{body}
extern "C" bool launch(void **given, size_t *sizes, int groups, int threads) {{
  buffers = given, bytes = sizes;
  return emulation::launch(groups, threads, kernel);
}}
"""


def main(file):
    source = file.read_text()
    if fault := os.environ.get("METAL_FAULT"):
        source = source.replace(*fault.split("=>"))
    cpp = as_cpp(source).encode()
    # MLX writes another source when an input is small, which here makes no difference.
    library = file.with_name(f"{zlib.crc32(cpp):x}-{len(cpp)}.so")
    if not library.exists():
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-I", Path(__file__).parent]
        subprocess.run(["c++", *flags, "-xc++", "-", "-o", library], input=cpp, check=True)
    file.with_suffix(".so").symlink_to(library)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
