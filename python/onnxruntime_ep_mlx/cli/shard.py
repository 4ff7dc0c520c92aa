"""`ort-mlx shard`: a tensor-parallel model for each rank."""

import argparse
from pathlib import Path
from typing import Any

from . import common


def add_command(commands: Any) -> None:
    parser = common.add_parser(commands, "shard", "write a tensor-parallel model for each rank")
    parser.add_argument("model", metavar="MODEL", help="an onnxruntime-genai decoder: its folder or file")
    parser.add_argument("-n", "--ranks", type=int, required=True, metavar="N", help="how many ranks")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from .._shard_files import write_shards

    source = Path(arguments.model).expanduser()
    if not source.is_dir():
        source = common.find_model(arguments.model)
    shards = write_shards(source, arguments.ranks, Path(arguments.output).expanduser())
    if arguments.json:
        common.print_json({"ranks": [each._asdict() for each in shards]})
        return 0
    rows = [(s.model, f"{s.split_bytes / 1e6:.1f}", f"{s.shared_bytes / 1e6:.1f}") for s in shards]
    common.print_table([("model", "MB of its own", "MB that every rank holds"), *rows])
    print(f"Next, start the ranks, as with `mpirun -np {len(shards)}`. Each opens its own folder:")
    print("its number is onnxruntime_ep_mlx.distributed.init(strict=True).rank.")
    return 0
