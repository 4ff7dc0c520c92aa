"""The `ort-mlx` command."""

import argparse
from collections.abc import Sequence

from .. import __version__
from . import bench, chat, common, demo, doctor, explain, shard, trace, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ort-mlx", description="Run ONNX models through MLX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND")
    for command in (demo, doctor, explain, verify, bench, chat, trace, shard):
        command.add_command(commands)
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.error(f"name a command; `ort-mlx doctor` is a good start.\n\n{parser.format_help()}")
    try:
        return int(options.run(options))
    except ModuleNotFoundError as error:
        common.progress(f"ort-mlx: {error}. Run: pip install 'onnxruntime-ep-mlx-c[cli]'")
    except Exception as error:
        common.progress(f"ort-mlx: {common.cause(error)}")
    return 1
