"""What the commands share: the model and its inputs as arguments, sessions, and tables."""

import argparse
import json
import re
import shlex
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import status
from .._session import runtime

HUB_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?<!\.onnx)(?::(.+))?")
HUB_FILES = ("onnx/model.onnx", "model.onnx")
RUNTIME_PREFIX = r"^.*\[ONNXRuntimeError\] : \d+ : \w+ : (Non-zero status code .*? Status Message: )?"


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals or not name.strip():
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    return name.strip(), value.strip()


def _size(text: str) -> tuple[str, int]:
    name, value = _pair(text)
    if not value.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=N, with a whole number from 0")
    return name, int(value)


def add_parser(commands: Any, name: str, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the same for programs")
    return parser


def add_model_parser(commands: Any, name: str, summary: str) -> Any:
    parser = add_parser(commands, name, summary)
    parser.add_argument("model", metavar="MODEL", help="a path, or a Hugging Face name: OWNER/NAME[:FILE]")
    parser.add_argument("--inputs", metavar="FILE.npz", help="inputs by name; those that it lacks are drawn")
    repeated = {"action": "append", "default": []}
    parser.add_argument(
        "--dim", metavar="NAME=N", type=_size, **repeated, help="an open size of drawn inputs"
    )
    parser.add_argument(
        "-o", "--option", metavar="NAME=VALUE", type=_pair, **repeated, help="a provider option"
    )
    return parser


def _download(repository: str, files: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    for file in files:
        folder = Path(snapshot_download(repository, allow_patterns=[file, f"{file}[._]data*"]))
        if (folder / file).is_file():
            return folder / file
    raise FileNotFoundError(f"it has no {' or '.join(files)}; name its ONNX file as {repository}:FILE")


def find_model(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder; name an .onnx file")
    on_hub = HUB_NAME.fullmatch(name)
    if not on_hub or name.startswith("."):
        raise FileNotFoundError(f"there is no file {name}")
    try:
        return _download(on_hub[1], [on_hub[2]] if on_hub[2] else HUB_FILES)
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise FileNotFoundError(f"there is no file {name}, and on Hugging Face: {error}") from error


def given_inputs(arguments: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    if arguments.inputs is None:
        return {}
    with Path(arguments.inputs).expanduser().open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except Exception as error:
            raise ValueError(
                f"{arguments.inputs} is not what numpy.savez writes of arrays: {error}"
            ) from error


def options_that_compute(arguments: argparse.Namespace) -> dict[str, Any]:
    """The provider options, with MLX's CPU in place of leaving the model to ONNX Runtime."""
    options = dict(getattr(arguments, "option", ()))
    found = status(**options)
    if found.policy == "off" and "device" in options:
        raise ValueError("device=off leaves the provider nothing to do; use auto, gpu or cpu")
    if found.warning and found.policy == "auto":
        progress(f"The GPU is not used: {found.warning}")
    return options | {"device": "gpu" if found.gpu_active or found.policy == "gpu" else "cpu"}


def quiet_settings() -> Any:
    """Errors come as exceptions, so ONNX Runtime need not log them too."""
    settings = runtime().SessionOptions()
    settings.log_severity_level = 4
    return settings


def run_model(session: Any, feed: dict[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
    try:
        return list(session.run(outputs, feed))
    except Exception as error:
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feed.items())
        raise RuntimeError(f"{error} (The inputs were {shapes}. --dim and --inputs set others.)") from error


def median_ms(session: Any, feed: dict[str, Any], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def printable(text: object) -> str:
    """One line, in which a model's names cannot drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(str(text).split()))


def cause(error: Exception) -> str:
    """The message, without ONNX Runtime's code, its place in the source and its names for our partitions."""
    return re.sub(RUNTIME_PREFIX, "", str(error))


def suggest(arguments: argparse.Namespace, command: str, purpose: str) -> None:
    print(printable(f"Next, to {purpose}: ort-mlx {command} {shlex.quote(arguments.model)}"))


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(report: object) -> None:
    print(json.dumps(report, allow_nan=False))
