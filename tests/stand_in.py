"""A copy of the package that runs on a stand-in for NVIDIA's driver, in a process of its own."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import nvidia
import onnxruntime_ep_mlx as mlx_ep
from harness import run_python


class StandIn:
    def __init__(self, folder):
        self.folder, library = folder, Path(mlx_ep.library_path())
        package = folder / "onnxruntime_ep_mlx"
        shutil.copytree(Path(mlx_ep.__file__).parent, package, ignore=shutil.ignore_patterns("cpu"))
        shutil.copy(library, package)
        (folder / "nvidia").symlink_to(nvidia.__path__[0])
        (folder / "mlx/lib").mkdir(parents=True)
        (folder / "mlx/lib/libmlx.so").touch()
        names = set(re.findall(rb"(cu[A-Z]\w+)(?=\0)", library.read_bytes()))
        rest = folder / "rest.c"
        rest.write_text(
            "".join(f"__attribute__((weak)) int {name.decode()}(void) {{ return 0; }}\n" for name in names)
        )
        source = Path(__file__).with_name("stand_in_driver.c")
        subprocess.run(["cc", "-shared", "-fPIC", source, rest, "-o", folder / "libcuda.so.1"], check=True)

    def run(self, code, **variables):
        """Runs Python code, and returns what it printed."""
        done = self.attempt(code, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def attempt(self, code, **variables):
        """Runs Python code, and returns the finished process."""
        defaults = {
            "LD_LIBRARY_PATH": os.pathsep.join([str(self.folder), os.environ.get("LD_LIBRARY_PATH", "")]),
            "ONNXRUNTIME_EP_MLX_DEVICE": "gpu",
            "ONNXRUNTIME_EP_MLX_CACHE_DIR": self.folder / "cache",
        }
        return run_python(
            f"import sys; sys.path.insert(0, {str(self.folder)!r})\n{code}", **defaults | variables
        )
