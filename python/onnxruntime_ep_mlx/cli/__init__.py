"""The `ort-mlx` command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ort-mlx", description="Run ONNX models through MLX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except ModuleNotFoundError as error:
        print(f"ort-mlx: {error}. Run: pip install 'onnxruntime-ep-mlx-c[cli]'", file=sys.stderr)
    except Exception as error:
        print(f"ort-mlx: {error}", file=sys.stderr)
    return 1
