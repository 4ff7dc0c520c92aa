"""`ort-mlx trace`: the slowest nodes as a table, and a trace file."""

import argparse
import collections
import json
import statistics
from pathlib import Path
from typing import Any

from .. import InferenceSession
from .._inputs import draw_inputs
from . import common

RUNS = 5


def add_command(commands: Any) -> None:
    parser = common.add_model_parser(commands, "trace", "time each node, and write a trace for Perfetto")
    parser.add_argument("--output", type=Path, default=Path("trace.json"), help="the trace file (trace.json)")
    parser.add_argument("--top", type=int, default=20, help="how many nodes to list (20)")
    parser.set_defaults(run=run)


def record(arguments: argparse.Namespace) -> None:
    """The trace is written as the session is released, when this returns."""
    options = common.options_that_compute(arguments) | {"trace": arguments.output, "trace_fine": True}
    session = InferenceSession(common.find_model(arguments.model), common.quiet_settings(), **options)
    feed = draw_inputs(session, common.given_inputs(arguments), dict(arguments.dim))
    for _ in range(RUNS):
        common.run_model(session, feed)


def slowest_nodes(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    spans = collections.defaultdict(list)
    for event in events:
        if event["cat"] == "gpu.op":
            spans[event["args"]["node"]].append(event)
    nodes = [
        {
            **each[0]["args"],
            "operator": each[0]["name"],
            "microseconds": statistics.median(span["dur"] for span in each) * len(each) / RUNS,
        }
        for each in spans.values()
    ]
    return sorted(nodes, key=lambda node: -node["microseconds"])


def run(arguments: argparse.Namespace) -> int:
    common.progress("Running each node by itself...")
    record(arguments)
    nodes = slowest_nodes(json.loads(arguments.output.read_bytes()))
    total = sum(node["microseconds"] for node in nodes)
    if arguments.json:
        common.print_json(
            {"trace": str(arguments.output), "microseconds": total, "nodes": nodes[: arguments.top]}
        )
        return 0
    rows = [
        (
            f"{n['microseconds']:.1f}",
            f"{n['microseconds'] / (total or 1):.0%}",
            n["operator"],
            n["node"],
            n["shapes"],
        )
        for n in nodes[: arguments.top]
    ]
    common.print_table([("us", "share", "operator", "node", "outputs"), *rows])
    print(f"{len(nodes)} nodes take {total:.0f} us one by one; fused they take less (see `ort-mlx bench`).")
    print(common.printable(f"Open {arguments.output} at https://ui.perfetto.dev for the whole trace."))
    return 0
